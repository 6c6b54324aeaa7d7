//! Waking an actor, by the quickest tier that is at hand.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use hibernal_api::ate::WakeTier;
use hibernal_api::node::{Instance, Origin, WakeError, WakeRequest};
use hibernal_sandbox::Sandbox;
use tokio::sync::SemaphorePermit;
use tonic::Status;

use crate::LocalNode;
use crate::instance::Note;
use crate::launch::Launch;
use crate::logs::Recorder;
use crate::workload::Identity;

/// A sandbox that has the actor's files.
struct Furnished<'a> {
    launch: Arc<Launch>,
    sandbox: Arc<Sandbox>,
    tier: WakeTier,
    /// Held until the workloads have started. A spare's already have.
    turn: Option<SemaphorePermit<'a>>,
}

impl LocalNode {
    pub(crate) async fn wake_up(&self, request: WakeRequest) -> Result<Instance, WakeError> {
        let started = Instant::now();
        let slot = self.slots.clone().try_acquire_owned().map_err(|_| {
            let full = format!("the worker runs its limit of {} actors; suspend some", self.max_actors);
            WakeError::Refused(Status::resource_exhausted(full))
        })?;
        let mut furnished = self.furnish(&request).await.map_err(WakeError::Refused)?;
        let (note, recorder) = match self.run(&request, &mut furnished).await {
            Ok(ready) => ready,
            Err(error) => {
                furnished.sandbox.destroy().await;
                return Err(error);
            }
        };
        recorder.tell(format_args!("woke in {:.1?} ({:?})", started.elapsed(), furnished.tier));
        let running = self.enlist(request.actor, note, furnished.sandbox, recorder, Some(slot));
        if request.origin != Origin::GoldenBuild {
            running.entrance.open();
        }
        Ok(running.describe())
    }

    async fn furnish(&self, request: &WakeRequest) -> Result<Furnished<'_>, Status> {
        let WakeRequest { actor, template, origin, cancel } = request;
        if *origin == Origin::Template
            && let Some((launch, sandbox)) = self.pool.take_spare(&template.uid).await
        {
            return Ok(Furnished { launch, sandbox, tier: WakeTier::Spare, turn: None });
        }
        let planning = cancel.run_until_cancelled(Launch::plan(&self.machine, template.clone(), origin));
        let launch = planning.await.ok_or_else(cancelled)?.map_err(unfit)?;
        if *origin == Origin::Template {
            self.pool.want_spares(&launch);
        }
        let turn = Some(cancel.run_until_cancelled(self.machine.turn()).await.ok_or_else(cancelled)?);
        let parked = self.pool.parking.take(&actor.uid, origin, &launch.spec).await;
        let found = match parked {
            Some(sandbox) => Ok((sandbox, WakeTier::Prepared)),
            None => self.find_sandbox(&launch, origin).await,
        };
        let (sandbox, tier) = found.map_err(failed)?;
        let tier = if launch.memory.is_some() { tier } else { WakeTier::Cold };
        Ok(Furnished { launch, sandbox, tier, turn })
    }

    async fn find_sandbox(&self, launch: &Arc<Launch>, origin: &Origin) -> Result<(Arc<Sandbox>, WakeTier)> {
        if *origin != Origin::GoldenBuild
            && launch.suits_prepared()
            && let Some(sandbox) = self.pool.take_prepared(launch).await
        {
            let Err(error) = launch.fill(&sandbox).await else { return Ok((sandbox, WakeTier::Prepared)) };
            tracing::warn!("cannot use a prepared sandbox: {error:#}");
            sandbox.destroy().await;
        }
        let sandbox = launch.prepare(&self.machine, false).await.context("cannot make its sandbox")?;
        Ok((Arc::new(sandbox), WakeTier::Unprepared))
    }

    async fn run(
        &self,
        request: &WakeRequest,
        furnished: &mut Furnished<'_>,
    ) -> Result<(Note, Recorder), WakeError> {
        let Furnished { launch, sandbox, tier, turn } = furnished;
        let identity = match request.origin {
            Origin::GoldenBuild => Identity::golden(&launch.template),
            _ => Identity::of(&request.actor),
        };
        let hand_over = || {
            identity.publish(&launch.template.definition, sandbox)?;
            sandbox.claim()?;
            anyhow::Ok(self.logs.record(&request.actor.uid, sandbox)?)
        };
        let recorder = hand_over().map_err(|error| WakeError::Refused(failed(error)))?;

        if let Some(turn) = turn.take() {
            let starting = async {
                launch.start(sandbox, true).await?;
                drop(turn);
                launch.until_ready(sandbox).await
            };
            match request.cancel.run_until_cancelled(starting).await {
                Some(Ok(())) => {}
                Some(Err(crash)) => return Err(WakeError::Crashed(Box::new(recorder.explain(*crash).await))),
                None => return Err(WakeError::Refused(cancelled())),
            }
        }
        let note = Note {
            actor: request.actor.key.to_string(),
            uid: request.actor.uid.clone(),
            template_uid: launch.template.uid.clone(),
            provenance: launch.provenance.clone(),
            tier: (*tier).into(),
            fidelity: launch.fidelity.into(),
            reason: launch.reason.into(),
            time: SystemTime::now(),
        };
        let settle = || {
            sandbox.limit_cpu()?;
            anyhow::Ok(sandbox.note(&serde_json::to_vec(&note)?)?)
        };
        settle().map_err(|error| WakeError::Refused(failed(error)))?;
        Ok((note, recorder))
    }
}

pub fn cancelled() -> Status {
    Status::unavailable("the wake was called off")
}

/// An image or a snapshot is missing or damaged.
pub fn unfit(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}

pub fn failed(error: impl Into<anyhow::Error>) -> Status {
    Status::internal(format!("{:#}", error.into()))
}
