//! Sandboxes made ahead of their actors. An empty pool makes a wake slower, and never makes it fail.
//!
//! Each shelf holds interchangeable, frozen sandboxes: prepared ones for one spec, or spares of one
//! template. Takes record demand, `plan` shares the memory budget by it, and `refill` does the work.

mod parking;
mod plan;
mod refill;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use futures::future::join_all;
use hibernal_sandbox::{Sandbox, Spec};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::parking::Parking;
use self::plan::Demand;
use crate::launch::Launch;
use crate::machine::Machine;

/// Measured: gVisor's kernel and file server before a restore, and above the workload's pages after one.
const PREPARED_BYTES: u64 = 16 << 20;
const SPARE_BYTES: u64 = 32 << 20;
/// The share of the budget that is set aside for parked sandboxes.
const PARKING_SHARE: u64 = 4;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Label {
    Prepared(String, Box<Spec>),
    Spares(String),
}

struct Shelf {
    launch: Arc<Launch>,
    sandboxes: Vec<Arc<Sandbox>>,
    demand: Demand,
    /// Failures in a row, and when to try again.
    setback: Option<(u32, Instant)>,
}

pub struct Pool {
    pub parking: Parking,
    machine: Arc<Machine>,
    budget: u64,
    shelves: Mutex<HashMap<Label, Shelf>>,
    changed: Notify,
    closing: CancellationToken,
    refilling: TaskTracker,
}

impl Pool {
    pub fn start(machine: Arc<Machine>, budget: u64) -> Arc<Self> {
        let for_parking = budget / PARKING_SHARE;
        let pool = Arc::new(Self {
            parking: Parking::new(machine.clone(), (for_parking / PREPARED_BYTES) as usize),
            machine,
            budget: budget - for_parking,
            shelves: Mutex::default(),
            changed: Notify::new(),
            closing: CancellationToken::new(),
            refilling: TaskTracker::new(),
        });
        pool.refilling.spawn(pool.clone().keep_filled());
        pool
    }

    pub fn want_spares(&self, launch: &Arc<Launch>) {
        if launch.memory.is_some() {
            self.add_shelf(Label::Spares(launch.template.uid.clone()), launch);
        }
    }

    pub fn want_prepared(&self, launch: &Arc<Launch>) {
        self.add_shelf(Label::prepared(launch), launch);
    }

    pub async fn take_spare(&self, template_uid: &str) -> Option<(Arc<Launch>, Arc<Sandbox>)> {
        self.take(&Label::Spares(template_uid.to_owned())).await
    }

    pub async fn take_prepared(&self, launch: &Arc<Launch>) -> Option<Arc<Sandbox>> {
        self.want_prepared(launch);
        Some(self.take(&Label::prepared(launch)).await?.1)
    }

    /// Restores a golden snapshot ahead of background work, and keeps the result as the first spare.
    pub async fn prove(&self, launch: &Arc<Launch>, cancel: &CancellationToken) -> Result<()> {
        let spare = self.make_spare(launch, false, cancel).await?;
        self.want_spares(launch);
        self.shelve(&Label::Spares(launch.template.uid.clone()), spare).await;
        Ok(())
    }

    pub async fn cool(&self, template_uid: &str) {
        self.empty(|shelf| shelf.launch.template.uid == template_uid).await;
        self.parking.discard(|parked| parked.template_uid == template_uid).await;
    }

    pub async fn close(&self) {
        self.closing.cancel();
        self.refilling.close();
        self.refilling.wait().await;
        self.empty(|_| true).await;
        self.parking.close().await;
    }

    fn add_shelf(&self, label: Label, launch: &Arc<Launch>) {
        let demand = Demand::new(Instant::now());
        let shelf = Shelf { launch: launch.clone(), sandboxes: Vec::new(), demand, setback: None };
        self.shelves.lock().entry(label).or_insert(shelf);
        self.changed.notify_one();
    }

    async fn take(&self, label: &Label) -> Option<(Arc<Launch>, Arc<Sandbox>)> {
        self.changed.notify_one();
        let (launch, sandbox) = {
            let mut shelves = self.shelves.lock();
            let shelf = shelves.get_mut(label)?;
            shelf.demand.record(Instant::now());
            (shelf.launch.clone(), shelf.sandboxes.pop()?)
        };
        if sandbox.has_ended() {
            sandbox.destroy().await;
            return None;
        }
        Some((launch, sandbox))
    }

    async fn shelve(&self, label: &Label, sandbox: Arc<Sandbox>) {
        if let Some(shelf) = self.shelves.lock().get_mut(label)
            && label.cost(&shelf.launch) <= self.budget
        {
            shelf.setback = None;
            return shelf.sandboxes.push(sandbox);
        }
        sandbox.destroy().await;
    }

    async fn empty(&self, unwanted: impl Fn(&Shelf) -> bool) {
        let shelves: Vec<_> = self.shelves.lock().extract_if(|_, shelf| unwanted(shelf)).collect();
        self.changed.notify_one();
        join_all(
            shelves.iter().flat_map(|(_, shelf)| &shelf.sandboxes).map(|it| it.destroy()).collect::<Vec<_>>(),
        )
        .await;
    }
}

impl Label {
    fn prepared(launch: &Launch) -> Self {
        Self::Prepared(launch.template.uid.clone(), Box::new(launch.spec.clone()))
    }

    /// The memory that each of its sandboxes holds.
    fn cost(&self, launch: &Launch) -> u64 {
        match (self, &launch.memory) {
            (Self::Spares(_), Some((_, bytes))) => SPARE_BYTES + bytes,
            _ => PREPARED_BYTES * launch.spec.containers.len() as u64,
        }
    }
}
