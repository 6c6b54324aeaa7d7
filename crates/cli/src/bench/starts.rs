//! The cases `new` and `burst`: from creating actors to their first replies.

use anyhow::Result;
use futures::future::{ok, try_join_all};

use super::Case;
use super::report::{Comparison, NO_SLOWER};
use super::trial::Trial;

const NEW_TARGET: f64 = 10.0;
const BURST_ACTORS: usize = 50;

pub async fn new(trial: &Trial<'_>) -> Result<()> {
    let mut comparison = trial.comparison(Case::New, trial.workload.name().into(), NEW_TARGET);
    for round in 0..trial.samples() {
        create(trial, &mut comparison, 1, round).await?;
    }
    trial.bench.report.add(comparison)
}

pub async fn burst(trial: &mut Trial<'_>) -> Result<()> {
    let actors = trial.room_for(trial.bench.size(BURST_ACTORS, 3));
    let mut comparison =
        trial.comparison(Case::Burst, format!("{actors} of {}", trial.workload.name()), NO_SLOWER);
    for round in 0..trial.bench.samples(if trial.is_python() { 2 } else { 1 }) {
        // Pools remember a burst for minutes, but not across a restart.
        trial.server.restart(&trial.bench.scratch).await?;
        create(trial, &mut comparison, actors, round).await?;
    }
    trial.bench.report.add(comparison)
}

/// Creates `actors` at once, and sends each its first request.
async fn create(trial: &Trial<'_>, comparison: &mut Comparison, actors: usize, round: u16) -> Result<()> {
    let names: Vec<_> = (0..actors).map(|index| format!("new-{actors}-{round}-{index}")).collect();
    let first_replies = try_join_all(names.iter().map(|name| trial.start_actor(name)));
    comparison.hibernal.push(trial.time_hibernal(&names, first_replies).await?);
    trial.server.delete_actors(&names).await?;
    comparison.baseline.push(trial.time_stock(ok(&trial.golden), actors, 1).await?);
    Ok(())
}
