//! Revert and delete: the two ways to give up a sandbox without saving it.

use std::time::SystemTime;

use hibernal_api::ate::{ActorState, DeleteOptions, ObjectRef};
use hibernal_api::node::Stop;
use hibernal_store::{ActorRecord, Record};

use super::{id, leave_worker};
use crate::Control;
use crate::errors::{Result, check_guards, wrong_state};
use crate::locks::Taker;

impl Control {
    pub(crate) async fn revert(&self, name: &ObjectRef) -> Result<ActorRecord> {
        let (_lock, actor) = self.lock_settled(name, Taker::Call).await?;
        match actor.state() {
            // Every snapshot is durable, so there is no newer, local one to drop.
            ActorState::Suspended if actor.own_snapshot().is_some() => Ok(actor),
            ActorState::Suspended => Err(wrong_state(&actor, "it has no snapshot of its own to go back to")),
            _ => {
                let reverting = self.update(&actor, |it| it.status_mut().set_state(ActorState::Reverting));
                self.finish_revert(&reverting.await?).await
            }
        }
    }

    pub(super) async fn finish_revert(&self, actor: &ActorRecord) -> Result<ActorRecord> {
        self.node.stop(&id(actor)?, Stop::Discard).await;
        let reverted = self.update(actor, |actor| {
            leave_worker(actor, ActorState::Suspended);
            actor.status_mut().crash = None;
        });
        reverted.await
    }

    pub(crate) async fn delete_actor(&self, name: &ObjectRef, guards: DeleteOptions) -> Result<ActorRecord> {
        let (lock, actor) = self.lock(name, Taker::Call).await?;
        check_guards(&actor, &guards.uid, guards.version)?;
        let deleted = self.remove_actor(&actor).await?;
        drop(lock);
        self.collect().await;
        Ok(deleted)
    }

    /// From any state. Returns its last stored form.
    pub(crate) async fn remove_actor(&self, actor: &ActorRecord) -> Result<ActorRecord> {
        let deleting = self.update(actor, |actor| {
            actor.status_mut().set_state(ActorState::Deleting);
            actor.metadata_mut().delete_time.get_or_insert_with(|| SystemTime::now().into());
        });
        let actor = deleting.await?;
        self.node.stop(&id(&actor)?, Stop::Delete).await;
        self.delete(&actor).await?;
        Ok(actor)
    }
}
