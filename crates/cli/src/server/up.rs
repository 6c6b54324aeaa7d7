//! `up`: every role in one process.

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hibernal_api::client::with_bearer;
use hibernal_api::cluster::Oracle;
use hibernal_api::node::Node;
use hibernal_cluster::Doors;
use hibernal_control::{Api, Control, Endpoint, Nodes};
use hibernal_egress::Egress;
use hibernal_ingress::Gateway;
use hibernal_node::LocalNode;
use hibernal_sandbox::RuntimeSource;
use hibernal_store::Store;
use tokio_util::sync::CancellationToken;

use super::config::{
    GatewaySockets, control_config, dialable, egress_config, front_end_configs, gateway_scheme,
    ingress_config, node_config,
};
use super::credentials::Credentials;
use super::data_dir::{BACKUP_LOCK_FILE, DataDir};
use super::front_ends::{FrontEnds, channel_to};
use super::options::UpOptions;
use super::process::{self, Signals, bind, for_tokio};
use super::{asset, doctor, grpc, tls};
use crate::client::config::ClientConfig;

/// What the listeners need.
struct Serving {
    api: TcpListener,
    gateway: GatewaySockets,
    tls: Arc<rustls::ServerConfig>,
    credentials: Credentials,
}

pub fn run(options: UpOptions) -> Result<()> {
    // What can fail for a plain reason comes first, so that it leaves nothing behind.
    doctor::require_fit_host()?;
    let found = asset::search(&options.host)?;
    process::run(&options.log, async {
        let api = bind(options.control.api_addr, "--api-addr")?;
        let gateway = GatewaySockets::bind(&options.gateway)?;
        let dir = DataDir::claim(&options.host.data_dir)?;
        hibernal_sandbox::doctor::check_holds_layers(&dir.path)?;
        let runtime = found.obtain(&options.host, &asset::Listed::default(), &dir.path).await?;
        let runsc = if let RuntimeSource::Runsc(runsc) = &runtime { runsc.clone() } else { PathBuf::new() };

        let credentials = Credentials::make(&dir)?;
        let mut names = options.tls.server_names(&[api.local_addr()?, gateway.address]);
        names.extend(options.control.access.issuer.host().map(String::from));
        let own = tls::fixed(&credentials.for_server(names)?)?;
        let tls = options.tls.server_config(own, &credentials.ca_file())?;
        let storage = options.control.storage.clone().map_or_else(|| dir.default_storage(), Ok)?;
        let reached_at =
            format!("{}://{}", gateway_scheme(&options.tls, gateway.address), gateway.address).parse()?;
        let mut config = control_config(&options.control, &options.tls, &credentials, storage, reached_at)?;
        config.backup_lock = Some(dir.path.join(BACKUP_LOCK_FILE));
        config.worker_labels = options.node.worker_label.iter().cloned().collect();

        let control_ports = gateway.ports()?.into_iter().chain([api.local_addr()?.port()]).collect();
        let egress = Egress::start(egress_config(&options.node, control_ports)?)?;
        let store = Store::open(&dir.database()?).await.context("cannot open the database")?;
        dir.reserve_for_database();
        let node = node_config(&options.node, &options.requests, &dir, runtime, egress.clone());
        let node = LocalNode::start(node).await?;
        let served = async {
            let control = Control::start(config, store, Nodes::Own(node.clone())).await;
            let control = Arc::new(Api(control.context("cannot start the control plane")?));
            egress.obey(control.clone())?;
            let serving = Serving { api, gateway, tls, credentials };
            serve(&options, &dir, runsc, serving, control, node.clone()).await
        };
        let served = served.await;
        node.close().await;
        served
    })
}

async fn serve(
    options: &UpOptions,
    dir: &DataDir,
    runsc: PathBuf,
    Serving { api, gateway: sockets, tls, credentials }: Serving,
    control: Arc<Api>,
    node: Arc<LocalNode>,
) -> Result<()> {
    let mut signals = Signals::new()?;
    let (api_address, gateway_address) = (api.local_addr()?, sockets.address);
    let scheme = gateway_scheme(&options.tls, gateway_address);
    let listeners = sockets.listeners(scheme, &tls)?;
    let endpoint = Endpoint::new(Api::clone(&control)).await;
    let reached_by = (scheme, Some(gateway_address.port()));
    let (e2b, console) = front_end_configs(&options.gateway, &options.tls, reached_by, control.e2b_key());
    let channel = channel_to(endpoint.clone());
    let own = with_bearer(&channel, credentials.token.as_bytes())?;
    let front_ends = FrontEnds::new(channel, own, e2b, console);
    let config = front_ends.added_to(ingress_config(&options.requests, options.tls.domain.clone()));
    let gateway = Gateway::start(listeners, config, node.clone(), control.clone(), control.clone())?;

    let doors = Doors { users: Some(grpc::for_users(&tls, endpoint)), members: None };
    let api = doors.serve(for_tokio(api)?, CancellationToken::new());

    let client = credentials.client(api_address, format!("{scheme}://{}", dialable(gateway_address)));
    let client = ClientConfig { runsc, ..client };
    let file = dir.publish(&client)?;
    tracing::info!("the console is at {}; `hibernal console` signs you in", front_ends.console.url());
    tracing::info!(
        "ready: API on {}, gateway on {}, settings in {}",
        client.api,
        client.gateway,
        file.display()
    );

    tokio::select! {
        () = api => {}
        () = signals.stop() => {}
    }
    tracing::info!("stopping: suspending every running actor");
    dir.withdraw();
    front_ends.console.stop();
    gateway.shutdown(options.requests.drain_timeout).await;
    control.0.shutdown().await;
    let left = node.instances().await?.len();
    ensure!(
        left == 0,
        "{left} actors could not be suspended and are still running; the next `up` adopts them"
    );
    Ok(())
}
