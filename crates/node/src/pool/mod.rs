//! Sandboxes made ahead of their actors. An empty pool makes a wake slower, and never makes it fail.
//!
//! Each shelf holds interchangeable, frozen sandboxes: prepared ones for one spec, or spares of one
//! template. Takes record demand, `plan` shares the memory budget by it, and `refill` does the work.

mod keeping;
mod plan;
mod refill;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Result;
use futures::future::join_all;
use hibernal_api::node::Load;
use hibernal_sandbox::{Sandbox, Spec};
use hibernal_snapshot::Stamps;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::keeping::Keeping;
pub use self::keeping::{Kept, LastCapture, Remains};
use self::plan::Demand;
use crate::launch::Launch;
use crate::machine::Machine;

/// Measured: gVisor's kernel and file server before a restore, and above the workload's pages after one.
const PREPARED_BYTES: u64 = 16 << 20;
const SPARE_BYTES: u64 = 32 << 20;
const MOST_IMAGES_TOLD: usize = 64;

type Stock = (Arc<Sandbox>, Option<Stamps>);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Label {
    Prepared(String, Box<Spec>),
    Spares(String),
}

struct Shelf {
    launch: Arc<Launch>,
    sandboxes: Vec<Stock>,
    demand: Demand,
    /// Failures in a row, and when to try again.
    setback: Option<(u32, Instant)>,
}

pub struct Pool {
    pub keeping: Keeping,
    machine: Arc<Machine>,
    budget: u64,
    /// The machine is short of memory.
    squeezed: AtomicBool,
    shelves: Mutex<HashMap<Label, Shelf>>,
    changed: Notify,
    closing: CancellationToken,
    refilling: TaskTracker,
}

impl Pool {
    pub fn start(machine: Arc<Machine>, budget: u64) -> Arc<Self> {
        let pool = Arc::new(Self {
            keeping: Keeping::new(machine.clone(), budget / 2),
            machine,
            budget: budget / 2,
            squeezed: AtomicBool::new(false),
            shelves: Mutex::default(),
            changed: Notify::new(),
            closing: CancellationToken::new(),
            refilling: TaskTracker::new(),
        });
        pool.refilling.spawn(pool.clone().keep_filled());
        pool
    }

    pub fn want_spares(&self, launch: &Arc<Launch>) {
        if launch.memory_bytes().is_some() {
            self.add_shelf(Label::Spares(launch.template.uid.clone()), launch);
        }
    }

    pub fn want_prepared(&self, launch: &Arc<Launch>) {
        self.add_shelf(Label::prepared(launch), launch);
    }

    pub async fn take_spare(
        &self,
        template_uid: &str,
    ) -> Option<(Arc<Launch>, Arc<Sandbox>, Option<Stamps>)> {
        let label = Label::Spares(template_uid.to_owned());
        self.record_demand(&label);
        self.take(&label).await
    }

    /// Comes before each [`Self::take_prepared`].
    pub fn expect_take(&self, launch: &Arc<Launch>) {
        self.want_prepared(launch);
        self.record_demand(&Label::prepared(launch));
    }

    pub async fn take_prepared(&self, launch: &Arc<Launch>) -> Option<Arc<Sandbox>> {
        Some(self.take(&Label::prepared(launch)).await?.1)
    }

    /// Restores a golden snapshot ahead of background work, and keeps the result as the first spare.
    pub async fn prove(&self, launch: &Arc<Launch>, cancel: &CancellationToken) -> Result<()> {
        let spare = self.make_spare(launch, false, cancel).await?;
        self.want_spares(launch);
        self.shelve(&Label::Spares(launch.template.uid.clone()), spare).await;
        Ok(())
    }

    /// Gives up the shelves and remains that `unwanted` picks by template uid and spec.
    pub async fn cool(&self, unwanted: impl Fn(&str, &Spec) -> bool) {
        self.empty(|shelf| unwanted(&shelf.launch.template.uid, &shelf.launch.spec)).await;
        self.keeping.discard(|remains| unwanted(&remains.template_uid, &remains.spec)).await;
    }

    /// While it is, nothing more is stocked or left resident.
    pub fn set_squeezed(&self, squeezed: bool) {
        if self.squeezed.swap(squeezed, Ordering::Relaxed) && !squeezed {
            self.changed.notify_one();
        }
    }

