//! `pod-snapshots`: one Kubernetes node's agent for snapshots of Pods.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use hibernal_api::names::Label;
use hibernal_operator::snapshots::{Agent, Settings};
use hibernal_operator::{Controllers, Operator};

use super::health::Health;
use super::operator::{stand, term};
use super::options::{LogOptions, address};
use super::process::{self, Signals};

#[derive(clap::Args)]
pub struct Options {
    /// The name of this Node
    #[arg(long, value_name = "NAME")]
    node: String,
    /// The namespace of the agents' Lease, and of the Secret that holds their key
    #[arg(long, default_value = "hibernal-pod-snapshots")]
    namespace: Label,
    /// For the wrapper round runsc, and the cache; the node must know it by the same path
    #[arg(long, value_name = "DIR", default_value = "/var/lib/hibernal-pods")]
    data_dir: PathBuf,
    /// The kubelet's root directory
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// Where containerd listens
    #[arg(long, value_name = "PATH", default_value = "/run/containerd/containerd.sock")]
    containerd_socket: PathBuf,
    /// How much disk copies of snapshots may take
    #[arg(long, value_name = "GIB", default_value_t = 10)]
    cache_gib: u16,
    /// How long the agent that leads may be silent before another takes over
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = term)]
    lease: Duration,
    /// Serve /healthz and /readyz here, in plain HTTP
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    health_addr: Option<SocketAddr>,
    #[command(flatten)]
    log: LogOptions,
}

pub fn run(options: Options) -> Result<()> {
    let Options { node, data_dir, kubelet_dir, containerd_socket, cache_gib, .. } = options;
    let cache_bytes = u64::from(cache_gib) << 30;
    let settings = Settings { node, data_dir, kubelet_dir, containerd_socket, cache_bytes };
    process::run(&options.log, async {
        let (signals, health) = (Signals::new()?, Health::serve(options.health_addr)?);
        let operator = Operator::connect(options.namespace.to_string()).await?;
        let agent = Agent::start(&operator, settings).await?;
        agent
            .serve_while(stand(&operator, Controllers::Snapshots(&agent), options.lease, &health, signals))
            .await
    })
}
