//! Holds the requests for an actor that is not running, while one shared attempt wakes it.
//!
//! The attempt takes a pass the moment its wake returns and hands copies to its waiters, so a suspend
//! that follows at once drains them and cannot shut them out. It runs on the server's runtime and
//! outlives its waiters: a wake is never cancelled.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::names::ActorKey;
use hibernal_proxy::Refusal;
use hibernal_telemetry::metrics::METRICS;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};
use tracing::{Instrument, Span};

use crate::Config;
use crate::finder::{Finder, Way};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const RETRY_GROWTH: f64 = 1.1;
const RETRY_JITTER: f64 = 0.1;
const BUDGET_WITHOUT_LOT: Duration = Duration::from_secs(15);
/// After a wake that left the entrance shut. Doubles up to `FIRST_RETRY`.
const FIRST_PAUSE: Duration = Duration::from_millis(1);

type Outcome = Option<Result<Way, Refusal>>;

pub struct Lot {
    pub finder: Box<dyn Finder>,
    runtime: Handle,
    slots: Semaphore,
    retried: &'static [Code],
    budget: Duration,
    wake_timeout: Duration,
    attempts: Mutex<HashMap<ActorKey, watch::Receiver<Outcome>>>,
}

impl Lot {
    pub fn new(config: &Config, finder: Box<dyn Finder>, runtime: Handle) -> Arc<Self> {
        let (slots, retried, budget): (_, &[Code], _) = match config.park_max {
            0 => (usize::MAX, &[Code::Aborted], BUDGET_WITHOUT_LOT),
            slots => {
                (slots, &[Code::Aborted, Code::ResourceExhausted, Code::Unavailable], config.park_budget)
            }
        };
        Arc::new(Self {
            finder,
            runtime,
            slots: Semaphore::new(slots.min(Semaphore::MAX_PERMITS)),
            retried,
            budget,
            wake_timeout: config.wake_timeout,
            attempts: Mutex::default(),
        })
    }

    #[tracing::instrument(name = "wait for wake", skip_all)]
    pub async fn park(self: &Arc<Self>, actor: &ActorKey) -> Result<Way, Refusal> {
        let _slot = self.slots.try_acquire().map_err(|_| {
            Refusal::unavailable("too many requests are waiting for actors to wake; try again")
        })?;
        let (started, mut attempt) = (Instant::now(), self.join(actor));
        let finished = timeout(self.wake_timeout, attempt.wait_for(Option::is_some)).await;
        METRICS.ingress_wait_seconds.observe(started.elapsed().as_secs_f64());
        let name = || self.finder.name(actor);
        let finished = finished.map_err(|_| {
            let reason = format!("{} is still waking after {:?}; try again", name(), self.wake_timeout);
            Refusal::new(StatusCode::GATEWAY_TIMEOUT, reason)
        })?;
        finished.ok().and_then(|outcome| outcome.clone()).unwrap_or_else(|| Err(internal_failure(&name())))
    }

    fn join(self: &Arc<Self>, actor: &ActorKey) -> watch::Receiver<Outcome> {
        let mut attempts = self.attempts.lock();
        // An attempt whose wake panicked is still listed, with its channel closed.
        if let Some(attempt) = attempts.get(actor).filter(|attempt| attempt.has_changed().is_ok()) {
            return attempt.clone();
        }
        let (announce, attempt) = watch::channel(None);
        attempts.insert(actor.clone(), attempt.clone());
        drop(attempts);

        let (lot, actor) = (self.clone(), actor.clone());
        let first_waiter = Span::current();
        self.runtime.spawn(async move {
            let outcome = lot.wake(&actor).instrument(first_waiter).await;
            lot.attempts.lock().remove(&actor);
            announce.send_replace(Some(outcome));
        });
        attempt
    }

    async fn wake(&self, actor: &ActorKey) -> Result<Way, Refusal> {
        let (started, name) = (Instant::now(), || self.finder.name(actor));
        let (mut retry, mut pause, mut paused) = (FIRST_RETRY, FIRST_PAUSE, Duration::ZERO);
        loop {
            match self.finder.wake(actor).await {
                Ok(Some(way)) => return Ok(way),
                Ok(None) => {
                    // Another suspend got in first, or a crash is not on record yet. Only the pauses
                    // count against the budget, as a run of slow suspends is no failure.
                    if paused >= self.budget || started.elapsed() >= self.wake_timeout {
                        return Err(Refusal::unavailable(format!("{} is not taking requests", name())));
                    }
                    sleep(pause).await;
                    paused += pause;
                    pause = FIRST_RETRY.min(pause * 2);
                }
                Err(status) => {
                    let delay = retry.mul_f64(1.0 + RETRY_JITTER * fastrand::f64());
                    if !self.retried.contains(&status.code()) || started.elapsed() + delay > self.budget {
                        return Err(refusal(&name(), &status));
                    }
                    sleep(delay).await;
                    retry = retry.mul_f64(RETRY_GROWTH);
                }
            }
        }
    }
}

fn refusal(name: &str, status: &Status) -> Refusal {
    let code = match status.code() {
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Aborted | Code::FailedPrecondition | Code::ResourceExhausted | Code::Unavailable => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        _ => {
            tracing::warn!("cannot wake {name} for a request: {status}");
            return internal_failure(name);
        }
    };
    Refusal::new(code, format!("cannot wake {name}: {}", status.message()))
}

fn internal_failure(name: &str) -> Refusal {
    Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot wake {name}; see the server's log"))
}
