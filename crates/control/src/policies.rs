//! Doing to actors what their policies and their node ask for.
//!
//! Each action takes the actor's lock as housekeeping and looks again at why it is there, since the
//! actor may have moved on meanwhile.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hibernal_api::ate::{ActorState, Policy, SnapshotFidelity, SuspendOptions};
use hibernal_api::names::ActorKey;
use hibernal_api::node::{Activity, ActorId, Event};
use hibernal_store::{ActorRecord, Record};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::sync::oneshot::Sender;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use crate::errors::Result;
use crate::locks::Taker;
use crate::{Control, lifecycle, saves_at_once};

const PERIOD: Duration = Duration::from_millis(250);
/// A suspend that fails pauses the actor all the same, so it is not tried again at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);
const ASKER_WAITS: Duration = Duration::from_secs(10);

pub struct Policies {
    /// The running actors whose policy has a timer.
    watched: Mutex<HashMap<String, (ActorId, Policy)>>,
    /// The uids of those whose workloads have asked to be suspended.
    asking: Mutex<HashMap<String, ActorId>>,
    /// Those that an action has been started for.
    busy: Mutex<HashSet<ActorKey>>,
    saves: Semaphore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Freeze,
    /// Only if no request is open.
    SuspendIdle,
    Suspend,
    Checkpoint,
}

impl Policies {
    pub fn new() -> Self {
        Self {
            watched: Mutex::default(),
            asking: Mutex::default(),
            busy: Mutex::default(),
            saves: Semaphore::new(saves_at_once()),
        }
    }

    /// Call it with each new form of a record.
    pub fn track(&self, actor: &ActorRecord) {
        let (policy, uid) = (actor.policy(), &actor.metadata().uid);
        let has_timer = policy.freeze().or(policy.suspend()).or(policy.checkpoint()).is_some();
        match lifecycle::id(actor) {
            Ok(id) if has_timer && actor.state() == ActorState::Running => {
                self.watched.lock().insert(uid.clone(), (id, policy))
            }
            _ => self.watched.lock().remove(uid),
        };
    }
}

fn next_action(
    policy: &Policy,
    Activity { idle_for, is_frozen, wants_suspend, unsaved_for }: Activity,
) -> Option<Action> {
    let is_idle = |after: Option<Duration>| after.is_some_and(|after| idle_for >= after);
    if wants_suspend {
        Some(Action::Suspend)
    } else if is_idle(policy.suspend()) {
        Some(Action::SuspendIdle)
    } else if policy.checkpoint().zip(unsaved_for).is_some_and(|(period, unsaved)| unsaved >= period) {
        Some(Action::Checkpoint)
    } else {
        (is_idle(policy.freeze()) && !is_frozen).then_some(Action::Freeze)
    }
}

impl Control {
    pub(crate) async fn apply_policies(self: Arc<Self>) {
        while self.stopping.run_until_cancelled(sleep(PERIOD)).await.is_some() {
            let mut watched: Vec<_> = self.policies.watched.lock().values().cloned().collect();
            self.policies.asking.lock().retain(|_, id| {
                watched.push((id.clone(), Policy::default()));
                // It may have asked while it was still waking.
                self.node.activity(id).map_or_else(|| self.locks.is_taken(&id.key), |it| it.wants_suspend)
            });
            for (id, policy) in watched {
                if let Some(action) =
                    self.node.activity(&id).and_then(|activity| next_action(&policy, activity))
                {
                    self.start_action(id.key.clone(), self.clone().act_on_running(id, action));
                }
            }
            for actor in self.store.actors_due(SystemTime::now()).await.unwrap_or_default() {
                if let Ok(id) = lifecycle::id(&actor) {
                    self.start_action(id.key.clone(), self.clone().act_on_due(id.key));
                }
            }
        }
    }

    pub(crate) async fn hear(self: Arc<Self>, id: ActorId, event: Event) {
        match event {
            Event::Crashed => {
                report(&id.key, self.lock_settled(&id.key.to_ref(), Taker::Housekeeping).await.map(drop));
            }
            Event::Completed => _ = report(&id.key, self.complete(&id.key.to_ref()).await),
            Event::Posted(event, poster) => {
                _ = self.post_event(&id.uid, event).await.map(|id| poster.send(id))
            }
            Event::AskedForCheckpoint(asker) => {
                let saved = self.checkpoint_for(&id, &asker).await;
                let _ = asker.send(saved);
            }
            Event::AskedToSuspend => drop(self.policies.asking.lock().insert(id.uid.clone(), id)),
            Event::ShouldMakeRoom => self.start_action(id.key.clone(), self.clone().suspend_if_frozen(id)),
        }
    }

