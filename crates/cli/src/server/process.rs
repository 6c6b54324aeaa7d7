//! What every role's process does at its start and its end.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::options::LogOptions;

const HEAP_PERIOD: Duration = Duration::from_secs(10);

pub fn run(log: &LogOptions, role: impl Future<Output = Result<()>>) -> Result<()> {
    hibernal_kernel::heap::keep_little();
    // `runsc` makes mount points under it, which every user in a sandbox must be able to enter.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let runtime = tokio::runtime::Runtime::new()?;
    let exporter = runtime.block_on(async { hibernal_telemetry::start(log.log_format, log.log_level) })?;
    runtime.spawn(keep_heap_small());
    let result = runtime.block_on(role);
    drop(exporter);
    // An import may still be waiting for its client.
    runtime.shutdown_background();
    result
}

/// From when it is made, SIGTERM and SIGINT no longer end the process by themselves.
pub struct Signals([Signal; 2]);

impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn stop(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

pub fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("{address} is already in use; stop what listens there, or choose another {flag}")
        }
        _ => anyhow!("cannot listen on {address}: {error}; choose another {flag}"),
    })
}

pub fn for_tokio(listener: TcpListener) -> io::Result<tokio::net::TcpListener> {
    listener.set_nonblocking(true)?;
    tokio::net::TcpListener::from_std(listener)
}

async fn keep_heap_small() -> Infallible {
    loop {
        tokio::time::sleep(HEAP_PERIOD).await;
        hibernal_sandbox::blocking(hibernal_kernel::heap::release_unused).await;
    }
}
