//! The path of one request: authenticate, find the actor, get in, forward.

use std::rc::Rc;

use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::Instant;

use crate::body::{Reply, Upload};
use crate::connection::{self, Busy, Origin, Session};
use crate::headers::{self};
use crate::link::{Link, Service};
use crate::pool::Lease;
use crate::refusal::Refusal;
use crate::target::{self, Target};

/// For each direction of an upgraded stream.
const RELAY_BUFFER_SIZE: usize = 32 << 10;

pub async fn answer(busy: Busy, request: Request<Incoming>) -> Response<Reply> {
    let (mut head, body) = request.into_parts();
    let body = Upload::new(body, head.version);
    let is_connect = head.method == Method::CONNECT;
    let session = busy.session();
    if let Origin::Listener { connect_only } = session.origin {
        let token = head.headers.get(&target::TOKEN);
        if !token.is_some_and(|token| session.worker.shared.token.matches(token.as_bytes())) {
            return Refusal::new(StatusCode::UNAUTHORIZED, "hibernal-token is missing or wrong").reply();
        }
        session.authenticated.set(true);
        if connect_only && !is_connect {
            return Refusal::only_connect();
        }
    }
    let outcome = if is_connect { open_tunnel(busy, &mut head) } else { forward(busy, head, body).await };
    outcome.unwrap_or_else(Refusal::reply)
}

async fn forward(busy: Busy, mut head: Parts, body: Upload) -> Result<Response<Reply>, Refusal> {
    let session = busy.session();
    let target = match &session.origin {
        Origin::Listener { .. } => Target::of(&head)?,
        Origin::Tunnel { actor, port } => Target::new(actor, *port),
    };
    let service = Service { port: target.port, protocol: headers::protocol(&head.headers) };
    let last_pool = session.last_pool.borrow().upgrade().filter(|pool| target.is(&pool.actor));
    let mut lease = match last_pool.and_then(|pool| pool.admit()) {
        Some(lease) => lease,
        None => Box::pin(enter(session, &target)).await?,
    };

    let client = headers::wants_upgrade(&head).then(|| head.extensions.remove::<OnUpgrade>()).flatten();
    headers::rewrite_request(&mut head, service.protocol, client.is_some())?;
    let mut head = lease.send(service, &head, body).await?;
    headers::rewrite_response(&mut head)?;

    if head.status != StatusCode::SWITCHING_PROTOCOLS {
        return Ok(Response::from_parts(head, Reply::Actor { lease, _busy: busy }));
    }
    let (Some(client), Some(Link::Http1(actor))) = (client, lease.link_mut()) else {
        return Err(Refusal::new(StatusCode::BAD_GATEWAY, "the actor switched protocols unasked"));
    };
    let actor = actor.upgraded();
    session.worker.load.spawn_local(async move { lease.entrance().unless_cut(relay(client, actor)).await });
    Ok(Response::from_parts(head, Reply::empty()))
}

/// Looks the actor up, and parks if it has no open entrance.
async fn enter(session: &Session, target: &Target<'_>) -> Result<Lease, Refusal> {
    let (actor, shared) = (target.actor()?, &session.worker.shared);
    let pass = match shared.directory.entrance(&actor).and_then(|entrance| entrance.admit()) {
        Some(pass) => pass,
        None => shared.lot.park(&actor).await?,
    };
    let pool = session.worker.pools.get(actor, pass.entrance());
    session.last_pool.replace(Rc::downgrade(&pool));
    Ok(pool.lease(pass))
}

async fn relay(client: OnUpgrade, mut actor: impl AsyncRead + AsyncWrite + Unpin) {
    if let Ok(client) = client.await {
        let (client, actor) = (&mut TokioIo::new(client), &mut actor);
        // An error is one side hanging up, which the other learns by being dropped.
        let _ = tokio::io::copy_bidirectional_with_sizes(client, actor, RELAY_BUFFER_SIZE, RELAY_BUFFER_SIZE)
            .await;
    }
}

/// A tunnel holds no pass and wakes nothing: the requests inside it do.
fn open_tunnel(busy: Busy, head: &mut Parts) -> Result<Response<Reply>, Refusal> {
    let session = busy.session();
    let upgrade = head.extensions.remove::<OnUpgrade>();
    let (Origin::Listener { .. }, Some(upgrade)) = (&session.origin, upgrade) else {
        return Err(Refusal::new(
            StatusCode::BAD_REQUEST,
            "CONNECT needs HTTP/1.1 or HTTP/2, outside any tunnel",
        ));
    };
    let origin = Origin::Tunnel { actor: Target::of(head)?.actor()?, port: target::tunnel_port(head)? };
    let worker = session.worker.clone();
    worker.load.clone().spawn_local(async move {
        let _busy = busy;
        if let Ok(tunnel) = upgrade.await {
            connection::serve(worker, TokioIo::new(tunnel), origin, Instant::now()).await;
        }
    });
    Ok(Response::new(Reply::empty()))
}
