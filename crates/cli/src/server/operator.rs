//! `operator`: the Kubernetes controllers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use hibernal_api::names::Label;
use hibernal_cluster::{Door, Doors};
use hibernal_control::CONTROLLER_SPIFFE_ID;
use hibernal_operator::{Controllers, Extras, Operator, PodModel, Pools, Settings};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Response, StatusCode};
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use super::credentials::{self, CA_FILE, Credentials};
use super::health::Health;
use super::member::{host_and_port, host_name};
use super::options::{LogOptions, address};
use super::process::{self, Signals, bind, for_tokio};
use super::tls;

const API_NAME: &str = "api.ate-system.svc";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Options {
    /// Serve Agent Sandbox's resources in place of worker pools; this needs no control plane
    #[arg(long, conflicts_with_all = ["control", "credentials_secret", "storage_secret", "node_account", "worker_extras", "metrics_addr"])]
    pods: bool,
    /// With --pods: what the names of the cluster's Services end in
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local", requires = "pods")]
    cluster_domain: String,
    /// Where it and the workers find the control replicas
    #[arg(long, value_name = "HOST:PORT", default_value = "control.ate-system.svc:8443", value_parser = host_and_port)]
    control: String,
    /// The namespace of its Lease and of the Secrets; with --pods, agent-sandbox-system by default
    #[arg(long, default_value = "ate-system", default_value_if("pods", "true", "agent-sandbox-system"))]
    namespace: Label,
    /// The Secret that holds what `hibernal init` makes; it is made if it is absent
    #[arg(long, value_name = "NAME", default_value = "hibernal-credentials")]
    credentials_secret: String,
    /// A Secret of environment variables for the bucket, to copy to the workers' namespaces
    #[arg(long, value_name = "NAME")]
    storage_secret: Option<String>,
    /// A service account that workers may run as; no other pool gets Pods
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',', required_unless_present = "pods", value_parser = account)]
    node_account: Vec<(String, String)>,
    /// More for every worker Pod: lists named args, env, volumes, volumeMounts and imagePullSecrets
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = extras)]
    worker_extras: Extras,
    /// How long a leader may be silent before another replica takes over
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = term)]
    lease: Duration,
    /// Serve /metrics here, with TLS, to those whom Kubernetes lets get /metrics
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    metrics_addr: Option<SocketAddr>,
    /// Serve /healthz and /readyz here, in plain HTTP
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    health_addr: Option<SocketAddr>,
    #[command(flatten)]
    log: LogOptions,
}

pub fn run(options: Options) -> Result<()> {
    process::run(&options.log, async {
        let (signals, health) = (Signals::new()?, Health::serve(options.health_addr)?);
        let operator = Operator::connect(options.namespace.to_string()).await?;
        if options.pods {
            let pods = PodModel::new(operator.clone(), options.cluster_domain.clone());
            stand(&operator, Controllers::Pods(&pods), options.lease, &health, signals).await;
            return Ok(());
        }
        let secret = &options.credentials_secret;
        let make =
            || Ok(credentials::new_files()?.into_iter().map(|(name, text)| (name.into(), text)).collect());
        let files = operator.credentials(secret, &make).await?;
        let read = |name: &str| files.get(name).cloned().with_context(|| format!("it has no {name}"));
        let credentials = Credentials::from_texts(&read, secret.as_ref())
            .with_context(|| format!("cannot use the Secret {secret}"))?;

        let settings = Settings {
            accounts: options.node_account.clone(),
            control: options.control.clone(),
            ca: read(CA_FILE)?.trim_start_matches('\u{feff}').into(),
            storage_secret: options.storage_secret.clone(),
            extras: options.worker_extras.clone(),
        };
        let control = as_controller(&settings, &credentials)?;
        let pools = Arc::new(Pools::new(operator.clone(), settings, control));
        if let Some(address) = options.metrics_addr {
            let listener = for_tokio(bind(address, "--metrics-addr")?)?;
            let doors = Doors { users: Some(metrics_door(pools.clone(), &credentials)?), members: None };
            tokio::spawn(doors.serve(listener, CancellationToken::new()));
        }
        stand(&operator, Controllers::Pools(&pools), options.lease, &health, signals).await;
        Ok(())
    })
}

pub async fn stand(
    operator: &Operator,
    controllers: Controllers<'_>,
    term: Duration,
    health: &Health,
    mut signals: Signals,
) {
    // Two on one host must differ.
    let name = format!("{}_{:08x}", host_name(), fastrand::u32(..));
    health.set_ready(true);
    tracing::info!("ready: standing for leader as {name}");
    operator.run(name, term, controllers, signals.stop()).await;
}

fn as_controller(settings: &Settings, credentials: &Credentials) -> Result<Channel> {
    let pem = credentials.for_client(CONTROLLER_SPIFFE_ID)?;
    let tls = ClientTlsConfig::new()
        .domain_name(API_NAME)
        .ca_certificate(Certificate::from_pem(&settings.ca))
        .identity(Identity::from_pem(&pem, &pem));
    let channel = Endpoint::from_shared(format!("https://{}", settings.control))?
        .tls_config(tls)?
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(CALL_TIMEOUT)
        .http2_keep_alive_interval(CALL_TIMEOUT / 3)
        .connect_lazy();
    Ok(channel)
}

fn metrics_door(pools: Arc<Pools>, credentials: &Credentials) -> Result<Door> {
    let tls = rustls::ServerConfig::builder_with_provider(hibernal_cluster::identity::provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(tls::fixed(&credentials.for_server(vec![super::tls::OPERATOR_NAME.into()])?)?);
    Ok(Door::new(tls, move |request, _| {
        let header = request.headers().get(AUTHORIZATION).and_then(|it| it.to_str().ok());
        let token = header.and_then(|it| it.strip_prefix("Bearer ")).map(String::from);
        let (pools, is_found) = (pools.clone(), request.uri().path() == "/metrics");
        async move {
            let scraped = if is_found { scrape(&pools, token).await } else { Ok(Err(StatusCode::NOT_FOUND)) };
            let scraped = scraped.unwrap_or_else(|error| {
                tracing::warn!("{error:#}");
                Err(StatusCode::SERVICE_UNAVAILABLE)
            });
            let (status, text) =
                scraped.map_or_else(|it| (it, format!("{it}\n")), |text| (StatusCode::OK, text));
            let mut response = Response::new(Body::new(text));
            *response.status_mut() = status;
            let format = http::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
            response.headers_mut().insert(CONTENT_TYPE, format);
            response
        }
        .boxed()
    }))
}

async fn scrape(pools: &Pools, token: Option<String>) -> Result<Result<String, StatusCode>> {
    let Some(token) = token else { return Ok(Err(StatusCode::UNAUTHORIZED)) };
    Ok(match pools.may_scrape(&token).await? {
        Some(true) => Ok(pools.metrics().await?),
        Some(false) => Err(StatusCode::FORBIDDEN),
        None => Err(StatusCode::UNAUTHORIZED),
    })
}

fn account(text: &str) -> Result<(String, String)> {
    let parts = text.split_once('/').filter(|(_, name)| !name.is_empty());
    let (namespace, name) = parts.context("write it as NAMESPACE/NAME")?;
    Ok((namespace.parse::<Label>()?.to_string(), name.into()))
}

fn extras(text: &str) -> Result<Extras> {
    Ok(serde_json::from_str(text)?)
}

pub fn term(text: &str) -> Result<Duration> {
    let term = humantime::parse_duration(text)?;
    ensure!((Duration::from_secs(2)..=Duration::from_hours(1)).contains(&term), "give from 2s to 1h");
    Ok(term)
}
