//! SUSPENDED, RESUMING, RUNNING.

use std::sync::Arc;

use hibernal_api::ate::{ActorCrash, ActorState, ObjectRef, Worker};
use hibernal_api::node::{Instance, Origin, WakeError, WakeRequest};
use hibernal_store::{ActorRecord, Record, TemplateRecord, TemplateState};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tracing::{Instrument, info_span};

use super::{id, leave_worker, note_completion};
use crate::errors::{self, Result, wrong_state};
use crate::locks::{Lock, Taker};
use crate::quotas::Demand;
use crate::{Control, actors, workers};

impl Control {
    /// The actor is running, and not frozen. Also says whether it had to be resumed.
    pub(crate) async fn lock_awake(
        self: &Arc<Self>,
        name: &ObjectRef,
        taker: Taker,
    ) -> Result<(Lock, ActorRecord, bool)> {
        loop {
            let build_ended = self.build_ended.notified();
            let (lock, actor) = self.lock_settled(name, taker).await?;
            match actor.state() {
                ActorState::Running => return self.node.thaw(&id(&actor)?).map(|()| (lock, actor, false)),
                ActorState::Suspended => {}
                _ if actor.will_recover() => {
                    return Err(Status::unavailable("it has crashed, and will be recovered"));
                }
                _ => return Err(wrong_state(&actor, "try again")),
            }
            let template = self.template(&actor.template_uid).await?;
            let origin = match actor.snapshot().filter(|snapshot| !template.is_golden(snapshot)) {
                Some(own) => Origin::Snapshot(self.unlock(own).await?, self.ceiling(own, &template).await?),
                None if template.state() == TemplateState::Building => {
                    // Without the lock, so that the actor can be deleted meanwhile.
                    drop(lock);
                    self.stopping.run_until_cancelled(build_ended).await.ok_or_else(errors::stopping)?;
                    continue;
                }
                None => Origin::Template,
            };
            return Ok((lock, self.wake(&actor, &template, origin, self.stopping.clone()).await?, true));
        }
    }

    #[tracing::instrument(skip_all, fields(hibernal.atespace = actor.metadata().atespace, hibernal.actor = actor.metadata().name))]
    pub(crate) async fn wake(
        &self,
        actor: &ActorRecord,
        template: &TemplateRecord,
        origin: Origin,
        cancel: CancellationToken,
    ) -> Result<ActorRecord> {
        let (worker, for_node) = tokio::try_join!(self.place(actor, template), self.for_node(template))?;
        let room = self.reserve(&actor.metadata().atespace, Demand::Memory(actor.memory_limit)).await?;
        let resuming = self.revise(actor, |actor| {
            actors::seed(actor, template);
            let status = actor.status_mut();
            status.set_state(ActorState::Resuming);
            status.worker_assignment = Some(workers::assignment(&worker));
            status.assigned_node.clone_from(&worker.node_name);
        });
        let actor = resuming.await?;
        drop(room);
        let why_cold = (origin == Origin::Template).then(|| why_no_golden(template)).flatten();
        let introduction =
            actors::introduction(&actor, if actor.is_golden { 0 } else { actor.wake_generation() + 1 });
        let exit_code = actor.actor.status.as_ref().and_then(|status| Some(status.completion?.exit_code));
        let request =
            WakeRequest { actor: id(&actor)?, introduction, exit_code, template: for_node, origin, cancel };
        match self.node.wake(request).await {
            Ok(mut instance) => {
                instance.wake.reason = why_cold.unwrap_or(instance.wake.reason);
                if !actor.is_golden {
                    self.wakes.add(actor.reference(), instance.wake.clone());
                }
                self.record_running(&actor, instance, &worker).instrument(info_span!("record")).await
            }
            Err(WakeError::Refused(refusal)) => {
                self.revise(&actor, |actor| leave_worker(actor, ActorState::Suspended)).await?;
                Err(refusal)
            }
            Err(WakeError::Crashed(crash)) => {
                let failure = Status::internal(with_last_lines(&crash));
                self.record_crash(&actor, *crash).await?;
                Err(failure)
            }
        }
    }

    pub(super) async fn record_running(
        &self,
        actor: &ActorRecord,
        instance: Instance,
        worker: &Worker,
    ) -> Result<ActorRecord> {
        let running = self.revise(actor, |actor| {
            actor.resources = Some(instance.resources);
            actor.status_mut().completion.take_if(|_| !instance.had_completed);
            note_completion(actor, instance.exit_code.filter(|_| instance.had_completed));
            let status = actor.status_mut();
            status.set_state(ActorState::Running);
            status.wake_generation += 1;
            status.last_wake = Some(instance.wake);
            let assignment = status.worker_assignment.get_or_insert_default();
            assignment.worker_epoch = worker.status.as_ref().map_or(0, |status| status.registered_epoch);
            assignment.sandbox_runtime = Some(instance.runtime);
        });
        running.await
    }
}

fn why_no_golden(template: &TemplateRecord) -> Option<String> {
    Some(match (template.golden_error(), template.state()) {
        _ if template.golden.is_some() => return None,
        (Some(error), _) => format!("its template's golden snapshot failed: {}", error.lines().next()?),
        (None, TemplateState::Deleted) => "its template was deleted with no golden snapshot".into(),
        (None, _) => "its template has its golden snapshot disabled".into(),
    })
}

/// The text of a status travels in a header, which clients cap at 8 KiB after escaping it.
pub fn with_last_lines(crash: &ActorCrash) -> String {
    const ROOM: usize = 1024;
    let lines = crash.last_log_lines.join("\n");
    match &lines[lines.ceil_char_boundary(lines.len().saturating_sub(ROOM))..] {
        "" => crash.message.clone(),
        lines => format!("{}; its last output was:\n{lines}", crash.message),
    }
}
