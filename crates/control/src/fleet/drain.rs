//! Emptying a worker. Each actor's lock is held from its suspend until it runs elsewhere, so its requests wait.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::{StreamExt, stream};
use hibernal_api::ate::{ActorState, DurabilityMode, ObjectRef, SuspendOptions, Tier, Worker, WorkerState};
use hibernal_store::{ActorRecord, Record};
use tonic::Code;

use super::{global, state};
use crate::errors::{OnRecord, Result};
use crate::locks::Taker;
use crate::{Control, lifecycle};

const MOVED_AT_ONCE: usize = 4;
/// A suspend that fails pauses its actor all the same.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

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
        if self.stopping.is_cancelled() || !self.fleet.draining.lock().insert(worker.into()) {
            return;
        }
        let (control, worker) = (self.clone(), worker.to_owned());
        self.operations.spawn(async move {
            if let Err(error) = control.drain(&worker, is_leaving).await {
                tracing::warn!("the drain of worker {worker} is delayed: {}", error.message());
                control.stopping.run_until_cancelled(tokio::time::sleep(PAUSE_AFTER_FAILURE)).await;
            }
            control.fleet.draining.lock().remove(&worker);
        });
    }

    async fn drain(self: &Arc<Self>, worker: &str, is_leaving: bool) -> Result<()> {
        let actors = self.store.actors_on(worker).await.or_internal()?;
        // A golden build is waited for.
        let names: Vec<_> = actors.iter().filter(|it| !it.is_golden).map(Record::reference).collect();
        let moves = stream::iter(names).map(|name| self.move_off(worker, name, is_leaving));
        let outcomes: Vec<_> = moves.buffer_unordered(MOVED_AT_ONCE).collect().await;
        self.uploading_from(worker).await?.iter().for_each(|actor| self.upload_in_background(actor));
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .find(|it| it.code() != Code::NotFound)
            .map_or(Ok(()), Err)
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
        let suspended = self.save_and_stop(&actor, options).await?;
        if before.tier == Tier::Frozen {
            return Ok(());
        }
        let moved = async {
            let moved = self.resume(suspended, &template).await?;
            self.tell(&moved, &format!("moved from worker {worker}, which is draining")).await;
            for hold in before.holds {
                let expiry = hold.expire_time.and_then(|time| SystemTime::try_from(time).ok());
                let left = expiry.and_then(|expiry| expiry.duration_since(SystemTime::now()).ok());
                self.host(&moved).await?.hold(&id, &hold.name, left.unwrap_or_default()).await?;
            }
            Result::Ok(())
        };
        if let Err(error) = moved.await {
            tracing::warn!("actor {} was suspended for a drain, and not woken: {}", id.key, error.message());
        }
        Ok(())
    }

    async fn uploading_from(&self, worker: &str) -> Result<Vec<ActorRecord>> {
        let mut actors = self.store.actors_uploading().await.or_internal()?;
        actors.retain(|actor| actor.snapshots().iter().any(|it| !it.is_durable() && it.worker == worker));
        Ok(actors)
    }
}
