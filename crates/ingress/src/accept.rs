//! Accepts connections, and ends their TLS.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::access::Certified;
use hibernal_proxy::{Acceptor, Socket, Threads};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;

use crate::Listener;
use crate::gateway::Worker;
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
    SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
    let tls = tls.map(|config| {
        let mut config = Arc::unwrap_or_clone(config);
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        TlsAcceptor::from(Arc::new(config))
    });
    let all = threads.clone();
    threads.spawn(async move |worker| {
        let accepting = async {
            let acceptor = Acceptor::new(socket)?;
            loop {
                let (stream, tls) = (acceptor.next().await, tls.clone());
                all.spawn(move |worker| serve(worker, stream, tls, connect_only));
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
    let (stream, deadline) = (Socket::new(TcpStream::from_std(stream)?), Instant::now() + ADMISSION_TIMEOUT);
    let origin = Origin::Listener { connect_only, is_secure: tls.is_some() };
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
