//! An actor's states. Every function here that takes a record expects its actor's lock to be held.

mod discard;
mod loss;
mod resume;
mod save;
mod settle;
mod suspend;
mod tiers;

use std::sync::Arc;
use std::time::SystemTime;

use hibernal_api::ate::{ActorCrash, ActorState, Completion, ObjectRef, Snapshot};
use hibernal_api::names::ActorKey;
use hibernal_api::node::{ActorId, Instance, Stop};
use hibernal_store::{ActorRecord, Record};
use hibernal_telemetry::metrics::METRICS;
use tonic::Status;

pub use self::resume::with_last_lines;

use crate::Control;
use crate::errors::Result;
use crate::locks::{Lock, Taker};
use crate::replicas::News;

impl Control {
    pub(crate) async fn lock(&self, name: &ObjectRef, taker: Taker) -> Result<(Lock, ActorRecord)> {
        let lock = self.locks.take(&key(name)?, taker).await?;
        Ok((lock, self.addressed(name).await?))
    }

    /// The actor is RUNNING, SUSPENDED or CRASHED.
    pub(crate) async fn lock_settled(
        self: &Arc<Self>,
        name: &ObjectRef,
        taker: Taker,
    ) -> Result<(Lock, ActorRecord)> {
        let (lock, actor) = self.lock(name, taker).await?;
        if actor.state() == ActorState::Deleting {
            return Err(crate::errors::wrong_state(&actor, "delete it again to finish that"));
        }
        Ok((lock, self.settle(actor).await?))
    }

    pub(crate) async fn revise(
        &self,
        old: &ActorRecord,
        change: impl FnOnce(&mut ActorRecord),
    ) -> Result<ActorRecord> {
        let revised = self.update(old, |actor| {
            actor.current_since = None;
            change(actor);
        });
        revised.await.inspect(|new| self.after_write(old, new))
    }

    fn after_write(&self, old: &ActorRecord, new: &ActorRecord) {
        if old.resources.is_some() && new.resources.is_none() {
            self.spread(News::Vacancy);
        }
        let is_dropped = |it: &Snapshot| new.snapshots().iter().all(|kept| kept.uuid != it.uuid);
        if old.template_uid != new.template_uid || old.snapshots().iter().any(is_dropped) {
            self.collector.hurry();
        }
    }

    async fn record_crash(&self, actor: &ActorRecord, crash: ActorCrash) -> Result<ActorRecord> {
        let id = id(actor)?;
        tracing::warn!("actor {} crashed: {}", id.key, crash.message.escape_debug());
        METRICS.crashes.inc();
        let crashed = self.revise(actor, |actor| {
            leave_worker(actor, ActorState::Crashed);
            actor.should_run = false;
            actor.count_crash(SystemTime::now());
            actor.status_mut().crash = Some(crash);
        });
        let crashed = crashed.await?;
        // What is left has ended, or is found when its node is next compared with the records.
        let _ = self.end_instance(actor, Stop::Discard).await;
        Ok(self.try_detach(crashed).await)
    }

    /// It fails if the instance may still be live.
    async fn end_instance(&self, actor: &ActorRecord, how: Stop) -> Result<()> {
        let Some(worker) = actor.worker() else { return Ok(()) };
        if self.member(worker).await?.is_none_or(|member| member.has_fenced(actor)) {
            return Ok(());
        }
        self.host(actor).await?.stop(&id(actor)?, how).await
    }
}

pub fn key(name: &ObjectRef) -> Result<ActorKey> {
    name.try_into().map_err(|error| Status::invalid_argument(format!("actor: {error}")))
}

pub fn id(actor: &ActorRecord) -> Result<ActorId> {
    Ok(ActorId { key: key(&actor.reference())?, uid: actor.metadata().uid.clone() })
}

/// One that an earlier wake left has older memory than the actor's snapshot.
fn is_of_wake(instance: &Instance, generation: i64) -> bool {
    instance.generation.is_none_or(|its| its == generation)
}

fn note_completion(actor: &mut ActorRecord, exit_code: Option<i32>) {
    if let Some(exit_code) = exit_code {
        actor
            .status_mut()
            .completion
            .get_or_insert(Completion { exit_code, time: Some(SystemTime::now().into()) });
    }
}

fn leave_worker(actor: &mut ActorRecord, state: ActorState) {
    let node = actor.snapshot().map(|snapshot| snapshot.locality.clone());
    actor.resources = None;
    let status = actor.status_mut();
    status.set_state(state);
    status.worker_assignment = None;
    status.assigned_node = node.unwrap_or_default();
}
