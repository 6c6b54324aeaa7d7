//! The case `stored`: the bytes in storage for an actor that has done some work.

use std::fs;

use anyhow::Result;
use hibernal_api::ate::Tier;

use super::population::Population;
use super::report::{Comparison, Sample, Unit};
use super::trial::Trial;
use super::{Case, archive};

const TARGET: f64 = 10.0;
const REQUESTS: u32 = 50;

pub async fn measure(trial: &Trial<'_>) -> Result<()> {
    let golden = trial.server.golden_bytes()? >> 20;
    let subject = format!("python after {REQUESTS} requests, beside a shared golden of {golden} MiB");
    let mut comparison = Comparison::new(Case::Stored, subject, Unit::Kibibytes, "stock", Some(TARGET));
    let (population, actors) =
        (Population { server: &trial.server, requests: REQUESTS }, trial.samples().into());
    for number in 0..actors {
        let name = population.add(number, Tier::Resident).await?;
        comparison.hibernal.push(Sample::of_size(trial.server.stored_bytes(&name).await?));

        let slot = trial.start_sandbox().await?;
        population.exercise(&slot.route(), number, None, 2).await?;
        let checkpoint = trial.stock.shelve(slot).await?;
        comparison.baseline.push(Sample::of_size(archive::compressed_bytes(&checkpoint)?));
        fs::remove_dir_all(checkpoint)?;
    }
    population.check_some(actors).await?;
    trial.bench.report.add(comparison)
}
