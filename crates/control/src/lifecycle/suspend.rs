//! RUNNING, SUSPENDING, SUSPENDED. The order is: write, check, commit, and only then stop and collect.

use futures::{StreamExt, stream};
use hibernal_api::ate::{self, ActorState, ObjectRef, SnapshotOwner};
use hibernal_api::node::Stop;
use hibernal_store::{ActorRecord, Record, TemplateRecord};
use tonic::Status;

use super::{id, leave_worker};
use crate::errors::{Result, wrong_state};
use crate::locks::Taker;
use crate::{Control, templates};

/// More than the cores, because a suspend also waits for the disk.
const SUSPENDS_PER_CORE: usize = 2;

impl Control {
    pub(crate) async fn suspend(&self, name: &ObjectRef, taker: Taker) -> Result<ActorRecord> {
        let (_lock, actor) = self.lock_settled(name, taker).await?;
        match actor.state() {
            ActorState::Running => self.save_and_stop(&actor).await,
            ActorState::Suspended => Ok(actor),
            _ => Err(wrong_state(&actor, "try again")),
        }
    }

    pub(crate) async fn suspend_all(&self) {
        let at_once = SUSPENDS_PER_CORE * std::thread::available_parallelism().map_or(1, usize::from);
        let suspends = stream::iter(self.node.instances()).for_each_concurrent(at_once, async |instance| {
            let key = instance.actor.key;
            if let Err(error) = self.suspend(&key.to_ref(), Taker::Waiter).await {
                tracing::warn!("cannot suspend actor {key}: {}", error.message());
            }
        });
        suspends.await;
    }

    pub(super) async fn save_and_stop(&self, actor: &ActorRecord) -> Result<ActorRecord> {
        let (id, template) = (id(actor)?, self.template(&actor.template_uid).await?);
        let directory =
            format!("{}/atespaces/{}/actors/{}", self.location(&template), id.key.atespace, id.uid);
        let uuid = uuid::Uuid::new_v4().to_string();
        let uri = format!("{directory}/snapshots/{uuid}");
        let suspending = self.update(actor, |actor| {
            actor.status_mut().set_state(ActorState::Suspending);
            actor.pending_uri = Some(uri.clone());
            if !actor.directories.contains(&directory) {
                actor.directories.push(directory);
            }
        });
        let actor = suspending.await?;

        let save = async {
            self.node.capture(&id, &uri, templates::fidelity(&template)).await?;
            let snapshot = stored_snapshot(SnapshotOwner::Actor, uuid, uri, &actor, &template);
            let commit = |actor: &mut ActorRecord| {
                let status = actor.status_mut();
                status.last_assigned_generation += 1;
                let (generation, locality) = (status.last_assigned_generation, status.assigned_node.clone());
                status.snapshots = vec![ate::Snapshot { generation, locality, ..snapshot }];
                leave_worker(actor, ActorState::Suspended);
            };
            self.update(&actor, commit).await
        };
        let saved = save.await;
        match &saved {
            Ok(_) => self.node.stop(&id, Stop::Suspend).await,
            Err(failure) => {
                tracing::warn!("cannot suspend actor {}: {}", id.key, failure.message());
                self.node.carry_on(&id).await.map_err(|_| failure.clone())?;
                let unwind = |actor: &mut ActorRecord| {
                    actor.status_mut().set_state(ActorState::Running);
                    actor.pending_uri = None;
                };
                self.update(&actor, unwind).await.map_err(|_| failure.clone())?;
            }
        }
        self.collector.hurry();
        saved
            .map_err(|failure| Status::internal(format!("{}; the actor is still running", failure.message())))
    }
}

/// A snapshot of a running actor that is whole at `uri`.
pub fn stored_snapshot(
    owner: SnapshotOwner,
    uuid: String,
    uri: String,
    actor: &ActorRecord,
    template: &TemplateRecord,
) -> ate::Snapshot {
    let assignment = actor.actor.status.as_ref().and_then(|status| status.worker_assignment.as_ref());
    ate::Snapshot {
        uuid,
        owner: owner.into(),
        fidelity: templates::fidelity(template).into(),
        actor_template_uid: template.metadata().uid.clone(),
        durable_snapshot: Some(ate::SnapshotStorage {
            state: ate::SnapshotStorageState::Completed.into(),
            object: Some(ate::ObjectSnapshot { snapshot_uri: uri }),
        }),
        sandbox_runtime: assignment.and_then(|assignment| assignment.sandbox_runtime.clone()),
        ..Default::default()
    }
}
