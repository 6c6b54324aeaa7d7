//! Ending an instance.

use hibernal_api::node::{ActorId, Stop};

use crate::LocalNode;
use crate::pool::Remains;

impl LocalNode {
    pub(crate) async fn end(&self, actor: &ActorId, how: Stop) {
        if let Some(running) = self.running(actor) {
            self.instances.write().remove(&actor.key);
            running.entrance.cut();
            running.fence.end();
            running.sandbox.hang_up();
            running.notebook.withdraw();
            running.exit.close().await;
            running.seat.lock().take();
            running.recorder.finish().await;
            if let Some(desk) = &running.desk {
                desk.close().await;
            }

            let capture = running.last_capture.lock().take();
            let may_stay = how == Stop::Suspend && running.sandbox.spec().external_volumes().next().is_none();
            if let Some(capture) = capture.filter(|_| may_stay) {
                let (template_uid, provenance) =
                    running.notebook.read(|it| (it.template_uid.clone(), it.provenance.clone()));
                let (spec, stamps) = (running.sandbox.spec().clone(), running.stamps.lock().take());
                let remains =
                    Remains { actor_uid: actor.uid.clone(), template_uid, capture, spec, provenance, stamps };
                self.pool.keeping.keep(remains, running.sandbox.clone(), !self.pool.is_squeezed());
                running.recorder.tell("suspended");
            } else {
                running.sandbox.destroy().await;
                running.recorder.tell(if how == Stop::Suspend { "suspended" } else { "stopped" });
            }
        }
        if how == Stop::Delete {
            self.pool.keeping.discard(|remains| remains.actor_uid == actor.uid).await;
            self.logs.remove(&actor.uid);
        }
    }
}
