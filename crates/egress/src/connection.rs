//! Telling what an actor's connection is, and for which name.

use std::fmt::Display;
use std::io::{self, Cursor};
use std::net::{SocketAddr, SocketAddrV4};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::egress::Protocol;
use hibernal_proxy::{Socket, read_ahead};
use rustls::server::{Accepted, Acceptor};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use tokio_rustls::StartHandshake;

use crate::addresses::Address;
use crate::audit::quoted;
use crate::exit::{State, forbidden};
use crate::gateway::Worker;
use crate::policy::{host_name, is_stand_in};
use crate::requests::Session;
use crate::{dns, relay};

/// A client that waits for the server to speak is not speaking HTTP or TLS.
const FIRST_BYTES_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for a client whose sandbox is short of CPU.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
const READ_SIZE: usize = 4 << 10;
const LONGEST_HELLO: usize = 64 << 10;
const TLS_HANDSHAKE: u8 = 22;
/// A record with the fatal alert `access_denied`.
const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2";

pub async fn serve(
    exit: &Arc<State>,
    stream: std::net::TcpStream,
    slot: OwnedSemaphorePermit,
    resolver: SocketAddr,
) -> io::Result<()> {
    let SocketAddr::V4(to) = stream.local_addr()? else { return Ok(()) };
    let mut client = Socket::behind(TcpStream::from_std(stream)?, exit.gate.clone(), slot);
    if SocketAddr::V4(to) == resolver {
        return Box::pin(dns::serve_stream(exit, client)).await;
    }
    let deny =
        |host: &dyn Display, refusal| exit.audit.deny(format_args!("tcp {host}:{}", to.port()), &refusal);
    let Ok((policy, _)) = exit.policy().await.map_err(|refusal| deny(to.ip(), refusal)) else {
        return Ok(());
    };
    let tcp_name =
        policy.tcp_name(*to.ip()).filter(|name| policy.decide(name, to.port(), &[Protocol::Tcp]).is_ok());
    if let Some(name) = tcp_name {
        return pass(exit, client, &[], "tcp", Destination::Name(name), to.port()).await;
    }
    if to.ip().is_link_local() || (policy.allows_all && !is_stand_in(*to.ip())) {
        return pass(exit, client, &[], "tcp", Destination::Address(to), to.port()).await;
    }

    let mut first = Vec::with_capacity(READ_SIZE);
    match timeout(FIRST_BYTES_TIMEOUT, client.read_buf(&mut first)).await {
        Ok(Ok(1..)) if first[0] == TLS_HANDSHAKE => return serve_tls(exit, client, first, to).await,
        Ok(Ok(1..)) if is_http(&first) => hand_over(exit, client, async move |worker, exit, client| {
            let (reader, writer) = tokio::io::split(client);
            let stream = tokio::io::join(Cursor::new(first).chain(reader), writer);
            Session::new(worker, exit, to.port(), None).serve(stream).await;
            Ok(())
        })?,
        _ => {
            let host = policy.likely_name(*to.ip()).map_or_else(|| to.ip().to_string(), String::from);
            deny(&host, forbidden("it is neither HTTP nor TLS, and no tcp rule allows it"));
        }
    }
    Ok(())
}

fn is_http(first: &[u8]) -> bool {
    let parsed = httparse::Request::new(&mut []).parse(first);
    first.starts_with(HTTP2_PREFACE) || matches!(parsed, Ok(_) | Err(httparse::Error::TooManyHeaders))
}

