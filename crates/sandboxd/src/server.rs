//! Listening, and serving every connection on one thread.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use crate::grpc;
use crate::http_api::{self, legacy, rest};
use crate::token::Token;

const BACKLOG: i32 = 1024;
/// Finds a caller that has vanished, within two minutes, and so ends its commands.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);
/// After a failure to accept, which usually means that no descriptor is left.
const RESPITE: Duration = Duration::from_millis(100);

pub enum Door {
    Rest(rest::Api),
    Grpc(grpc::Api),
    Legacy(legacy::Api),
}

pub struct Server {
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Server {
    pub fn start(host: Option<IpAddr>, doors: Vec<(u16, Door)>, token: Token) -> Result<Self> {
        let mut listeners = Vec::new();
        for (port, door) in doors {
            let name = door.name();
            let listener = listen(host, port)
                .with_context(|| format!("cannot listen on port {port}: see --{name}-port"))?;
            let access = if token.is_required() { "with a token" } else { "open to all who reach it" };
            eprintln!("hibernal-sandboxd: {name} on {}, {access}", listener.local_addr()?);
            listeners.push((listener, door));
        }
        let ((stop, stopped), (report, started)) = (oneshot::channel(), mpsc::channel());
        let thread = thread::Builder::new().spawn(move || {
            let serve = || {
                let runtime = tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build_local(Default::default())?;
                runtime.block_on(async {
                    for (listener, door) in listeners {
                        spawn_local(accept(TcpListener::from_std(listener)?, Rc::new(door), token));
                    }
                    let _ = report.send(io::Result::Ok(()));
                    let _ = stopped.await;
                    Ok(())
                })
            };
            let _ = serve().map_err(|error| report.send(Err(error)));
        })?;
        started.recv()?.context("cannot start serving")?;
        Ok(Self { stop, thread })
    }

    /// Cuts every connection.
    pub fn stop(self) {
        drop(self.stop);
        let _ = self.thread.join();
    }
}

impl Door {
    fn name(&self) -> &'static str {
        match self {
            Self::Rest(_) => "rest",
            Self::Grpc(_) => "grpc",
            Self::Legacy(_) => "legacy",
        }
    }

    async fn serve(&self, connection: TcpStream, token: Token) -> hyper::Result<()> {
        let connection = TokioIo::new(connection);
        let api: &dyn http_api::Api = match self {
            Self::Rest(api) => api,
            Self::Legacy(api) => api,
            // tonic's own server answers a passed deadline with CANCELLED, and clients expect their own
            // DEADLINE_EXCEEDED.
            Self::Grpc(api) => {
                let service = service_fn(|request| api.clone().answer(request, token));
                return http2::Builder::new(TokioExecutor::new()).serve_connection(connection, service).await;
            }
        };
        let answer = |request| async { Ok::<_, Infallible>(http_api::answer(api, request, token).await) };
        http1::Builder::new().serve_connection(connection, service_fn(answer)).await
    }
}

/// With no host, on IPv4 and, where the kernel has it, IPv6.
fn listen(host: Option<IpAddr>, port: u16) -> io::Result<std::net::TcpListener> {
    let bind = |host: IpAddr| {
        let address = SocketAddr::new(host, port);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        io::Result::Ok(socket.into())
    };
    match host {
        Some(host) => bind(host),
        None => bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into())),
    }
}

async fn accept(listener: TcpListener, door: Rc<Door>, token: Token) {
    loop {
        let Ok((connection, _)) = listener.accept().await else {
            tokio::time::sleep(RESPITE).await;
            continue;
        };
        // These fail only for a connection that has ended, and how one ends is its caller's business.
        let _ = (connection.set_nodelay(true), SockRef::from(&connection).set_tcp_keepalive(&KEEPALIVE));
        let door = door.clone();
        spawn_local(async move { _ = door.serve(connection, token).await });
    }
}
