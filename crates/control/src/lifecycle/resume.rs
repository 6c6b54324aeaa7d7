//! SUSPENDED, RESUMING, RUNNING.

use std::sync::Arc;
use std::time::Duration;

use hibernal_api::ate::{ActorCrash, ActorState, ObjectRef, OnNodeLoss};
use hibernal_api::node::{Instance, Origin, WakeError, WakeRequest};
use hibernal_store::{ActorRecord, Record, TemplateRecord, TemplateState};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};
use tracing::{Instrument, info_span};

use super::{id, is_of_wake, leave_worker, note_completion};
use crate::errors::{self, Result, wrong_state};
use crate::fleet::Member;
use crate::locks::{Lock, Taker};
use crate::quotas::Demand;
use crate::{Control, actors, fleet};

/// In case the news of a build's end on another replica is missed.
const BUILD_POLL: Duration = Duration::from_secs(2);
const WORKERS_REMEMBERED: usize = 4;
/// The refusals that may be one worker's alone.
const ANOTHER_MAY_DO: [Code; 3] = [Code::ResourceExhausted, Code::Unavailable, Code::Internal];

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
                ActorState::Running => {
                    self.host(&actor).await?.thaw(&id(&actor)?).await?;
                    return Ok((lock, actor, false));
                }
                ActorState::Suspended => {}
                _ if actor.will_recover() => {
                    return Err(Status::unavailable("it has crashed, and will be recovered"));
                }
                _ => return Err(wrong_state(&actor, "try again")),
            }
            let template = self.template_of(&actor).await?;
            if template.state() != TemplateState::Building || actor.snapshot().is_some() {
                return Ok((lock, self.resume(actor, &template, None).await?, true));
            }
            // Without the lock, so that the actor can be deleted meanwhile.
            drop(lock);
            let waited = self.stopping.run_until_cancelled(timeout(BUILD_POLL, build_ended)).await;
            waited.map(drop).ok_or_else(errors::stopping)?;
        }
    }

    /// For a suspended actor. It goes to `last_resort` if no other worker will have it.
    pub(crate) async fn resume(
        self: &Arc<Self>,
        actor: ActorRecord,
        template: &TemplateRecord,
        last_resort: Option<Arc<Member>>,
    ) -> Result<ActorRecord> {
        let actor = self.within_reach(actor).await?;
        let origin = match actor.snapshot().filter(|snapshot| !template.is_golden(snapshot)) {
            Some(own) => Origin::Snapshot(self.unlock(own).await?, self.ceiling(own, template).await?),
            None => Origin::Template,
        };
        // A cluster's actors outlive a replica, so it finishes their wakes before it stops.
        let cancel = self.fleet.own().map_or_else(CancellationToken::new, |_| self.stopping.clone());
        self.wake(actor, template, origin, last_resort, cancel).await
    }

    /// On the best worker that will have it.
    #[tracing::instrument(skip_all, fields(hibernal.atespace = actor.metadata().atespace, hibernal.actor = actor.metadata().name))]
    pub(crate) async fn wake(
        &self,
        mut actor: ActorRecord,
        template: &TemplateRecord,
        origin: Origin,
        last_resort: Option<Arc<Member>>,
        cancel: CancellationToken,
    ) -> Result<ActorRecord> {
        let (mut candidates, for_node) =
            tokio::try_join!(self.place(&actor, template), self.for_node(template))?;
        candidates.last_resort = last_resort;
        loop {
            let berth = self.next_berth(&mut candidates, &actor).await?;
            let (member, has_other_kinds) = (berth.member.clone(), berth.has_other_kinds);
            actor = self.detach(actor).await?;
            if self.fleet.own().is_none() && actor.snapshot().is_some_and(|it| it.worker != member.name()) {
                actor = self.upload_newest(actor).await?;
            }
            let mut resuming = self.assign(&actor, template, &member).await?;
            let attached = self.attach(&mut resuming, &berth).await;
            let generation = if actor.is_golden { 0 } else { actor.wake_generation() + 1 };
            let request = WakeRequest {
                actor: id(&actor)?,
                introduction: actors::introduction(&actor, generation),
                exit_code: actor.actor.status.as_ref().and_then(|status| Some(status.completion?.exit_code)),
                template: for_node.clone(),
                origin: origin.clone(),
                insists_on_memory: has_other_kinds && matches!(origin, Origin::Snapshot(..)),
                fails_over: resuming.fails_over,
                volumes: Vec::new(),
                cancel: cancel.clone(),
            };
            let node = self.fleet.node(&member, resuming.metadata().version);
            let woken = match attached {
                Ok(volumes) => node.wake(WakeRequest { volumes, ..request }).await,
                Err(refusal) => Err(WakeError::Refused(refusal)),
            };
            let outcome = match woken {
                Err(WakeError::Unanswered(failure)) => match node.instance(&id(&actor)?).await {
                    Ok(found) => {
                        found.filter(|it| is_of_wake(it, generation)).ok_or(WakeError::Refused(failure))
                    }
                    Err(_) => Err(WakeError::Unanswered(failure)),
                },
                outcome => outcome,
            };
            let refusal = match outcome {
                Ok(mut instance) => {
                    let why_cold = (origin == Origin::Template).then(|| why_no_golden(template)).flatten();
                    instance.wake.reason = why_cold.unwrap_or(instance.wake.reason);
                    if !actor.is_golden {
                        self.wakes.add(actor.reference(), instance.wake.clone());
                    }
                    return self
                        .record_running(&resuming, instance, &member)
                        .instrument(info_span!("record"))
                        .await;
                }
                Err(WakeError::Crashed(crash)) => {
                    let failure = Status::internal(with_last_lines(&crash));
                    self.record_crash(&resuming, *crash).await?;
                    return Err(failure);
                }
                // It may be running there, so it stays RESUMING until that is known.
                Err(WakeError::Unanswered(failure)) => return Err(failure),
                Err(WakeError::Unfit(why)) => Err(why),
                Err(WakeError::Refused(refusal)) => Ok(refusal),
            };
            let unassign = |it: &mut ActorRecord| {
                leave_worker(it, ActorState::Suspended);
                it.visited.clone_from(&actor.visited);
            };
            actor = self.try_detach(self.revise(&resuming, unassign).await?).await;
            match refusal {
                Ok(refusal) if cancel.is_cancelled() || !ANOTHER_MAY_DO.contains(&refusal.code()) => {
                    return Err(refusal);
                }
                Ok(refusal) => candidates.refused(refusal),
                Err(why) => candidates.unfit(&member, &why),
            }
        }
    }

    async fn assign(
        &self,
        actor: &ActorRecord,
        template: &TemplateRecord,
        member: &Member,
    ) -> Result<ActorRecord> {
        let _room = self.reserve(&actor.metadata().atespace, Demand::Memory(actor.memory_limit)).await?;
        member.count_in(actor);
        let resuming = self.revise(actor, |actor| {
            actors::seed(actor, template);
            // A sandbox that outlives its node's process could still write to an external volume.
            let has_volumes = template.template.volumes.iter().any(|volume| volume.external.is_some());
            let may_fail_over = actor.policy().on_node_loss() == OnNodeLoss::FailOver && !has_volumes;
            actor.fails_over = self.fleet.own().is_none() && (may_fail_over || actor.is_golden);
            actor.visited.retain(|worker| worker != member.name());
            actor.visited.push(member.name().into());
            actor.visited.drain(..actor.visited.len().saturating_sub(WORKERS_REMEMBERED));
            let status = actor.status_mut();
            status.set_state(ActorState::Resuming);
            status.worker_assignment = Some(fleet::assignment(&member.worker));
            status.assigned_node.clone_from(&member.worker.node_name);
        });
        resuming.await
    }

    pub(super) async fn record_running(
        &self,
        actor: &ActorRecord,
        instance: Instance,
        member: &Member,
    ) -> Result<ActorRecord> {
        let running = self.revise(actor, |actor| {
            (actor.resources, actor.should_run) = (Some(instance.resources), false);
            actor.status_mut().completion.take_if(|_| !instance.had_completed);
            note_completion(actor, instance.exit_code.filter(|_| instance.had_completed));
            let status = actor.status_mut();
            status.set_state(ActorState::Running);
            status.wake_generation += 1;
            status.last_wake = Some(instance.wake);
            let assignment = status.worker_assignment.get_or_insert_default();
            assignment.worker_epoch = member.epoch();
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