    async fn checkpoint_for(self: &Arc<Self>, id: &ActorId, asker: &Sender<Result<i32>>) -> Result<i32> {
        let name = id.key.to_ref();
        // A wake holds the lock until a probe passes, which the asker may be holding up. That is no time
        // to keep others from their turn.
        let woken = timeout(ASKER_WAITS, self.lock(&name, Taker::Housekeeping)).await;
        drop(woken.map_err(|_| Status::unavailable("it is busy, or still waking"))?);
        let _turn = self.policies.saves.acquire().await;
        let (_lock, actor) = self.lock(&name, Taker::Housekeeping).await?;
        if asker.is_closed() || actor.metadata().uid != id.uid {
            return Err(Status::cancelled("the instance that asked has ended"));
        }
        Ok(self.save_running(&actor).await?.snapshot().map_or(0, |snapshot| snapshot.generation))
    }

    async fn suspend_if_frozen(self: Arc<Self>, id: ActorId) -> Result<()> {
        let (_lock, actor) = self.lock_settled(&id.key.to_ref(), Taker::Housekeeping).await?;
        if self.node.activity(&id).is_some_and(|activity| activity.is_frozen) {
            self.save_and_stop(&actor, SuspendOptions::default()).await?;
        }
        Ok(())
    }

    fn start_action(
        self: &Arc<Self>,
        key: ActorKey,
        action: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        if self.policies.busy.lock().insert(key.clone()) {
            let control = self.clone();
            self.operations.spawn(async move {
                if !report(&key, action.await) {
                    control.stopping.run_until_cancelled(sleep(PAUSE_AFTER_FAILURE)).await;
                }
                control.policies.busy.lock().remove(&key);
            });
        }
    }

    async fn act_on_running(self: Arc<Self>, id: ActorId, action: Action) -> Result<()> {
        let _turn = if action == Action::Freeze { None } else { self.policies.saves.acquire().await.ok() };
        let (_lock, actor) = self.lock_settled(&id.key.to_ref(), Taker::Housekeeping).await?;
        let still_wanted =
            self.node.activity(&id).and_then(|activity| next_action(&actor.policy(), activity));
        if still_wanted != Some(action) || self.stopping.is_cancelled() {
            return Ok(());
        }
        if action == Action::Checkpoint {
            return self.save(&actor, false, SnapshotFidelity::Unspecified, |_| ()).await.map(drop);
        }
        // Freezing is refused if a request has just come, so an idle suspend never cuts one.
        let may_go_on = action == Action::Suspend || self.node.freeze(&id, false).await.is_ok();
        if may_go_on && action != Action::Freeze {
            self.save_and_stop(&actor, SuspendOptions::default()).await?;
        }
        Ok(())
    }

    async fn act_on_due(self: Arc<Self>, key: ActorKey) -> Result<()> {
        let (lock, actor) = self.lock(&key.to_ref(), Taker::Housekeeping).await?;
        if let Some(alarm) = actor.next_alarm().filter(|it| it.due() <= Some(SystemTime::now())).cloned() {
            return self.ring(lock, actor, alarm).await;
        }
        if actor.due().is_none_or(|due| due > SystemTime::now()) {
            return Ok(());
        }
        if !actor.will_recover() {
            tracing::info!("deleting actor {key}, as its policy says");
            return self.remove_actor(&actor).await.map(|_| self.collector.hurry());
        }
        let mut recovering = actor;
        recovering.status_mut().recoveries += 1;
        self.finish_revert(&recovering).await?;
        drop(lock);
        // A wake that fails is a crash like any other, or leaves the actor for the next request.
        let _ = self.lock_awake(&key.to_ref(), Taker::Housekeeping).await;
        Ok(())
    }
}

/// Says whether all is well.
fn report(actor: &ActorKey, outcome: Result<()>) -> bool {
    let failure = outcome.err().filter(|error| error.code() != Code::NotFound);
    failure.inspect(|error| tracing::warn!("cannot tend to actor {actor}: {}", error.message())).is_none()
}
