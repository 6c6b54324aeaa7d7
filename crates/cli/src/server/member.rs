//! The flags by which a node or a gateway finds its cluster and joins it.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use hibernal_api::names::Label;
use hibernal_cluster::{Applicant, Identity, Link, Role, Trust};

use super::data_dir::DataDir;
use super::health::Health;
use super::options::address;
use super::tls::read_certificates;

#[derive(clap::Args)]
pub struct MemberOptions {
    /// A control replica's API; give each, or a DNS name that leads to them all
    #[arg(long, value_name = "HOST:PORT", required = true, value_delimiter = ',', value_parser = host_and_port)]
    pub control: Vec<String>,
    /// The installation's ca.pem
    #[arg(long, value_name = "PEM")]
    pub ca_file: PathBuf,
    /// Its name in the cluster [default: the one that it joined under, or else the host's]
    #[arg(long)]
    pub name: Option<Label>,
    /// Holds a token from `hibernal create join-token`; only the first start needs it
    #[arg(long, value_name = "PATH", conflicts_with = "service_account_token_file")]
    pub join_token_file: Option<PathBuf>,
    /// Holds a Pod's projected token for the audience "hibernal"; the name then follows from the Pod
    #[arg(long, value_name = "PATH")]
    pub service_account_token_file: Option<PathBuf>,
    /// Serve /healthz and /readyz here, in plain HTTP
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    pub health_addr: Option<SocketAddr>,
}

impl MemberOptions {
    pub fn health(&self) -> Result<Health> {
        Health::serve(self.health_addr)
    }

    /// Waits for the control plane if it has no certificate that holds. Only a gateway has `server_names`.
    pub async fn join(
        &self,
        role: Role,
        dir: &DataDir,
        server_names: Vec<String>,
    ) -> Result<(Identity, Link)> {
        let cas = read_certificates(std::slice::from_ref(&self.ca_file))?;
        let applicant = Applicant {
            role,
            name: self.name.as_ref().map(Label::to_string),
            host_name: host_name(),
            server_names,
            control: self.control.clone(),
            trust: Trust::new(cas).with_context(|| format!("cannot use {}", self.ca_file.display()))?,
            dir: dir.path.clone(),
            join_token_file: self.join_token_file.clone(),
            service_account_token_file: self.service_account_token_file.clone(),
        };
        applicant.join().await
    }
}

/// Without its domain.
pub fn host_name() -> String {
    let name = rustix::system::uname().nodename().to_string_lossy().to_ascii_lowercase();
    name.split('.').next().unwrap_or_default().replace('_', "-")
}

pub fn host_and_port(text: &str) -> Result<String> {
    let text = text.trim().trim_start_matches("https://").trim_end_matches('/');
    let authority = text.parse::<http::uri::Authority>().ok();
    let whole = authority.filter(|it| it.port_u16().is_some() && !it.host().is_empty());
    whole.map(|_| text.into()).context("write it as HOST:PORT, such as control.example.com:8443")
}
