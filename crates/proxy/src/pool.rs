//! One thread's kept-alive links. A pool belongs to one gate and ends when that closes, so no link
//! outlives its instance or is left open in a snapshot for nothing.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::gate::{Gate, Pass};
use http::{StatusCode, request, response};
use hyper::body::Body;
use tokio::time::timeout;

use crate::link::{Failure, Link};
use crate::{Protocol, Refusal, Stream, Upload};

/// The servers behind one gate.
pub trait Upstream: 'static {
    /// Requests for equal services may share a link.
    type Service: PartialEq + Unpin;

    /// For each thread.
    const MOST_IDLE: usize;

    /// An idle link is closed at its second sweep. A POST that crosses the server's own close cannot be
    /// sent again.
    fn sweep_period(&self) -> Duration;

    fn dial(
        &self,
        service: &Self::Service,
        protocol: Protocol,
    ) -> impl Future<Output = Result<Stream, Refusal>>;

    /// What a refusal calls it.
    fn name(&self, service: &Self::Service) -> String;

    /// What a refusal says once the gate has closed.
    fn why_closed(&self) -> &'static str {
        "the actor was stopped before that"
    }
}

type Need<U> = (<U as Upstream>::Service, Protocol);

pub struct Pools<U: Upstream>(RefCell<HashMap<*const Gate, Rc<Pool<U>>>>);

impl<U: Upstream> Default for Pools<U> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<U: Upstream> Pools<U> {
    pub fn lease(self: &Rc<Self>, pass: Pass, upstream: impl FnOnce() -> U) -> Lease<U> {
        let mut pools = self.0.borrow_mut();
        let pool = pools.entry(Arc::as_ptr(pass.gate())).or_insert_with(|| {
            let pool = Rc::new(Pool {
                upstream: upstream(),
                gate: pass.gate().clone(),
                idle: RefCell::default(),
                leases: Cell::new(0),
                pass: Cell::default(),
                retired: Cell::new(false),
            });
            tokio::task::spawn_local(self.clone().keep(pool.clone()));
            pool
        });
        pool.pass.set(Some(pass));
        pool.clone().lease()
    }

    /// Sweeps a pool until its gate closes or nobody uses it.
    async fn keep(self: Rc<Self>, pool: Rc<Pool<U>>) {
        while timeout(pool.upstream.sweep_period(), pool.gate.closed()).await.is_err() {
            let mut idle = pool.idle.borrow_mut();
            idle.retain_mut(|idle| !std::mem::replace(&mut idle.swept, true));
            if idle.is_empty() && pool.leases.get() == 0 {
                break;
            }
        }
        pool.retired.set(true);
        pool.idle.take();
        self.0.borrow_mut().remove(&Arc::as_ptr(&pool.gate));
    }
}

pub struct Pool<U: Upstream> {
    pub upstream: U,
    gate: Arc<Gate>,
    /// The most recently used comes last.
    idle: RefCell<Vec<Idle<U>>>,
    leases: Cell<usize>,
    /// One for all its leases, so that busy threads do not write to a gate that they share.
    pass: Cell<Option<Pass>>,
    retired: Cell<bool>,
}

struct Idle<U: Upstream> {
    need: Need<U>,
    link: Link,
    swept: bool,
}

impl<U: Upstream> Pool<U> {
    pub fn admit(self: Rc<Self>) -> Option<Lease<U>> {
        if self.retired.get() || !self.gate.is_open() {
            return None;
        }
        if self.leases.get() == 0 {
            self.pass.set(Some(self.gate.admit()?));
        }
        Some(self.lease())
    }

    fn lease(self: Rc<Self>) -> Lease<U> {
        self.leases.update(|count| count + 1);
        Lease { pool: self, link: None }
    }

    fn take_idle(&self, need: &Need<U>) -> Option<Link> {
        let mut idle = self.idle.borrow_mut();
        // Checking a link may take a byte off it, so one that fails is dropped.
        while let Some(index) = idle.iter().rposition(|idle| idle.need == *need) {
            let link = idle.remove(index).link;
            if link.is_ready() {
                return Some(link);
            }
        }
        None
    }

