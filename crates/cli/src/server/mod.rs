//! The server's commands.

mod config;
mod credentials;
mod data_dir;
mod doctor;
mod grpc;
mod options;
mod runsc;
mod security;
mod tls;
mod up;

use anyhow::Result;

use crate::client::Output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the control plane, a node and the gateway on this machine
    Up(Box<options::UpOptions>),
    /// Check that this machine can run actors
    Doctor(options::HostOptions),
}

pub fn run(command: Command, output: Output) -> Result<()> {
    match command {
        Command::Up(options) => up::run(*options),
        Command::Doctor(options) => doctor::run(&options, output),
    }
}
