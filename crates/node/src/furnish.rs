//! Getting a sandbox that has an actor's files, by the quickest tier that is at hand.

use std::sync::Arc;

use anyhow::{Context, Result};
use hibernal_api::ate::{SnapshotFidelity, WakeTier};
use hibernal_api::node::{Introduction, Origin, WakeError, WakeRequest};
use hibernal_sandbox::Sandbox;
use hibernal_snapshot::{Provenance, Stamps};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{Instrument, info_span};

use crate::errors::{cancelled, failed};
use crate::launch::{Launch, Memory};
use crate::pool::Kept;
use crate::room::Seat;
use crate::{LocalNode, identity};

pub struct Furnished {
    pub sandbox: Arc<Sandbox>,
    pub stamps: Option<Stamps>,
    pub tier: WakeTier,
    pub provenance: Provenance,
    pub fidelity: SnapshotFidelity,
    /// `None` if the workloads are in the sandbox already.
    pub start: Option<Start>,
}

pub struct Start {
    pub launch: Arc<Launch>,
    pub memory: Option<Memory>,
    pub turn: DropGuard,
    /// For the memory that it has yet to take.
    pub seat: Seat,
}

impl LocalNode {
    pub(crate) async fn furnish(&self, request: &WakeRequest) -> Result<Furnished, WakeError> {
        let mut parked = match self.kept_for(request).await {
            Some(kept) if kept.is_resident() => match revive(kept, &request.introduction).await {
                Some(resident) => return Ok(resident),
                None => None,
            },
            other => other,
        };
        if request.origin == Origin::Template
            && let Some((launch, sandbox, stamps)) = self.pool.take_spare(&request.template.uid).await
        {
            let (provenance, fidelity) = (launch.provenance.clone(), launch.fidelity);
            return Ok(Furnished {
                sandbox,
                stamps,
                tier: WakeTier::Spare,
                provenance,
                fidelity,
                start: None,
            });
        }
        let furnished = self.furnish_anew(request, &mut parked).await;
        if let Some(unused) = parked {
            unused.destroy().await;
        }
        furnished
    }

    /// What the actor left behind, if that is the very snapshot and template on record.
    async fn kept_for(&self, request: &WakeRequest) -> Option<Kept> {
        let kept = self.pool.keeping.take(&request.actor.uid)?;
        let is_current =
            matches!(&request.origin, Origin::Snapshot(it, _) if it.uri == kept.remains.capture.uri);
        if is_current && kept.remains.template_uid == request.template.uid {
            return Some(kept);
        }
        kept.destroy().await;
        None
    }

    async fn furnish_anew(
        &self,
        request: &WakeRequest,
        parked: &mut Option<Kept>,
    ) -> Result<Furnished, WakeError> {
        let WakeRequest { template, origin, cancel, .. } = request;
        let plan = Launch::plan(&self.machine, template.clone(), origin, self.volumes.mounted_for(request))
            .instrument(info_span!("open snapshot"));
        let launch = unless_cancelled(cancel, plan).await?;
        if request.insists_on_memory && launch.needs_other_worker {
            return Err(WakeError::Unfit(launch.reason.clone()));
        }
        let seat = self.find_memory(launch.memory_bytes().unwrap_or(0)).await.map_err(WakeError::Refused)?;
        let gather = async {
            if *origin == Origin::Template {
                self.pool.want_spares(&launch);
            }
            let fits = parked.as_ref().is_some_and(|kept| kept.remains.spec == launch.spec);
            // Before the queue, which would spread a burst out.
            if !fits && *origin != Origin::GoldenBuild && launch.suits_prepared() {
                self.pool.expect_take(&launch);
            }
            let files = async { if fits { Ok(None) } else { launch.files().await.map(Some) } };
            let (memory, files) = tokio::try_join!(
                launch.memory(&self.machine).instrument(info_span!("fetch memory")),
                files.instrument(info_span!("fetch files")),
            )
            .context("cannot read its snapshot")?;
            let turn = self.machine.turn().instrument(info_span!("queue")).await;
            anyhow::Ok((Start { launch, memory, turn, seat }, files))
        };
        let (start, files) = unless_cancelled(cancel, gather).await?;
        let launch = &start.launch;
        let find = async {
            let files = match (files, parked) {
                (Some(files), _) => files,
                (None, parked) => match unpark(parked.take()).await {
                    Some((sandbox, stamps)) => return Ok((sandbox, stamps, WakeTier::Prepared)),
                    None => launch.files().await?,
                },
            };
            if *origin != Origin::GoldenBuild
                && launch.suits_prepared()
                && let Some(sandbox) = self.pool.take_prepared(launch).await
            {
                match launch.fill(&files, &sandbox).await {
                    Ok(stamps) => return Ok((sandbox, stamps, WakeTier::Prepared)),
                    Err(error) => tracing::warn!("cannot use a prepared sandbox: {error:#}"),
                }
                sandbox.destroy().await;
            }
            let (sandbox, stamps) =
                launch.prepare(&files, &self.machine, false).await.context("cannot make its sandbox")?;
            anyhow::Ok((Arc::new(sandbox), stamps, WakeTier::Unprepared))
        };
        let (sandbox, stamps, tier) = find
            .instrument(info_span!("prepare sandbox"))
            .await
            .map_err(|error| WakeError::Refused(failed(error)))?;
        let tier = if start.memory.is_some() { tier } else { WakeTier::Cold };
        let (provenance, fidelity) = (launch.provenance.clone(), launch.fidelity);
        Ok(Furnished { sandbox, stamps, tier, provenance, fidelity, start: Some(start) })
    }
}

async fn unless_cancelled<T>(
    cancel: &CancellationToken,
    work: impl Future<Output = Result<T>>,
) -> Result<T, WakeError> {
    let outcome = cancel.run_until_cancelled(work).await;
    outcome.map_or_else(|| Err(cancelled()), |outcome| outcome.map_err(failed)).map_err(WakeError::Refused)
}

/// A resident copy that will not go on is dropped, and the snapshot is restored in its place.
#[tracing::instrument(name = "resume resident", skip_all)]
async fn revive(kept: Kept, introduction: &Introduction) -> Option<Furnished> {
    let provenance = kept.remains.provenance.clone();
    let (sandbox, stamps) = unpark(Some(kept)).await?;
    let go_on = async {
        identity::introduce(introduction, &sandbox)?;
        sandbox.unpause().await
    };
    if let Err(error) = go_on.await {
        tracing::warn!("cannot wake a resident copy: {error:#}");
        sandbox.destroy().await;
        return None;
    }
    let (tier, fidelity) = (WakeTier::Resident, SnapshotFidelity::Memory);
    Some(Furnished { sandbox, stamps, tier, provenance, fidelity, start: None })
}

async fn unpark(kept: Option<Kept>) -> Option<(Arc<Sandbox>, Option<Stamps>)> {
    let Kept { remains, form } = kept?;
    let sandbox = form.sandbox().await?;
    if sandbox.has_ended() {
        sandbox.destroy().await;
        return None;
    }
    Some((sandbox, remains.stamps))
}
