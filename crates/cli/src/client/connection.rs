//! An authenticated TLS channel to the API.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use hibernal_api::admit::PREVIEW_HEADER;
use hibernal_api::ate::control_client::ControlClient;
use hibernal_api::hibernal::hibernal_client::HibernalClient;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use super::config::ClientConfig;

/// The name in the server's certificate, whatever address is dialled.
const SERVER_NAME: &str = "api.ate-system.svc";
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Calls have no deadline here, as an import may rightly take long; pings notice a dead server.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const WINDOW_BYTES: u32 = 16 << 20;
/// A page holds up to 1000 resources.
const MAX_REPLY_BYTES: usize = 256 << 20;

pub type Transport = InterceptedService<Channel, Credentials>;

#[derive(Clone)]
pub struct Connection {
    channel: Channel,
    credentials: Credentials,
    token: Arc<str>,
    config: Arc<ClientConfig>,
}

impl Connection {
    pub async fn open(config: &ClientConfig) -> Result<Self> {
        let ClientConfig { api, ca_file, token_file, .. } = config;
        let token = read_token(token_file)?;
        let mut authorization = AsciiMetadataValue::try_from(format!("Bearer {token}"))?;
        authorization.set_sensitive(true);

        let ca =
            fs::read(ca_file).with_context(|| format!("cannot read the CA file {}", ca_file.display()))?;
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca)).domain_name(SERVER_NAME);
        let endpoint = Endpoint::from_shared(format!("https://{api}"))
            .ok()
            .filter(|_| !api.contains('/'))
            .with_context(|| format!("{api:?} is not an API address; write it as HOST:PORT"))?
            .tls_config(tls)
            .with_context(|| format!("cannot use the CA file {}", ca_file.display()))?
            .tcp_nodelay(true)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .http2_keep_alive_interval(PING_INTERVAL);
        let connecting =
            async { anyhow::Ok(tokio::time::timeout(CONNECT_TIMEOUT, endpoint.connect()).await??) };
        let channel = connecting.await.map_err(|error| {
            let cause = error.root_cause();
            anyhow::anyhow!(
                "cannot reach the API at {api}: {cause}; check that `hibernal up` is running there"
            )
        })?;

        let credentials = Credentials { authorization, preview: false };
        Ok(Self { channel, credentials, token: token.into(), config: Arc::new(config.clone()) })
    }

    pub fn with_preview(mut self, preview: bool) -> Self {
        self.credentials.preview = preview;
        self
    }

    pub fn control(&self) -> ControlClient<Transport> {
        ControlClient::new(self.transport()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    pub fn hibernal(&self) -> HibernalClient<Transport> {
        HibernalClient::new(self.transport()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    pub fn config(&self) -> &ClientConfig {
        &self.config
    }

    fn transport(&self) -> Transport {
        InterceptedService::new(self.channel.clone(), self.credentials.clone())
    }
}

fn read_token(path: &Path) -> Result<String> {
    let text = if path == "-" { io::read_to_string(io::stdin()) } else { fs::read_to_string(path) };
    let text = text.with_context(|| format!("cannot read the token file {}", path.display()))?;
    let token = text.trim();
    ensure!(
        !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()),
        "the token file {} must hold the token and nothing else",
        path.display()
    );
    Ok(token.to_owned())
}

#[derive(Clone)]
pub struct Credentials {
    authorization: AsciiMetadataValue,
    preview: bool,
}

impl Interceptor for Credentials {
    fn call(&mut self, request: tonic::Request<()>) -> Result<tonic::Request<()>, tonic::Status> {
        let mut request = with_preview(request, self.preview);
        request.metadata_mut().insert("authorization", self.authorization.clone());
        Ok(request)
    }
}

pub fn with_preview<T>(mut request: tonic::Request<T>, preview: bool) -> tonic::Request<T> {
    if preview {
        request.metadata_mut().insert(PREVIEW_HEADER, AsciiMetadataValue::from_static("true"));
    }
    request
}
