//! `control`: one replica of a cluster's control plane.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use hibernal_api::cluster::{NodeDialer, TokenReviewer};
use hibernal_cluster::{Account, Admission, Doors, Role, edge, node_client, registry};
use hibernal_control::{Api, Control, Endpoint, KeyFile, LONGEST_CERTIFICATE, Nodes, ServiceAccounts};
use hibernal_operator::Lookups;
use hibernal_store::{Error, Store};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use super::config::control_config;
use super::credentials::Credentials;
use super::data_dir::DataDir;
use super::health::Health;
use super::member::host_name;
use super::options::{ControlOptions, LogOptions, address};
use super::process::{self, Signals, bind, for_tokio};
use super::security::TlsOptions;
use super::{grpc, tls};

/// Clients read the unspecified address as the API's host.
const DEFAULT_GATEWAY: &str = "https://0.0.0.0:8080";
const DATABASE_PATIENCE: Duration = Duration::from_secs(60);
const DATABASE_PAUSE: Duration = Duration::from_millis(500);
/// For the calls that were sent before their clients saw GOAWAY.
const LAST_CALLS: Duration = Duration::from_millis(300);
const LAST_REPLIES: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(
    mut_arg("api_addr", |flag| flag.default_value("0.0.0.0:8443")),
    mut_arg("storage", |flag| flag.required(true).help("Where snapshots go: a URL that every node can reach")),
    mut_arg("key_file", |flag| flag.help("The master keys [default: snapshot.keys in --credentials-dir]"))
)]
pub struct ReplicaOptions {
    /// PostgreSQL, as postgres://USER@HOST/NAME; with a password, use the variable
    #[arg(long, value_name = "URL", env = "HIBERNAL_DATABASE_URL", hide_env_values = true)]
    database: String,
    /// What `hibernal init` made, the same for every replica; it may be read-only
    #[arg(long, value_name = "DIR")]
    credentials_dir: PathBuf,
    /// Where users reach the gateways [default: port 8080 of the API's host]
    #[arg(long, value_name = "URL", value_parser = gateway_url)]
    gateway_url: Option<http::Uri>,
    /// How long a node may be silent before its actors are fenced and fail over
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = lease)]
    lease: Duration,
    /// How long members' certificates last; they are renewed at half of it
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = certificate_lifetime)]
    certificate_lifetime: Duration,
    /// Write client.json here, for clients on this machine
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Use the in-cluster or $KUBECONFIG API server, for service accounts, Secrets and volumes
    #[arg(long)]
    kubernetes: bool,
    /// A service account whose Pods may join as nodes; the namespace may be *
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',', requires = "kubernetes")]
    node_account: Vec<Account>,
    /// The same, for gateways
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',', requires = "kubernetes")]
    gateway_account: Vec<Account>,
    /// Serve /healthz and /readyz here, in plain HTTP
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    health_addr: Option<std::net::SocketAddr>,
    #[command(flatten)]
    control: ControlOptions,
    #[command(flatten)]
    tls: TlsOptions,
    #[command(flatten)]
    log: LogOptions,
}

/// A replica that is ready to be served.
struct Started {
    api: Api,
    endpoint: Endpoint,
    doors: Doors,
    stop: CancellationToken,
}

pub fn run(options: ReplicaOptions) -> Result<()> {
    run_with(options, None, |_| ())
}

/// The benchmark has nodes of its own, which join once it has `started`.
pub fn run_with(
    options: ReplicaOptions,
    dialer: Option<Arc<dyn NodeDialer>>,
    started: impl FnOnce(&Api),
) -> Result<()> {
    process::run(&options.log, async {
        let (mut signals, health) = (Signals::new()?, Health::serve(options.health_addr)?);
        let credentials = Credentials::read(&options.credentials_dir)?;
        let socket = bind(options.control.api_addr, "--api-addr")?;
        let address = socket.local_addr()?;
        let dir = options.data_dir.as_deref().map(DataDir::claim).transpose()?;
        let Started { api, endpoint, doors, stop } = tokio::select! {
            started = start(&options, &credentials, address, dialer) => started?,
            () = signals.stop() => return Ok(()),
        };
        started(&api);
        let mut serving = tokio::spawn(doors.serve(for_tokio(socket)?, stop.clone()));
        if let Some(dir) = &dir {
            let gateway =
                options.gateway_url.as_ref().map(|url| url.to_string().trim_end_matches('/').into());
            dir.publish(&credentials.client(address, gateway.unwrap_or_default()))?;
        }
        health.set_ready(true);
        tracing::info!("ready: API on {address}");

        signals.stop().await;
        tracing::info!("stopping: finishing the operations under way");
        health.set_ready(false);
        dir.iter().for_each(DataDir::withdraw);
        endpoint.report_stopping().await;
        stop.cancel();
        let is_idle = timeout(LAST_CALLS, &mut serving).await.is_ok();
        api.0.shutdown().await;
        if !is_idle {
            let _ = timeout(LAST_REPLIES, serving).await;
        }
        Ok(())
    })
}

