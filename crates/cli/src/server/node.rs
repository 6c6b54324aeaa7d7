//! `node`: a worker of a cluster.

use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_api::ate;
use hibernal_api::cluster::Registration;
use hibernal_api::lease::Lease;
use hibernal_api::node::{Description, Node, OwnNode};
use hibernal_api::quantity::parse_millicores;
use hibernal_cluster::edge::Edge;
use hibernal_cluster::registry_client::Worker;
use hibernal_cluster::{Role, node_server};
use hibernal_egress::Egress;
use hibernal_node::LocalNode;
use tokio::net::lookup_host;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::asset;
use super::config::{egress_config, node_config};
use super::data_dir::DataDir;
use super::health::Health;
use super::member::MemberOptions;
use super::options::{HostOptions, LogOptions, NodeOptions, RequestOptions, address, bytes};
use super::process::{self, Signals, bind, for_tokio};
use super::relay::Relay;
use super::{container, doctor, scrape};

const LOOK_UP_PERIOD: Duration = Duration::from_secs(10);
const LAST_CALLS: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    member: MemberOptions,
    #[command(flatten)]
    host: HostOptions,
    /// Where the control plane calls it, with mutual TLS
    #[arg(long, value_name = "HOST:PORT", default_value = "0.0.0.0:8444", value_parser = address)]
    node_addr: SocketAddr,
    /// Where gateways and other nodes send it requests, with mutual TLS
    #[arg(long, value_name = "HOST:PORT", default_value = "0.0.0.0:8445", value_parser = address)]
    relay_addr: SocketAddr,
    /// Serve /metrics here, with TLS, to viewers
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    metrics_addr: Option<SocketAddr>,
    /// The address at which the others reach it [default: the one from which it reaches the control plane]
    #[arg(long, value_name = "IP")]
    advertise: Option<IpAddr>,
    /// The cores that it offers, such as 4 or 1500m [default: the machine's]
    #[arg(long, value_name = "QUANTITY", value_parser = millicores)]
    cpu: Option<i64>,
    /// The memory that it offers, which other flags then take for the machine's [default: the machine's]
    #[arg(long, value_name = "QUANTITY", value_parser = memory)]
    memory: Option<u64>,
    /// Its share of the disk, from which its caches' default sizes come [default: all of it]
    #[arg(long, value_name = "QUANTITY", value_parser = super::options::bytes)]
    disk: Option<u64>,
    #[command(flatten)]
    assets: asset::Listed,
    /// Keep sandboxes inside this privileged container's own cgroup, so that they end with it
    #[arg(long)]
    in_container: bool,
    #[command(flatten)]
    pod: PodOptions,
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    requests: RequestOptions,
    #[command(flatten)]
    log: LogOptions,
}

#[derive(clap::Args)]
struct PodOptions {
    /// On Kubernetes, its Pod's namespace
    #[arg(long, value_name = "NAME")]
    worker_namespace: Option<String>,
    /// On Kubernetes, its WorkerPool
    #[arg(long, value_name = "NAME")]
    worker_pool: Option<String>,
    /// On Kubernetes, its Pod
    #[arg(long, value_name = "NAME")]
    worker_pod: Option<String>,
    /// On Kubernetes, its Pod's uid
    #[arg(long, value_name = "UID")]
    worker_pod_uid: Option<String>,
    /// On Kubernetes, the Node that its Pod is on
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
}

struct Sockets {
    calls: TcpListener,
    relay: TcpListener,
    metrics: Option<TcpListener>,
}

struct Parts {
    dir: DataDir,
    health: Health,
    lease: Arc<Lease>,
    egress: Arc<Egress>,
    node: Arc<LocalNode>,
}

pub fn run(options: Options) -> Result<()> {
    if options.in_container {
        container::confine()?;
    }
    doctor::require_fit_host()?;
    let found = asset::search(&options.host)?;
    process::run(&options.log, async {
        let health = options.member.health()?;
        let sockets = Sockets {
            calls: bind(options.node_addr, "--node-addr")?,
            relay: bind(options.relay_addr, "--relay-addr")?,
            metrics: options.metrics_addr.map(|address| bind(address, "--metrics-addr")).transpose()?,
        };
        let dir = DataDir::claim(&options.host.data_dir)?;
        hibernal_sandbox::doctor::check_holds_layers(&dir.path)?;
        let runtime = found.obtain(&options.host, &options.assets, &dir.path).await?;

        let listeners = [&sockets.calls, &sockets.relay].into_iter().chain(&sockets.metrics);
        let mut ports = listeners.map(|it| Ok(it.local_addr()?.port())).collect::<Result<Vec<_>>>()?;
        ports.extend(options.member.health_addr.map(|address| address.port()));
        let egress = Egress::start(egress_config(&options.node, ports)?)?;
        let lease = Lease::new(hibernal_kernel::clock::since_boot);
        let config = hibernal_node::Config {
            lease: Some(lease.clone()),
            memory: options.memory,
            disk: options.disk,
            has_neighbours: options.in_container && options.node.volume_dir.is_some(),
            ..node_config(&options.node, &options.requests, &dir, runtime, egress.clone())
        };
        let (mut signals, leaving) = (Signals::new()?, CancellationToken::new());
        let parts = Parts { dir, health, lease, egress, node: LocalNode::start(config).await? };

        let second_signal = async {
            signals.stop().await;
            // One that has not registered has nobody to hand its actors to.
            if parts.lease.term() > 0 {
                leaving.cancel();
                signals.stop().await;
            }
        };
        let served = tokio::select! {
            served = serve(&options, sockets, &parts, &leaving) => served,
            () = second_signal => Ok(()),
        };
        parts.node.close().await;
        served?;
        let left = parts.node.instances().await?.len();
        ensure!(left == 0, "{left} actors are still running; the next start adopts them");
        Ok(())
    })
}

