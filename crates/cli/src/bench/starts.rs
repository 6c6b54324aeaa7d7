//! The cases `new` and `burst`: from creating actors to their first replies.

use anyhow::Result;
use futures::future::{ok, try_join_all};

use super::Case;
use super::report::{Comparison, NO_SLOWER};
use super::trial::Trial;

const NEW_TARGET: f64 = 10.0;
const BURST_ACTORS: usize = 50;

pub async fn new(trial: &Trial<'_>) -> Result<()> {
    let comparison = trial.comparison(Case::New, trial.workload.name().into(), NEW_TARGET);
    create(trial, comparison, 1, trial.samples()).await
}

pub async fn burst(trial: &Trial<'_>) -> Result<()> {
    let actors = trial.room_for(trial.bench.size(BURST_ACTORS, 3));
    let comparison =
        trial.comparison(Case::Burst, format!("{actors} of {}", trial.workload.name()), NO_SLOWER);
    create(trial, comparison, actors, trial.bench.samples(if trial.is_python() { 2 } else { 1 })).await
}

/// Creates `actors` at once, and sends each its first request.
async fn create(trial: &Trial<'_>, mut comparison: Comparison, actors: usize, samples: u16) -> Result<()> {
    for round in 0..samples {
        let names: Vec<_> = (0..actors).map(|index| format!("new-{actors}-{round}-{index}")).collect();
        let first_replies = try_join_all(names.iter().map(|name| trial.start_actor(name)));
        comparison.hibernal.push(trial.time_hibernal(&names, first_replies).await?);
        trial.server.delete_actors(&names).await?;
        comparison.baseline.push(trial.time_stock(ok(&trial.golden), actors, 1).await?);
    }
    trial.bench.report.add(comparison)
}
