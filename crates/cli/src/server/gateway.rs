//! `gateway`: the way in to a cluster's actors. It keeps nothing but its certificate.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use hibernal_api::client::Channel;
use hibernal_cluster::Role;
use hibernal_cluster::edge::{Edge, Settings};
use hibernal_e2b::E2b;
use hibernal_ingress::Gateway;
use tonic::Code;

use super::config::{GatewaySockets, front_end_configs, gateway_scheme, ingress_config};
use super::data_dir::DataDir;
use super::front_ends::FrontEnds;
use super::member::MemberOptions;
use super::options::{GatewayOptions, LogOptions, RequestOptions, address};
use super::process::{self, Signals, bind};
use super::security::TlsOptions;
use super::{relay, scrape, tls};

const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// Where its key and certificate are kept
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    #[command(flatten)]
    member: MemberOptions,
    #[command(flatten)]
    gateway: GatewayOptions,
    /// Serve /metrics here, with TLS, to a global viewer's token
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    metrics_addr: Option<SocketAddr>,
    #[command(flatten)]
    requests: RequestOptions,
    #[command(flatten)]
    tls: TlsOptions,
    #[command(flatten)]
    log: LogOptions,
}

pub fn run(options: Options) -> Result<()> {
    process::run(&options.log, serve(&options))
}

async fn serve(options: &Options) -> Result<()> {
    let health = options.member.health()?;
    let sockets = GatewaySockets::bind(&options.gateway)?;
    let metrics = options.metrics_addr.map(|address| bind(address, "--metrics-addr")).transpose()?;
    let dir = DataDir::claim(&options.data_dir)?;
    let (address, scheme) = (sockets.address, gateway_scheme(&options.tls, sockets.address));

    let mut names = options.tls.server_names(&[address]);
    // With it, a gateway could pass for the API.
    names.retain(|name| name != tls::API_NAME);
    let mut signals = Signals::new()?;
    let joining = async {
        let (identity, link) = options.member.join(Role::Gateway, &dir, names).await?;
        let edge = Edge::start(link.clone());
        anyhow::Ok((settings(&edge).await?, identity, link, edge))
    };
    let (Settings { e2b_key, url }, identity, link, edge) = tokio::select! {
        joined = joining => joined?,
        () = signals.stop() => return Ok(()),
    };

    let tls = options.tls.server_config(identity.resolver(), &options.member.ca_file)?;
    // A load balancer may have another port, and may add TLS.
    let reached_by = url.map_or((scheme, Some(address.port())), |url| {
        (if url.scheme_str() == Some("http") { "http" } else { "https" }, url.port_u16())
    });
    let (e2b, console) = front_end_configs(&options.gateway, &options.tls, reached_by, e2b_key);
    let front_ends =
        FrontEnds::new(Channel::new(link.for_users()), Channel::new(link.another()), e2b, console);
    tokio::spawn(follow_key(edge.clone(), front_ends.e2b.clone()));
    let config = front_ends.added_to(ingress_config(&options.requests, options.tls.domain.clone()));
    if let Some(socket) = metrics {
        scrape::serve(socket, &identity, edge.clone())?;
    }
    let (listeners, toward) = (sockets.listeners(scheme, &tls)?, relay::toward_nodes(&identity));
    let gateway = Gateway::start_in_cluster(listeners, config, edge.clone(), edge, toward)?;
    health.set_ready(true);
    tracing::info!("ready: {} on {scheme}://{address}", identity.peer());

    signals.stop().await;
    tracing::info!("stopping: finishing open requests");
    health.set_ready(false);
    front_ends.console.stop();
    gateway.shutdown(options.requests.drain_timeout).await;
    Ok(())
}

/// The key comes from the installation's token, which a replica reads at its start.
async fn follow_key(edge: Arc<Edge>, e2b: Arc<E2b>) {
    let mut seen = 0;
    loop {
        seen = edge.reconnections().ended(seen).await;
        match settings(&edge).await {
            Ok(settings) => e2b.set_key(settings.e2b_key),
            Err(error) => tracing::warn!("{error}"),
        }
    }
}

/// A gateway that has just started remembers nothing, so it is of no use until the control plane answers.
async fn settings(edge: &Edge) -> Result<Settings> {
    let mut is_told = false;
    loop {
        match edge.gateway_settings().await {
            Err(status) if status.code() == Code::Unavailable => {
                if !std::mem::replace(&mut is_told, true) {
                    tracing::warn!("waiting for the control plane: {}", status.message());
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            Err(status) => bail!("the control plane refuses this gateway: {}", status.message()),
            Ok(settings) => return Ok(settings),
        }
    }
}
