//! Calls that move an actor between tiers, or keep it in one, without changing its state.

use std::sync::Arc;
use std::time::Duration;

use hibernal_api::ate::{ActorState, ObjectRef, Tier};
use hibernal_store::ActorRecord;

use super::id;
use crate::errors::{Result, wrong_state};
use crate::locks::Taker;
use crate::{Control, fleet};

impl Control {
    pub(crate) async fn demote(self: &Arc<Self>, name: &ObjectRef, tier: Tier) -> Result<ActorRecord> {
        let (_lock, actor) = self.lock_settled(name, Taker::Call).await?;
        match (actor.state(), tier, actor.snapshot()) {
            (ActorState::Running, Tier::Frozen, _) => {
                self.host(&actor).await?.freeze(&id(&actor)?, true).await?
            }
            (_, Tier::Frozen, _) => return Err(wrong_state(&actor, "only a running actor can be frozen")),
            (ActorState::Suspended, _, None) => {}
            (ActorState::Suspended, _, Some(snapshot)) => {
                let golden = self.unlock_golden(&*self.template_of(&actor).await?).await?;
                if let Some(member) = self.member(fleet::home(&actor)).await? {
                    let (node, snapshot) = (self.fleet.node(&member, 0), self.unlock(snapshot).await?);
                    node.evict(&id(&actor)?, &snapshot, golden.as_ref(), tier).await?;
                }
            }
            _ => return Err(wrong_state(&actor, "suspend it first")),
        }
        Ok(actor)
    }

    pub(crate) async fn hold(
        self: &Arc<Self>,
        name: &ObjectRef,
        hold: &str,
        duration: Duration,
    ) -> Result<ActorRecord> {
        let (_lock, actor) = if duration.is_zero() {
            self.lock_settled(name, Taker::Waiter).await?
        } else {
            self.lock_awake(name, Taker::Waiter).await.map(|(lock, actor, _)| (lock, actor))?
        };
        if actor.state() == ActorState::Running {
            self.host(&actor).await?.hold(&id(&actor)?, hold, duration).await?;
        }
        Ok(actor)
    }
}
