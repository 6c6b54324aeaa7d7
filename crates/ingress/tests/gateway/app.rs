//! What runs in an actor's place: an HTTP app, or a script on a bare socket.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::{TcpListener, TcpStream};

use crate::rig::{Body, full};

pub struct App {
    pub port: u16,
    accepted: Arc<AtomicUsize>,
    open: Arc<AtomicUsize>,
}

impl App {
    pub async fn start() -> Self {
        Self::scripted(|stream| async {
            let server = auto::Builder::new(TokioExecutor::new());
            let _ = server.serve_connection_with_upgrades(TokioIo::new(stream), service_fn(answer)).await;
        })
        .await
    }

    pub async fn scripted<F>(script: impl Fn(TcpStream) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let app = Self { port, accepted: Arc::default(), open: Arc::default() };
        let (accepted, open) = (app.accepted.clone(), app.open.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                accepted.fetch_add(1, SeqCst);
                open.fetch_add(1, SeqCst);
                let (serving, open) = (script(stream), open.clone());
                tokio::spawn(async move {
                    serving.await;
                    open.fetch_sub(1, SeqCst);
                });
            }
        });
        app
    }

    pub fn accepted(&self) -> usize {
        self.accepted.load(SeqCst)
    }

    pub fn open(&self) -> usize {
        self.open.load(SeqCst)
    }
}

/// `/echo` streams the body and trailers back, `/upgrade` echoes bytes, `/hang` never answers, and any
/// other path describes the request.
async fn answer(mut request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
    let response = Response::builder().header("app-version", format!("{:?}", request.version()));
    let response = match request.uri().path() {
        "/echo" => response.body(request.into_body().map_err(std::io::Error::other).boxed()),
        "/hang" => std::future::pending().await,
        "/upgrade" => {
            assert_eq!(request.headers()["connection"], "upgrade");
            let upgrade = hyper::upgrade::on(&mut request);
            tokio::spawn(async {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                let _ = tokio::io::copy(&mut from, &mut to).await;
            });
            response
                .status(StatusCode::SWITCHING_PROTOCOLS)
                .header("connection", "Upgrade")
                .header("upgrade", &request.headers()["upgrade"])
                .body(full(Bytes::new()))
        }
        _ => {
            let headers = request.headers().iter();
            let mut lines: Vec<_> = headers.map(|(k, v)| format!("{k}: {}", v.to_str().unwrap())).collect();
            lines.sort();
            response.body(full(format!("{} {}\n{}", request.method(), request.uri(), lines.join("\n"))))
        }
    };
    Ok(response.unwrap())
}
