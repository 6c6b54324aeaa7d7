//! The case `fork`: from asking for clones of a running actor until all of them reply.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use hibernal_api::ate::WakeTier;
use hibernal_api::hibernal;

use super::report::{NO_SLOWER, Sample};
use super::server::reference;
use super::trial::Trial;
use super::{Case, tier_name};

const CLONES: usize = 20;
const PREPARED_TARGET: f64 = 1.3;
const SOURCE: &str = "source";
/// A pool that has not grown for this long has stopped.
const REFILL_PATIENCE: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub async fn measure(trial: &mut Trial<'_>) -> Result<()> {
    let clones = trial.room_for(trial.bench.size(CLONES, 3));
    let subject = format!("{clones} of {}", trial.workload.name());
    let mut usual = trial.comparison(Case::Fork, format!("{subject}, pools as by default"), NO_SLOWER);
    let mut prepared = trial.comparison(Case::Fork, format!("{subject}, enough prepared"), PREPARED_TARGET);
    for _ in 0..trial.bench.samples(if trial.is_python() { 2 } else { 1 }) {
        // Pools remember a burst for minutes, but not across a restart.
        trial.server.restart(&trial.bench.scratch).await?;
        trial.start_actor(SOURCE).await?;
        usual.hibernal.push(time_fork(trial, clones).await?);
        usual.baseline.push(time_stock(trial, clones).await?);
        if trial.is_python() {
            prepared.hibernal.push(time_prepared_fork(trial, clones).await?);
        }
        trial.server.delete_actors(&[SOURCE]).await?;
    }
    prepared.baseline = usual.baseline.clone();
    [usual, prepared]
        .into_iter()
        .filter(|row| !row.hibernal.is_empty())
        .try_for_each(|row| trial.bench.report.add(row))
}

async fn time_fork(trial: &Trial<'_>, clones: usize) -> Result<Sample> {
    let names: Vec<_> = (0..clones).map(|index| format!("clone-{index}")).collect();
    let replies = async {
        let clones = names.iter().map(|name| hibernal::Clone { name: name.clone(), ..Default::default() });
        trial.server.api.fork(&reference(SOURCE), clones.collect()).await?;
        try_join_all(names.iter().map(|name| trial.request(name, 2))).await
    };
    let sample = trial.time_hibernal(&names, replies).await?;
    trial.server.delete_actors(&names).await?;
    Ok(sample)
}

/// The fork before this one was the burst that makes the pool grow.
async fn time_prepared_fork(trial: &Trial<'_>, clones: usize) -> Result<Sample> {
    let (mut most, mut grew) = (0, Instant::now());
    while most < clones {
        ensure!(
            grew.elapsed() < REFILL_PATIENCE,
            "after a burst of {clones} clones the pool has only {most} prepared sandboxes"
        );
        tokio::time::sleep(POLL_INTERVAL).await;
        let prepared = trial.server.prepared_count()?;
        if prepared > most {
            (most, grew) = (prepared, Instant::now());
        }
    }
    let sample = time_fork(trial, clones).await?;
    let others = sample.tiers.iter().filter(|tier| **tier != tier_name(WakeTier::Prepared)).count();
    ensure!(others == 0, "{others} of {clones} clones did not get a prepared sandbox");
    Ok(sample)
}

async fn time_stock(trial: &Trial<'_>, clones: usize) -> Result<Sample> {
    let source = trial.start_sandbox().await?;
    let sample = trial.time_stock(trial.stock.checkpoint(&source, &["-leave-running"]), clones, 2).await?;
    fs::remove_dir_all(source.checkpoint_dir())?;
    trial.stock.delete(&[source]).await?;
    Ok(sample)
}