async fn start(
    options: &ReplicaOptions,
    credentials: &Credentials,
    address: SocketAddr,
    dialer: Option<Arc<dyn NodeDialer>>,
) -> Result<Started> {
    let mut names = options.tls.server_names(&[address]);
    names.extend(options.control.access.issuer.host().map(String::from));
    let tls =
        options.tls.server_config(tls::fixed(&credentials.for_server(names)?)?, &credentials.ca_file())?;
    let gateway = options.gateway_url.clone().unwrap_or_else(|| http::Uri::from_static(DEFAULT_GATEWAY));
    let storage = options.control.storage.clone().context("--storage is required")?;
    let mut config = control_config(&options.control, &options.tls, credentials, storage, gateway)?;
    let kubernetes = match options.kubernetes {
        true => Some(Lookups::connect().await.context("cannot use --kubernetes")?),
        false => None,
    };
    if let Some(lookups) = kubernetes.clone().map(Arc::new) {
        let reviewer = lookups.clone();
        let review = Box::new(move |token| Lookups::clone(&reviewer).caller(token).boxed());
        config.access.service_accounts = Some(ServiceAccounts::new(review));
        config.providers.kubernetes = Some(lookups.clone());
        config.volumes.catalog.get_or_insert(lookups);
    }

    let store = connect(options.database.trim()).await?;
    KeyFile::admit_replica(&config.key_file, credentials.authority.public_keys(), &store).await?;
    let identity = credentials.authority.certify_replica(host_name(), options.certificate_lifetime)?;
    let dialer = dialer.unwrap_or_else(|| node_client::Dialer::new(identity.clone()));
    let control = Control::start(config, store, Nodes::Cluster { dialer, lease: options.lease }).await;
    let api = Arc::new(Api(control.context("cannot start the control plane")?));

    let endpoint = Endpoint::new(Api::clone(&api)).await;
    let nodes = options.node_account.iter().map(|account| (Role::Node, account.clone()));
    let gateways = options.gateway_account.iter().map(|account| (Role::Gateway, account.clone()));
    let gateway_host =
        options.gateway_url.as_ref().and_then(http::Uri::host).map(|host| host.trim_matches(['[', ']']));
    let admission = Admission {
        authority: credentials.authority.clone(),
        roll: api.clone(),
        lifetime: options.certificate_lifetime,
        gateway_names: gateway_host.map(String::from).into_iter().collect(),
        reserved_names: reserved_names(options, gateway_host),
        reviewer: kubernetes.map(|lookups| Arc::new(lookups) as Arc<dyn TokenReviewer>),
        accounts: nodes.chain(gateways).collect(),
    };
    let stop = CancellationToken::new();
    let edge = edge::service(api.clone(), options.gateway_url.clone(), stop.clone());
    let routes = Routes::new(registry::service(api.clone())).add_service(edge);
    let users = grpc::for_users(&tls, endpoint.clone());
    let doors = Doors { members: Some(admission.door(&identity, routes, users.clone())), users: Some(users) };
    Ok(Started { api: Api::clone(&api), endpoint, doors, stop })
}

/// With no `--gateway-url`, gateways are reached at the API's own host.
fn reserved_names(options: &ReplicaOptions, gateway_host: Option<&str>) -> Vec<String> {
    let is_in_domain = |name: &str| {
        let parent = name.split_once('.').map(|(_, parent)| parent);
        options.tls.domain.as_deref().is_some_and(|domain| name == domain || parent == Some(domain))
    };
    let is_shared = |name: &str| {
        gateway_host.is_none_or(|host| host.eq_ignore_ascii_case(name))
            || is_in_domain(name)
            || tls::NAMES.contains(&name)
    };
    let own = options.tls.tls_name.iter().map(String::as_str).chain(options.control.access.issuer.host());
    own.filter(|name| !is_shared(name)).chain([tls::API_NAME, tls::OPERATOR_NAME]).map(String::from).collect()
}

/// It may be starting at the same time.
async fn connect(url: &str) -> Result<Store> {
    let (deadline, mut is_first) = (Instant::now() + DATABASE_PATIENCE, true);
    loop {
        match Store::connect(url).await {
            Err(error @ Error::Unavailable(_)) if Instant::now() < deadline => {
                if std::mem::take(&mut is_first) {
                    tracing::warn!("waiting: {error}");
                }
                sleep(DATABASE_PAUSE).await;
            }
            connected => return connected.context("cannot open the database"),
        }
    }
}

fn gateway_url(text: &str) -> Result<http::Uri> {
    let is_origin = |url: &http::Uri| {
        matches!(url.scheme_str(), Some("http" | "https")) && url.path() == "/" && url.query().is_none()
    };
    text.parse().ok().filter(is_origin).context("write it as https://HOST[:PORT], with no path")
}

fn lease(text: &str) -> Result<Duration> {
    let lease = humantime::parse_duration(text)?;
    ensure!((Duration::from_secs(1)..=Duration::from_hours(1)).contains(&lease), "give from 1s to 1h");
    Ok(lease)
}

fn certificate_lifetime(text: &str) -> Result<Duration> {
    let lifetime = humantime::parse_duration(text)?;
    ensure!((Duration::from_secs(4)..=LONGEST_CERTIFICATE).contains(&lifetime), "give from 4s to 7d");
    Ok(lifetime)
}
