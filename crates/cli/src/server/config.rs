//! From the flags to what each role is given.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use hibernal_control::{AccessConfig, JwtProviders, Providers};
use hibernal_egress::Egress;
use tonic::transport::Identity;

use super::credentials::{CA_FILE, Credentials};
use super::data_dir::DataDir;
use super::options::UpOptions;
use super::tls;
use super::up::Sockets;

pub struct Setup {
    pub control: hibernal_control::Config,
    pub serving: Serving,
}

/// What the listeners need.
pub struct Serving {
    pub tls: Arc<rustls::ServerConfig>,
    pub e2b: hibernal_e2b::Config,
    pub console: hibernal_console::Config,
}

impl Setup {
    pub fn load(options: &UpOptions, sockets: &Sockets, dir: &DataDir) -> Result<Self> {
        let (security, gateway) = (&options.security, sockets.gateway.local_addr()?);
        let mut names = options.tls_name.clone();
        names.extend([sockets.api.local_addr()?, gateway].map(|address| dialable(address).ip().to_string()));
        names.push(hibernal_api::hosts::LOCAL_CONSOLE.into());
        names.extend(security.issuer.host().map(String::from));
        names.extend(security.domain.iter().flat_map(|domain| [domain.clone(), format!("*.{domain}")]));
        let Credentials { token, server, egress_client } = Credentials::load(dir, names)?;

        let client_cas =
            tls::read_certificates(&[&security.client_ca_file[..], &[dir.path.join(CA_FILE)]].concat())?;
        let operators = security.tls_cert.clone().zip(security.tls_key.clone()).map(Into::into);
        let scheme = gateway_scheme(options, gateway);
        let e2b = hibernal_e2b::Config {
            token: token.clone(),
            domain: security.domain.clone().unwrap_or_else(|| "localhost".into()),
            port: Some(gateway.port())
                .filter(|port| !matches!((scheme, port), ("http", 80) | ("https", 443))),
            egress: security.e2b_egress,
            public_ports: security.e2b_public_ports,
        };
        let console = hibernal_console::Config { scheme, domain: e2b.domain.clone(), port: e2b.port };
        let access = AccessConfig {
            token,
            jwt_providers: security
                .authentication_config
                .as_deref()
                .map(JwtProviders::load)
                .transpose()?
                .unwrap_or_default(),
            bootstrap_owners: security.authz_bootstrap_owners.clone(),
            ingress_spiffe_ids: security.ingress_allowed_spiffe_ids.clone(),
            user_atespaces: security.user_atespaces,
            gateway: (scheme, gateway),
            domain: security.domain.clone(),
        };
        let control = hibernal_control::Config {
            storage: options.storage.clone().map_or_else(|| dir.default_storage(), Ok)?,
            allowed_storage: options.allow_storage.clone(),
            key_file: options.key_file.clone().unwrap_or_else(|| dir.path.join("snapshot.keys")),
            gates: options.preview.clone().unwrap_or_default(),
            worker_labels: options.worker_label.iter().cloned().collect(),
            access,
            issuer: security.issuer.to_string().trim_end_matches('/').into(),
            providers: Providers::load(
                security.credential_config.clone(),
                Identity::from_pem(&egress_client, &egress_client),
            )?,
            default_quota: security.default_quota.unwrap_or_default(),
        };
        Ok(Self {
            control,
            serving: Serving { tls: tls::server_config(&server, operators, client_cas)?, e2b, console },
        })
    }
}

pub fn egress_config(options: &UpOptions, sockets: &Sockets) -> Result<hibernal_egress::Config> {
    let listeners = [&sockets.api, &sockets.gateway].into_iter().chain(&sockets.connect);
    Ok(hibernal_egress::Config {
        allow_private: options.security.egress_allow_private.clone(),
        control_ports: listeners.map(|listener| Ok(listener.local_addr()?.port())).collect::<Result<_>>()?,
        more_roots: tls::read_certificates(&options.security.egress_ca_file)?,
    })
}

pub fn node_config(
    options: &UpOptions,
    dir: &DataDir,
    runsc: PathBuf,
    egress: Arc<Egress>,
) -> hibernal_node::Config {
    let in_home = || Some(std::env::home_dir()?.join(".docker"));
    hibernal_node::Config {
        data_dir: dir.path.clone(),
        runsc,
        images: hibernal_image::Options {
            docker_config: std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(in_home),
            insecure_registries: options.insecure_registry.clone(),
        },
        egress,
        view_server: super::view_server,
        max_actors: options.max_actors.into(),
        pool_memory: options.pool_memory,
        overcommit: options.overcommit,
        memory_reserve: options.memory_reserve,
        snapshot_cache: options.snapshot_cache,
        image_cache: options.image_cache,
        drain_timeout: options.drain_timeout,
    }
}

pub fn gateway_scheme(options: &UpOptions, address: SocketAddr) -> &'static str {
    if address.ip().is_loopback() && options.security.tls_cert.is_none() { "http" } else { "https" }
}

pub fn dialable(bound: SocketAddr) -> SocketAddr {
    if bound.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, bound.port()).into() } else { bound }
}
