//! Where the server is, and how to trust it and be trusted.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use hibernal_kubeconfig::Cluster;
use serde::{Deserialize, Serialize};

use super::Connection;
use super::kubernetes::{self, FromCluster};

pub const DEFAULT_DATA_DIR: &str = "/var/lib/hibernal";
pub const FILE_NAME: &str = "client.json";

/// What `hibernal up` writes to `client.json` once it is ready, and `hibernal login` for a user.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientConfig {
    /// `host:port`, with TLS.
    pub api: String,
    /// A URL.
    pub gateway: String,
    /// Empty for the system's roots.
    pub ca_file: PathBuf,
    /// Empty for no token.
    pub token_file: PathBuf,
    #[serde(default)]
    pub runsc: PathBuf,
    /// A client certificate's key and chain.
    #[serde(default, skip_serializing_if = "is_empty")]
    pub cert_file: PathBuf,
    /// The name that the API's certificate must have. Empty for the installation's own, or the host's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub server_name: String,
    /// The name of the token, if `login` made it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub login_token: String,
    #[serde(skip)]
    pub cluster: FromCluster,
}

impl ClientConfig {
    /// `$HIBERNAL_CONFIG`, or the file that `login` saved, or else the one in the default data directory.
    pub fn path() -> PathBuf {
        let saved = || user_dir().map(|dir| dir.join(FILE_NAME)).filter(|file| file.exists());
        variable("HIBERNAL_CONFIG")
            .or_else(saved)
            .unwrap_or_else(|| Path::new(DEFAULT_DATA_DIR).join(FILE_NAME))
    }

    pub fn load(path: &Path) -> Result<Self> {
        let shown = path.display();
        let json = std::fs::read(path).map_err(|error| {
            let fix = match error.kind() {
                ErrorKind::PermissionDenied => "run this as the user who started `hibernal up`, or with sudo",
                _ => {
                    "run `sudo hibernal up` or `hibernal login URL`, or set HIBERNAL_CONFIG to a client.json"
                }
            };
            anyhow!("cannot read {shown}: {error}; {fix}")
        })?;
        serde_json::from_slice(&json)
            .with_context(|| format!("{shown} is not a client.json from `hibernal up`"))
    }
}

/// Where `login` keeps its files.
pub fn user_dir() -> Option<PathBuf> {
    let base = variable("XDG_CONFIG_HOME").filter(|dir| dir.is_absolute());
    Some(base.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("hibernal"))
}

/// Whether the program was run as `kubectl ate`.
pub fn is_plugin() -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_stem().is_some_and(|name| name == "kubectl-ate")
}

pub fn given(path: &Path) -> Option<&Path> {
    (!is_empty(path)).then_some(path)
}