    async fn dial(&self, (service, protocol): &Need<U>) -> Result<Link, Refusal> {
        let dialled = self.gate.unless_cut(self.upstream.dial(service, *protocol)).await;
        let stream = dialled.unwrap_or_else(|| Err(self.refusal(service, &Failure::Unsent)))?;
        Link::new(stream, *protocol, &self.gate).await.map_err(|error| self.refusal(service, &error.into()))
    }

    fn refusal(&self, service: &U::Service, failure: &Failure) -> Refusal {
        let name = self.upstream.name(service);
        match failure {
            Failure::BadReply(_) => {
                Refusal::new(StatusCode::BAD_GATEWAY, format!("bad reply from {name}: {failure}"))
            }
            _ if !self.gate.is_open() => {
                Refusal::unavailable(format!("no reply from {name}: {}", self.upstream.why_closed()))
            }
            Failure::BadUpload => Refusal::new(StatusCode::BAD_REQUEST, failure.to_string()),
            _ => Refusal::unavailable(format!("no reply from {name}: {failure}")),
        }
    }
}

/// One request's share of a pass, and its link. The link goes back to the pool if its exchange was completed.
pub struct Lease<U: Upstream> {
    pool: Rc<Pool<U>>,
    link: Option<(Need<U>, Link)>,
}

impl<U: Upstream> Lease<U> {
    pub fn pool(&self) -> &Rc<Pool<U>> {
        &self.pool
    }

    pub(crate) fn gate(&self) -> &Gate {
        &self.pool.gate
    }

    /// Leaves a link idle for [`Self::send`] to take.
    pub(crate) async fn connect(&self, need: Need<U>) -> Result<(), Refusal> {
        let link = match self.pool.take_idle(&need) {
            Some(link) => link,
            None => Box::pin(self.pool.dial(&need)).await?,
        };
        self.pool.idle.borrow_mut().push(Idle { need, link, swept: false });
        Ok(())
    }

    /// Sends on an idle link if there is one, and on a new one if that proves stale and sending again is safe.
    pub(crate) async fn send(
        &mut self,
        need: Need<U>,
        head: &request::Parts,
        mut body: Upload,
    ) -> Result<response::Parts, Refusal> {
        let (mut link, mut is_reused) = match self.pool.take_idle(&need) {
            Some(link) => (link, true),
            // Boxed to keep small the future that every request copies.
            None => (Box::pin(self.pool.dial(&need)).await?, false),
        };
        // Bodies are not kept.
        let is_repeatable = head.method.is_idempotent() && body.is_end_stream();
        loop {
            match link.send(head, &mut body).await {
                Ok(reply) => {
                    self.link = Some((need, link));
                    return Ok(reply);
                }
                Err(Failure::Unsent) if is_reused => {}
                Err(Failure::Lost(_) | Failure::Http2(_)) if is_reused && is_repeatable => {}
                Err(failure) => return Err(self.pool.refusal(&need.0, &failure)),
            }
            (link, is_reused) = (Box::pin(self.pool.dial(&need)).await?, false);
        }
    }

    /// The link that the request was sent on.
    pub(crate) fn link(&self) -> Option<&Link> {
        self.link.as_ref().map(|(_, link)| link)
    }

    pub(crate) fn link_mut(&mut self) -> Option<&mut Link> {
        self.link.as_mut().map(|(_, link)| link)
    }
}

impl<U: Upstream> Drop for Lease<U> {
    fn drop(&mut self) {
        let pool = &self.pool;
        pool.leases.update(|count| count - 1);
        let mut idle = pool.idle.borrow_mut();
        if let Some((need, mut link)) = self.link.take()
            && link.finish()
            && !pool.retired.get()
            && idle.len() < U::MOST_IDLE
        {
            idle.push(Idle { need, link, swept: false });
        }
        if pool.leases.get() == 0 {
            pool.pass.take();
        }
    }
}
