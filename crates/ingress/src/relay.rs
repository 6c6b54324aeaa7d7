//! A request's way from a gateway to its actor, through the relay of one node or a few.
//!
//! Toward a relay, a request names its actor and port in the same headers as a user's can. Each hop takes
//! them off and sets them anew, so an actor sees none, and a user's never get past the gateway.

use std::sync::Arc;

use hibernal_api::cluster::Route;
use hibernal_api::names::ActorKey;
use hibernal_proxy::{Busy, Lease, Outgoing, Refusal, Upload};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, StatusCode};

use crate::nodes::Node;
use crate::server::Server;
use crate::session::{Answer, Session};
use crate::target;

/// In the reply of a relay that does not have the actor: `WORKER ADDRESS`, or empty if it does not know.
static ROUTE: HeaderName = HeaderName::from_static("hibernal-route");
const UNKNOWN: HeaderValue = HeaderValue::from_static("");
/// A request takes another only if its actor moves again while it is on its way.
const MOST_HOPS: u8 = 4;
const MOST_DIALS: usize = 3;
const RELAY_SERVICE: u16 = 0;

/// Where a request is going, and how many relays it has come to.
pub struct Label {
    pub actor: ActorKey,
    pub port: u16,
    pub hops: u8,
}

impl Session {
    /// On a gateway, for a request that has been let in.
    pub async fn hand_on(&self, busy: Busy, request: Outgoing<'_>, body: Upload, label: Label) -> Answer {
        let (lease, node) = self.connect(&request, &label).await?;
        let mut response = self.send(busy, request, body, &label, lease).await?;
        if let Some((told, node)) = response.headers_mut().remove(&ROUTE).zip(node) {
            let route = told.to_str().ok().and_then(|told| told.rsplit_once(' '));
            let route = route.map(|(worker, relay)| Route { worker: worker.into(), relay: relay.into() });
            self.worker.lot.finder.correct(&label.actor, &node, route);
        }
        Ok(response)
    }

    /// On a node, for a request from a member.
    pub async fn relay(&self, busy: Busy, head: &mut Parts, body: Upload) -> Answer {
        let Some(hops) = target::hops(head).filter(|_| head.method != Method::CONNECT) else {
            return Err(Refusal::new(StatusCode::BAD_REQUEST, "this is a node's relay; use a gateway"));
        };
        let target = target::of(head, None)?;
        let label = Label { actor: target::actor(&target)?, port: target.port, hops };
        let request = Outgoing::new(head, target::is_gateways)?;
        let (mut response, route) = match self.connect(&request, &label).await {
            Ok((lease, None)) => {
                let mut response = self.send(busy, request, body, &label, lease).await?;
                response.headers_mut().remove(&ROUTE);
                return Ok(response);
            }
            Ok((lease, Some(node))) => {
                let answer = Box::pin(self.send(busy, request, body, &label, lease)).await;
                let route = format!("{} {}", node.route.worker, node.route.relay);
                (answer.unwrap_or_else(Refusal::reply), route.try_into().unwrap_or(UNKNOWN))
            }
            Err(refusal) => (refusal.reply(), UNKNOWN),
        };
        // The next relay's word is newer.
        response.headers_mut().entry(&ROUTE).or_insert(route);
        Ok(response)
    }

    /// If the way is through a node, a link to it is ready. Nothing has been sent, so any request can take
    /// another way.
    async fn connect(
        &self,
        request: &Outgoing<'_>,
        label: &Label,
    ) -> Result<(Lease<Server>, Option<Arc<Node>>), Refusal> {
        let mut dials = 1;
        loop {
            let lease = self.enter(&label.actor).await?;
            let Server::Node(node) = lease.pool().upstream.clone() else { return Ok((lease, None)) };
            if label.hops >= MOST_HOPS {
                return Err(Refusal::unavailable(format!("actor {} keeps moving; try again", label.actor)));
            }
            match request.connect(&lease, RELAY_SERVICE).await {
                Ok(()) => return Ok((lease, Some(node))),
                Err(refusal) if dials == MOST_DIALS => return Err(refusal),
                Err(_) => dials += 1,
            }
        }
    }

    async fn send(
        &self,
        busy: Busy,
        request: Outgoing<'_>,
        body: Upload,
        Label { actor, port, hops }: &Label,
        lease: Lease<Server>,
    ) -> Answer {
        let service = match lease.pool().upstream {
            Server::Actor { .. } | Server::Pod { .. } => *port,
            Server::Node(_) => {
                target::label(&mut request.head.headers, actor, *port, hops + 1);
                RELAY_SERVICE
            }
        };
        request.send(body, lease, service, &self.worker.thread, busy).await
    }
}
