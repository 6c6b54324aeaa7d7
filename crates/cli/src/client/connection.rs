//! An authenticated TLS channel to the API.

use std::future::poll_fn;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hibernal_api::admit::PREVIEW_HEADER;
use hibernal_api::ate::control_client::ControlClient;
use hibernal_api::hibernal::SignInResponse;
use hibernal_api::hibernal::hibernal_client::HibernalClient;
use hibernal_api::hibernal::workspace_client::WorkspaceClient;
use http::Uri;
use http_body_util::{BodyExt, Limited};
use tonic::client::GrpcService;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};

use super::config::{ClientConfig, given};
use super::tls;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Calls have no deadline here, as an import may rightly take long; pings notice a dead server.
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// For each stream. The connection's is larger, so that one that stalls holds up no other.
const WINDOW_BYTES: u32 = 8 << 20;
const FRAME_BYTES: u32 = 1 << 20;
/// A page holds up to 1000 resources.
const MAX_REPLY_BYTES: usize = 256 << 20;
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

pub type Transport = InterceptedService<Channel, Credentials>;

#[derive(Clone)]
pub struct Connection {
    channel: Channel,
    credentials: Credentials,
    token: Option<Arc<str>>,
    config: Arc<ClientConfig>,
}

impl Connection {
    pub async fn open(config: &ClientConfig) -> Result<Self> {
        let token = given(&config.token_file).map(read_token).transpose()?;
        let token = token.or_else(|| config.cluster.token.clone());
        let (channel, server_name) = connect(config).await?;
        let config = Arc::new(ClientConfig { server_name, ..config.clone() });
        let anonymous = Self { channel, credentials: Credentials::default(), token: None, config };
        match token {
            Some(token) => anonymous.with_token(&token),
            None => Ok(anonymous),
        }
    }

    /// Another connection, with the same credentials.
    pub async fn reopen(&self) -> Result<Self> {
        Ok(Self { channel: connect(&self.config).await?.0, ..self.clone() })
    }

    pub fn with_token(mut self, token: &str) -> Result<Self> {
        let mut authorization = AsciiMetadataValue::try_from(format!("Bearer {token}"))?;
        authorization.set_sensitive(true);
        (self.credentials.authorization, self.token) = (Some(authorization), Some(token.into()));
        Ok(self)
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

    pub fn workspace(&self) -> WorkspaceClient<Transport> {
        WorkspaceClient::new(self.transport())
    }

    pub fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// Its `server_name` is the one that was verified.
    pub fn config(&self) -> &ClientConfig {
        &self.config
    }

    pub async fn gateway(&self) -> Result<Uri> {
        match self.config.gateway.as_str() {
            "" => self.gateway_of(&self.sign_in().await?),
            saved => gateway_url(saved),
        }
    }

    /// The same with its port, for sending a credential there.
    pub async fn reachable_gateway(&self) -> Result<(Uri, u16)> {
        if let Some(tunnel) = self.config.cluster.gateway {
            return Ok((format!("https://{tunnel}").parse()?, tunnel.port()));
        }
        let (url, api) = (self.gateway().await?, self.config.api.parse()?);
        let is_plain = url.scheme_str() == Some("http");
        // Only this machine's own addresses can be bound.
        ensure!(
            !is_plain || tokio::net::UdpSocket::bind((bare_host(&api), 0)).await.is_ok(),
            "the server's gateway, {url}, is on its own loopback; start it with another --gateway-addr"
        );
        let port = url.port_u16().unwrap_or(if is_plain { 80 } else { 443 });
        Ok((url, port))
    }

    pub fn gateway_of(&self, reply: &SignInResponse) -> Result<Uri> {
        let url = gateway_url(&reply.gateway)?;
        if !bare_host(&url).parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()) {
            return Ok(url);
        }
        let api: Uri = self.config.api.parse()?;
        gateway_url(&reply.gateway.replacen(
            url.host().unwrap_or_default(),
            api.host().unwrap_or_default(),
            1,
        ))
    }

    /// One of the documents that the API serves to anyone.
    pub async fn document(&self, path: &str) -> Result<Vec<u8>> {
        let mut channel = self.channel.clone();
        poll_fn(|context| channel.poll_ready(context)).await?;
        let response = channel.call(http::Request::get(path).body(tonic::body::Body::empty())?).await?;
        ensure!(response.status().is_success(), "the server answered {}", response.status());
        let body = Limited::new(response.into_body(), MAX_DOCUMENT_BYTES).collect().await;
        Ok(body.map_err(anyhow::Error::from_boxed)?.to_bytes().into())
    }

    pub fn transport(&self) -> Transport {
        InterceptedService::new(self.channel.clone(), self.credentials.clone())
    }
}

/// The channel, and the name in the server's certificate. The server shows its own certificate or the
/// operator's by the name that is asked for, and a CA file may be for either.
async fn connect(config: &ClientConfig) -> Result<(Channel, String)> {
    let api = &config.api;
    let endpoint = Endpoint::from_shared(format!("https://{api}"))
        .ok()
        .filter(|_| !api.contains('/'))
        .with_context(|| format!("{api:?} is not an API address; write it as HOST:PORT"))?
        .tcp_nodelay(true)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(4 * WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL);
    let host = bare_host(endpoint.uri());
    let names = match (config.server_name.as_str(), given(&config.ca_file)) {
        ("", None) if config.cluster.ca.is_some() => vec![tls::API_NAME],
        ("", Some(_)) => vec![tls::API_NAME, host],
        ("", None) => vec![host],
        (name, _) => vec![name],
    };
    let mut distrust = String::new();
    for name in names {
        let endpoint = tls::for_api(endpoint.clone(), config, name)?;
        let connecting =
            async { anyhow::Ok(tokio::time::timeout(CONNECT_TIMEOUT, endpoint.connect()).await??) };
        let error = match connecting.await {
            Ok(channel) => return Ok((channel, name.into())),
            Err(error) => error,
        };
        let cause = error.root_cause();
        match cause.downcast_ref().and_then(io::Error::get_ref).and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => distrust = cause.to_string(),
            _ => bail!("cannot reach the API at {api}: {cause}; check that `hibernal up` is running there"),
        }
    }
    Err(anyhow!(
        "cannot trust the server at {api}: {distrust}; check the address, and give its CA as --ca-file"
    ))
}

/// Without the brackets of an IPv6 address.
pub fn bare_host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn gateway_url(text: &str) -> Result<Uri> {
    let url = text.parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    url.with_context(|| format!("the gateway's address {text:?} is not an http: or https: URL"))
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

#[derive(Clone, Default)]
pub struct Credentials {
    authorization: Option<AsciiMetadataValue>,
    preview: bool,
}

impl Interceptor for Credentials {
    fn call(&mut self, request: tonic::Request<()>) -> Result<tonic::Request<()>, tonic::Status> {
        let mut request = with_preview(request, self.preview);
        if let Some(authorization) = &self.authorization {
            request.metadata_mut().insert("authorization", authorization.clone());
        }
        Ok(request)
    }
}

pub fn with_preview<T>(mut request: tonic::Request<T>, preview: bool) -> tonic::Request<T> {
    if preview {
        request.metadata_mut().insert(PREVIEW_HEADER, AsciiMetadataValue::from_static("true"));
    }
    request
}
