//! What becomes of an actor whose sandbox, or the only copy of whose snapshot, is out of reach.

use std::sync::Arc;
use std::time::SystemTime;

use futures::FutureExt;
use futures::future::BoxFuture;
use hibernal_api::ate::{ActorCrash, ActorState, CrashReason, ObjectRef, OnNodeLoss, Snapshot, Worker};
use hibernal_store::{ActorRecord, Record};
use tonic::{Code, Status};

use super::{id, leave_worker};
use crate::Control;
use crate::errors::{Result, title};
use crate::fleet::Standing;
use crate::locks::Taker;

impl Control {
    /// Its instance is gone, or will never run again.
    pub(super) async fn lose(
        self: &Arc<Self>,
        actor: &ActorRecord,
        reason: CrashReason,
        why: &str,
    ) -> Result<ActorRecord> {
        if !actor.fails_over {
            let crash_time = Some(SystemTime::now().into());
            let crash =
                ActorCrash { message: why.into(), crash_time, reason: reason.into(), ..Default::default() };
            return self.record_crash(actor, crash).await;
        }
        let (stranded, was_wanted) =
            (self.stranded(actor, true).await?, actor.state() != ActorState::Suspending);
        let failed_over = self.revise(actor, |actor| {
            go_back(actor, &stranded);
            actor.status_mut().recoveries += 1;
            // Unless it was being suspended for its own sake.
            actor.should_run |= was_wanted;
        });
        let failed_over = failed_over.await?;
        tracing::warn!("actor {} fails over: {why}", id(actor)?.key);
        if failed_over.should_run {
            self.operations.spawn(self.clone().wake_unasked(actor.reference()));
        }
        Ok(failed_over)
    }

    fn wake_unasked(self: Arc<Self>, name: ObjectRef) -> BoxFuture<'static, ()> {
        // If it fails, it comes due.
        async move { _ = self.lock_awake(&name, Taker::Housekeeping).await }.boxed()
    }

    /// Before a resume. It goes back to an older snapshot only if its policy allows.
    pub(super) async fn within_reach(&self, actor: ActorRecord) -> Result<ActorRecord> {
        let may_go_back = actor.policy().on_node_loss() == OnNodeLoss::FailOver;
        let stranded = self.stranded(&actor, may_go_back).await?;
        match actor.snapshot().filter(|newest| stranded.contains(&newest.uuid)) {
            None => Ok(actor),
            Some(_) if may_go_back => self.revise(&actor, |actor| go_back(actor, &stranded)).await,
            Some(newest) => Err(Status::failed_precondition(format!(
                "the newest snapshot of {} was only on worker {}, which has been deleted; revert it",
                title::<ActorRecord>(&actor.reference()),
                newest.worker
            ))),
        }
    }

    /// Its snapshots whose only copy was on a worker that is deleted, or if `or_lost` has lost its epoch.
    pub(crate) async fn stranded(&self, actor: &ActorRecord, or_lost: bool) -> Result<Vec<String>> {
        let mut stranded = Vec::new();
        for snapshot in actor.snapshots().iter().filter(|snapshot| !snapshot.is_durable()) {
            let is_stranded = match self.member(&snapshot.worker).await? {
                None => true,
                Some(holder) if holder.standing == Standing::Lost => or_lost,
                // A namesake of the worker that was deleted, perhaps with its disk.
                Some(holder) if is_younger(&holder.worker, snapshot) => {
                    self.upload(snapshot).await.is_err_and(|error| error.code() == Code::FailedPrecondition)
                }
                Some(_) => false,
            };
            if is_stranded {
                stranded.push(snapshot.uuid.clone());
            }
        }
        Ok(stranded)
    }
}

/// It is SUSPENDED, at the newest snapshot that is not `stranded`.
pub(super) fn go_back(actor: &mut ActorRecord, stranded: &[String]) {
    actor.status_mut().snapshots.retain(|snapshot| !stranded.contains(&snapshot.uuid));
    leave_worker(actor, ActorState::Suspended);
    actor.status_mut().crash = None;
    // The gap tells the guest that its memory has run before.
    actor.status_mut().wake_generation += 1;
}

fn is_younger(worker: &Worker, snapshot: &Snapshot) -> bool {
    let times = [worker.metadata().create_time, snapshot.create_time];
    let [joined, taken] = times.map(|time| time.map(|time| (time.seconds, time.nanos)));
    joined > taken
}
