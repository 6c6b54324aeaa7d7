//! Accepts connections, and ends their TLS.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::access::{Certified, expiry_of};
use hibernal_proxy::{Acceptor, Socket, Threads};
use rustls::ServerConfig;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;

use crate::Listener;
use crate::gateway::Worker;
use crate::nodes::{PULSE_PROTOCOL, send_pulses};
use crate::router::Caller;
use crate::session::{Origin, Session};

/// From accepting a connection to its first request that is let in.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);
/// Finds clients that vanished in the middle of a quiet stream.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(15));

pub fn start(
    Listener { socket, tls, connect_only }: Listener,
    threads: &Arc<Threads<Worker>>,
) -> io::Result<()> {
    let tls = tls.map(|config| acceptor(Arc::unwrap_or_clone(config), &[b"h2", b"http/1.1"]));
    accept(socket, threads, move |worker, stream| serve(worker, stream, tls, connect_only))
}

pub fn start_relay(
    socket: std::net::TcpListener,
    tls: ServerConfig,
    threads: &Arc<Threads<Worker>>,
) -> io::Result<()> {
    let tls = acceptor(tls, &[b"h2", b"http/1.1", PULSE_PROTOCOL]);
    accept(socket, threads, move |worker, stream| async move {
        let stream = Socket::new(TcpStream::from_std(stream)?);
        let stream = Box::new(timeout(ADMISSION_TIMEOUT, tls.accept(stream)).await??);
        if stream.get_ref().1.alpn_protocol() == Some(PULSE_PROTOCOL) {
            return send_pulses(stream, &worker.thread.draining).await;
        }
        let origin = Origin::Listener { connect_only: false, is_secure: true };
        let expiry = expiry_of(stream.get_ref().1.peer_certificates());
        Session::new(worker, origin, None).serve_member(stream, expiry).await;
        Ok(())
    })
}

fn acceptor(mut config: ServerConfig, protocols: &[&[u8]]) -> TlsAcceptor {
    config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
    TlsAcceptor::from(Arc::new(config))
}

fn accept<F: Future<Output = io::Result<()>> + 'static>(
    socket: std::net::TcpListener,
    threads: &Arc<Threads<Worker>>,
    serve: impl FnOnce(Rc<Worker>, std::net::TcpStream) -> F + Clone + Send + 'static,
) -> io::Result<()> {
    SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
    let all = threads.clone();
    threads.spawn(async move |worker| {
        let accepting = async {
            let acceptor = Acceptor::new(socket)?;
            loop {
                let (stream, serve) = (acceptor.next().await, serve.clone());
                all.spawn(move |worker| serve(worker, stream));
            }
        };
        if let Some(io::Result::<()>::Err(error)) = worker.thread.draining.unless_set(accepting).await {
            tracing::error!("the gateway cannot accept connections: {error}");
        }
    });
    Ok(())
}

async fn serve(
    worker: Rc<Worker>,
    stream: std::net::TcpStream,
    tls: Option<TlsAcceptor>,
    connect_only: bool,
) -> io::Result<()> {
    let origin = match (worker.router, tls.is_some()) {
        (Some(open_to), is_secure) => {
            Origin::Router(Caller::new(stream.peer_addr()?.ip(), is_secure, open_to))
        }
        (None, is_secure) => Origin::Listener { connect_only, is_secure },
    };
    let (stream, deadline) = (Socket::new(TcpStream::from_std(stream)?), Instant::now() + ADMISSION_TIMEOUT);
    match tls {
        None => Session::new(worker, origin, None).serve(stream, Some(deadline)).await,
        // Boxed so that plain connections do not carry room for TLS.
        Some(tls) => {
            let stream = Box::new(Box::pin(timeout_at(deadline, tls.accept(stream))).await??);
            let certified = Certified::by(stream.get_ref().1.peer_certificates());
            Session::new(worker, origin, certified).serve(stream, Some(deadline)).await;
        }
    }
    Ok(())
}
