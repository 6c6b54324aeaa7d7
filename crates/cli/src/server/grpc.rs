//! Serves the API over TLS. tonic's own server would answer a passed deadline with CANCELLED, racing the
//! DEADLINE_EXCEEDED that a client gives itself.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use futures::FutureExt;
use hibernal_api::access::Certified;
use hibernal_control::Endpoint;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tonic::body::Body;

/// Large enough that an image import is never held up by flow control.
const WINDOW_BYTES: u32 = 8 << 20;
const FRAME_BYTES: u32 = 1 << 20;
const STREAMS_PER_CONNECTION: u32 = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection with no authenticated call is then asked to leave, and after as long again is closed.
const STRANGERS_STAY: Duration = Duration::from_secs(15);
const PING_INTERVAL: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub async fn serve(listener: TcpListener, tls: &rustls::ServerConfig, endpoint: Endpoint) -> Infallible {
    let mut tls = tls.clone();
    // OIDC discovery is often asked for by HTTP/1.1.
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let acceptor = TlsAcceptor::from(Arc::new(tls));
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(tokio::spawn(serve_connection(stream, acceptor.clone(), endpoint.clone())))
            }
            Err(error) => {
                tracing::warn!("the API cannot accept a connection: {error}");
                sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
}

async fn serve_connection(stream: TcpStream, acceptor: TlsAcceptor, endpoint: Endpoint) -> Result<()> {
    stream.set_nodelay(true)?;
    let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??;
    let certified = Certified::by(stream.get_ref().1.peer_certificates());
    let is_known = Arc::new(AtomicBool::new(false));
    let service = service_fn(|request: http::Request<Incoming>| {
        endpoint
            .clone()
            .answer(request.map(Body::new), certified.clone(), is_known.clone())
            .map(Ok::<_, Infallible>)
    });
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new());
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(2 * WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
    if timeout(STRANGERS_STAY, &mut connection).await.is_err() {
        if !is_known.load(Ordering::Relaxed) {
            connection.as_mut().graceful_shutdown();
        }
        if timeout(STRANGERS_STAY, &mut connection).await.is_err() && is_known.load(Ordering::Relaxed) {
            return connection.await.map_err(anyhow::Error::from_boxed);
        }
    }
    Ok(())
}
