//! The path of one request: be let in, find the actor, get a pass, forward.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::SystemTime;

use hibernal_api::access::Certified;
use hibernal_api::hosts::{ENTER_PATH, Target, is_console};
use hibernal_api::names::ActorKey;
use hibernal_proxy::headers::authority;
use hibernal_proxy::{Busy, Lease, Outgoing, Pool, Refusal, Reply, Upload};
use hibernal_telemetry::metrics::METRICS;
use hibernal_telemetry::traces;
use http::header::ALLOW;
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::Instant;
use tracing::Instrument;
use tracing::field::Empty;

use crate::admission::{Admitted, Public};
use crate::gateway::Worker;
use crate::relay::Label;
use crate::router::Caller;
use crate::server::Server;
use crate::{Claim, browser, events, router, target};

pub type Answer = Result<Response<Reply<Server>>, Refusal>;

/// Where a connection came from, which decides how its requests are routed.
pub enum Origin {
    Listener {
        connect_only: bool,
        is_secure: bool,
    },
    /// The CONNECT chose the target, and its credential stands for every request inside.
    Tunnel {
        actor: ActorKey,
        port: u16,
        token: Option<HeaderValue>,
    },
    /// A listener of the Pod model's router.
    Router(Caller),
}

/// What the requests of one connection share. Most connections ask for one actor again and again.
pub struct Session {
    pub worker: Rc<Worker>,
    pub origin: Origin,
    pub certified: Option<Certified>,
    pub admitted: RefCell<Option<Admitted>>,
    last_pool: RefCell<Weak<Pool<Server>>>,
}

impl Session {
    pub fn new(worker: Rc<Worker>, origin: Origin, certified: Option<Certified>) -> Rc<Self> {
        Rc::new(Self {
            worker,
            origin,
            certified,
            admitted: RefCell::default(),
            last_pool: RefCell::default(),
        })
    }

    pub async fn serve(
        self: Rc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        deadline: Option<Instant>,
    ) {
        self.worker.thread.serve(stream, deadline, |busy, request| self.clone().answer(busy, request)).await;
    }

    /// Serves a member, which has let its requests in and counted them, until its certificate's `expiry`.
    pub async fn serve_member(
        self: Rc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        expiry: Option<SystemTime>,
    ) {
        let answer = move |session: Rc<Self>, busy, request: Request<Incoming>| async move {
            if expiry.is_some_and(|expiry| expiry < SystemTime::now()) {
                return Refusal::unavailable("the certificate of a cluster's member has expired").reply();
            }
            let (mut head, body) = request.into_parts();
            let body = Upload::new(body, head.version);
            session.relay(busy, &mut head, body).await.unwrap_or_else(Refusal::reply)
        };
        self.worker.thread.serve(stream, None, |busy, request| answer(self.clone(), busy, request)).await;
    }

    async fn answer(self: Rc<Self>, busy: Busy, request: Request<Incoming>) -> Response<Reply<Server>> {
        let (mut head, body) = request.into_parts();
        let body = Upload::new(body, head.version);
        // All but the last are boxed, to keep small the future that every request copies.
        let answer = match self.origin {
            Origin::Router(ref caller) => Ok(Box::pin(self.route(caller, busy, &mut head, body)).await),
            _ if head.method == Method::CONNECT => Box::pin(self.open_tunnel(busy, &mut head)).await,
            Origin::Listener { connect_only: true, .. } => Box::pin(self.only_connect(&head)).await,
            Origin::Listener { is_secure, .. } if head.uri.path() == ENTER_PATH => {
                Box::pin(browser::enter(&self.worker, &head, is_secure)).await
            }
            _ if head.uri.path() == events::PATH => Box::pin(self.send_events(busy, &head)).await,
            _ if traces::are_on() => Box::pin(self.forward_traced(busy, &mut head, body)).await,
            _ => self.forward(busy, &mut head, body).await,
        };
        let response = answer.unwrap_or_else(Refusal::reply);
        if let Some(class) = METRICS.ingress_requests.get(usize::from(response.status().as_u16() / 100 - 1)) {
            class.inc();
        }
        response
    }

    /// The span ends with the head of the reply. It has no URL, which may hold a secret.
    async fn forward_traced(&self, busy: Busy, head: &mut Parts, body: Upload) -> Answer {
        let span = tracing::info_span!(
            "ingress",
            otel.kind = "server",
            http.request.method = head.method.as_str(),
            http.response.status_code = Empty,
            hibernal.atespace = Empty,
            hibernal.actor = Empty,
        );
        if let Ok(actor) = self.target(head).and_then(|target| target::actor(&target)) {
            span.record("hibernal.atespace", actor.atespace.as_str())
                .record("hibernal.actor", actor.name.as_str());
        }
        traces::continue_from(&head.headers, &span);
        let answer = self.forward(busy, head, body).instrument(span.clone()).await;
        let status = answer.as_ref().map_or_else(|refusal| refusal.status, Response::status);
        span.record("http.response.status_code", i64::from(status.as_u16()));
        if status.is_server_error() {
            traces::mark_failed(&span, status);
        }
        answer
    }

