//! Serves gRPC over TLS, to users and to members. tonic's own server would answer a passed deadline with
//! CANCELLED, racing the DEADLINE_EXCEEDED that a client gives itself.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures::FutureExt;
use futures::future::BoxFuture;
use hibernal_api::access::Certified;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustls::ServerConfig;
use rustls::server::Acceptor;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use crate::identity::SERVER_NAME;
use crate::peer::Pass;
use crate::{Identity, Peer, Role};

/// Large enough that an image import is never held up by flow control.
const WINDOW_BYTES: u32 = 8 << 20;
/// For a stream and for the connection, which many users share: those who stop reading must not fill it.
pub(crate) const MEMBER_WINDOWS: (u32, u32) = (2 << 20, i32::MAX as u32);
pub(crate) const FRAME_BYTES: u32 = 1 << 20;
const STREAMS_PER_USER: u32 = 1024;
/// A member's one connection carries the calls of all its users.
const STREAMS_PER_MEMBER: u32 = 1 << 16;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection with no authenticated call is then asked to leave, and after as long again is closed.
const STRANGERS_STAY: Duration = Duration::from_secs(15);
const PING_INTERVAL: Duration = Duration::from_secs(60);
const MEMBER_PING_INTERVAL: Duration = Duration::from_secs(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// The other end of a connection.
#[derive(Clone)]
pub struct Caller {
    pub(crate) address: SocketAddr,
    pub certified: Option<Certified>,
    /// To be set once the caller has been authenticated.
    pub is_known: Arc<AtomicBool>,
    /// Only at a door for members.
    pub(crate) pass: Option<Pass>,
}

type Answer = dyn Fn(Request<Body>, &Caller) -> BoxFuture<'static, Response<Body>> + Send + Sync;

/// How one kind of caller is let in and answered.
#[derive(Clone)]
pub struct Door {
    tls: Arc<ServerConfig>,
    pub(crate) answer: Arc<Answer>,
}

/// Handshakes that ask for [`SERVER_NAME`] go to `members`, whose TLS trusts the installation's CA alone.
#[derive(Clone)]
pub struct Doors {
    pub users: Option<Door>,
    pub members: Option<Door>,
}

impl Door {
    pub fn new(
        mut tls: ServerConfig,
        answer: impl Fn(Request<Body>, &Caller) -> BoxFuture<'static, Response<Body>> + Send + Sync + 'static,
    ) -> Self {
        // OIDC discovery is often asked for by HTTP/1.1.
        tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Self { tls: Arc::new(tls), answer: Arc::new(answer) }
    }
}

/// Serves members with these roles, as [`Doors::serve`] does. Handlers use [`crate::Peer::calling`].
pub fn serve(
    listener: TcpListener,
    identity: &Identity,
    roles: &[Role],
    routes: Routes,
    stop: CancellationToken,
) -> impl Future<Output = ()> + Send + use<> {
    let routes = routes.prepare();
    let door = Door::new(identity.server_config(roles), move |request, _| call(&routes, request));
    Doors { users: None, members: Some(door) }.serve(listener, stop)
}

pub(crate) fn call(routes: &Routes, request: Request<Body>) -> BoxFuture<'static, Response<Body>> {
    routes.clone().oneshot(request).map(|Ok(response)| response).boxed()
}

impl Doors {
    /// After `stop` it closes the listener, sends GOAWAY, and returns once the calls under way have ended.
    /// Bound that wait.
    pub async fn serve(self, listener: TcpListener, stop: CancellationToken) {
        let connections = TaskTracker::new();
        while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, _)) => {
                    drop(connections.spawn(self.clone().serve_connection(stream, stop.clone())))
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
        drop(listener);
        connections.close();
        connections.wait().await;
    }

    async fn serve_connection(self, stream: TcpStream, stop: CancellationToken) -> Result<()> {
        stream.set_nodelay(true)?;
        let address = stream.peer_addr()?;
        let handshake = async {
            let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
            let members = self.members.filter(|_| start.client_hello().server_name() == Some(SERVER_NAME));
            let is_for_members = members.is_some();
            let door = members.or(self.users).ok_or(std::io::ErrorKind::ConnectionRefused)?;
            std::io::Result::Ok((start.into_stream(door.tls).await?, door.answer, is_for_members))
        };
        let (stream, answer, is_for_members) = timeout(HANDSHAKE_TIMEOUT, handshake).await??;
        let chain = stream.get_ref().1.peer_certificates();
        let pass = Pass::of(chain.filter(|_| is_for_members));
        // A CA that is trusted for users could write a member's ID too.
        let certified = Certified::by(chain).filter(|id| is_for_members || Peer::named(id).is_none());
        let caller = Caller { address, certified, is_known: Arc::new(pass.is_some().into()), pass };
        let service = service_fn(|mut request: Request<Incoming>| {
            if let Some(pass) = &caller.pass {
                request.extensions_mut().insert(pass.peer.clone());
            }
            answer(request.map(Body::new), &caller).map(Ok::<_, Infallible>)
        });
        let (streams, windows, ping) = match caller.pass {
            Some(_) => (STREAMS_PER_MEMBER, MEMBER_WINDOWS, MEMBER_PING_INTERVAL),
            None => (STREAMS_PER_USER, (WINDOW_BYTES, 2 * WINDOW_BYTES), PING_INTERVAL),
        };
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1().timer(TokioTimer::new());
        http.http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(ping)
            .max_concurrent_streams(streams)
            .initial_stream_window_size(windows.0)
            .initial_connection_window_size(windows.1)
            .max_frame_size(FRAME_BYTES);
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            _ = &mut connection => return Ok(()),
            _ = stop.run_until_cancelled(caller.outstays_welcome()) => connection.as_mut().graceful_shutdown(),
        }
        if timeout(STRANGERS_STAY, &mut connection).await.is_err() && caller.is_known() {
            return connection.await.map_err(anyhow::Error::from_boxed);
        }
        Ok(())
    }
}

impl Caller {
    fn is_known(&self) -> bool {
        self.is_known.load(Ordering::Relaxed)
    }

    /// A member's connection takes no call after its certificate's end.
    async fn outstays_welcome(&self) {
        if let Some(pass) = &self.pass {
            return sleep(pass.expiry.duration_since(SystemTime::now()).unwrap_or_default()).await;
        }
        sleep(STRANGERS_STAY).await;
        if self.is_known() {
            std::future::pending().await
        }
    }
}
