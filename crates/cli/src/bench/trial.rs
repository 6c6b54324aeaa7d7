//! One workload, ready on both sides, and the steps that the cases are made of.

use std::path::{Path, PathBuf};

use anyhow::Result;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

use super::bucket::Bucket;
use super::report::{Comparison, NO_SLOWER, Sample, Unit};
use super::server::Server;
use super::stock::{Slot, Stock};
use super::workload::Workload;
use super::{Bench, Case, machine};

pub struct Trial<'a> {
    pub bench: &'a Bench,
    pub workload: Workload,
    pub server: Server,
    pub stock: Stock,
    /// Stock's checkpoint of the workload before its first request.
    pub golden: PathBuf,
}

impl<'a> Trial<'a> {
    /// It has a server of its own, so the pools hold nothing else.
    pub async fn start(bench: &'a Bench, workload: Workload, bucket: Option<&Bucket>) -> Result<Self> {
        let layout = workload.layout(&bench.args.images)?;
        let server = Server::start(&bench.scratch, bucket).await?;
        server.deploy(workload, &layout).await?;
        let runsc = server.api.config().runsc.clone();
        let stock = Stock::new(runsc, &bench.scratch, workload, &layout).await?;
        Ok(Self { bench, workload, golden: stock.golden().await?, server, stock })
    }

    pub fn is_python(&self) -> bool {
        self.workload == Workload::Python
    }

    /// The count for a case whose samples are quick, unless memory is large.
    pub fn samples(&self) -> u16 {
        self.bench.samples(if self.workload == Workload::Ballast { 3 } else { 10 })
    }

    /// Of times. Other workloads than Python need only be no slower.
    pub fn comparison(&self, case: Case, subject: String, python_target: f64) -> Comparison {
        let target = if self.is_python() { python_target } else { NO_SLOWER };
        Comparison::new(case, subject, Unit::Milliseconds, "stock", Some(target))
    }

    /// As many of `wanted` copies as fit in a third of the machine's memory.
    pub fn room_for(&self, wanted: usize) -> usize {
        let room = machine::memory_bytes() / 3 / self.workload.footprint_bytes();
        wanted.min(room.max(1) as usize)
    }

    /// Sends the actor its `count`th request.
    pub async fn request(&self, actor: &str, count: u32) -> Result<()> {
        self.workload.check(&self.server.route(actor).get("/").await?, count, Some(actor))
    }

    /// Creates an actor and sends it its first request.
    pub async fn start_actor(&self, name: &str) -> Result<()> {
        self.server.create_actor(name).await?;
        self.request(name, 1).await
    }

    /// Stock's counterpart of [`Self::start_actor`].
    pub async fn start_sandbox(&self) -> Result<Slot> {
        let slot = self.stock.prepare().await?;
        self.workload.check(&self.stock.restore(&slot, &self.golden).await?, 1, None)?;
        Ok(slot)
    }

    /// Times `work`, which wakes `actors`.
    pub async fn time_hibernal<T>(
        &self,
        actors: &[String],
        work: impl Future<Output = Result<T>>,
    ) -> Result<Sample> {
        let settled = self.bench.settle().await?;
        let mut sample = Sample { pool_bytes: Some(self.server.pool_bytes()?), ..settled }.time(work).await?;
        for actor in actors {
            sample.tiers.push(super::tier_name(self.server.last_wake(actor).await?.tier()));
        }
        Ok(sample)
    }

    /// Times getting a checkpoint and restoring `copies` of it, as many at a time as there are cores, until
    /// each has answered its `count`th request.
    pub async fn time_stock(
        &self,
        checkpoint: impl Future<Output = Result<impl AsRef<Path>>>,
        copies: usize,
        count: u32,
    ) -> Result<Sample> {
        let slots = try_join_all((0..copies).map(|_| self.stock.prepare())).await?;
        let restore_all = async {
            let checkpoint = checkpoint.await?;
            let restore = async |slot| {
                self.workload.check(&self.stock.restore(slot, checkpoint.as_ref()).await?, count, None)
            };
            stream::iter(&slots).map(restore).buffer_unordered(machine::cores()).try_collect::<()>().await
        };
        let sample = self.bench.settle().await?.time(restore_all).await?;
        self.stock.delete(&slots).await?;
        Ok(sample)
    }
}
