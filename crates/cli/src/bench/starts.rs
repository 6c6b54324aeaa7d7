//! The cases `new`, `burst` and `wake-local`: how long until a workload's first reply.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::ate::DurabilityMode;
use http::Method;

use super::report::{Comparison, Sample, Unit};
use super::server::{Server, reference};
use super::stock::Stock;
use super::workload::Workload;
use super::{Bench, Case, machine};

const BURST_ACTORS: u64 = 50;
const CHANGED_FILES: u32 = 50_000;
const NO_SLOWER: f64 = 1.0;

/// Each workload gets a server of its own, so the pools hold nothing else.
pub async fn measure(bench: &Bench, workload: Workload) -> Result<()> {
    let layout = workload.layout(&bench.args.images)?;
    let server = Server::start(&bench.scratch).await?;
    server.deploy(workload, &layout).await?;
    let runsc = server.api.config().runsc.clone();
    let stock = Stock::new(runsc, bench.scratch.baseline_dir(), workload, &layout).await?;
    let trial = Trial { bench, workload, golden: stock.golden().await?, server, stock };

    let (name, is_python) = (workload.name(), workload == Workload::Python);
    let samples = if workload == Workload::Ballast { 3 } else { 10 };
    let target = |for_python| if is_python { for_python } else { NO_SLOWER };
    let comparison =
        |case, subject, target| Comparison::new(case, subject, Unit::Milliseconds, "stock", Some(target));
    if bench.wants(Case::New) {
        trial.create(comparison(Case::New, name.into(), target(10.0)), 1, samples).await?;
    }
    if bench.wants(Case::WakeLocal) {
        trial.wake(comparison(Case::WakeLocal, name.into(), target(1.5)), 0, samples).await?;
        if is_python {
            let files = bench.size(CHANGED_FILES, 500);
            let subject = format!("{name} with {files} changed files");
            trial.wake(comparison(Case::WakeLocal, subject, NO_SLOWER), files, 3).await?;
        }
    }
    // Last, because pools follow demand.
    if bench.wants(Case::Burst) {
        let room = machine::memory_bytes() / 3 / workload.footprint_bytes();
        let samples = if is_python { 2 } else { 1 };
        let actors = bench.size(BURST_ACTORS, 3).min(room.max(1));
        trial
            .create(comparison(Case::Burst, format!("{actors} of {name}"), NO_SLOWER), actors, samples)
            .await?;
    }
    bench.scratch.clear().await
}

struct Trial<'a> {
    bench: &'a Bench,
    workload: Workload,
    server: Server,
    stock: Stock,
    /// Stock's checkpoint of the workload before its first request.
    golden: PathBuf,
}

impl Trial<'_> {
    /// Creates `actors` at once, and sends each its first request.
    async fn create(&self, mut comparison: Comparison, actors: u64, samples: u16) -> Result<()> {
        for round in 0..self.bench.samples(samples) {
            let names: Vec<_> = (0..actors).map(|index| format!("new-{actors}-{round}-{index}")).collect();
            let first_replies = try_join_all(names.iter().map(async |name| {
                self.server.create_actor(name).await?;
                self.request(name, 1).await
            }));
            comparison.hibernal.push(self.time_hibernal(&names, first_replies).await?);
            try_join_all(names.iter().map(async |name| self.server.api.delete_actor(&reference(name)).await))
                .await?;
            comparison.baseline.push(self.time_stock(&self.golden, actors, 1).await?);
        }
        self.bench.report.add(comparison)
    }

    /// Suspends and wakes one actor again and again. On both sides the workload has served a request and
    /// written `files` before it is saved.
    async fn wake(&self, mut comparison: Comparison, files: u32, samples: u16) -> Result<()> {
        let name = format!("woken-{files}");
        self.server.create_actor(&name).await?;
        self.request(&name, 1).await?;
        let slot = self.stock.prepare().await?;
        self.workload.check(&self.stock.restore(&slot, &self.golden).await?, 1, None)?;
        if files > 0 {
            for route in [self.server.route(&name), slot.route()] {
                route.send(Method::POST, &format!("/files?count={files}")).await?;
            }
        }
        let checkpoint = self.stock.checkpoint(slot).await?;

        for round in 0..self.bench.samples(samples) {
            self.server.api.suspend(&reference(&name), DurabilityMode::Unspecified).await?;
            comparison.baseline.push(self.time_stock(&checkpoint, 1, 2).await?);
            let reply = self.request(&name, u32::from(round) + 2);
            comparison.hibernal.push(self.time_hibernal(std::slice::from_ref(&name), reply).await?);
        }
        self.server.api.delete_actor(&reference(&name)).await?;
        self.bench.report.add(comparison)
    }

    async fn request(&self, actor: &str, count: u32) -> Result<()> {
        self.workload.check(&self.server.route(actor).get("/").await?, count, Some(actor))
    }

    async fn time_hibernal<T>(
        &self,
        actors: &[String],
        work: impl Future<Output = Result<T>>,
    ) -> Result<Sample> {
        let mut sample = self.bench.settle().await?;
        sample.pool_bytes = Some(self.server.pool_bytes()?);
        let started = Instant::now();
        work.await?;
        sample.value = started.elapsed().as_secs_f64() * 1e3;
        for actor in actors {
            sample.tiers.push(self.server.tier(actor).await?);
        }
        Ok(sample)
    }

    /// Restores `copies` of a checkpoint, as many at a time as there are cores.
    async fn time_stock(&self, checkpoint: &Path, copies: u64, count: u32) -> Result<Sample> {
        let slots = try_join_all((0..copies).map(|_| self.stock.prepare())).await?;
        let sample = self.bench.settle().await?;
        let started = Instant::now();
        let restore =
            async |slot| self.workload.check(&self.stock.restore(slot, checkpoint).await?, count, None);
        stream::iter(&slots).map(restore).buffer_unordered(machine::cores()).try_collect::<()>().await?;
        let value = started.elapsed().as_secs_f64() * 1e3;
        self.stock.delete(&slots).await?;
        Ok(Sample { value, ..sample })
    }
}
