//! RUNNING, SUSPENDING, SUSPENDED. The order is: write, check, commit, and only then stop.

use std::sync::Arc;

use futures::{StreamExt, stream};
use hibernal_api::ate::{ActorState, DurabilityMode, ObjectRef};
use hibernal_api::node::Stop;
use hibernal_store::{ActorRecord, Record};
use tonic::{Code, Status};

use super::{id, leave_worker};
use crate::errors::{Result, wrong_state};
use crate::locks::Taker;
use crate::{Control, saves_at_once};

impl Control {
    pub(crate) async fn suspend(
        self: &Arc<Self>,
        name: &ObjectRef,
        taker: Taker,
        mode: DurabilityMode,
    ) -> Result<ActorRecord> {
        let (_lock, actor) = self.lock_settled(name, taker).await?;
        match actor.state() {
            ActorState::Running => self.save_and_stop(&actor, mode).await,
            ActorState::Suspended if mode == DurabilityMode::Synchronous => self.upload_newest(actor).await,
            ActorState::Suspended => Ok(actor),
            _ => Err(wrong_state(&actor, "try again")),
        }
    }

    pub(crate) async fn suspend_all(self: &Arc<Self>) {
        let suspends =
            stream::iter(self.node.instances()).for_each_concurrent(saves_at_once(), async |instance| {
                let key = instance.actor.key;
                if let Err(error) =
                    self.suspend(&key.to_ref(), Taker::Waiter, DurabilityMode::Asynchronous).await
                {
                    tracing::warn!("cannot suspend actor {key}: {}", error.message());
                }
            });
        suspends.await;
    }

    pub(crate) async fn save_and_stop(
        self: &Arc<Self>,
        actor: &ActorRecord,
        mode: DurabilityMode,
    ) -> Result<ActorRecord> {
        let (id, name) = (id(actor)?, actor.reference());
        let actor = self.revise(actor, |actor| actor.status_mut().set_state(ActorState::Suspending)).await?;
        let leave = |actor: &mut ActorRecord| leave_worker(actor, ActorState::Suspended);
        let save = async {
            if mode != DurabilityMode::Synchronous {
                return self.save(&actor, true, leave).await;
            }
            // If the upload fails, the snapshot stays as a checkpoint of an actor that goes on.
            let uploaded = self.upload_newest(self.save(&actor, true, |_| ()).await?).await?;
            self.revise(&uploaded, leave).await
        };
        let failure = match save.await {
            Ok(suspended) => {
                self.node.stop(&id, Stop::Suspend).await;
                return Ok(suspended);
            }
            Err(failure) => failure,
        };
        tracing::warn!("cannot suspend actor {}: {}", id.key, failure.message());
        let unwind = async {
            self.node.carry_on(&id).await?;
            self.revise(&self.addressed(&name).await?, |it| it.status_mut().set_state(ActorState::Running))
                .await
        };
        unwind.await.map_err(|_| failure.clone())?;
        let code = if failure.code() == Code::Unavailable { Code::Unavailable } else { Code::Internal };
        Err(Status::new(code, format!("{}; the actor is still running", failure.message())))
    }
}
