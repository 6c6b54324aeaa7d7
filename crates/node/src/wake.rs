//! Waking an actor: from a furnished sandbox to an instance that takes requests.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use hibernal_api::ate::{ActorCrash, WakeTier};
use hibernal_api::node::{Instance, Origin, Stop, WakeError, WakeRequest};
use hibernal_sandbox::Incarnation;
use hibernal_telemetry::metrics::METRICS;
use hibernal_telemetry::traces;
use tracing::field::Empty;
use tracing::{Instrument, info_span};

use crate::errors::{cancelled, failed};
use crate::fence::Fence;
use crate::furnish::{Furnished, Start};
use crate::identity::{self, Identity};
use crate::instance::Running;
use crate::notebook::Note;
use crate::room::Seat;
use crate::{LocalNode, crash, hook, trust, workload};

impl LocalNode {
    pub(crate) async fn wake_up(&self, request: WakeRequest) -> Result<Instance, WakeError> {
        let span = info_span!("node wake", hibernal.tier = Empty, hibernal.fetched_bytes = Empty);
        let woken = match request.volumes[..] {
            [] => self.wake_within_span(&request).instrument(span.clone()).await,
            _ => Box::pin(self.wake_over_volumes(&request)).instrument(span.clone()).await,
        };
        match &woken {
            Ok(_) if request.origin == Origin::GoldenBuild => {}
            Ok(Instance { wake, actor, .. }) => {
                let tier = wake.tier().as_str_name().trim_start_matches("WAKE_TIER_");
                let took = wake.duration.and_then(|it| Duration::try_from(it).ok()).unwrap_or_default();
                span.record("hibernal.tier", tier).record("hibernal.fetched_bytes", wake.fetched_bytes);
                METRICS.wake_seconds.of([tier]).observe(took.as_secs_f64());
                METRICS.wake_fetched_bytes.inc_by(wake.fetched_bytes.unsigned_abs());
                tracing::debug!(actor = %actor.key, tier, seconds = took.as_secs_f64(), "woke");
            }
            Err(error) => {
                let outcome = if matches!(error, WakeError::Crashed(_)) { "crashed" } else { "refused" };
                traces::mark_failed(&span, outcome);
                METRICS.wake_failures.of([outcome]).inc();
            }
        }
        woken
    }

    pub(crate) async fn wake_within_span(&self, request: &WakeRequest) -> Result<Instance, WakeError> {
        let started = Instant::now();
        let fence = self.fence(request.fails_over);
        fence.join_term().map_err(WakeError::Refused)?;
        let _watch = fence.cancel_on_lapse(&request.cancel);
        let left = self.instances.read().get(&request.actor.key).map(|left| left.actor.clone());
        if let Some(left) = left {
            self.end(&left, Stop::Discard).await;
        }
        let memory = workload::limits(&request.template.definition).memory_with_overhead();
        let seat = self.room.admit(memory).map_err(WakeError::Refused)?;
        let furnished = self.furnish(request).await?;
        let (sandbox, tier) = (furnished.sandbox.clone(), furnished.tier);
        let running = match self.run(request, furnished, seat, fence, started).await {
            Ok(running) => running,
            Err(error) => {
                sandbox.destroy().await;
                return Err(error);
            }
        };
        running.recorder.tell(format_args!("woke in {:.1?} ({tier:?})", started.elapsed()));
        self.enlist(&running);
        // A rotation since the hand-over did not find it listed.
        running.renew_trust(&self.machine.trust);
        if request.origin != Origin::GoldenBuild {
            running.entrance.open();
        }
        Ok(running.describe())
    }

    async fn run(
        &self,
        request: &WakeRequest,
        furnished: Furnished,
        seat: Seat,
        fence: Fence,
        started: Instant,
    ) -> Result<Arc<Running>, WakeError> {
        let Furnished { sandbox, stamps, tier, provenance, fidelity, start } = furnished;
        let (actor, template, is_golden) =
            (&request.actor, &request.template, request.origin == Origin::GoldenBuild);
        let launch = start.as_ref().map(|start| &start.launch);
        let note = Note {
            actor: actor.key.to_string(),
            uid: actor.uid.clone(),
            template_uid: template.uid.clone(),
            provenance,
            tier: tier.into(),
            fidelity: fidelity.into(),
            reason: launch.map(|launch| launch.reason.clone()).unwrap_or_default(),
            fetched_bytes: launch.map_or(0, |launch| launch.fetched_bytes()),
            time: SystemTime::now(),
            took: None,
            is_held: false,
            exit_code: None,
            generation: Some(request.introduction.generation),
            fails_over: request.fails_over,
            holds: Default::default(),
            trust_bundles: trust::bundle_files(&template.definition),
        };
        if let Err(error) = self.machine.trust.publish(&note.trust_bundles, &sandbox) {
            return Err(WakeError::Crashed(crash::of_start(&sandbox, &error)));
        }
        let hand_over = || {
            if tier != WakeTier::Resident {
                let identity = if is_golden { Identity::golden(template) } else { Identity::of(actor) };
                identity.publish(&template.definition, &sandbox)?;
                identity::introduce(&request.introduction, &sandbox)?;
            }
            sandbox
                .greet(&Incarnation { uid: actor.uid.clone(), generation: request.introduction.generation });
            let running = self.new_instance(actor.clone(), note, sandbox.clone(), seat, fence, !is_golden)?;
            *running.stamps.lock() = stamps;
            running.agenda.lock().policy = request.introduction.policy;
            sandbox.claim().map(|()| running)
        };
        let refused = |error| WakeError::Refused(failed(error));
        let running = info_span!("hand over").in_scope(hand_over).map_err(refused)?;

        let ready = request.cancel.run_until_cancelled(get_ready(request, &running, start)).await;
        running.fence.check().map_err(WakeError::Refused)?;
        match ready {
            Some(Ok(())) => {}
            Some(Err(crash)) => return Err(WakeError::Crashed(Box::new(running.explain(*crash).await))),
            None => return Err(WakeError::Refused(cancelled())),
        }
        let finish = || {
            sandbox.limit_cpu()?;
            running.notebook.change(|note| note.took = Some(started.elapsed()))?;
            Ok(running.notebook.keep()?)
        };
        finish().map_err(refused)?;
        Ok(running)
    }
}

/// Its workloads run, a clone's have been reseeded, their probes pass and their hooks have run.
async fn get_ready(
    request: &WakeRequest,
    running: &Running,
    start: Option<Start>,
) -> Result<(), Box<ActorCrash>> {
    let sandbox = &running.sandbox;
    if let Some(Start { launch, memory, turn, seat: _held }) = start {
        let phase = if memory.is_some() { info_span!("restore") } else { info_span!("boot") };
        launch.start(sandbox, memory, true, request.exit_code).instrument(phase).await?;
        drop(turn);
        launch.until_ready(sandbox).instrument(info_span!("probe")).await?;
    }
    let greeted = sandbox.greeted().instrument(info_span!("greet")).await;
    let greeted = greeted.map_err(|error| crash::of_start(sandbox, &error))?;
    if greeted.had_completed || request.exit_code.and(sandbox.exit_code()).is_some() {
        running.had_completed.store(true, Ordering::Relaxed);
    } else if request.origin != Origin::GoldenBuild {
        hook::run_all(request, running, greeted.is_clone)
            .await
            .map_err(|error| crash::of_start(sandbox, &error))?;
    }
    Ok(())
}
