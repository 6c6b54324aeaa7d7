//! Revert, roll back and delete: the ways to give up a sandbox without saving it.

use std::sync::Arc;
use std::time::SystemTime;

use futures::future::join_all;
use hibernal_api::ate::{ActorState, ObjectRef, OnNodeLoss, SnapshotOwner};
use hibernal_api::node::{Node, Stop};
use hibernal_store::{ActorRecord, Record};
use tonic::Status;

use super::id;
use super::loss::go_back;
use crate::errors::{Result, wrong_state};
use crate::fleet::home;
use crate::locks::Taker;
use crate::replicas::News;
use crate::{Control, actors, history};

impl Control {
    pub(crate) async fn revert(self: &Arc<Self>, name: &ObjectRef) -> Result<ActorRecord> {
        let (_lock, actor) = self.lock_settled(name, Taker::Call).await?;
        let stranded = self.stranded(&actor, true).await?;
        let is_suspended = actor.state() == ActorState::Suspended && stranded.is_empty();
        match actor.snapshot().map(|it| it.owner()) {
            // A PENDING snapshot is on its way to storage already, and is not dropped.
            Some(SnapshotOwner::Actor) if is_suspended => Ok(actor),
            _ if is_suspended => Err(wrong_state(&actor, "it has no snapshot of its own to go back to")),
            _ => {
                let reverting = self.revise(&actor, |actor| {
                    actor.status_mut().set_state(ActorState::Reverting);
                    actor.status_mut().snapshots.retain(|snapshot| !stranded.contains(&snapshot.uuid));
                });
                self.finish_revert(&reverting.await?).await
            }
        }
    }

    pub(crate) async fn roll_back(
        self: &Arc<Self>,
        name: &ObjectRef,
        generation: i32,
    ) -> Result<ActorRecord> {
        let (_lock, actor) = self.lock_settled(name, Taker::Call).await?;
        let Some(chosen) = actor.snapshots().iter().find(|snapshot| snapshot.generation == generation) else {
            let kept: Vec<_> = actor.snapshots().iter().map(|snapshot| snapshot.generation).collect();
            return Err(Status::not_found(format!(
                "generation {generation} is not kept; the actor has {kept:?}"
            )));
        };
        if self.stranded(&actor, true).await?.contains(&chosen.uuid) {
            return Err(Status::failed_precondition(format!(
                "generation {generation} was only on worker {}, which is out of reach",
                chosen.worker
            )));
        }
        let (old, new) =
            (self.template(&actor.template_uid).await?, self.template(&chosen.actor_template_uid).await?);
        let reverting = self.revise(&actor, |actor| {
            actor.status_mut().set_state(ActorState::Reverting);
            actor.status_mut().completion = None;
            actors::move_to(actor, &old, &new);
            history::add(actor, chosen.clone());
        });
        let reverting = reverting.await?;
        self.tell(&actor, &format!("rolled back to snapshot {generation}")).await;
        self.finish_revert(&reverting).await
    }

    pub(crate) async fn finish_revert(&self, actor: &ActorRecord) -> Result<ActorRecord> {
        self.end_instance(actor, Stop::Discard).await?;
        let stranded = self.stranded(actor, actor.policy().on_node_loss() == OnNodeLoss::FailOver).await?;
        let reverted = self.revise(actor, |actor| go_back(actor, &stranded)).await?;
        let own = reverted.snapshot().map(|snapshot| format!("snapshot {}", snapshot.generation));
        self.tell(actor, &format!("will wake from {}", own.as_deref().unwrap_or("its template"))).await;
        Ok(self.try_detach(reverted).await)
    }

    pub(crate) async fn delete_actor(
        &self,
        name: &ObjectRef,
        guard: impl FnOnce(&ActorRecord) -> Result<()>,
    ) -> Result<ActorRecord> {
        let (lock, actor) = self.lock(name, Taker::Call).await?;
        guard(&actor)?;
        let deleted = self.remove_actor(&actor).await?;
        drop(lock);
        self.collect_briefly().await;
        Ok(deleted)
    }

    /// From any state. Returns its last stored form.
    pub(crate) async fn remove_actor(&self, actor: &ActorRecord) -> Result<ActorRecord> {
        let deleting = self.revise(actor, |actor| {
            actor.status_mut().set_state(ActorState::Deleting);
            actor.metadata_mut().delete_time.get_or_insert_with(|| SystemTime::now().into());
        });
        let actor = deleting.await?;
        self.end_instance(&actor, Stop::Delete).await?;
        let actor = self.delete_volumes(actor).await?;
        self.remove_traces(&actor).await;
        self.delete(&actor).await?;
        self.access.note_change(&actor.actor, None);
        self.spread(News::Events(actor.metadata().uid.clone()));
        self.spread(News::Vacancy);
        Ok(actor)
    }

    /// Its logs and resident copies, wherever it has been.
    async fn remove_traces(&self, actor: &ActorRecord) {
        let stop = |node: Arc<dyn Node>| async move { node.stop(&id(actor)?, Stop::Delete).await };
        let earlier = actor.visited.iter().map(String::as_str).filter(|it| *it != home(actor));
        let workers: Vec<_> = earlier.chain(actor.worker().is_none().then(|| home(actor))).collect();
        join_all(workers.into_iter().map(|it| self.fleet.ask(it, actor.metadata().version, stop))).await;
    }
}
