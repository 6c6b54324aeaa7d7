//! `port-forward`: any TCP, to a port on the actor's loopback.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU16;

use anyhow::{Context, Result, bail};
use hibernal_api::hibernal::ForwardPortRequest;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::container::{Container, ContainerArgs};
use super::output::note;
use super::{Connection, Options, chunks, listen};

#[derive(clap::Args)]
pub struct ForwardArgs {
    /// The actor's name, optionally after the word `actor`; then each [LOCAL:]REMOTE port
    #[arg(required = true, value_name = "NAME")]
    words: Vec<String>,
    #[command(flatten)]
    within: ContainerArgs,
    /// Where to listen
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST.into())]
    address: IpAddr,
    /// Join one connection to standard input and output, as for ssh's ProxyCommand
    #[arg(long, conflicts_with = "address")]
    stdio: bool,
}

pub async fn forward(options: &Options, args: ForwardArgs) -> Result<()> {
    let usage = "port-forward actor NAME [LOCAL:]REMOTE... -a ATESPACE";
    let (container, words) = args.within.split(&args.words, usage)?;
    if args.stdio {
        let [port] = words else { bail!("--stdio takes one port") };
        let port = port.parse().ok().context("--stdio takes the actor's port, as in 22")?;
        options.reserve_stdin()?;
        let forwarded = over_stdio(&options.connect().await?, &container, port).await;
        return forwarded.with_context(|| format!("cannot forward to port {port}"));
    }
    let ports = words.iter().map(|word| word.parse()).collect::<Result<_>>()?;
    let api = options.connect().await?;
    api.actor(&container.actor.to_ref()).await?;
    if !args.address.is_loopback() {
        note(format_args!(
            "warning: anyone who reaches {} reaches the actor, with no credential",
            args.address
        ));
    }
    listen::serve(args.address, ports, move |client, port| {
        over_tcp(api.clone(), container.clone(), client, port)
    })
    .await
}

async fn over_tcp(
    api: Connection,
    container: Container,
    mut client: TcpStream,
    port: NonZeroU16,
) -> Result<()> {
    let forwarding = async {
        client.set_nodelay(true)?;
        // On a shared connection, a few streams that stall would use up the flow-control window of all.
        let api = api.reopen().await?;
        let (reader, writer) = client.split();
        tunnel(&api, &container, port, reader, writer, || Ok(())).await
    };
    match forwarding.await {
        // The client has gone, and knows it.
        Err(error) if error.is::<io::Error>() => Ok(()),
        // A reset, so that it does not take what was cut for whole.
        Err(error) => client.set_zero_linger().map_err(Into::into).and(Err(error)),
        Ok(()) => Ok(()),
    }
}

async fn over_stdio(api: &Connection, container: &Container, port: NonZeroU16) -> Result<()> {
    let close_stdout = || Ok(rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?);
    tunnel(api, container, port, tokio::io::stdin(), tokio::io::stdout(), close_stdout).await
}

/// Lasts until both directions have ended. `close` follows the shutdown of `writer`.
async fn tunnel(
    api: &Connection,
    container: &Container,
    port: NonZeroU16,
    reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    close: impl Fn() -> io::Result<()>,
) -> Result<()> {
    let (actor, container) = container.fields();
    let first = ForwardPortRequest { actor, container, port: port.get().into(), ..Default::default() };
    let (requests, reading) =
        chunks::relay(first, reader, |data| ForwardPortRequest { data: data.into(), ..Default::default() });
    let writing = async {
        let mut replies = api.workspace().forward_port(requests).await?.into_inner();
        replies.message().await?.context("the server made no connection")?;
        while let Some(chunk) = replies.message().await? {
            writer.write_all(&chunk.data).await?;
            writer.flush().await?;
            if chunk.data.is_empty() {
                writer.shutdown().await?;
                close()?;
            }
        }
        anyhow::Ok(())
    };
    tokio::select! {
        Err(error) = reading => Err(error.into()),
        written = writing => written,
    }
}
