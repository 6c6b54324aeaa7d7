//! An actor's states. Every function here that takes a record expects its actor's lock to be held.

mod discard;
mod resume;
mod settle;
mod suspend;

use hibernal_api::ate::{ActorCrash, ActorState, ObjectRef};
use hibernal_api::names::ActorKey;
use hibernal_api::node::{ActorId, Stop};
use hibernal_store::{ActorRecord, Record};
use tonic::Status;

pub use self::resume::with_last_lines;
pub use self::suspend::stored_snapshot;
use crate::Control;
use crate::errors::Result;
use crate::locks::{Lock, Taker};

impl Control {
    pub(crate) async fn lock(&self, name: &ObjectRef, taker: Taker) -> Result<(Lock, ActorRecord)> {
        let lock = self.locks.take(&key(name)?, taker).await?;
        Ok((lock, self.addressed(name).await?))
    }

    /// The actor is RUNNING, SUSPENDED or CRASHED.
    pub(crate) async fn lock_settled(&self, name: &ObjectRef, taker: Taker) -> Result<(Lock, ActorRecord)> {
        let (lock, actor) = self.lock(name, taker).await?;
        if actor.state() == ActorState::Deleting {
            return Err(crate::errors::wrong_state(&actor, "delete it again to finish that"));
        }
        Ok((lock, self.settle(actor).await?))
    }

    async fn record_crash(&self, actor: &ActorRecord, crash: ActorCrash) -> Result<ActorRecord> {
        let id = id(actor)?;
        tracing::warn!("actor {} crashed: {}", id.key, crash.message.escape_debug());
        let crashed = self.update(actor, |actor| {
            leave_worker(actor, ActorState::Crashed);
            actor.status_mut().crash = Some(crash);
        });
        let crashed = crashed.await?;
        self.node.stop(&id, Stop::Discard).await;
        Ok(crashed)
    }
}

pub fn key(name: &ObjectRef) -> Result<ActorKey> {
    name.try_into().map_err(|error| Status::invalid_argument(format!("actor: {error}")))
}

pub fn id(actor: &ActorRecord) -> Result<ActorId> {
    Ok(ActorId { key: key(&actor.reference())?, uid: actor.metadata().uid.clone() })
}

fn leave_worker(actor: &mut ActorRecord, state: ActorState) {
    let node = actor.snapshot().map(|snapshot| snapshot.locality.clone());
    (actor.pending_uri, actor.resources) = (None, None);
    let status = actor.status_mut();
    status.set_state(state);
    status.worker_assignment = None;
    status.assigned_node = node.unwrap_or_default();
}
