//! The `wake-` cases: a request to an actor that rests in a given tier.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use futures::future::ok;
use hibernal_api::ate::{SnapshotFidelity, Tier, Wake, WakeTier};
use http::Method;

use super::bucket::Bucket;
use super::report::{Comparison, NO_SLOWER, Sample, Unit};
use super::trial::Trial;
use super::{Case, archive, tier_name};

const FROZEN_TARGET: f64 = 20.0;
const RESIDENT_TARGET: f64 = 5.0;
const LOCAL_TARGET: f64 = 1.5;
const REMOTE_TARGET: f64 = 2.0;
const REMOTE_BYTES_TARGET: f64 = 10.0;
const CHANGED_FILES: u32 = 50_000;
const ACTOR: &str = "sleeper";

pub async fn frozen(trial: &Trial<'_>) -> Result<()> {
    let comparison = trial.comparison(Case::WakeFrozen, trial.workload.name().into(), FROZEN_TARGET);
    compare(trial, comparison, Tier::Frozen, 0, trial.samples()).await
}

pub async fn resident(trial: &Trial<'_>) -> Result<()> {
    let comparison = trial.comparison(Case::WakeResident, trial.workload.name().into(), RESIDENT_TARGET);
    compare(trial, comparison, Tier::Resident, 0, trial.samples()).await
}

pub async fn local(trial: &Trial<'_>) -> Result<()> {
    let row = |what: &str, target| {
        trial.comparison(Case::WakeLocal, format!("{} {what}", trial.workload.name()), target)
    };
    compare(trial, row("from a cached image", LOCAL_TARGET), Tier::Local, 0, trial.samples()).await?;
    compare(trial, row("from packs", NO_SLOWER), Tier::Packed, 0, trial.bench.samples(3)).await?;
    if trial.is_python() {
        let files = trial.bench.size(CHANGED_FILES, 500);
        let comparison = row(&format!("with {files} changed files"), NO_SLOWER);
        compare(trial, comparison, Tier::Local, files, trial.bench.samples(3)).await?;
    }
    Ok(())
}

/// There is one node. Having dropped its copies of the actor's objects, it stands in for another.
pub async fn remote(trial: &Trial<'_>, bucket: &Bucket) -> Result<()> {
    let name = trial.workload.name();
    let subject = format!("{name} from S3, with the same node, evicted, standing in for another");
    let mut time = trial.comparison(Case::WakeRemote, subject, REMOTE_TARGET);
    let target = trial.is_python().then_some(REMOTE_BYTES_TARGET);
    let mut bytes =
        Comparison::new(Case::WakeRemote, format!("{name}, downloaded"), Unit::Kibibytes, "stock", target);

    let checkpoint = start_both(trial, 0).await?;
    archive::upload(bucket, &checkpoint).await?;
    let archive_bytes = bucket.bytes_under(archive::PREFIX).await?;
    for round in 0..trial.samples() {
        trial.server.put_away(ACTOR, Tier::Remote).await?;
        fs::remove_dir_all(&checkpoint)?;
        let download = async { archive::download(bucket, &checkpoint).await.map(|()| &checkpoint) };
        time.baseline.push(trial.time_stock(download, 1, 2).await?);
        bytes.baseline.push(Sample::of_size(archive_bytes));
        time.hibernal.push(time_wake(trial, Tier::Remote, round).await?);
        let fetched = trial.server.last_wake(ACTOR).await?.fetched_bytes;
        bytes.hibernal.push(Sample::of_size(fetched.try_into()?));
    }
    finish(trial, checkpoint, [time, bytes]).await
}

/// Puts one actor away and wakes it, again and again.
async fn compare(
    trial: &Trial<'_>,
    mut comparison: Comparison,
    tier: Tier,
    files: u32,
    samples: u16,
) -> Result<()> {
    let checkpoint = start_both(trial, files).await?;
    for round in 0..samples {
        trial.server.put_away(ACTOR, tier).await?;
        comparison.baseline.push(trial.time_stock(ok(&checkpoint), 1, 2).await?);
        comparison.hibernal.push(time_wake(trial, tier, round).await?);
    }
    finish(trial, checkpoint, [comparison]).await
}

/// On both sides the workload serves a request and writes `files`. Returns stock's checkpoint.
async fn start_both(trial: &Trial<'_>, files: u32) -> Result<PathBuf> {
    trial.start_actor(ACTOR).await?;
    let slot = trial.start_sandbox().await?;
    if files > 0 {
        for route in [trial.server.route(ACTOR), slot.route()] {
            route.send(Method::POST, &format!("/files?count={files}")).await?;
        }
    }
    trial.stock.shelve(slot).await
}

async fn finish<const N: usize>(trial: &Trial<'_>, checkpoint: PathBuf, rows: [Comparison; N]) -> Result<()> {
    trial.server.delete_actors(&[ACTOR]).await?;
    fs::remove_dir_all(checkpoint)?;
    rows.into_iter().try_for_each(|row| trial.bench.report.add(row))
}

async fn time_wake(trial: &Trial<'_>, tier: Tier, round: u16) -> Result<Sample> {
    let before = trial.server.status(ACTOR).await?;
    let (claimed, found) = (tier_name(tier), tier_name(before.tier()));
    ensure!(before.tier() == tier, "the actor was to be woken from the {claimed} tier, but is {found}");
    let sample = trial.time_hibernal(&[], trial.request(ACTOR, u32::from(round) + 2)).await?;
    let wake = trial.server.last_wake(ACTOR).await?;
    ensure!(came_from(tier, before.last_wake.as_ref(), &wake), "this is no wake from {claimed}: {wake:?}");
    let served = match tier {
        Tier::Frozen | Tier::Resident => claimed,
        _ => format!("{claimed}/{}", tier_name(wake.tier())),
    };
    Ok(Sample { tiers: vec![served], ..sample })
}

/// The node may move an actor at any time, so its record of the wake must agree too.
fn came_from(tier: Tier, earlier: Option<&Wake>, wake: &Wake) -> bool {
    let is_restore = matches!(wake.tier(), WakeTier::Prepared | WakeTier::Unprepared)
        && wake.fidelity() == SnapshotFidelity::Memory;
    match tier {
        // A thaw leaves no record.
        Tier::Frozen => earlier == Some(wake),
        Tier::Resident => wake.tier() == WakeTier::Resident,
        _ => is_restore && (wake.fetched_bytes > 0) == (tier == Tier::Remote),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wake_passes_only_for_its_own_tier() {
        let wake = |tier: WakeTier, fetched_bytes| Wake {
            tier: tier.into(),
            fidelity: SnapshotFidelity::Memory.into(),
            fetched_bytes,
            ..Wake::default()
        };
        let earlier = wake(WakeTier::Spare, 0);
        let passes_for = |wake: &Wake| {
            let tiers = [Tier::Frozen, Tier::Resident, Tier::Local, Tier::Remote];
            tiers.into_iter().filter(|tier| came_from(*tier, Some(&earlier), wake)).collect::<Vec<_>>()
        };
        assert_eq!(passes_for(&earlier), [Tier::Frozen]);
        assert_eq!(passes_for(&wake(WakeTier::Resident, 0)), [Tier::Resident]);
        assert_eq!(passes_for(&wake(WakeTier::Prepared, 0)), [Tier::Local]);
        assert_eq!(passes_for(&wake(WakeTier::Unprepared, 9)), [Tier::Remote]);
        assert_eq!(passes_for(&wake(WakeTier::Cold, 0)), []);
    }
}
