//! Wake-up probes.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::try_join_all;
use hibernal_api::ate::{ActorTemplate, WakeupProbe};
use hibernal_sandbox::Network;
use hibernal_sandbox::network::ACTOR_ADDRESS;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
const FIRST_TIMEOUT: Duration = Duration::from_millis(250);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(4);
const LONGEST_REPLY: u64 = 64 << 10;

pub async fn pass_all(network: &Network, template: &ActorTemplate) -> Result<()> {
    let probes = template
        .containers
        .iter()
        .filter_map(|container| Some(pass(network, &container.name, container.wakeup_probe.as_ref()?)));
    try_join_all(probes.collect::<Vec<_>>()).await.map(drop)
}

async fn pass(network: &Network, container: &str, probe: &WakeupProbe) -> Result<()> {
    let (started, seconds) = (Instant::now(), probe.timeout_seconds);
    let mut patience = FIRST_TIMEOUT;
    loop {
        let failure = match timeout(patience, attempt(network, probe)).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(failure)) => failure,
            Err(_) => {
                // Asking a busy workload again and again would only keep it busy.
                patience = LONGEST_TIMEOUT.min(patience * 2);
                anyhow!("it did not answer in time")
            }
        };
        if started.elapsed().as_secs() >= seconds.unsigned_abs().into() {
            let summary = format!("the wake-up probe of container {container:?} did not pass in {seconds} s");
            return Err(failure.context(summary));
        }
        // Each try costs a booting workload some CPU, so the pause is a hundredth of the wait so far.
        sleep((started.elapsed() / 100).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}

async fn attempt(network: &Network, probe: &WakeupProbe) -> Result<()> {
    let Some(get) = &probe.http_get else {
        return connect(network, probe.tcp_socket.unwrap_or_default().port).await.map(drop);
    };
    let mut stream = connect(network, get.port).await?;
    let (path, port) = (&get.path, get.port);
    let request = format!("GET {path} HTTP/1.1\r\nHost: {ACTOR_ADDRESS}:{port}\r\nConnection: close\r\n\r\n");
    let mut head = [0; b"HTTP/1.1 200".len()];
    let exchange = async {
        stream.write_all(request.as_bytes()).await?;
        stream.read_exact(&mut head).await
    };
    exchange.await.with_context(|| format!("GET {path} on port {port} got no reply"))?;
    // Hanging up on the rest would put a broken pipe in the workload's log.
    tokio::spawn(timeout(FIRST_TIMEOUT, async move {
        tokio::io::copy(&mut stream.take(LONGEST_REPLY), &mut tokio::io::sink()).await
    }));
    let passed = head.starts_with(b"HTTP/1.") && head.ends_with(b" 200");
    ensure!(passed, "GET {path} on port {port} answered \"{}\"", head.escape_ascii());
    Ok(())
}

async fn connect(network: &Network, port: i32) -> Result<TcpStream> {
    match network.socket()?.connect((ACTOR_ADDRESS, u16::try_from(port)?).into()).await {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Err(anyhow!(
            "nothing listens on port {port}; check the port, and that the workload binds 0.0.0.0"
        )),
        connected => connected.with_context(|| format!("cannot connect to port {port}")),
    }
}
