//! A channel for gRPC clients, to one member or to whichever control replica answers.
//!
//! It connects on the first call, and keeps to that connection while it lasts. So a member sees one
//! replica's view, in order. Every failure of the link itself is UNAVAILABLE.

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use futures::future::{BoxFuture, Shared, join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::{TcpStream, lookup_host};
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tonic::Status;
use tonic::body::Body;
use tower::BoxError;

use crate::identity::{SERVER_NAME, Trust, server_name};
use crate::listener::{FRAME_BYTES, MEMBER_WINDOWS};
use crate::{Identity, Peer, Role};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer, since a peer that has accepted is there, however busy.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long one address has before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(200);
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection can close between being chosen and being used.
const MOST_SENDS: usize = 3;
/// The header of a call that a gateway passes on.
pub(crate) const FOR_USER: &str = "hibernal-for-user";

/// Clones share the connection, which runs on the runtime that made the link.
#[derive(Clone)]
pub struct Link(Arc<Inner>);

struct Inner {
    target: Target,
    tls: TlsConnector,
    identity: Option<Identity>,
    is_for_users: bool,
    runtime: Handle,
    attempt: Mutex<Option<Attempt>>,
}

#[derive(Clone)]
struct Target {
    trust: Trust,
    /// With none, any control replica.
    peer: Option<Peer>,
    addresses: Vec<String>,
}

type Attempt = Shared<BoxFuture<'static, Result<Connection, Arc<str>>>>;

#[derive(Clone)]
struct Connection {
    sender: SendRequest<Body>,
    address: SocketAddr,
    renewals: u64,
    is_abandoned: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the call was not sent")]
struct Unsent;

/// Whether a call over a [`Link`] failed before any of it left this process.
pub fn was_not_sent(status: &Status) -> bool {
    status.source().is_some_and(|source| source.is::<Unsent>())
}

impl Link {
    /// `address` is HOST:PORT.
    pub fn to_peer(identity: &Identity, peer: &Peer, address: &str) -> Self {
        let (trust, peer) = (identity.trust().clone(), Some(peer.clone()));
        Self::new(Target { trust, peer, addresses: vec![address.into()] }, Some(identity), false)
    }

    /// With no identity, it is good for joining alone. It also carries calls to the public API, which
    /// need a bearer token as they do anywhere.
    pub(crate) fn to_control(trust: &Trust, identity: Option<&Identity>, addresses: &[String]) -> Self {
        Self::new(Target { trust: trust.clone(), peer: None, addresses: addresses.into() }, identity, false)
    }

    /// To the same place, over a connection of its own.
    pub fn another(&self) -> Self {
        Self::new(self.0.target.clone(), self.0.identity.as_ref(), self.0.is_for_users)
    }

    /// The same, for calls to which the member's certificate must lend no rights.
    pub fn for_users(&self) -> Self {
        Self::new(self.0.target.clone(), self.0.identity.as_ref(), true)
    }

    /// Later calls go to another replica, if one answers. For when this one has let a call time out.
    pub fn move_on(&self) {
        let mut attempt = self.0.attempt.lock();
        if let Some(Ok(connection)) = attempt.as_ref().and_then(Shared::peek) {
            let abandoned = Ok(Connection { is_abandoned: true, ..connection.clone() });
            *attempt = Some(std::future::ready(abandoned).boxed().shared());
        }
    }

    fn new(target: Target, identity: Option<&Identity>, is_for_users: bool) -> Self {
        let mut tls = match &target.peer {
            Some(peer) => target.trust.client_config(peer.role, Some(&peer.name), identity),
            None => target.trust.client_config(Role::Control, None, identity),
        };
        tls.alpn_protocols = vec![b"h2".into()];
        Self(Arc::new(Inner {
            target,
            tls: Arc::new(tls).into(),
            identity: identity.cloned(),
            is_for_users,
            runtime: Handle::current(),
            attempt: Mutex::default(),
        }))
    }

    async fn send(self, mut request: Request<Body>) -> Result<Response<Body>, Status> {
        let mut uri = std::mem::take(request.uri_mut()).into_parts();
        (uri.scheme, uri.authority) = (Some(Scheme::HTTPS), Some(Authority::from_static(SERVER_NAME)));
        *request.uri_mut() = Uri::from_parts(uri).map_err(|error| Status::internal(error.to_string()))?;
        if self.0.is_for_users {
            request.headers_mut().insert(FOR_USER, HeaderValue::from_static("1"));
        }
        for _ in 0..MOST_SENDS {
            let mut connection = self.connection().await.map_err(|why| self.unsent(&why))?;
            match connection.sender.try_send_request(request).await {
                Ok(response) => {
                    return Ok(response.map(|body| Body::new(body.map_err(move |error| self.lost(error)))));
                }
                Err(mut error) => {
                    request = error.take_message().ok_or_else(|| self.lost(error.into_error()))?
                }
            }
        }
        Err(self.unsent("it closes each connection"))
    }

    /// Calls that come while it is connecting share that attempt.
    fn connection(&self) -> Attempt {
        let mut attempt = self.0.attempt.lock();
        let mut avoided = None;
        if let Some(current) = attempt.as_ref() {
            match current.clone().now_or_never() {
                None => return current.clone(),
                Some(Ok(it)) if it.is_abandoned || it.sender.is_closed() => avoided = Some(it.address),
                Some(Ok(it)) if it.renewals == self.0.renewals() => return current.clone(),
                Some(_) => {}
            }
        }
        let connecting = self.0.runtime.spawn(self.0.clone().connect(avoided));
        let outcome = async { connecting.await? };
        let outcome = outcome.map(|it: anyhow::Result<_>| it.map_err(|error| format!("{error:#}").into()));
        attempt.insert(outcome.boxed().shared()).clone()
    }

    fn unsent(&self, why: &str) -> Status {
        let mut status = Status::unavailable(format!("cannot reach {}: {why}", self.0.whom()));
        status.set_source(Arc::new(Unsent));
        status
    }

    fn lost(&self, error: hyper::Error) -> Status {
        Status::unavailable(format!("lost the connection to {}: {:#}", self.0.whom(), anyhow!(error)))
    }
}

impl Inner {
    fn whom(&self) -> String {
        self.target.peer.as_ref().map_or_else(|| "the control plane".into(), Peer::to_string)
    }

    fn renewals(&self) -> u64 {
        self.identity.as_ref().map_or(0, Identity::renewals)
    }

    /// The first of the addresses to answer, in a random order that ends with `avoided`.
    async fn connect(self: Arc<Self>, avoided: Option<SocketAddr>) -> anyhow::Result<Connection> {
        let (mut waiting, mut failures) = (Vec::new(), Vec::new());
        let names = &self.target.addresses;
        let lookups = names.iter().map(|name| timeout(CONNECT_TIMEOUT, lookup_host(name.as_str())));
        for (name, found) in names.iter().zip(join_all(lookups).await) {
            match found.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(found) => waiting.extend(found),
                Err(error) => failures.push(format!("{name}: {error}")),
            }
        }
        fastrand::shuffle(&mut waiting);
        waiting.sort_by_key(|address| Some(*address) != avoided);
        let mut dialling = FuturesUnordered::new();
        loop {
            dialling.extend(waiting.pop().map(|to| self.dial(to).map(move |it| it.context(to))));
            match timeout(HEAD_START, dialling.next()).await {
                Ok(Some(Ok(connection))) => return Ok(connection),
                Ok(Some(Err(error))) => failures.push(format!("{error:#}")),
                Ok(None) => return Err(anyhow!(failures.join("; "))),
                Err(_) => {}
            }
        }
    }

    async fn dial(&self, address: SocketAddr) -> anyhow::Result<Connection> {
        let renewals = self.renewals();
        let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await.context("no answer")??;
        stream.set_nodelay(true)?;
        let handshake = timeout(HANDSHAKE_TIMEOUT, self.tls.connect(server_name(), stream));
        let stream = handshake.await.context("no answer to the TLS handshake")??;
        let (sender, connection) = Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(MEMBER_WINDOWS.0)
            .initial_connection_window_size(MEMBER_WINDOWS.1)
            .max_frame_size(FRAME_BYTES)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(connection);
        Ok(Connection { sender, address, renewals, is_abandoned: false })
    }
}

impl tower::Service<Request<Body>> for Link {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.clone().send(request).map(|outcome| outcome.map_err(BoxError::from)).boxed()
    }
}
