//! One instance's way out.

use std::net::{TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use hibernal_api::cached::{Cached, Valid};
use hibernal_api::gate::Gate;
use hibernal_api::lease::Tenure;
use hibernal_api::node::ActorId;
use hibernal_proxy::{Acceptor, Refusal};
use http::{HeaderValue, StatusCode};
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;
use tonic::{Code, Status};

use crate::audit::Audit;
use crate::policy::{Injection, Policy};
use crate::{Egress, connection, descriptors, dns};

/// More wait in the listener's queue.
const MOST_CONNECTIONS: usize = 1024;
/// To origins, idle ones too. One HTTP/2 connection can need many.
pub(crate) const MOST_LINKS: usize = 2 * MOST_CONNECTIONS;
/// Each takes a thread for as long as the name's servers like.
const MOST_LOOKUPS: usize = 8;
const MOST_CREDENTIALS: usize = 256;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// In the instance's network.
pub struct Sockets {
    /// Bound where the resolver is, and also given the connections to every outside address.
    pub connections: TcpListener,
    pub dns: UdpSocket,
    /// Held for as long as they are.
    pub steering: Vec<OwnedFd>,
}

/// Dropping it resets every connection.
pub struct Exit {
    state: Arc<State>,
    listening: TaskTracker,
}

pub(crate) struct State {
    pub egress: Arc<Egress>,
    pub actor: ActorId,
    /// A pass is out for each request and each relayed connection.
    pub gate: Arc<Gate>,
    pub audit: Audit,
    pub lookups: Arc<Semaphore>,
    pub links: Arc<Semaphore>,
    /// So that a large policy is fetched once for all who miss it.
    policy_turn: tokio::sync::Mutex<()>,
    policy: Cached<(), Arc<Policy>>,
    credentials: Cached<Vec<u8>, HeaderValue>,
}

impl Egress {
    /// `log` takes whole lines of the audit log. While `tenure` does not hold, every connection stands still.
    pub fn open(
        self: &Arc<Self>,
        actor: ActorId,
        sockets: Sockets,
        tenure: Option<Arc<Tenure>>,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Exit {
        self.expect(&actor);
        let state = Arc::new(State {
            egress: self.clone(),
            actor,
            gate: Arc::new(Gate::under(tenure)),
            audit: Audit::new(log),
            lookups: Arc::new(Semaphore::new(MOST_LOOKUPS)),
            links: Arc::new(Semaphore::new(MOST_LINKS)),
            policy_turn: Default::default(),
            policy: Cached::new(1),
            credentials: Cached::new(MOST_CREDENTIALS),
        });
        state.gate.open();
        let exit = Exit { state: state.clone(), listening: TaskTracker::new() };
        let listening = exit.listening.token();
        self.relays.spawn(async move |_| {
            let _listening = listening;
            if let Some(Err(error)) = state.gate.unless_cut(listen(&state, sockets)).await {
                tracing::error!("actor {} has no egress: {error}", state.actor.key);
            }
        });
        exit
    }
}

impl Exit {
    /// Whether a call is open, or has been since this was last asked.
    pub fn was_used(&self) -> bool {
        self.state.gate.was_used()
    }

    pub fn last_refusal(&self) -> Option<String> {
        self.state.audit.last_refusal()
    }

    /// Returns once the ports are free. Nothing leaves after it is called.
    pub async fn close(&self) {
        self.state.gate.cut();
        self.listening.close();
        self.listening.wait().await;
        self.state.audit.flush();
    }
}

impl Drop for Exit {
    fn drop(&mut self) {
        self.state.gate.cut();
    }
}

async fn listen(state: &Arc<State>, mut sockets: Sockets) -> io::Result<()> {
    let _steering = mem::take(&mut sockets.steering);
    let (resolver, slots) = (sockets.connections.local_addr()?, Arc::new(Semaphore::new(MOST_CONNECTIONS)));
    let acceptor = Acceptor::new(sockets.connections)?;
    let accept = async {
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let (stream, exit) = (acceptor.next().await, state.clone());
            if let Err(refusal) = descriptors::check(&stream, MOST_CONNECTIONS - slots.available_permits()) {
                state.audit.deny("tcp", &refusal);
                continue;
            }
            state.egress.relays.spawn(async move |_| {
                exit.gate.unless_cut(connection::serve(&exit, stream, slot, resolver)).await
            });
        }
    };
    tokio::select! {
        () = accept => Ok(()),
        () = state.audit.keep_flushing() => Ok(()),
        failed = dns::serve_datagrams(state, sockets.dns) => failed,
    }
}

impl State {
    pub async fn policy(&self) -> Result<Valid<Arc<Policy>>, Refusal> {
        let fetch = async || {
            let (rules, validity) = self.egress.authority().await.rules(&self.actor).await?;
            Ok((Arc::new(Policy::new(&rules)), validity))
        };
        let _turn = self.policy_turn.lock().await;
        self.policy.get_or(&(), fetch).await.map_err(|status| refusal("its policy", &status))
    }

    /// The header's whole value.
    pub async fn credential(&self, injection: &Injection) -> Result<Valid<HeaderValue>, Refusal> {
        let fetch = async || {
            let fetching = self.egress.authority().await.credential(&self.actor, &injection.source);
            let fetched = tokio::time::timeout(FETCH_TIMEOUT, fetching).await;
            let (secret, validity) =
                fetched.map_err(|_| Status::unavailable("its provider is too slow"))??;
            let value = hibernal_api::egress::header_safe(&secret).and_then(|secret| {
                HeaderValue::try_from([injection.source.prefix.as_bytes(), secret].concat()).ok()
            });
            let mut value =
                value.ok_or_else(|| Status::unavailable("it is empty, or holds a control character"))?;
            value.set_sensitive(true);
            Ok((value, validity))
        };
        let found = self.credentials.get_or(&injection.key[..], fetch).await;
        found.map_err(|status| {
            refusal(&format!("the credential for its {} header", injection.header), &status)
        })
    }
}

pub(crate) fn refusal(what: &str, status: &Status) -> Refusal {
    let code = match status.code() {
        Code::Unavailable | Code::DeadlineExceeded | Code::Internal => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::FORBIDDEN,
    };
    Refusal::new(code, format!("cannot get {what}: {}", status.message()))
}

pub(crate) fn forbidden(reason: impl Into<std::borrow::Cow<'static, str>>) -> Refusal {
    Refusal::new(StatusCode::FORBIDDEN, reason)
}
