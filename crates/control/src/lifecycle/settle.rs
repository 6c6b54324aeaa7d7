//! Making an actor's record and its node agree, by completing or unwinding what was cut short.

use std::sync::Arc;
use std::time::SystemTime;

use hibernal_api::ate::ActorState::{Crashed, Deleting, Resuming, Reverting, Running, Suspended, Suspending};
use hibernal_api::ate::{ActorCrash, ActorState, CrashReason, SuspendOptions};
use hibernal_api::node::{Instance, Stop};
use hibernal_store::ActorRecord;

use super::{id, leave_worker};
use crate::Control;
use crate::errors::Result;

impl Control {
    pub(crate) async fn settle(self: &Arc<Self>, actor: ActorRecord) -> Result<ActorRecord> {
        let id = id(&actor)?;
        match (actor.state(), self.node.instance(&id)) {
            // Its build would hold the lock if it were alive.
            _ if actor.is_golden => self.remove_actor(&actor).await,
            (Deleting, _) => self.remove_actor(&actor).await,
            (Reverting, _) => self.finish_revert(&actor).await,
            (Suspended | Crashed | ActorState::Unspecified, _) => {
                self.node.stop(&id, Stop::Discard).await;
                Ok(actor)
            }
            (_, Some(Instance { crash: Some(crash), .. })) => self.record_crash(&actor, crash).await,
            (Running | Suspending, None) => self.record_crash(&actor, lost()).await,
            // It took no request, so nothing is lost.
            (Resuming, None) => self.revise(&actor, |actor| leave_worker(actor, Suspended)).await,
            (Resuming, Some(instance)) => {
                self.node.carry_on(&id).await?;
                self.record_running(&actor, instance, &self.own_worker().await?).await
            }
            (Running, Some(_)) => {
                self.policies.track(&actor);
                self.node.carry_on(&id).await.map(|()| actor)
            }
            (Suspending, Some(_)) => self.save_and_stop(&actor, SuspendOptions::default()).await,
        }
    }
}

fn lost() -> ActorCrash {
    ActorCrash {
        message: "its sandbox is gone, as after a reboot of its machine".into(),
        crash_time: Some(SystemTime::now().into()),
        reason: CrashReason::SandboxLost.into(),
        ..Default::default()
    }
}
