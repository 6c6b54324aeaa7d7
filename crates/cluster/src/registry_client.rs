//! A node as a worker of the cluster: it registers, renews, tells of events, and in the end leaves.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hibernal_api::cluster::{Registration, Terms};
use hibernal_api::lease::Lease;
use hibernal_api::node::{ActorId, Event, OwnNode};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use crate::Link;
use crate::lease::{self, Lessor};
use crate::node_wire::Result;
use crate::proto::hear_request::Event as Told;
use crate::proto::registry_client::RegistryClient;
use crate::proto::{HearRequest, LeaveRequest, RegisterRequest, RenewRequest};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
const LEAVE_PERIOD: Duration = Duration::from_millis(200);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Worker {
    control: Link,
    registration: Registration,
    node: Arc<dyn OwnNode>,
    /// Given each grant, before the node acts on it.
    on_terms: Box<dyn Fn(&Terms) + Send + Sync>,
    trusted: tokio::sync::Mutex<Option<Vec<String>>>,
    is_leaving: AtomicBool,
}

impl Worker {
    pub fn new(
        control: Link,
        registration: Registration,
        node: Arc<dyn OwnNode>,
        on_terms: impl Fn(&Terms) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (trusted, is_leaving) = Default::default();
        Arc::new(Self { control, registration, node, on_terms: Box::new(on_terms), trusted, is_leaving })
    }

    pub async fn stay(self: Arc<Self>, lease: Arc<Lease>) -> Infallible {
        let tell_events = async {
            loop {
                let (actor, event) = self.node.next_event().await;
                tokio::spawn(self.clone().tell(actor, event));
            }
        };
        tokio::select! {
            never = lease::keep(&lease, &*self) => never,
            never = tell_events => never,
        }
    }

    /// Returns once the worker has been drained and removed. [`Self::stay`] must go on until then.
    pub async fn leave(&self) {
        self.is_leaving.store(true, Ordering::SeqCst);
        let mut has_warned = false;
        loop {
            match self.has_left().await {
                Ok(true) => return,
                Err(status) if !std::mem::replace(&mut has_warned, true) => {
                    tracing::warn!("cannot leave yet: {}", status.message());
                }
                _ => {}
            }
            sleep(LEAVE_PERIOD).await;
        }
    }

    fn client(&self) -> RegistryClient<Link> {
        RegistryClient::new(self.control.clone())
    }

    async fn has_left(&self) -> Result<bool> {
        match timeout(LEAVE_TIMEOUT, self.client().leave(LeaveRequest {})).await {
            Ok(Ok(reply)) => Ok(reply.into_inner().has_left),
            Ok(Err(status)) if is_disowned(&status) => Ok(true),
            Ok(Err(status)) => Err(status),
            Err(_) => Err(Status::deadline_exceeded("the control plane is not answering")),
        }
    }

    async fn tell(self: Arc<Self>, actor: ActorId, event: Event) {
        match event {
            Event::Crashed => self.insist(&actor, Told::Crashed(())).await,
            Event::Completed => self.insist(&actor, Told::Completed(())).await,
            // The node says these again by itself.
            Event::Due => _ = self.send(&actor, Told::Due(())).await,
            Event::ShouldMakeRoom => _ = self.send(&actor, Told::ShouldMakeRoom(())).await,
            Event::Posted(event, reply) => {
                if let Ok(id) = self.send(&actor, Told::Posted(event)).await {
                    let _ = reply.send(id);
                }
            }
            Event::AskedForCheckpoint(reply) => {
                let _ = reply.send(self.send(&actor, Told::AskedForCheckpoint(())).await.map(|it| it as i32));
            }
        }
    }

    /// For as long as the instance is here.
    async fn insist(&self, actor: &ActorId, event: Told) {
        use Code::{Aborted, Cancelled, Internal, Unavailable, Unknown};
        while let Err(status) = self.send(actor, event.clone()).await
            && matches!(status.code(), Unavailable | Aborted | Internal | Unknown | Cancelled)
            && matches!(self.node.instance(actor).await, Ok(Some(_)))
        {
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn send(&self, actor: &ActorId, event: Told) -> Result<i64> {
        let request = HearRequest { actor: Some(actor.into()), event: Some(event) };
        Ok(self.client().hear(request).await?.into_inner().number)
    }
}

/// The worker has been deleted, and its certificate counts no more.
fn is_disowned(status: &Status) -> bool {
    matches!(status.code(), Code::NotFound | Code::PermissionDenied | Code::Unauthenticated)
}

impl Lessor for Worker {
    async fn ask(&self, epoch: Option<i64>, nonce: u64) -> Result<Terms> {
        let load = Some(self.node.load());
        let terms = match epoch {
            Some(epoch) => self.client().renew(RenewRequest { epoch, load }).await?,
            // Its epoch may have ended because it has left, which registering would undo.
            None if self.is_leaving.load(Ordering::SeqCst) && self.has_left().await? => {
                return std::future::pending().await;
            }
            None => {
                let registration = Some(Registration { nonce, ..self.registration.clone() });
                self.client().register(RegisterRequest { registration, load }).await?
            }
        };
        let terms = Terms::try_from(terms.into_inner())?;
        (self.on_terms)(&terms);
        let mut trusted = self.trusted.lock().await;
        if trusted.as_ref() != Some(&terms.gateway_cas) {
            match self.node.trust(terms.gateway_cas.clone()).await {
                Ok(()) => *trusted = Some(terms.gateway_cas.clone()),
                Err(status) => tracing::warn!("cannot renew the sandboxes' CAs: {}", status.message()),
            }
        }
        Ok(terms)
    }

    fn move_on(&self) {
        self.control.move_on();
    }
}
