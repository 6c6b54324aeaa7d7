//! The server's commands.

mod config;
mod credentials;
mod data_dir;
mod doctor;
mod front_ends;
mod grpc;
mod health;
mod member;
mod options;
mod process;
mod runsc;
mod security;
mod tls;
mod up;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::Result;

use crate::client::Output;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run the control plane, a node and the gateway on this machine
    Up(Box<options::UpOptions>),
    /// Check that this machine can run actors
    Doctor(options::HostOptions),
    #[command(hide = true)]
    ServeView { arguments: Vec<OsString> },
}

pub fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::Up(options) => up::run(*options),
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
