//! `router`: the way in to Agent Sandbox's Pods.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hibernal_ingress::{Config, Gateway, Listener, OpenTo};
use hibernal_operator::{Operator, RouteKeeper, SandboxWarden};

use super::health::Health;
use super::options::{LogOptions, address};
use super::process::{self, Signals, bind};
use super::tls;

const MOST_WAITING: usize = 10_000;

#[derive(clap::Args)]
pub struct Options {
    /// Where to serve HTTP and gRPC in the clear
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8080", value_parser = address)]
    addr: SocketAddr,
    /// Where to serve the same with TLS
    #[arg(long, value_name = "HOST:PORT", value_parser = address, requires_all = ["tls_cert", "tls_key"])]
    tls_addr: Option<SocketAddr>,
    /// The certificate and its chain; it is read again when it changes
    #[arg(long, value_name = "PEM", requires = "tls_addr")]
    tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "PEM", requires = "tls_addr")]
    tls_key: Option<PathBuf>,
    /// Who may reach every Sandbox in the cluster with no token
    #[arg(long, value_name = "WHO", value_enum, default_value = "nobody")]
    open_to: Callers,
    /// How long a request waits for a Sandbox's Pod to be ready
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    wake_timeout: Duration,
    /// How long a shutdown waits for open requests
    #[arg(long, value_name = "DURATION", default_value = "100s", value_parser = humantime::parse_duration)]
    drain_timeout: Duration,
    /// Serve /healthz and /readyz here, in plain HTTP
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    health_addr: Option<SocketAddr>,
    #[command(flatten)]
    log: LogOptions,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Callers {
    Nobody,
    /// Whatever comes from loopback, as `kubectl port-forward` and some sidecars do
    PortForward,
    Everyone,
}

pub fn run(options: Options) -> Result<()> {
    process::run(&options.log, serve(&options))
}

async fn serve(options: &Options) -> Result<()> {
    let (mut signals, health) = (Signals::new()?, Health::serve(options.health_addr)?);
    let (socket, operator) = (bind(options.addr, "--addr")?, Operator::connect(String::new()).await?);
    let address = socket.local_addr()?;
    let mut listeners = vec![Listener { socket, tls: None, connect_only: false }];
    if let Some((address, files)) =
        options.tls_addr.zip(options.tls_cert.clone().zip(options.tls_key.clone()))
    {
        let (socket, tls) = (bind(address, "--tls-addr")?, Some(tls::from_files(files.into())?));
        listeners.push(Listener { socket, tls, connect_only: false });
    }
    let open_to = match options.open_to {
        Callers::Nobody => OpenTo::Nobody,
        Callers::PortForward => OpenTo::Loopback,
        Callers::Everyone => OpenTo::Everyone,
    };
    let warden = Arc::new(SandboxWarden::new(&operator));
    let (keeper, routes) = RouteKeeper::new(operator, options.wake_timeout);
    // The keeper's own refusal names the cause, so it must come first.
    let wake_timeout = options.wake_timeout.saturating_add(Duration::from_secs(1));
    let config = Config { wake_timeout, park_max: MOST_WAITING, ..Default::default() };
    let gateway = Gateway::start_router(listeners, config, open_to, routes, warden)?;

    let ready = || {
        health.set_ready(true);
        tracing::info!("ready: routing on http://{address}");
    };
    let until_stopped = async {
        signals.stop().await;
        tracing::info!("stopping: finishing open requests");
        health.set_ready(false);
        gateway.shutdown(options.drain_timeout).await;
    };
    tokio::select! {
        never = keeper.run(ready) => match never {},
        () = until_stopped => Ok(()),
    }
}