async fn serve_tls(
    exit: &Arc<State>,
    mut client: Socket,
    mut read: Vec<u8>,
    to: SocketAddrV4,
) -> io::Result<()> {
    let hello =
        timeout(HANDSHAKE_TIMEOUT, read_hello(&mut client, &mut read)).await.ok().and_then(Result::ok);
    let Some((presented, hello)) =
        hello.and_then(|it| Some((it.client_hello().server_name()?.to_owned(), it)))
    else {
        exit.audit.deny(format_args!("tls {to}"), &forbidden("it names no host"));
        return Ok(());
    };
    let port = to.port();
    let decide = async {
        let (name, (policy, _)) = (host_name(&presented)?, exit.policy().await?);
        let rule = policy.decide(&name, port, &[Protocol::TlsPassthrough, Protocol::Https])?;
        let config =
            if rule.protocol == Protocol::Https { Some(exit.server_config(&name).await?) } else { None };
        Ok((name, config))
    };
    match decide.await {
        Ok((name, None)) => {
            drop(hello);
            pass(exit, client, &read, "tls", Destination::Name(&name), port).await
        }
        Ok((name, Some(config))) => hand_over(exit, client, async move |worker, exit, client| {
            let handshake =
                Box::pin(StartHandshake::from_parts(*hello, read_ahead(client)).into_stream(config));
            let stream = timeout(HANDSHAKE_TIMEOUT, handshake).await?.inspect_err(|error| {
                let reason =
                    format!("its handshake failed ({error}); the client must trust the gateway's CA");
                exit.audit.deny(format_args!("https {name}:{port}"), &forbidden(reason));
            })?;
            Session::new(worker, exit, port, Some(name)).serve(Box::new(stream)).await;
            Ok(())
        }),
        Err(refusal) => {
            exit.audit.deny(format_args!("tls {}:{port}", quoted(&presented)), &refusal);
            client.write_all(&ACCESS_DENIED).await
        }
    }
}

/// Goes on with a connection on one of the threads that speak HTTP.
fn hand_over<F: Future<Output = io::Result<()>> + 'static>(
    exit: &Arc<State>,
    client: Socket,
    serve: impl FnOnce(Rc<Worker>, Arc<State>, Socket) -> F + Send + 'static,
) -> io::Result<()> {
    let (attach, state) = (client.detach()?, exit.clone());
    exit.egress
        .proxies
        .spawn(async move |worker| state.gate.unless_cut(serve(worker, state.clone(), attach().ok()?)).await);
    Ok(())
}

/// `read` keeps every byte, for a passthrough to send on.
async fn read_hello(client: &mut (impl AsyncRead + Unpin), read: &mut Vec<u8>) -> io::Result<Box<Accepted>> {
    let (mut acceptor, mut fed) = (Box::new(Acceptor::default()), 0);
    loop {
        // Between two calls of `accept`, rustls takes little more than one record.
        while fed < read.len() {
            fed += acceptor.read_tls(&mut &read[fed..])?;
            if let Some(hello) = acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
                return Ok(Box::new(hello));
            }
        }
        read.reserve(READ_SIZE);
        let mut piece = (&mut *client).take(READ_SIZE.min(LONGEST_HELLO.saturating_sub(read.len())) as u64);
        if piece.read_buf(read).await? == 0 {
            return Err(io::ErrorKind::InvalidData.into());
        }
    }
}

enum Destination<'a> {
    Name(&'a str),
    Address(SocketAddrV4),
}

/// Relays a connection unread, starting with what has been taken off it.
async fn pass(
    exit: &State,
    client: Socket,
    read: &[u8],
    kind: &str,
    to: Destination<'_>,
    port: u16,
) -> io::Result<()> {
    let _activity = exit.gate.admit();
    let (what, addresses) = match to {
        Destination::Name(name) => (format!("{kind} {name}:{port}"), exit.resolve(name).await),
        Destination::Address(to) => (format!("{kind} {to}"), Ok([Address::new((*to.ip()).into())].into())),
    };
    match async { exit.connect(&addresses?, port).await }.await {
        Ok(mut origin) => {
            exit.audit.allow(what);
            origin.write_all(read).await?;
            relay::both_ways(client, origin).await;
        }
        Err(refusal) => exit.audit.deny(what, &refusal),
    }
    Ok(())
}

#[cfg(test)]
mod fuzz;
