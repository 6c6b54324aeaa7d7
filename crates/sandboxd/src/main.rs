//! Serves Agent Sandbox's two runtime APIs inside a Pod, as translations to the guest's commands and files.
//!
//! The first thread takes signals and reaps, a second serves every connection, and each call that may block
//! gets one of the guest's.

mod beneath;
mod commands;
mod files;
mod grpc;
mod guest;
mod http_api;
mod server;
mod supervisor;
mod token;

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use hibernal_guest::container::Container;
use hibernal_guest::files::place::{Owner, Replacement, learn_umask};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::beneath::Root;
use crate::guest::Guest;
use crate::http_api::{legacy, rest};
use crate::server::{Door, Server};
use crate::token::Token;

/// Serves Agent Sandbox's commands and files inside a Pod.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// The APIs to serve
    #[arg(long, value_delimiter = ',', default_value = "sandboxd,legacy")]
    api: Vec<Api>,
    /// Where files are confined and commands start [default: /workspace for sandboxd, /app for legacy]
    #[arg(long, value_name = "DIR")]
    root_dir: Option<PathBuf>,
    /// The address to listen on [default: every one]
    #[arg(long, value_name = "IP")]
    listen_host: Option<IpAddr>,
    /// For sandboxd's files
    #[arg(long, value_name = "PORT", default_value_t = 8080)]
    rest_port: u16,
    /// For sandboxd's commands and watches
    #[arg(long, value_name = "PORT", default_value_t = 9090)]
    grpc_port: u16,
    /// For the legacy API
    #[arg(long, value_name = "PORT", default_value_t = 8888)]
    legacy_port: u16,
    #[command(flatten)]
    token: token::Options,
    /// The variables that /v1/metadata shows start with this
    #[arg(long, value_name = "TEXT", default_value = "SANDBOX_")]
    metadata_env_prefix: String,
    /// How much of each of its two streams is kept for a command whose output comes in one reply
    #[arg(long, value_name = "BYTES", default_value_t = 16 << 20)]
    output_limit: usize,
    /// The longest that a command of the legacy API runs
    #[arg(long, value_name = "TIME", default_value = "300s", value_parser = time_limit)]
    legacy_time_limit: Duration,
    /// Only copy this program to a file or into a directory, as an init container would
    #[arg(long, value_name = "PATH", exclusive = true)]
    copy_to: Option<PathBuf>,
    /// A program to run beside the servers. They end when it does, with its exit code
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Api {
    Sandboxd,
    Legacy,
}

/// What the requests of one API work on.
pub struct Workspace {
    guest: Guest,
    root: Root,
    output_limit: usize,
}

fn time_limit(text: &str) -> Result<Duration> {
    Some(humantime::parse_duration(text)?).filter(|it| !it.is_zero()).context("it must be above zero")
}

fn main() -> ExitCode {
    let options = Options::parse();
    learn_umask();
    let outcome = match &options.copy_to {
        Some(path) => copy_self(path).with_context(|| format!("cannot copy to {path:?}")).map(|()| 0),
        None => serve(&options),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        1
    }))
}

fn copy_self(path: &Path) -> io::Result<()> {
    let path = if path.is_dir() { &path.join(env!("CARGO_BIN_NAME")) } else { path };
    let new = Replacement::staged(path, Owner::GUEST, 0o755)?;
    io::copy(&mut File::open("/proc/self/exe")?, &mut new.file())?;
    new.commit()
}

fn serve(options: &Options) -> Result<u8> {
    // Keeps commands, which run as the same user, away from our memory and variables under /proc.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let signals = hibernal_kernel::child::signals()?;
    let token = Token::new(&options.token)?;
    let env = Vec::from_iter(env::vars_os().filter(|(_, value)| !token.is(value.as_bytes())));
    let metadata = rest::metadata(&env, &options.metadata_env_prefix);
    let guest = Guest::new(Container::inherited(env).context("cannot find the working directory")?);

    let workspace = |default: &str| {
        let path = options.root_dir.as_deref().unwrap_or(default.as_ref());
        let root = Root::new(path).with_context(|| {
            format!("cannot use {path:?}: mount a volume there, give --root-dir, or choose with --api")
        })?;
        anyhow::Ok(Arc::new(Workspace { guest: guest.clone(), root, output_limit: options.output_limit }))
    };
    let mut doors = Vec::new();
    if options.api.contains(&Api::Sandboxd) {
        let workspace = workspace("/workspace")?;
        doors.push((options.rest_port, Door::Rest(rest::Api::new(workspace.clone(), metadata))));
        doors.push((options.grpc_port, Door::Grpc(grpc::Api(workspace))));
    }
    if options.api.contains(&Api::Legacy) {
        let api = legacy::Api { workspace: workspace("/app")?, time_limit: options.legacy_time_limit };
        doors.push((options.legacy_port, Door::Legacy(api)));
    }
    let server = Server::start(options.listen_host, doors, token)?;
    let code = supervisor::supervise(&guest, signals, &options.command)?;
    server.stop();
    guest.wind_up();
    Ok(code)
}
