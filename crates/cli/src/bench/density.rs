//! The case `density`: very many suspended actors, some frozen ones, and what the server then costs.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::ate::{ActorState, Tier};

use super::population::{Population, one_percent};
use super::processes::{cpu_time, resident_bytes};
use super::report::Reading;
use super::server::{ATESPACE, Server};
use super::workload::Workload;
use super::{Bench, Case, machine};
use crate::client::output::note;

const ACTORS: u32 = 10_000;
const MEMORY_LIMIT_MIB: f64 = 100.0;
const CPU_LIMIT_PERCENT: f64 = 1.0;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

pub async fn measure(bench: &Bench) -> Result<()> {
    let suspended = bench.args.actors.unwrap_or(bench.size(ACTORS, 3));
    let frozen = one_percent(suspended);
    let server = Server::start(&bench.scratch, None).await?;
    server.deploy(Workload::Python, &Workload::Python.layout(&bench.args.images)?).await?;
    let population = Population { server: &server, requests: 1 };
    let report = |what: &str, value, unit, limit| {
        let subject = format!("{suspended} suspended and {frozen} frozen, {what}");
        bench.report.add_reading(Reading::new(Case::Density, subject, value, unit, limit))
    };
    let mebibytes = |bytes: u64| bytes as f64 / f64::from(1 << 20);

    let started = Instant::now();
    let stored_bytes = fill(&population, suspended).await?;
    for number in suspended..suspended + frozen {
        population.add(number, Tier::Frozen).await?;
    }
    report("time to make them", started.elapsed().as_secs_f64(), "s", None)?;
    report(
        "stored for each suspended one",
        stored_bytes as f64 / f64::from(suspended) / 1024.0,
        "KiB",
        None,
    )?;
    note("density: waking 1% of the actors, then watching the idle server");
    population.check_some(suspended).await?;

    bench.settle().await?;
    let (before, since) = (cpu_time(&server.process)?, Instant::now());
    tokio::time::sleep(Duration::from_secs(bench.size(30, 2))).await;
    let cpu = (cpu_time(&server.process)? - before).div_duration_f64(since.elapsed());
    let (memory, pools, actors) =
        (resident_bytes(&server.process)?, server.pool_bytes()?, server.actor_bytes()?);

    take_census(&server, suspended, frozen).await?;
    population.check(suspended + fastrand::u32(..frozen)).await?;
    report("the idle server's resident memory", mebibytes(memory), "MiB", Some(MEMORY_LIMIT_MIB))?;
    report("the idle server's CPU", cpu * 100.0, "% of a core", Some(CPU_LIMIT_PERCENT))?;
    report("memory of the frozen ones", mebibytes(actors), "MiB", None)?;
    report("memory of pools and resident copies", mebibytes(pools), "MiB", None)
}

/// Adds suspended actors. Returns the bytes that they take in storage.
async fn fill(population: &Population<'_>, actors: u32) -> Result<u64> {
    let add =
        async |number| population.server.stored_bytes(&population.add(number, Tier::Resident).await?).await;
    // One over, to fill the waits for the disk.
    let mut added = stream::iter(0..actors).map(add).buffer_unordered(machine::cores() + 1);
    let (started, mut shown) = (Instant::now(), Instant::now());
    let (mut done, mut total) = (0, 0);
    while let Some(bytes) = added.try_next().await? {
        (done, total) = (done + 1, total + bytes);
        if shown.elapsed() >= PROGRESS_INTERVAL {
            shown = Instant::now();
            let left = Duration::from_secs((started.elapsed() * (actors - done) / done).as_secs());
            note(format_args!(
                "density: {done} of {actors} actors, {} left",
                humantime::format_duration(left)
            ));
        }
    }
    Ok(total)
}

/// Short of memory, the node would have suspended frozen actors.
async fn take_census(server: &Server, suspended: u32, frozen: u32) -> Result<()> {
    let (mut found_suspended, mut found_frozen) = (0, 0);
    for status in server.api.actors(ATESPACE).await?.into_iter().filter_map(|actor| actor.status) {
        found_suspended += u32::from(status.state() == ActorState::Suspended);
        found_frozen += u32::from(status.tier() == Tier::Frozen);
    }
    ensure!(
        (found_suspended, found_frozen) == (suspended, frozen),
        "{found_suspended} actors are suspended and {found_frozen} frozen, not {suspended} and {frozen}"
    );
    Ok(())
}