    pub fn target<'a>(&'a self, head: &'a Parts) -> Result<Target<'a>, Refusal> {
        let domain = self.worker.domain.as_deref();
        if authority(head).is_some_and(|host| is_console(host, domain)) {
            return Err(Refusal::new(StatusCode::NOT_FOUND, "no actor is served at the console's host"));
        }
        match &self.origin {
            Origin::Listener { .. } => target::of(head, domain),
            Origin::Router(_) => router::target_of(&head.headers),
            Origin::Tunnel { actor, port, .. } => Ok(target::new(actor, *port)),
        }
    }

    async fn forward(&self, busy: Busy, head: &mut Parts, mut body: Upload) -> Answer {
        let claimed;
        let target = match self.target(head) {
            Ok(target) if self.is_admitted(head, &target) => target,
            Ok(target) => Box::pin(self.admit(head, Ok(target), Public::Suffices)).await?,
            Err(refusal) => match Box::pin(self.offer(&busy, head, &mut body, refusal)).await? {
                Claim::Answer(response) => {
                    return Ok((*response).map(|pieces| Reply::Streamed { pieces, _busy: busy }));
                }
                Claim::Forward(actor, port) => {
                    claimed = actor;
                    target::new(&claimed, port)
                }
            },
        };
        busy.welcome();
        let port = target.port;
        let lease = match self.last_lease(&target) {
            Some(lease) => lease,
            None if self.worker.hands_on => {
                let label = Label { actor: target::actor(&target)?, port, hops: 0 };
                return Box::pin(self.hand_on(busy, outgoing(head)?, body, label)).await;
            }
            None => Box::pin(async { self.enter(&target::actor(&target)?).await }).await?,
        };
        outgoing(head)?.send(body, lease, port, &self.worker.thread, busy).await
    }

    #[inline]
    pub fn last_lease(&self, target: &Target<'_>) -> Option<Lease<Server>> {
        let pool = self.last_pool.borrow().upgrade()?;
        pool.upstream.key().filter(|key| target::is(target, key))?;
        pool.admit()
    }

    /// Looks the actor up, and parks if no way to it is open.
    pub async fn enter(&self, actor: &ActorKey) -> Result<Lease<Server>, Refusal> {
        let (pass, server) = match self.worker.lot.finder.enter(actor) {
            Some(way) => way,
            None => Box::pin(self.worker.lot.park(actor)).await?,
        };
        let lease = self.worker.pools.lease(pass, || server);
        self.last_pool.replace(Rc::downgrade(lease.pool()));
        Ok(lease)
    }

    async fn only_connect(&self, head: &Parts) -> Answer {
        let refusal = Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "this port serves only CONNECT");
        self.authenticate(head).await?;
        let mut response = refusal.reply();
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("CONNECT"));
        Ok(response)
    }

    /// A tunnel holds no pass and wakes nothing: the requests inside it do.
    async fn open_tunnel(&self, busy: Busy, head: &mut Parts) -> Answer {
        self.authenticate(head).await?;
        let (Origin::Listener { .. }, Some(upgrade)) = (&self.origin, head.extensions.remove::<OnUpgrade>())
        else {
            let reason = "CONNECT needs HTTP/1.1 or HTTP/2, outside any tunnel";
            return Err(Refusal::new(StatusCode::BAD_REQUEST, reason));
        };
        let target =
            Target { port: target::tunnel_port(head)?, ..target::of(head, self.worker.domain.as_deref())? };
        let target = self.admit(head, Ok(target), Public::Suffices).await?;
        busy.welcome();
        let token = head.headers.get(&target::TOKEN).cloned();
        let origin = Origin::Tunnel { actor: target::actor(&target)?, port: target.port, token };
        let inner = Self::new(self.worker.clone(), origin, self.certified.clone());
        inner.serve_tunnel(upgrade, busy);
        Ok(Response::new(Reply::empty()))
    }

    fn serve_tunnel(self: Rc<Self>, upgrade: OnUpgrade, busy: Busy) {
        self.worker.thread.load.clone().spawn_local(async move {
            let _busy = busy;
            if let Ok(tunnel) = upgrade.await {
                self.serve(TokioIo::new(tunnel), None).await;
            }
        });
    }
}

/// A user's request, as its actor will get it.
#[inline]
pub fn outgoing(head: &mut Parts) -> Result<Outgoing<'_>, Refusal> {
    let request = Outgoing::new(head, target::is_gateways)?;
    browser::hide_cookie(&mut request.head.headers);
    traces::pass_on(&mut request.head.headers);
    Ok(request)
}