fn is_empty(path: &Path) -> bool {
    path.as_os_str().is_empty()
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

// Flags that override the file.
#[derive(Debug, Clone, Default, PartialEq, Eq, clap::Args)]
pub struct Options {
    /// The API's address [default: from $HIBERNAL_CONFIG, `hibernal login` or /var/lib/hibernal/client.json]
    #[arg(long, value_name = "HOST:PORT", help_heading = "Connection")]
    endpoint: Option<String>,
    /// A file that holds the bearer token; - for standard input
    #[arg(long, value_name = "PATH", help_heading = "Connection")]
    token_file: Option<PathBuf>,
    /// The PEM certificate of the server's CA
    #[arg(long, value_name = "PATH", help_heading = "Connection")]
    ca_file: Option<PathBuf>,
    /// A PEM file with a client certificate's key and chain, to use in place of a token
    #[arg(long, value_name = "PATH", help_heading = "Connection")]
    cert_file: Option<PathBuf>,
    /// Agree to use preview fields
    #[arg(long, help_heading = "Connection")]
    pub preview: bool,
    /// Find the API through this kubeconfig's cluster, and not by a client.json
    #[arg(long, value_name = "PATH", help_heading = "Connection")]
    kubeconfig: Option<PathBuf>,
    /// The same, through this context of the kubeconfig
    #[arg(long, value_name = "NAME", help_heading = "Connection")]
    context: Option<String>,
    #[arg(long, hide = true)]
    trace: bool,
}

impl Options {
    pub async fn connect(&self) -> Result<Connection> {
        Ok(Connection::open(&self.config().await?).await?.with_preview(self.preview))
    }

    /// For a verb that reads standard input itself.
    pub fn reserve_stdin(&self) -> Result<()> {
        let is_taken = self.token_file.as_deref().is_some_and(|file| file == "-");
        ensure!(!is_taken, "this reads standard input, so --token-file must name a file");
        Ok(())
    }

    /// Takes nothing from saved settings.
    pub fn for_login(&self, api: String) -> Result<ClientConfig> {
        ensure!(self.endpoint.is_none(), "login takes the address as its argument; leave out --endpoint");
        ensure!(!self.names_cluster(), "a kubeconfig needs no login; leave out --kubeconfig and --context");
        self.refuse_unsupported()?;
        Ok(self.over(ClientConfig { api, ..Default::default() }))
    }

    /// For a verb that passes on its callers' tokens, and so must hold no credential of its own.
    pub async fn anonymous(&self) -> Result<ClientConfig> {
        ensure!(!self.has_credential(), "each caller brings a token; leave out --token-file and --cert-file");
        self.refuse_unsupported()?;
        if self.uses_cluster() {
            return self.through_cluster(false).await;
        }
        let saved = ClientConfig::load(&ClientConfig::path());
        let ClientConfig { api, ca_file, server_name, .. } = match self.endpoint {
            Some(_) => ClientConfig { ca_file: saved.unwrap_or_default().ca_file, ..Default::default() },
            None => saved?,
        };
        Ok(self.over(ClientConfig { api, ca_file, server_name, ..Default::default() }))
    }

    pub async fn config(&self) -> Result<ClientConfig> {
        self.refuse_unsupported()?;
        if self.uses_cluster() {
            return self.through_cluster(!self.has_credential()).await;
        }
        let saved = ClientConfig::load(&ClientConfig::path());
        let saved = if self.endpoint.is_none() {
            saved?
        } else if self.has_credential() {
            ClientConfig { ca_file: saved.unwrap_or_default().ca_file, ..Default::default() }
        } else {
            // This may be another installation, which must not be sent the saved token. Without a CA file
            // of its own it has to show a certificate that the saved server could have shown.
            ensure!(
                self.ca_file.is_none(),
                "--endpoint with --ca-file needs --token-file or --cert-file too"
            );
            saved.context("--endpoint needs --token-file or --cert-file, or a client.json")?
        };
        Ok(self.over(saved))
    }

    fn names_cluster(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    /// With no flag for it, only as `kubectl ate`, and only where there is no other setting.
    fn uses_cluster(&self) -> bool {
        let is_unset = || variable("HIBERNAL_CONFIG").is_none() && !ClientConfig::path().exists();
        let needs_nothing = self.endpoint.is_some() && self.ca_file.is_some() && self.has_credential();
        !needs_nothing && (self.names_cluster() || is_plugin() && is_unset() && hibernal_kubeconfig::exists())
    }

    async fn through_cluster(&self, needs_token: bool) -> Result<ClientConfig> {
        // The cluster's token goes only to a server that the cluster's CA vouches for.
        ensure!(!needs_token || self.ca_file.is_none(), "--ca-file needs --token-file or --cert-file too");
        let cluster = Cluster::open(self.kubeconfig.as_deref(), self.context.clone()).await?;
        kubernetes::complete(&cluster, self.over(ClientConfig::default()), needs_token).await
    }

    fn over(&self, mut config: ClientConfig) -> ClientConfig {
        config.api = self.endpoint.clone().unwrap_or(config.api);
        if let Some(file) = &self.ca_file {
            (config.ca_file, config.server_name) = (file.clone(), String::new());
        }
        // A saved token would win over a certificate that is given here.
        if self.has_credential() {
            config.token_file = self.token_file.clone().unwrap_or_default();
            config.cert_file = self.cert_file.clone().unwrap_or_default();
        }
        config
    }

    fn has_credential(&self) -> bool {
        self.token_file.is_some() || self.cert_file.is_some()
    }

    fn refuse_unsupported(&self) -> Result<()> {
        ensure!(!self.trace, "--trace is not supported yet; leave it out");
        Ok(())
    }
}
