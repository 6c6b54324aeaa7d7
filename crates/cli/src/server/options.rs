//! The server's flags, in the groups that its roles share.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_api::admit::Gates;
use hibernal_api::location::Location;
use hibernal_api::quantity::parse_bytes;
use hibernal_telemetry::LogFormat;

use super::microvm::MicroVmOptions;
use super::security::{AccessOptions, E2bOptions, EgressOptions, TlsOptions};
use crate::client::config::DEFAULT_DATA_DIR;

#[derive(clap::Args)]
pub struct HostOptions {
    /// Where the database, images, logs and credentials are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    pub data_dir: PathBuf,
    /// The gVisor binary [default: a fit one on the PATH, or else the pinned release, downloaded]
    #[arg(long, value_name = "PATH", env = "HIBERNAL_RUNSC")]
    pub runsc: Option<PathBuf>,
    /// What actors run in
    #[arg(long, value_name = "CLASS", default_value = "gvisor")]
    pub sandbox_class: SandboxClass,
    #[command(flatten)]
    pub microvm: MicroVmOptions,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum SandboxClass {
    Gvisor,
    Microvm,
}

#[derive(clap::Args)]
pub struct UpOptions {
    #[command(flatten)]
    pub host: HostOptions,
    #[command(flatten)]
    pub control: ControlOptions,
    #[command(flatten)]
    pub gateway: GatewayOptions,
    #[command(flatten)]
    pub node: NodeOptions,
    #[command(flatten)]
    pub requests: RequestOptions,
    #[command(flatten)]
    pub tls: TlsOptions,
    #[command(flatten)]
    pub log: LogOptions,
}

#[derive(clap::Args)]
pub struct ControlOptions {
    /// The gRPC API, always with TLS; port 0 picks a free port
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8443", value_parser = address)]
    pub api_addr: SocketAddr,
    /// Where snapshots go, as a file:, s3: or gs: URL [default: DIR/storage]
    #[arg(long, value_name = "URL", value_parser = location, alias = "snapshot-location")]
    pub storage: Option<String>,
    /// One more URL under which a template's storageLocation may lie
    #[arg(long, value_name = "URL", value_parser = location)]
    pub allow_storage: Vec<String>,
    /// The master key, without which no snapshot or secret opens [default: DIR/snapshot.keys]
    #[arg(long, value_name = "PATH")]
    pub key_file: Option<PathBuf>,
    /// Preview gates to open, separated by commas, or ALL
    #[arg(long, value_name = "GATES")]
    pub preview: Option<Gates>,
    /// A YAML file of StorageClasses and CSIDriverConfigs, for external volumes
    #[arg(long, value_name = "PATH")]
    pub volume_config: Option<PathBuf>,
    #[command(flatten)]
    pub access: AccessOptions,
}

#[derive(clap::Args)]
pub struct GatewayOptions {
    /// The gateway to actors, with TLS unless it is on loopback
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8080", value_parser = address)]
    pub gateway_addr: SocketAddr,
    /// One more gateway listener, with TLS, for CONNECT alone
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    pub connect_addr: Option<SocketAddr>,
    #[command(flatten)]
    pub e2b: E2bOptions,
}

#[derive(clap::Args)]
pub struct NodeOptions {
    /// Disk for local copies of snapshots [default: an eighth of the disk, up to 16Gi]
    #[arg(long, value_name = "QUANTITY", value_parser = bytes)]
    pub snapshot_cache: Option<u64>,
    /// Disk for pulled images, past which unused ones go [default: an eighth of the disk]
    #[arg(long, value_name = "QUANTITY", value_parser = bytes)]
    pub image_cache: Option<u64>,
    /// Where CSI drivers mount external volumes; they must see it at the same path [default: DIR/volumes]
    #[arg(long, value_name = "PATH", value_parser = |path: &str| std::path::absolute(path))]
    pub volume_dir: Option<PathBuf>,
    /// A label for the worker; with none, that of `up` matches every selector, and a node matches none
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    pub worker_label: Vec<(String, String)>,
    /// The most actors that may run at once
    #[arg(long, value_name = "N", default_value_t = 1000)]
    pub max_actors: u16,
    /// How many times the machine's memory the running actors' limits may add up to [default: no bound]
    #[arg(long, value_name = "RATIO", value_parser = ratio)]
    pub overcommit: Option<f64>,
    /// Memory for spares, prepared sandboxes and resident copies [default: a quarter of the machine's]
    #[arg(long, value_name = "QUANTITY", value_parser = bytes)]
    pub pool_memory: Option<u64>,
    /// With less memory available, idle sandboxes give theirs up [default: a twentieth of the machine's]
    #[arg(long, value_name = "QUANTITY", value_parser = bytes)]
    pub memory_reserve: Option<u64>,
    /// A registry that may use plain HTTP or any certificate, as one on loopback always may
    #[arg(long, value_name = "HOST[:PORT]")]
    pub insecure_registry: Vec<String>,
    #[command(flatten)]
    pub egress: EgressOptions,
}

#[derive(clap::Args)]
pub struct RequestOptions {
    /// How long a suspend or a shutdown waits for open requests
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = humantime::parse_duration)]
    pub drain_timeout: Duration,
    /// How long a request waits for room to wake its actor
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = humantime::parse_duration)]
    pub parked_request_budget: Duration,
    /// How many requests may wait for wakes
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub parked_request_max: usize,
}

#[derive(clap::Args)]
pub struct LogOptions {
    /// How to write the log, on standard error
    #[arg(long, value_name = "FORMAT", value_enum, default_value = "text")]
    pub log_format: LogFormat,
    /// error, warn, info, or debug for each wake and snapshot too
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
}

pub fn address(text: &str) -> Result<SocketAddr> {
    let found = text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    found.context("write it as HOST:PORT, such as 127.0.0.1:8080 or 0.0.0.0:8080")
}

pub fn location(url: &str) -> Result<String> {
    url.parse::<Location>()?;
    Ok(url.to_owned())
}

fn label(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

pub fn bytes(text: &str) -> Result<u64> {
    Ok(parse_bytes(text)?.try_into()?)
}

fn ratio(text: &str) -> Result<f64> {
    text.parse().ok().filter(|ratio| *ratio > 0.0).context("give a number above 0, such as 1 or 2.5")
}
