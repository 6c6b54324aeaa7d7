//! Making an actor's record and its node agree, by completing or unwinding what was cut short.

use std::sync::Arc;

use hibernal_api::ate::ActorState::{Deleting, Resuming, Reverting, Running, Suspended, Suspending};
use hibernal_api::ate::{CrashReason, SuspendOptions};
use hibernal_api::node::Instance;
use hibernal_store::{ActorRecord, Record};

use super::{id, is_of_wake, leave_worker};
use crate::errors::Result;
use crate::{Control, actors, fleet};

impl Control {
    pub(crate) async fn settle(self: &Arc<Self>, actor: ActorRecord) -> Result<ActorRecord> {
        match actor.state() {
            // Its build would hold the lock if it were alive.
            _ if actor.is_golden => self.remove_actor(&actor).await,
            Deleting => self.remove_actor(&actor).await,
            Reverting => self.finish_revert(&actor).await,
            Resuming | Running | Suspending => self.settle_on_worker(actor).await,
            _ => Ok(actor),
        }
    }

    /// The record was read before the worker's standing, and an instance carries on only after a write. So
    /// of a failover and a node's return, one loses, with or without the lock.
    async fn settle_on_worker(self: &Arc<Self>, actor: ActorRecord) -> Result<ActorRecord> {
        let (id, worker) = (id(&actor)?, fleet::home(&actor));
        let Some(member) = self.member(worker).await?.filter(|member| !member.has_fenced(&actor)) else {
            return self.lose(&actor, CrashReason::NodeLost, &format!("its worker {worker} was lost")).await;
        };
        let found = self.host(&actor).await?.instance(&id).await?;
        let found =
            found.filter(|it| actor.state() != Resuming || is_of_wake(it, actor.wake_generation() + 1));
        let running = match (actor.state(), found) {
            (_, Some(Instance { crash: Some(crash), .. })) => return self.record_crash(&actor, crash).await,
            (Resuming, None) => {
                let unwind = |actor: &mut ActorRecord| leave_worker(actor, Suspended);
                return Ok(self.try_detach(self.revise(&actor, unwind).await?).await);
            }
            (_, None) => {
                let why = "its sandbox is gone, as after a reboot of its machine";
                return self.lose(&actor, CrashReason::SandboxLost, why).await;
            }
            (Suspending, Some(_)) => return self.save_and_stop(&actor, SuspendOptions::default()).await,
            (Resuming, Some(instance)) => self.record_running(&actor, instance, &member).await?,
            (_, Some(Instance { is_waiting: false, .. })) => return Ok(actor),
            (_, Some(_)) if self.fleet.own().is_some() => actor,
            (_, Some(_)) => {
                let renew = |actor: &mut ActorRecord| {
                    actor.status_mut().worker_assignment.get_or_insert_default().worker_epoch =
                        member.epoch();
                };
                self.revise(&actor, renew).await?
            }
        };
        let node = self.fleet.node(&member, running.metadata().version);
        node.introduce(&id, &actors::introduction(&running, running.wake_generation())).await?;
        node.carry_on(&id).await.map(|()| running)
    }
}
