//! `proxy actor`: each local connection becomes a CONNECT tunnel through the gateway.

use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use http::{HeaderValue, Request, header::HOST};
use http_body_util::{BodyExt, Limited};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::connection::{CONNECT_TIMEOUT, bare_host};
use super::grammar::Named;
use super::listen::{self, Ports};
use super::{Connection, calls, tls};

const BUFFER_BYTES: usize = 64 << 10;
const MAX_REFUSAL_BYTES: usize = 4096;

#[derive(clap::Args)]
pub struct ProxyArgs {
    #[command(flatten)]
    actor: Named,
    /// Ports to forward; a local port of 0 picks a free one
    #[arg(value_name = "[LOCAL:]REMOTE", default_value = "8000:80")]
    ports: Vec<Ports>,
}

pub async fn serve(api: &Connection, args: ProxyArgs) -> Result<()> {
    let actor = args.actor.to_ref();
    api.actor(&actor).await?;
    let gateway = Arc::new(Gateway::new(api, calls::path(&actor)).await?);
    listen::serve(Ipv4Addr::LOCALHOST.into(), args.ports, move |client, port| {
        gateway.clone().forward(client, port)
    })
    .await
}

struct Gateway {
    host: String,
    port: u16,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    actor: String,
    token: Option<HeaderValue>,
}

impl Gateway {
    async fn new(api: &Connection, actor: String) -> Result<Self> {
        let ((url, port), config) = (api.reachable_gateway().await?, api.config());
        let host = bare_host(&url).to_owned();
        let mut tls = None;
        if url.scheme_str() == Some("https") {
            // It has the same certificate as the API: the installation's own, or the operator's.
            let name =
                if config.server_name == tls::API_NAME { tls::GATEWAY_NAME } else { &config.server_name };
            tls = Some((Arc::new(tls::for_gateway(config)?).into(), name.to_owned().try_into()?));
        } else if api.token().is_none() {
            bail!("the gateway at {url} has no TLS, so it cannot see a certificate; use --token-file");
        }
        Ok(Self { host, port, tls, actor, token: api.token().map(str::parse).transpose()? })
    }

    async fn forward(self: Arc<Self>, mut client: TcpStream, port: NonZeroU16) -> Result<()> {
        client.set_nodelay(true)?;
        let tunnel = tokio::time::timeout(CONNECT_TIMEOUT, self.open(port)).await;
        let mut tunnel = TokioIo::new(tunnel.context("the gateway did not answer")??);
        // Either side may end a connection abruptly, and the other sees that for itself.
        let _ =
            tokio::io::copy_bidirectional_with_sizes(&mut client, &mut tunnel, BUFFER_BYTES, BUFFER_BYTES)
                .await;
        Ok(())
    }

    async fn open(&self, port: NonZeroU16) -> Result<Upgraded> {
        let stream =
            TcpStream::connect((&*self.host, self.port)).await.context("cannot reach the gateway")?;
        stream.set_nodelay(true)?;
        match &self.tls {
            Some((tls, name)) => self.tunnel(tls.connect(name.clone(), stream).await?, port).await,
            None => self.tunnel(stream, port).await,
        }
    }

    async fn tunnel<S>(&self, stream: S, port: NonZeroU16) -> Result<Upgraded>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        let authority = format!("actor:{port}");
        let mut request = Request::connect(&authority)
            .header(HOST, &authority)
            .header("ate-target-actor", &self.actor)
            .body(String::new())?;
        if let Some(token) = &self.token {
            request.headers_mut().insert("hibernal-token", token.clone());
        }
        let response = sender.send_request(request).await?;
        let status = response.status();
        if !status.is_success() {
            let body = Limited::new(response.into_body(), MAX_REFUSAL_BYTES).collect().await;
            let reason = body.map(|body| body.to_bytes()).unwrap_or_default();
            bail!("the gateway answered {status}: {}", String::from_utf8_lossy(&reason).trim());
        }
        Ok(hyper::upgrade::on(response).await?)
    }
}
