//! From the flags to what each role is given.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use hibernal_api::egress::GATEWAY_SPIFFE_ID;
use hibernal_control::{AccessConfig, JwtProviders, Providers, VolumeConfig};
use hibernal_csi::{CatalogFile, Trust};
use hibernal_egress::Egress;
use hibernal_ingress::Listener;
use tonic::transport::{Certificate, Identity};

use super::credentials::Credentials;
use super::data_dir::DataDir;
use super::options::{ControlOptions, GatewayOptions, NodeOptions, RequestOptions};
use super::process::bind;
use super::security::TlsOptions;
use super::tls;

/// The control plane's name as a client of CSI drivers.
const API_SPIFFE_ID: &str = "spiffe://cluster.local/ns/ate-system/sa/ate-api-server";

pub struct GatewaySockets {
    pub address: SocketAddr,
    main: TcpListener,
    connect: Option<TcpListener>,
}

impl GatewaySockets {
    pub fn bind(options: &GatewayOptions) -> Result<Self> {
        let main = bind(options.gateway_addr, "--gateway-addr")?;
        let connect = options.connect_addr.map(|address| bind(address, "--connect-addr")).transpose()?;
        Ok(Self { address: main.local_addr()?, main, connect })
    }

    pub fn ports(&self) -> io::Result<Vec<u16>> {
        [&self.main].into_iter().chain(&self.connect).map(|socket| Ok(socket.local_addr()?.port())).collect()
    }

    pub fn listeners(self, scheme: &str, tls: &Arc<rustls::ServerConfig>) -> io::Result<Vec<Listener>> {
        let main_tls = (scheme == "https").then(|| tls.clone());
        let mut listeners = vec![Listener { socket: self.main, tls: main_tls, connect_only: false }];
        if let Some(socket) = self.connect {
            tracing::info!("CONNECT is served on {}", socket.local_addr()?);
            listeners.push(Listener { socket, tls: Some(tls.clone()), connect_only: true });
        }
        Ok(listeners)
    }
}

pub fn control_config(
    options: &ControlOptions,
    tls: &TlsOptions,
    credentials: &Credentials,
    storage: String,
    gateway: http::Uri,
) -> Result<hibernal_control::Config> {
    let (access, egress_client) = (&options.access, credentials.for_client(GATEWAY_SPIFFE_ID)?);
    let driver_client = credentials.for_client(API_SPIFFE_ID)?;
    let catalog = options.volume_config.clone().map(CatalogFile::open).transpose()?;
    let jwt_providers = access.authentication_config.as_deref().map(JwtProviders::load).transpose()?;
    Ok(hibernal_control::Config {
        storage,
        allowed_storage: options.allow_storage.clone(),
        backup_lock: None,
        key_file: options.key_file.clone().unwrap_or_else(|| credentials.key_file()),
        gates: options.preview.clone().unwrap_or_default(),
        worker_labels: Default::default(),
        access: AccessConfig {
            token: credentials.token.clone(),
            jwt_providers: jwt_providers.unwrap_or_default(),
            service_accounts: None,
            bootstrap_owners: access.authz_bootstrap_owners.clone(),
            ingress_spiffe_ids: access.ingress_allowed_spiffe_ids.clone(),
            user_atespaces: access.user_atespaces,
            gateway,
            domain: tls.domain.clone(),
        },
        issuer: access.issuer.to_string().trim_end_matches('/').into(),
        providers: Providers::load(
            access.credential_config.clone(),
            Identity::from_pem(&egress_client, &egress_client),
        )?,
        volumes: VolumeConfig {
            catalog: catalog.map(|file| Arc::new(file) as _),
            trust: Trust {
                ca: Certificate::from_pem(std::fs::read(credentials.ca_file())?),
                identity: Identity::from_pem(&driver_client, &driver_client),
            },
        },
        default_quota: access.default_quota.unwrap_or_default(),
    })
}

/// Users reach the gateway by `scheme`, at `port` or else at the scheme's own.
pub fn front_end_configs(
    options: &GatewayOptions,
    tls: &TlsOptions,
    (scheme, port): (&'static str, Option<u16>),
    key: [u8; 32],
) -> (hibernal_e2b::Config, hibernal_console::Config) {
    let e2b = hibernal_e2b::Config {
        key,
        domain: tls.domain.clone().unwrap_or_else(|| "localhost".into()),
        port: port.filter(|port| !matches!((scheme, port), ("http", 80) | ("https", 443))),
        egress: options.e2b.e2b_egress,
        public_ports: options.e2b.e2b_public_ports,
    };
    let console = hibernal_console::Config { scheme, domain: e2b.domain.clone(), port: e2b.port };
    (e2b, console)
}

pub fn ingress_config(options: &RequestOptions, domain: Option<String>) -> hibernal_ingress::Config {
    hibernal_ingress::Config {
        park_budget: options.parked_request_budget,
        park_max: options.parked_request_max,
        domain,
        ..Default::default()
    }
}

pub fn egress_config(options: &NodeOptions, control_ports: Vec<u16>) -> Result<hibernal_egress::Config> {
    Ok(hibernal_egress::Config {
        allow_private: options.egress.egress_allow_private.clone(),
        control_ports,
        more_roots: tls::read_certificates(&options.egress.egress_ca_file)?,
    })
}

pub fn node_config(
    options: &NodeOptions,
    requests: &RequestOptions,
    dir: &DataDir,
    runtime: hibernal_sandbox::RuntimeSource,
    egress: Arc<Egress>,
) -> hibernal_node::Config {
    let in_home = || Some(std::env::home_dir()?.join(".docker"));
    hibernal_node::Config {
        data_dir: dir.path.clone(),
        runtime,
        volume_dir: options.volume_dir.clone().unwrap_or_else(|| dir.path.join("volumes")),
        images: hibernal_image::Options {
            docker_config: std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(in_home),
            insecure_registries: options.insecure_registry.clone(),
        },
        egress,
        view_server: super::view_server,
        lease: None,
        disk: None,
        has_neighbours: false,
        memory: None,
        max_actors: options.max_actors.into(),
        pool_memory: options.pool_memory,
        overcommit: options.overcommit,
        memory_reserve: options.memory_reserve,
        snapshot_cache: options.snapshot_cache,
        image_cache: options.image_cache,
        drain_timeout: requests.drain_timeout,
    }
}

pub fn gateway_scheme(tls: &TlsOptions, address: SocketAddr) -> &'static str {
    if address.ip().is_loopback() && tls.tls_cert.is_none() { "http" } else { "https" }
}

pub fn dialable(bound: SocketAddr) -> SocketAddr {
    if bound.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, bound.port()).into() } else { bound }
}
