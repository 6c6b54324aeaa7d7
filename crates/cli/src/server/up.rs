//! `up`: every role in one process.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hibernal_api::node::Node;
use hibernal_control::{Api, Control, Endpoint};
use hibernal_egress::Egress;
use hibernal_ingress::{Gateway, Listener};
use hibernal_node::LocalNode;
use hibernal_store::Store;
use tokio::signal::unix::{SignalKind, signal};

use super::config::{Serving, Setup, dialable, egress_config, gateway_scheme, node_config};
use super::credentials::{CA_FILE, TOKEN_FILE};
use super::data_dir::{DataDir, Readers};
use super::front_ends::FrontEnds;
use super::options::UpOptions;
use super::runsc::{self, Search};
use super::{doctor, grpc};
use crate::client::config::{ClientConfig, FILE_NAME};

const HEAP_PERIOD: Duration = Duration::from_secs(10);

pub struct Sockets {
    pub api: TcpListener,
    pub gateway: TcpListener,
    pub connect: Option<TcpListener>,
}

pub fn run(options: UpOptions) -> Result<()> {
    hibernal_kernel::heap::keep_little();
    // What can fail for a plain reason comes first, so that it leaves nothing behind.
    doctor::require_fit_host()?;
    let found = runsc::search(&options.host)?;
    let runtime = tokio::runtime::Runtime::new()?;
    let exporter =
        runtime.block_on(async { hibernal_telemetry::start(options.log_format, options.log_level) })?;
    let sockets = Sockets {
        api: bind(options.api_addr, "--api-addr")?,
        gateway: bind(options.gateway_addr, "--gateway-addr")?,
        connect: options.connect_addr.map(|address| bind(address, "--connect-addr")).transpose()?,
    };
    // `runsc` makes mount points under it, which every user in a sandbox must be able to enter.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let dir = DataDir::claim(&options.host.data_dir)?;
    hibernal_sandbox::doctor::check_holds_layers(&dir.path)?;

    let result = runtime.block_on(async {
        let runsc = match found {
            Search::Found(runsc) => runsc,
            Search::NoneFit(_) => runsc::download(&dir.path).await?,
        };
        let setup = Setup::load(&options, &sockets, &dir)?;
        let egress = Egress::start(egress_config(&options, &sockets)?)?;
        let store = Store::open(&dir.database()?).await.context("cannot open the database")?;
        let node = LocalNode::start(node_config(&options, &dir, runsc.clone(), egress.clone())).await?;
        let served = async {
            let control = Control::start(setup.control, store, node.clone()).await;
            let api = Arc::new(Api(control.context("cannot start the control plane")?));
            egress.obey(api.clone())?;
            serve(&options, sockets, &dir, runsc, setup.serving, api, node.clone()).await
        };
        let served = served.await;
        node.close().await;
        served
    });
    drop(exporter);
    // An import may still be waiting for its client.
    runtime.shutdown_background();
    result
}

async fn serve(
    options: &UpOptions,
    sockets: Sockets,
    dir: &DataDir,
    runsc: PathBuf,
    Serving { tls, e2b, console }: Serving,
    control: Arc<Api>,
    node: Arc<LocalNode>,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (api_address, gateway_address) = (sockets.api.local_addr()?, sockets.gateway.local_addr()?);
    let scheme = gateway_scheme(options, gateway_address);
    let gateway_tls = (scheme == "https").then(|| tls.clone());
    let mut listeners = vec![Listener { socket: sockets.gateway, tls: gateway_tls, connect_only: false }];
    if let Some(socket) = sockets.connect {
        tracing::info!("CONNECT is served on {}", socket.local_addr()?);
        listeners.push(Listener { socket, tls: Some(tls.clone()), connect_only: true });
    }
    let endpoint = Endpoint::new(Api::clone(&control)).await;
    let front_ends = FrontEnds::new(endpoint.clone(), e2b, console)?;
    let config = hibernal_ingress::Config {
        park_budget: options.parked_request_budget,
        park_max: options.parked_request_max,
        domain: options.security.domain.clone(),
        front_end: Some(front_ends.clone()),
        events: Some(front_ends.clone()),
        ..Default::default()
    };
    let gateway = Gateway::start(listeners, config, node.clone(), control.clone(), control.clone())?;

    sockets.api.set_nonblocking(true)?;
    let api = grpc::serve(tokio::net::TcpListener::from_std(sockets.api)?, &tls, endpoint);

    let client = ClientConfig {
        api: dialable(api_address).to_string(),
        gateway: format!("{scheme}://{}", dialable(gateway_address)),
        ca_file: dir.path.join(CA_FILE),
        token_file: dir.path.join(TOKEN_FILE),
        runsc,
        ..Default::default()
    };
    let file = dir.write(FILE_NAME, &(serde_json::to_string_pretty(&client)? + "\n"), Readers::Operator)?;
    tracing::info!("the console is at {}; `hibernal console` signs you in", front_ends.console.url());
    tracing::info!(
        "ready: API on {}, gateway on {}, settings in {}",
        client.api,
        client.gateway,
        file.display()
    );

    tokio::select! {
        never = api => match never {},
        never = keep_heap_small() => match never {},
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping: suspending every running actor");
    dir.withdraw();
    front_ends.console.stop();
    gateway.shutdown(options.drain_timeout).await;
    control.0.shutdown().await;
    let left = node.instances().len();
    ensure!(
        left == 0,
        "{left} actors could not be suspended and are still running; the next `up` adopts them"
    );
    Ok(())
}

async fn keep_heap_small() -> Infallible {
    loop {
        tokio::time::sleep(HEAP_PERIOD).await;
        hibernal_sandbox::blocking(hibernal_kernel::heap::release_unused).await;
    }
}

fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("{address} is already in use; stop what listens there, or choose another {flag}")
        }
        _ => anyhow!("cannot listen on {address}: {error}; choose another {flag}"),
    })
}
