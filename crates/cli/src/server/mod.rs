//! The server's commands.

mod asset;
mod backup;
mod config;
mod container;
mod control;
mod credentials;
mod data_dir;
mod doctor;
mod front_ends;
mod gateway;
mod grpc;
mod health;
mod init;
mod inventory;
mod member;
mod microvm;
mod migrate;
mod node;
mod operator;
mod options;
mod pod_snapshots;
mod process;
mod relay;
mod restore;
mod router;
mod runsc;
mod scrape;
mod security;
mod tls;
mod transfer;
mod up;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::Result;

pub use self::control::{ReplicaOptions, run_with as run_replica_with};
use crate::client::Output;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run the control plane, a node and the gateway on this machine
    Up(Box<options::UpOptions>),
    /// Copy this machine's installation, running or not, to a directory
    Backup(backup::BackupOptions),
    /// Make a new installation from a backup
    Restore(restore::RestoreOptions),
    /// Make the credentials that a cluster's control replicas share
    Init(init::InitOptions),
    /// Run one replica of a cluster's control plane
    Control(Box<control::ReplicaOptions>),
    /// Copy a stopped installation to a cluster's database and storage
    Migrate(migrate::MigrateOptions),
    /// Run one of a cluster's nodes
    Node(Box<node::Options>),
    /// Run one of a cluster's gateways
    Gateway(Box<gateway::Options>),
    /// Run the Kubernetes controllers
    Operator(Box<operator::Options>),
    /// Run the router to the Pods of Agent Sandbox's resources
    Router(Box<router::Options>),
    /// Take and restore snapshots of the gVisor Pods on a Kubernetes node
    PodSnapshots(Box<pod_snapshots::Options>),
    /// Check that this machine can run actors
    Doctor(options::HostOptions),
    #[command(hide = true)]
    ServeView { arguments: Vec<OsString> },
}

pub fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::Up(options) => up::run(*options),
        Command::Backup(options) => backup::run(options),
        Command::Restore(options) => restore::run(options),
        Command::Init(options) => init::run(options),
        Command::Control(options) => control::run(*options),
        Command::Migrate(options) => migrate::run(options),
        Command::Node(options) => node::run(*options),
        Command::Gateway(options) => gateway::run(*options),
        Command::Operator(options) => operator::run(*options),
        Command::Router(options) => router::run(*options),
        Command::PodSnapshots(options) => pod_snapshots::run(*options),
        Command::Doctor(options) => doctor::run(&options, output),
        Command::ServeView { arguments } => Ok(hibernal_node::serve_view(&arguments)?),
    }
}

/// This very program, even if its file has since been replaced.
fn view_server() -> std::process::Command {
    let mut command = std::process::Command::new("/proc/self/exe");
    command.arg0("hibernal").arg("serve-view");
    command
}
