//! Doing to actors what their policies and their node ask for.
//!
//! Each action takes the actor's lock as housekeeping and looks again at why it is there, since the
//! actor may have moved on meanwhile.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hibernal_api::ate::{ActorState, SnapshotFidelity, SuspendOptions, Tier};
use hibernal_api::names::ActorKey;
use hibernal_api::node::{ActorId, Chore, Event};
use hibernal_api::weak_map::WeakMap;
use hibernal_store::Record;
use parking_lot::Mutex;
use tokio::sync::oneshot::Sender;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use crate::errors::Result;
use crate::locks::Taker;
use crate::{Control, lifecycle, saves_at_once};

const PERIOD: Duration = Duration::from_millis(250);
/// A suspend that fails pauses the actor all the same, so it is not tried again at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);
const ASKER_WAITS: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Policies {
    /// Those that an action has been started for.
    busy: Mutex<HashSet<ActorKey>>,
    /// By worker.
    saves: WeakMap<String, Semaphore>,
}

impl Policies {
    async fn turn_to_save(&self, worker: &str) -> Option<OwnedSemaphorePermit> {
        self.saves.get_or(worker.into(), || Semaphore::new(saves_at_once())).acquire_owned().await.ok()
    }
}

impl Control {
    pub(crate) async fn watch_due_times(self: Arc<Self>) {
        loop {
            sleep(PERIOD).await;
            for actor in self.store.actors_due(SystemTime::now()).await.unwrap_or_default() {
                if let Ok(id) = lifecycle::id(&actor) {
                    self.start_action(id.key.clone(), self.clone().act_on_due(id.key));
                }
            }
        }
    }

    pub(crate) async fn hear(self: Arc<Self>, worker: String, id: ActorId, event: Event) {
        match event {
            Event::Crashed => {
                report(&id.key, self.lock_settled(&id.key.to_ref(), Taker::Housekeeping).await.map(drop));
            }
            Event::Completed => _ = report(&id.key, self.complete(&id.key.to_ref()).await),
            Event::Posted(event, poster) => {
                _ = self.post_event(&id.uid, event).await.map(|id| poster.send(id))
            }
            Event::AskedForCheckpoint(asker) => {
                let saved = self.checkpoint_for(&worker, &id, &asker).await;
                let _ = asker.send(saved);
            }
            Event::Due => self.start_action(id.key.clone(), self.clone().do_chore(worker, id)),
            Event::ShouldMakeRoom => self.start_action(id.key.clone(), self.clone().suspend_if_frozen(id)),
        }
    }

    async fn checkpoint_for(
        self: &Arc<Self>,
        worker: &str,
        id: &ActorId,
        asker: &Sender<Result<i32>>,
    ) -> Result<i32> {
        let name = id.key.to_ref();
        // A wake holds the lock until a probe passes, which the asker may be holding up. That is no time
        // to keep others from their turn.
        let woken = timeout(ASKER_WAITS, self.lock(&name, Taker::Housekeeping)).await;
        drop(woken.map_err(|_| Status::unavailable("it is busy, or still waking"))?);
        let _turn = self.policies.turn_to_save(worker).await;
        let (_lock, actor) = self.lock(&name, Taker::Housekeeping).await?;
        if asker.is_closed() || actor.metadata().uid != id.uid {
            return Err(Status::cancelled("the instance that asked has ended"));
        }
        Ok(self.save_running(&actor).await?.snapshot().map_or(0, |snapshot| snapshot.generation))
    }

    async fn suspend_if_frozen(self: Arc<Self>, id: ActorId) -> Result<()> {
        let (_lock, actor) = self.lock_settled(&id.key.to_ref(), Taker::Housekeeping).await?;
        let glances = self.host(&actor).await?.glance(vec![(id, None)]).await?;
        if actor.state() == ActorState::Running && glances.iter().any(|it| it.tier == Tier::Frozen) {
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

    async fn do_chore(self: Arc<Self>, worker: String, id: ActorId) -> Result<()> {
        let Some(chore) = self.node_at(&worker, 0).await?.chore(&id).await? else { return Ok(()) };
        let _turn = if chore == Chore::Freeze { None } else { self.policies.turn_to_save(&worker).await };
        let (_lock, actor) = self.lock_settled(&id.key.to_ref(), Taker::Housekeeping).await?;
        if actor.state() != ActorState::Running || self.stopping.is_cancelled() {
            return Ok(());
        }
        let node = self.host(&actor).await?;
        if node.chore(&id).await? != Some(chore) {
            return Ok(());
        }
        if chore == Chore::Checkpoint {
            return self.save(&actor, false, SnapshotFidelity::Unspecified, |_, _| ()).await.map(drop);
        }
        // Freezing is refused if a request has just come, so an idle suspend never cuts one.
        let may_go_on = chore == Chore::Suspend || node.freeze(&id, false).await.is_ok();
        if may_go_on && chore != Chore::Freeze {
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
        if actor.should_run && actor.state() == ActorState::Suspended {
            // The write puts the next try off.
            self.revise(&actor, |_| ()).await?;
            drop(lock);
            let _ = self.lock_awake(&key.to_ref(), Taker::Housekeeping).await;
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
