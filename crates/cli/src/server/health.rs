//! `/healthz` and `/readyz`, in plain HTTP, for probes and load balancers.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::process::{bind, for_tokio};

const LONGEST_CONNECTION: Duration = Duration::from_secs(5);
const MOST_CONNECTIONS: usize = 256;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// It starts out not ready.
#[derive(Clone, Default)]
pub struct Health(Arc<AtomicBool>);

impl Health {
    pub fn serve(address: Option<SocketAddr>) -> Result<Self> {
        let health = Self::default();
        if let Some(address) = address {
            tokio::spawn(health.clone().accept(for_tokio(bind(address, "--health-addr")?)?));
        }
        Ok(health)
    }

    pub fn set_ready(&self, is_ready: bool) {
        self.0.store(is_ready, Ordering::Relaxed);
    }

    async fn accept(self, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    drop(connections.spawn(timeout(LONGEST_CONNECTION, self.clone().talk(stream))))
                }
                Err(_) => sleep(PAUSE_AFTER_FAILURE).await,
            }
            while connections.len() >= MOST_CONNECTIONS {
                connections.join_next().await;
            }
        }
    }

    async fn talk(self, stream: TcpStream) -> hyper::Result<()> {
        let service = service_fn(|request: Request<Incoming>| {
            let status = match request.uri().path() {
                "/readyz" if !self.0.load(Ordering::Relaxed) => StatusCode::SERVICE_UNAVAILABLE,
                "/healthz" | "/readyz" => StatusCode::OK,
                _ => StatusCode::NOT_FOUND,
            };
            let mut response = Response::new(format!("{status}\n"));
            *response.status_mut() = status;
            std::future::ready(Ok::<_, Infallible>(response))
        });
        http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service).await
    }
}
