//! One HTTP request on a new connection, the same for both sides.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_kernel::namespace::in_network;
use http::{Method, Request};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;

/// The name that every request asks for.
pub const HOST: &str = "localhost";
/// Room for a cold start, or for writing many files.
const REPLY_TIMEOUT: Duration = Duration::from_secs(180);
/// A SYN that is lost while a sandbox comes up would not be sent again for a second.
const SYN_TIMEOUT: Duration = Duration::from_millis(20);
const POLL_PAUSE: Duration = Duration::from_millis(1);

/// A way to reach a workload.
#[derive(Clone)]
pub struct Route<'a> {
    /// The namespace to connect from, if not ours.
    pub network: Option<&'a File>,
    pub address: SocketAddr,
    pub headers: Vec<(&'static str, String)>,
    pub tls: Option<TlsConnector>,
}

impl Route<'_> {
    pub async fn get(&self, path: &str) -> Result<String> {
        self.send(Method::GET, path).await
    }

    /// Polls until the port takes connections. Returns the body of a 200; any other reply is an error.
    pub async fn send(&self, method: Method, path: &str) -> Result<String> {
        let mut request = Request::builder().method(&method).uri(path).header("host", HOST);
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        let exchange = async {
            let stream = self.connect().await?;
            let stream = TokioIo::new(match &self.tls {
                Some(tls) => Either::Left(tls.connect(HOST.try_into()?, stream).await?),
                None => Either::Right(stream),
            });
            let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request.body(String::new())?).await?.into_parts();
            let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned();
            ensure!(head.status == 200, "{}: {}", head.status, body.trim());
            Ok(body)
        };
        let reply = timeout(REPLY_TIMEOUT, exchange).await.context("no reply").flatten();
        reply.with_context(|| format!("{method} {path} at {} failed", self.address))
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        loop {
            let socket = match self.network {
                Some(network) => in_network(network.as_fd(), TcpSocket::new_v4)?,
                None => TcpSocket::new_v4()?,
            };
            match timeout(SYN_TIMEOUT, socket.connect(self.address)).await {
                Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => sleep(POLL_PAUSE).await,
                Ok(connected) => return connected,
                Err(_) => {}
            }
        }
    }
}