    /// Without what is running.
    pub fn load(&self) -> Load {
        let (shelves, mut load) = (self.shelves.lock(), Load::default());
        let mut images = BTreeSet::new();
        for (label, shelf) in shelves.iter() {
            images.extend(&shelf.launch.provenance.images);
            if let (Label::Spares(uid), false) = (label, shelf.sandboxes.is_empty()) {
                load.spares.push(uid.clone());
            }
        }
        let images = images.into_iter().take(MOST_IMAGES_TOLD).cloned().collect();
        Load { images, is_short_of_memory: self.is_squeezed(), ..load }
    }

    pub fn is_squeezed(&self) -> bool {
        self.squeezed.load(Ordering::Relaxed)
    }

    pub fn census(&self) -> [(&'static str, usize); 2] {
        let shelves = self.shelves.lock();
        let count = |spares| {
            let alike = shelves.iter().filter(|(label, _)| matches!(label, Label::Spares(_)) == spares);
            alike.map(|(_, shelf)| shelf.sandboxes.len()).sum()
        };
        [("spare", count(true)), ("prepared", count(false))]
    }

    /// Says whether there was any.
    pub async fn drop_stock(&self) -> bool {
        let stock: Vec<_> =
            self.shelves.lock().values_mut().flat_map(|shelf| shelf.sandboxes.split_off(0)).collect();
        !destroy(stock).await.is_empty()
    }

    pub async fn close(&self) {
        self.closing.cancel();
        self.refilling.close();
        self.refilling.wait().await;
        self.empty(|_| true).await;
        self.keeping.close().await;
    }

    fn budget(&self) -> u64 {
        if self.is_squeezed() { 0 } else { self.budget }
    }

    fn add_shelf(&self, label: Label, launch: &Arc<Launch>) {
        // A sandbox is made round its actor's own volumes.
        if launch.template.definition.external_volumes().next().is_some() {
            return;
        }
        let demand = Demand::new(Instant::now());
        let shelf = Shelf { launch: launch.clone(), sandboxes: Vec::new(), demand, setback: None };
        self.shelves.lock().entry(label).or_insert(shelf);
        self.changed.notify_one();
    }

    fn record_demand(&self, label: &Label) {
        if let Some(shelf) = self.shelves.lock().get_mut(label) {
            shelf.demand.record(Instant::now());
        }
    }

    async fn take(&self, label: &Label) -> Option<(Arc<Launch>, Arc<Sandbox>, Option<Stamps>)> {
        self.changed.notify_one();
        let (launch, (sandbox, stamps)) = {
            let mut shelves = self.shelves.lock();
            let shelf = shelves.get_mut(label)?;

            (shelf.launch.clone(), shelf.sandboxes.pop()?)
        };
        if sandbox.has_ended() {
            sandbox.destroy().await;
            return None;
        }
        Some((launch, sandbox, stamps))
    }

    async fn shelve(&self, label: &Label, stock: Stock) {
        if let Some(shelf) = self.shelves.lock().get_mut(label)
            && label.cost(&shelf.launch) <= self.budget()
        {
            shelf.setback = None;
            return shelf.sandboxes.push(stock);
        }
        stock.0.destroy().await;
    }

    async fn empty(&self, unwanted: impl Fn(&Shelf) -> bool) {
        let shelves: Vec<_> = self.shelves.lock().extract_if(|_, shelf| unwanted(shelf)).collect();
        self.changed.notify_one();
        destroy(shelves.into_iter().flat_map(|(_, shelf)| shelf.sandboxes).collect()).await;
    }
}

fn destroy(stock: Vec<Stock>) -> impl Future<Output = Vec<()>> {
    join_all(stock.into_iter().map(|(sandbox, _)| async move { sandbox.destroy().await }))
}

impl Label {
    fn prepared(launch: &Launch) -> Self {
        Self::Prepared(launch.template.uid.clone(), Box::new(launch.spec.clone()))
    }

    /// The memory that each of its sandboxes holds.
    fn cost(&self, launch: &Launch) -> u64 {
        match (self, launch.memory_bytes()) {
            (Self::Spares(_), Some(bytes)) => SPARE_BYTES + bytes,
            _ => PREPARED_BYTES * launch.spec.containers.len() as u64,
        }
    }
}
