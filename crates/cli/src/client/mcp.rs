//! `mcp`: its flags, its listener, and its way to the API.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use futures::future::BoxFuture;
use hibernal_api::client::Channel;
use hibernal_api::names::Label;
use hibernal_mcp::Settings;
use hibernal_mcp::http::{Listener, PATH};
use http::Uri;
use http::uri::Authority;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;
use tokio_rustls::TlsAcceptor;
use tonic::{Code, Status};
use tower::{BoxError, ServiceExt};

use super::config::ClientConfig;
use super::output::{emit, explain};
use super::run::AllowArgs;
use super::{Connection, Options};

#[derive(clap::Args)]
pub struct McpArgs {
    /// The atespace of names that come without one [default: the caller's own or only one, or else `default`]
    #[arg(short, long)]
    atespace: Option<Label>,
    /// Serve streamable HTTP here, to callers who each bring a token [default: standard input and output]
    #[arg(long, value_name = "IP:PORT")]
    http: Option<SocketAddr>,
    /// A PEM certificate chain for --http, which needs one beyond loopback
    #[arg(long, value_name = "PATH", requires_all = ["http", "tls_key"])]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, value_name = "PATH", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// A name by which clients reach --http, besides its address and localhost
    #[arg(long, value_name = "HOST[:PORT]", requires = "http")]
    allow_host: Vec<Authority>,
    /// A web page that may call --http, as in https://app.example.com [default: none]
    #[arg(long, value_name = "ORIGIN", requires = "http", value_parser = origin)]
    allow_origin: Vec<String>,
}

pub async fn serve(options: &Options, args: McpArgs) -> Result<()> {
    let settings = Settings {
        atespace: args.atespace.clone(),
        egress_rules: |hosts| {
            AllowArgs::parse(hosts).and_then(|it| it.rules()).map_err(|error| explain(&error))
        },
    };
    let stop = termination()?;
    let Some(address) = args.http else {
        options.reserve_stdin()?;
        let options = options.clone();
        let channel = on_demand(move || {
            let options = options.clone();
            async move { options.config().await }.boxed()
        });
        return hibernal_mcp::serve_stdio(channel, settings, stop).await.context("cannot serve MCP");
    };
    let config = options.anonymous().await?;
    let listener = listen(address, args).await?;
    let channel = on_demand(move || std::future::ready(Ok(config.clone())).boxed());
    hibernal_mcp::http::serve(listener, channel, settings, stop).await;
    Ok(())
}

async fn listen(address: SocketAddr, args: McpArgs) -> Result<Listener> {
    let files = args.tls_cert.as_deref().zip(args.tls_key.as_deref());
    let tls = files.map(acceptor).transpose().context("cannot use --tls-cert and --tls-key")?;
    ensure!(
        tls.is_some() || address.ip().is_loopback(),
        "tokens would cross the network in the clear; give --tls-cert and --tls-key, or listen on 127.0.0.1"
    );
    ensure!(
        !address.ip().is_unspecified() || !args.allow_host.is_empty(),
        "say with --allow-host by which name or address clients will reach it"
    );
    let socket = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    let address = socket.local_addr()?;
    let own = (!address.ip().is_unspecified()).then(|| address.ip().to_string());
    let hosts = args.allow_host.iter().map(Authority::to_string).chain(own).collect();
    emit(format!("{}://{address}{PATH}\n", if tls.is_some() { "https" } else { "http" }))?;
    Ok(Listener { socket, tls, hosts, origins: args.allow_origin })
}

fn acceptor((chain, key): (&Path, &Path)) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(chain)?.collect::<Result<_, _>>()?;
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?;
    Ok(Arc::new(config).into())
}

/// Connects at the first call that finds the server up. A client starts its MCP servers once, maybe earlier.
fn on_demand(
    config: impl Fn() -> BoxFuture<'static, Result<ClientConfig>> + Send + Sync + 'static,
) -> Channel {
    let shared = Arc::new((config, Mutex::new(None)));
    Channel::new(tower::service_fn(move |request| {
        let shared = shared.clone();
        let call: BoxFuture<'static, Result<_, BoxError>> = Box::pin(async move {
            let (config, connection) = &*shared;
            let open = async {
                let mut kept = connection.lock().await;
                anyhow::Ok(match &mut *kept {
                    Some(api) => Connection::clone(api),
                    none => none.insert(Connection::open(&config().await?).await?).clone(),
                })
            };
            let api = open.await.map_err(|error| Status::unavailable(explain(&error)))?;
            let response = api.transport().oneshot(request).await?;
            let status = Status::from_header_map(response.headers());
            if api.token().is_some() && status.is_some_and(|it| it.code() == Code::Unauthenticated) {
                // The next call finds the token of a new sign-in.
                connection.lock().await.take();
            }
            Ok(response.map(tonic::body::Body::new))
        });
        call
    }))
}

/// Caught, so that the commands of calls that are under way are stopped.
fn termination() -> Result<BoxFuture<'static, ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(Box::pin(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }))
}

/// As a browser writes it.
fn origin(text: &str) -> Result<String> {
    let url = text.parse::<Uri>().ok().filter(|url| url.path() == "/" && !text.contains(['*', '?', '@']));
    let parts = url.as_ref().and_then(|url| url.scheme_str().zip(url.authority()));
    let (scheme, authority) = parts.context("write it as SCHEME://HOST[:PORT]")?;
    let is_implied = matches!((scheme, authority.port_u16()), ("http", Some(80)) | ("https", Some(443)));
    Ok(format!("{scheme}://{}", if is_implied { authority.host() } else { authority.as_str() }))
}