async fn serve(
    options: &Options,
    sockets: Sockets,
    parts: &Parts,
    leaving: &CancellationToken,
) -> Result<()> {
    let Parts { dir, health, lease, egress, node } = parts;
    let (identity, control) = options.member.join(Role::Node, dir, Vec::new()).await?;
    let replicas = loop {
        match look_up(&options.member.control).await {
            none if none.is_empty() => tracing::warn!("no --control has an address yet"),
            found => break found,
        }
        sleep(LOOK_UP_PERIOD / 5).await;
    };
    let (calls, relay) = (sockets.calls.local_addr()?, sockets.relay.local_addr()?);
    let (calls, relay) = (options.advertised(calls, &replicas)?, options.advertised(relay, &replicas)?);
    egress.shun(replicas);
    let _shunning = spawn(keep_shunning(options.member.control.clone(), egress.clone()));
    let registration = options.registration(&identity.peer().name, node.describe(), calls, relay);

    // A connection of its own, so that nothing that actors cause holds up a renewal.
    let registry = control.another();
    let edge = Edge::start(control);
    egress.obey(edge.clone())?;
    if let Some(socket) = sockets.metrics {
        scrape::serve(socket, &identity, edge.clone())?;
    }
    let relaying = Relay::start(sockets.relay, &identity, edge, node.clone(), &options.requests)?;
    node.await_storage();
    let (listener, stop) = (for_tokio(sockets.calls)?, CancellationToken::new());
    let answering = spawn(node_server::serve(
        listener,
        &identity,
        node.clone(),
        lease.clone(),
        leaving.clone(),
        stop.clone(),
    ));
    let stored = node.clone();
    let worker =
        Worker::new(registry, registration, node.clone(), move |terms| stored.use_storage(&terms.storage));
    let staying = spawn(worker.clone().stay(lease.clone()));

    if leaving.run_until_cancelled(lease.held()).await.is_some() {
        health.set_ready(true);
        tracing::info!(
            "ready: worker {} takes calls on {calls} and requests on {relay}",
            identity.peer().name
        );
    }
    leaving.cancelled().await;
    tracing::info!("stopping: moving every actor away; another signal exits at once");
    health.set_ready(false);
    worker.leave().await;
    drop(staying);
    relaying.shutdown().await;
    stop.cancel();
    let _ = timeout(LAST_CALLS, answering).await;
    Ok(())
}

impl Options {
    fn advertised(&self, bound: SocketAddr, replicas: &[SocketAddr]) -> Result<SocketAddr> {
        // Connecting a datagram socket sends nothing.
        let toward = |replica: &SocketAddr| {
            let probe = UdpSocket::bind((bound.ip(), 0)).ok()?;
            probe.connect(replica).and_then(|()| probe.local_addr()).ok().map(|it| it.ip().to_canonical())
        };
        let given = self.advertise.into_iter().chain([bound.ip()]).find(|ip| !ip.is_unspecified());
        let ip = given.or_else(|| replicas.iter().find_map(toward));
        Ok((ip.context("no route leads to the control plane; give --advertise")?, bound.port()).into())
    }

    fn registration(
        &self,
        name: &str,
        own: Description,
        calls: SocketAddr,
        relay: SocketAddr,
    ) -> Registration {
        let (pod, given) = (&self.pod, |flag: &Option<String>| flag.clone().unwrap_or_default());
        let capacity = ate::WorkerResources {
            cpu_millicores: self.cpu.unwrap_or(own.capacity.cpu_millicores),
            memory_bytes: self.memory.map_or(own.capacity.memory_bytes, u64::cast_signed),
            ..own.capacity
        };
        let worker = ate::Worker {
            metadata: Some(ate::ResourceMetadata { name: name.into(), ..Default::default() }),
            worker_namespace: given(&pod.worker_namespace),
            worker_pool: given(&pod.worker_pool),
            worker_pod: given(&pod.worker_pod),
            worker_pod_uid: given(&pod.worker_pod_uid),
            node_name: pod.node_name.clone().unwrap_or(own.name),
            labels: self.node.worker_label.iter().cloned().collect(),
            status: Some(ate::WorkerStatus {
                capacity: Some(capacity),
                sandbox_classes: vec![own.sandbox_class],
                ips: vec![calls.ip().to_string()],
                ..Default::default()
            }),
            ..Default::default()
        };
        Registration { worker, address: calls.to_string(), relay: relay.to_string(), nonce: 0 }
    }
}

async fn look_up(names: &[String]) -> Vec<SocketAddr> {
    let found = futures::future::join_all(names.iter().map(|name| lookup_host(name.as_str()))).await;
    found.into_iter().flatten().flatten().collect()
}

async fn keep_shunning(control: Vec<String>, egress: Arc<Egress>) {
    loop {
        sleep(LOOK_UP_PERIOD).await;
        let replicas = look_up(&control).await;
        if !replicas.is_empty() {
            egress.shun(replicas);
        }
    }
}

fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(work))
}

fn millicores(text: &str) -> Result<i64> {
    Some(parse_millicores(text)?).filter(|it| *it > 0).context("give more than 0, such as 4 or 1500m")
}

fn memory(text: &str) -> Result<u64> {
    Some(bytes(text)?).filter(|it| *it > 0).context("give more than 0, such as 16Gi")
}
