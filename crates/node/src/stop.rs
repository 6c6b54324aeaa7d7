//! Ending an instance.

use hibernal_api::node::{ActorId, Stop};

use crate::LocalNode;

impl LocalNode {
    pub(crate) async fn end(&self, actor: &ActorId, how: Stop) {
        if let Some(running) = self.running(actor) {
            self.instances.write().remove(&actor.key);
            running.entrance.cut();
            running.sandbox.disown();
            running.slot.lock().take();
            running.recorder.finish().await;

            let (sandbox, capture) = (running.sandbox.clone(), running.worth_parking.lock().take());
            match (how, capture) {
                (Stop::Suspend, Some(uri)) => {
                    self.pool.parking.park(&actor.uid, &running.note.template_uid, uri, sandbox);
                }
                // It is paused and out of reach, so the caller need not wait.
                (Stop::Suspend, None) => drop(self.chores.spawn(async move { sandbox.destroy().await })),
                _ => sandbox.destroy().await,
            }
            running.recorder.tell(if how == Stop::Suspend { "suspended" } else { "stopped" });
        }
        if how == Stop::Delete {
            self.pool.parking.discard(|parked| parked.actor_uid == actor.uid).await;
            self.logs.remove(&actor.uid);
        }
    }
}
