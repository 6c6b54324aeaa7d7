//! Emptying a worker. Each actor's lock is held from its suspend until it runs elsewhere, so its requests wait.

use std::future::ready;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use futures::{StreamExt, stream};
use hibernal_api::ate::{
    ActorState, DurabilityMode, ObjectRef, Snapshot, SuspendOptions, Tier, Worker, WorkerState,
};
use hibernal_store::{ActorRecord, Record};
use tonic::{Code, Status};

use super::{global, home, state};
use crate::errors::{OnRecord, Result};
use crate::locks::Taker;
use crate::{Control, lifecycle};

const MOVED_AT_ONCE: usize = 4;
/// A suspend that fails pauses its actor all the same.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
const PAUSE_FOR_ROOM: Duration = Duration::from_secs(30);

impl Control {
    /// Says whether it has left.
    pub(super) async fn let_leave(self: &Arc<Self>, name: &str) -> Result<bool> {
        let Some(mut worker) = self.find::<Worker>(&global(name)).await? else { return Ok(true) };
        if state(&worker) != WorkerState::Draining {
            let leave = |worker: &mut Worker| {
                let status = worker.status.get_or_insert_default();
                status.set_state(WorkerState::Draining);
                status.is_leaving = true;
            };
            worker = self.update(&worker, leave).await?;
            self.note_workers_changed().await?;
        }
        if self.is_needed(name).await? {
            self.start_drain(name, true);
            return Ok(false);
        }
        self.remove_worker(&worker).await.map(|_| true)
    }

    /// Whether it has an actor, a volume, or the only copy of a snapshot.
    pub(super) async fn is_needed(&self, worker: &str) -> Result<bool> {
        // In this order, an actor that is just being suspended is found by one or the other.
        Ok(!self.store.actors_on(worker).await.or_internal()?.is_empty()
            || self.store.actors_detaching().await.or_internal()?.iter().any(|it| it.volumes_on == worker)
            || !self.uploading_from(worker).await?.is_empty())
    }

    /// Unless the worker `is_leaving`, an actor with nowhere to go stays.
    pub(super) fn start_drain(self: &Arc<Self>, worker: &str, is_leaving: bool) {
        if self.stopping.is_cancelled() || !self.fleet.draining.lock().insert((worker.into(), is_leaving)) {
            return;
        }
        let (control, worker) = (self.clone(), worker.to_owned());
        self.operations.spawn(async move {
            if let Err(error) = control.drain(&worker, is_leaving).await {
                tracing::warn!("the drain of worker {worker} is delayed: {}", error.message());
                let is_full = error.code() == Code::ResourceExhausted && !is_leaving;
                let pause = if is_full { PAUSE_FOR_ROOM } else { PAUSE_AFTER_FAILURE };
                control.stopping.run_until_cancelled(tokio::time::sleep(pause)).await;
            }
            control.fleet.draining.lock().remove(&(worker, is_leaving));
        });
    }

    async fn drain(self: &Arc<Self>, worker: &str, is_leaving: bool) -> Result<()> {
        let actors = self.store.actors_on(worker).await.or_internal()?;
        // A golden build is waited for.
        let names: Vec<_> = actors.iter().filter(|it| !it.is_golden).map(Record::reference).collect();
        // After one failure no more are begun, since each would be paused for nothing.
        let failure = OnceLock::new();
        let moves = stream::iter(names).take_while(|_| ready(failure.get().is_none() || is_leaving));
        let move_off = async |name| match self.move_off(worker, name, is_leaving).await {
            Err(error) if error.code() != Code::NotFound => drop(failure.set(error)),
            _ => {}
        };
        moves.for_each_concurrent(MOVED_AT_ONCE, move_off).await;
        self.uploading_from(worker).await?.iter().for_each(|actor| self.upload_in_background(actor));
        failure.into_inner().map_or(Ok(()), Err)
    }

    async fn move_off(self: &Arc<Self>, worker: &str, name: ObjectRef, is_leaving: bool) -> Result<()> {
        let (_lock, actor) = self.lock_settled(&name, Taker::Housekeeping).await?;
        let is_there = actor.state() == ActorState::Running && actor.worker().is_some_and(|it| it == worker);
        if !is_there || self.stopping.is_cancelled() {
            return Ok(());
        }
        let template = self.template(&actor.template_uid).await?;
        if !is_leaving && self.next_berth(&mut self.place(&actor, &template).await?, &actor).await.is_err() {
            return Ok(());
        }
        let id = lifecycle::id(&actor)?;
        let before =
            self.host(&actor).await?.glance(vec![(id.clone(), None)]).await?.pop().unwrap_or_default();
        let options = SuspendOptions { mode: DurabilityMode::Synchronous.into(), ..Default::default() };
        let should_run = before.tier != Tier::Frozen;
        let suspended = self.save_and_stop(&ActorRecord { should_run, ..actor }, options).await?;
        if !should_run {
            return Ok(());
        }
        let woken = self.resume(suspended, &template, self.fleet.seen(worker).filter(|_| !is_leaving)).await;
        let woken = match woken {
            Err(error) if is_leaving => {
                tracing::warn!("actor {} will wake when a worker takes it: {}", id.key, error.message());
                return Ok(());
            }
            woken => woken?,
        };
        for hold in before.holds {
            let expiry = hold.expire_time.and_then(|time| SystemTime::try_from(time).ok());
            let left = expiry.and_then(|expiry| expiry.duration_since(SystemTime::now()).ok());
            self.host(&woken).await?.hold(&id, &hold.name, left.unwrap_or_default()).await?;
        }
        if home(&woken) == worker {
            return Err(Status::resource_exhausted(format!("no other worker takes actor {}", id.key)));
        }
        self.tell(&woken, &format!("moved from worker {worker}, which is draining")).await;
        Ok(())
    }

    async fn uploading_from(&self, worker: &str) -> Result<Vec<ActorRecord>> {
        let mut found = Vec::new();
        for actor in self.store.actors_uploading().await.or_internal()? {
            let is_there = |it: &&Snapshot| !it.is_durable() && it.worker == worker;
            let pending: Vec<_> =
                actor.snapshots().iter().filter(is_there).map(|it| it.uuid.clone()).collect();
            if !pending.is_empty() {
                let stranded = self.stranded(&actor, false).await?;
                found.extend(pending.iter().any(|uuid| !stranded.contains(uuid)).then_some(actor));
            }
        }
        Ok(found)
    }
}
