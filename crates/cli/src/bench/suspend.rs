//! The case `suspend`: from a running workload to its snapshot in S3.

use std::fs;

use anyhow::{Context, Result};
use hibernal_api::ate::{Actor, Tier};
use http::Method;

use super::bucket::Bucket;
use super::http::Route;
use super::report::{Comparison, NO_SLOWER, Sample, Unit};
use super::trial::Trial;
use super::workload::Workload;
use super::{Case, archive};

const TARGET: f64 = 2.0;
const BALLAST_BYTES_TARGET: f64 = 20.0;
const CHANGED_PERCENT: u32 = 1;
const ACTOR: &str = "saved";

pub async fn measure(trial: &Trial<'_>, bucket: &Bucket) -> Result<()> {
    let Trial { bench, workload, server, stock, .. } = trial;
    let (name, is_ballast) = (workload.name(), *workload == Workload::Ballast);
    let subject = if is_ballast { format!("{name} with {CHANGED_PERCENT}% changed") } else { name.into() };
    let row = |what, unit, target| {
        Comparison::new(Case::Suspend, format!("{subject}, {what}"), unit, "stock", target)
    };
    let target = if is_ballast || trial.is_python() { TARGET } else { NO_SLOWER };
    let mut time = row("to S3", Unit::Milliseconds, Some(target));
    let mut bytes = row("uploaded", Unit::Kibibytes, is_ballast.then_some(BALLAST_BYTES_TARGET));
    let change = async |route: Route<'_>| {
        if is_ballast {
            route.send(Method::POST, &format!("/ballast?percent={CHANGED_PERCENT}")).await?;
        }
        anyhow::Ok(())
    };

    trial.start_actor(ACTOR).await?;
    server.suspend(ACTOR).await?;
    let last_count = u32::from(trial.samples()) + 1;
    for count in 2..=last_count {
        trial.request(ACTOR, count).await?;
        change(server.route(ACTOR)).await?;
        let mut suspended = Actor::default();
        let suspend = async { server.suspend(ACTOR).await.map(|actor| suspended = actor) };
        time.hibernal.push(bench.settle().await?.time(suspend).await?);
        bytes.hibernal.push(Sample::of_size(bucket.bytes_under(&newest_snapshot(suspended)?).await?));

        let slot = trial.start_sandbox().await?;
        change(slot.route()).await?;
        let save = async { archive::upload(bucket, &stock.checkpoint(&slot, &[]).await?).await };
        time.baseline.push(bench.settle().await?.time(save).await?);
        bytes.baseline.push(Sample::of_size(bucket.bytes_under(archive::PREFIX).await?));
        fs::remove_dir_all(slot.checkpoint_dir())?;
        stock.delete(&[slot]).await?;
    }
    // What was uploaded must be enough to wake it.
    server.evict(ACTOR, Tier::Remote).await?;
    trial.request(ACTOR, last_count + 1).await?;
    server.delete_actors(&[ACTOR]).await?;
    [time, bytes].into_iter().try_for_each(|row| bench.report.add(row))
}

/// The URI under which its objects are.
fn newest_snapshot(actor: Actor) -> Result<String> {
    let stored = actor.status.and_then(|mut status| status.snapshots.pop()?.durable_snapshot?.object);
    Ok(stored.context("the suspended actor has no stored snapshot")?.snapshot_uri)
}
