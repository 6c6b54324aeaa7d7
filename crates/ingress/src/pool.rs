//! One thread's kept-alive connections to actors. A pool belongs to one entrance and ends when that
//! closes, so no connection outlives its instance or is left open in a snapshot for nothing.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::entrance::{Entrance, Pass};
use hibernal_api::names::ActorKey;
use http::{StatusCode, request, response};
use hyper::body::Body;
use tokio::time::timeout;

use crate::body::Upload;
use crate::link::{Failure, Link, Service};
use crate::refusal::Refusal;

/// An idle link is closed at its second sweep: before the 5 s after which Node.js and uvicorn close
/// theirs, since a POST that crosses such a close cannot be sent again.
const SWEEP_PERIOD: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Pools(RefCell<HashMap<ActorKey, Rc<Pool>>>);

impl Pools {
    pub fn get(self: &Rc<Self>, actor: ActorKey, entrance: &Arc<Entrance>) -> Rc<Pool> {
        let mut pools = self.0.borrow_mut();
        if let Some(pool) = pools.get(&actor).filter(|pool| Arc::ptr_eq(&pool.entrance, entrance)) {
            return pool.clone();
        }
        let pool = Rc::new(Pool {
            actor: actor.clone(),
            entrance: entrance.clone(),
            idle: RefCell::default(),
            leases: Cell::new(0),
            retired: Cell::new(false),
        });
        pools.insert(actor, pool.clone());
        tokio::task::spawn_local(self.clone().keep(pool.clone()));
        pool
    }

    /// Sweeps a pool until its entrance closes or nobody uses it.
    async fn keep(self: Rc<Self>, pool: Rc<Pool>) {
        while timeout(SWEEP_PERIOD, pool.entrance.closed()).await.is_err() {
            let mut idle = pool.idle.borrow_mut();
            idle.retain_mut(|idle| !std::mem::replace(&mut idle.swept, true));
            if idle.is_empty() && pool.leases.get() == 0 {
                break;
            }
        }
        pool.retired.set(true);
        pool.idle.take();
        let mut pools = self.0.borrow_mut();
        if pools.get(&pool.actor).is_some_and(|current| Rc::ptr_eq(current, &pool)) {
            pools.remove(&pool.actor);
        }
    }
}

pub struct Pool {
    pub actor: ActorKey,
    entrance: Arc<Entrance>,
    /// The most recently used comes last.
    idle: RefCell<Vec<Idle>>,
    leases: Cell<usize>,
    retired: Cell<bool>,
}

struct Idle {
    service: Service,
    link: Link,
    swept: bool,
}

impl Pool {
    pub fn admit(self: Rc<Self>) -> Option<Lease> {
        let pass = self.entrance.admit().filter(|_| !self.retired.get())?;
        Some(self.lease(pass))
    }

    pub fn lease(self: Rc<Self>, pass: Pass) -> Lease {
        self.leases.update(|count| count + 1);
        Lease { pool: self, link: None, _pass: pass }
    }

    fn take_idle(&self, service: Service) -> Option<Link> {
        let mut idle = self.idle.borrow_mut();
        // Checking a link may take a byte off it, so one that fails is dropped.
        while let Some(index) = idle.iter().rposition(|idle| idle.service == service) {
            let link = idle.remove(index).link;
            if link.is_ready() {
                return Some(link);
            }
        }
        None
    }
}

/// One request's pass and link. The link goes back to the pool if its exchange was completed.
pub struct Lease {
    pool: Rc<Pool>,
    link: Option<(Service, Link)>,
    _pass: Pass,
}

impl Lease {
    pub fn entrance(&self) -> &Entrance {
        &self.pool.entrance
    }

    /// Sends on an idle link if there is one, and on a new one if that proves stale and sending again is safe.
    pub async fn send(
        &mut self,
        service: Service,
        head: &request::Parts,
        mut body: Upload,
    ) -> Result<response::Parts, Refusal> {
        if let Some(link) = self.pool.take_idle(service) {
            // Bodies are not kept.
            let repeatable = head.method.is_idempotent() && body.is_end_stream();
            match self.link.insert((service, link)).1.send(head, &mut body).await {
                Ok(reply) => return Ok(reply),
                Err(Failure::Unsent) => {}
                Err(Failure::Lost(_) | Failure::Http2(_)) if repeatable => {}
                Err(failure) => return Err(self.refusal(service, &failure)),
            }
        }
        // Boxed to keep small the future that every request copies.
        let link = Box::pin(Link::dial(&self.pool.entrance, service)).await.map_err(|error| {
            let (actor, port) = (&self.pool.actor, service.port);
            Refusal::unavailable(format!(
                "cannot connect to port {port} of actor {actor}: {error}; its app must listen on 0.0.0.0:{port}"
            ))
        })?;
        let reply = self.link.insert((service, link)).1.send(head, &mut body).await;
        reply.map_err(|failure| self.refusal(service, &failure))
    }

    /// The link that the request was sent on.
    pub fn link(&self) -> Option<&Link> {
        self.link.as_ref().map(|(_, link)| link)
    }

    pub fn link_mut(&mut self) -> Option<&mut Link> {
        self.link.as_mut().map(|(_, link)| link)
    }

    fn refusal(&self, service: Service, failure: &Failure) -> Refusal {
        let (actor, port) = (&self.pool.actor, service.port);
        match failure {
            Failure::BadReply(_) => Refusal::new(
                StatusCode::BAD_GATEWAY,
                format!("bad reply from port {port} of actor {actor}: {failure}"),
            ),
            _ if !self.entrance().is_open() => {
                Refusal::unavailable(format!("actor {actor} was stopped before it replied"))
            }
            Failure::BadUpload => Refusal::new(StatusCode::BAD_REQUEST, failure.to_string()),
            _ => Refusal::unavailable(format!("no reply from port {port} of actor {actor}: {failure}")),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let pool = &self.pool;
        pool.leases.update(|count| count - 1);
        if let Some((service, mut link)) = self.link.take()
            && link.finish()
            && !pool.retired.get()
        {
            pool.idle.borrow_mut().push(Idle { service, link, swept: false });
        }
    }
}
