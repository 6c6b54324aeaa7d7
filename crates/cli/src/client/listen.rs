//! Local ports whose connections go to an actor's.

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::output::{emit, explain, note};

/// Out of file descriptors, accepting fails at once until a connection ends.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub struct Ports {
    local: u16,
    remote: NonZeroU16,
}

impl FromStr for Ports {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (local, remote) = text.split_once(':').unwrap_or((text, text));
        let ports = local.parse().ok().zip(remote.parse().ok());
        ports
            .map(|(local, remote)| Self { local, remote })
            .context("write port numbers, as in 8080 or 8000:80")
    }
}

/// Gives `forward` each connection and its remote port, without end.
pub async fn serve<F: Future<Output = Result<()>> + Send + 'static>(
    address: IpAddr,
    ports: Vec<Ports>,
    forward: impl Fn(TcpStream, NonZeroU16) -> F + Clone + Send + 'static,
) -> Result<()> {
    let mut listeners = JoinSet::new();
    let mut lines = String::new();
    for Ports { local, remote } in ports {
        let listener = TcpListener::bind((address, local))
            .await
            .with_context(|| format!("cannot listen on port {local}; pick another, as in 0:{remote}"))?;
        lines += &format!("Forwarding from {} -> {remote}\n", listener.local_addr()?);
        listeners.spawn(accept(listener, remote, forward.clone()));
    }
    emit(lines)?;
    listeners.join_all().await;
    Ok(())
}

async fn accept<F: Future<Output = Result<()>> + Send + 'static>(
    listener: TcpListener,
    port: NonZeroU16,
    forward: impl Fn(TcpStream, NonZeroU16) -> F,
) {
    loop {
        match listener.accept().await {
            Ok((client, _)) => {
                let forwarding = forward(client, port);
                tokio::spawn(async move {
                    if let Err(error) = forwarding.await {
                        note(format_args!("cannot forward to port {port}: {}", explain(&error)));
                    }
                });
            }
            Err(error) => {
                note(format_args!("cannot accept a connection: {error}"));
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
