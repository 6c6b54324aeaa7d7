//! The server's commands.

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(command: Command, _output: crate::client::Output) -> anyhow::Result<()> {
    match command {}
}
