//! Where the server is, and how to trust it and be trusted.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::Connection;

pub const DEFAULT_DATA_DIR: &str = "/var/lib/hibernal";
pub const FILE_NAME: &str = "client.json";

/// What `hibernal up` writes to `client.json` once it is ready.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientConfig {
    /// `host:port`, with TLS.
    pub api: String,
    /// A URL.
    pub gateway: String,
    pub ca_file: PathBuf,
    pub token_file: PathBuf,
    #[serde(default)]
    pub runsc: PathBuf,
}

impl ClientConfig {
    /// `$HIBERNAL_CONFIG`, or else the file in the default data directory.
    pub fn path() -> PathBuf {
        let given = std::env::var_os("HIBERNAL_CONFIG").filter(|path| !path.is_empty());
        given.map_or_else(|| Path::new(DEFAULT_DATA_DIR).join(FILE_NAME), PathBuf::from)
    }

    pub fn load(path: &Path) -> Result<Self> {
        let shown = path.display();
        let json = std::fs::read(path).map_err(|error| {
            let fix = match error.kind() {
                ErrorKind::PermissionDenied => "run this as the user who started `hibernal up`, or with sudo",
                _ => "start a server with `sudo hibernal up`, or set HIBERNAL_CONFIG to its client.json",
            };
            anyhow!("cannot read {shown}: {error}; {fix}")
        })?;
        serde_json::from_slice(&json)
            .with_context(|| format!("{shown} is not a client.json from `hibernal up`"))
    }

    pub fn gateway_url(&self) -> Result<http::Uri> {
        let url = self.gateway.parse::<http::Uri>().ok();
        url.filter(|url| matches!(url.scheme_str(), Some("http" | "https"))).with_context(|| {
            format!(
                "no gateway URL is known; set `gateway` to an http: or https: URL in {}",
                Self::path().display()
            )
        })
    }
}

// Flags that override the file.
#[derive(Debug, Default, PartialEq, Eq, clap::Args)]
pub struct Options {
    /// The API's address [default: from $HIBERNAL_CONFIG, or /var/lib/hibernal/client.json]
    #[arg(long, value_name = "HOST:PORT", help_heading = "Connection")]
    endpoint: Option<String>,
    /// A file that holds the bearer token; - for standard input
    #[arg(long, value_name = "PATH", help_heading = "Connection")]
    token_file: Option<PathBuf>,
    /// The PEM certificate of the server's CA
    #[arg(long, value_name = "PATH", help_heading = "Connection")]
    ca_file: Option<PathBuf>,
    /// Agree to use preview fields
    #[arg(long, help_heading = "Connection")]
    pub preview: bool,
    #[arg(long, hide = true)]
    kubeconfig: Option<PathBuf>,
    #[arg(long, hide = true)]
    context: Option<String>,
    #[arg(long, hide = true)]
    trace: bool,
}

impl Options {
    pub async fn connect(&self) -> Result<Connection> {
        Ok(Connection::open(&self.config()?).await?.with_preview(self.preview))
    }

    fn config(&self) -> Result<ClientConfig> {
        ensure!(
            self.kubeconfig.is_none() && self.context.is_none(),
            "--kubeconfig and --context are not supported yet; use --endpoint, --ca-file and --token-file"
        );
        ensure!(!self.trace, "--trace is not supported yet; leave it out");
        let saved = ClientConfig::load(&ClientConfig::path());
        let saved = match (&self.endpoint, &self.ca_file, &self.token_file) {
            (Some(_), Some(_), Some(_)) => saved.unwrap_or_default(),
            // This may be another installation, which must not be sent the saved token.
            (Some(_), Some(_), None) => bail!("--endpoint with --ca-file needs --token-file too"),
            (Some(_), ..) => {
                saved.context("--endpoint needs --ca-file and --token-file, or a client.json")?
            }
            _ => saved?,
        };
        Ok(ClientConfig {
            api: self.endpoint.clone().unwrap_or(saved.api),
            ca_file: self.ca_file.clone().unwrap_or(saved.ca_file),
            token_file: self.token_file.clone().unwrap_or(saved.token_file),
            ..saved
        })
    }
}
