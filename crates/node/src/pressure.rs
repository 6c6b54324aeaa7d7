//! Giving memory back when the machine runs short: first what is quickest to make again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hibernal_api::node::{Event, NeverFits};
use hibernal_sandbox::blocking;
use tonic::Status;

use crate::LocalNode;
use crate::machine::{memory_bytes, memory_statistic};
use crate::room::Seat;

const PERIOD: Duration = Duration::from_secs(1);
/// Refilling at once would bring the shortage back.
const CAUTION: Duration = Duration::from_secs(10);
/// What a start needs beside the memory that it restores.
const START_BYTES: u64 = 256 << 20;
const AVAILABLE: &str = "MemAvailable";

impl LocalNode {
    pub(crate) async fn watch_resources(self: Arc<Self>, reserve: u64, allowed: Option<u64>) {
        let mut last_short = None;
        while self.closing.run_until_cancelled(tokio::time::sleep(PERIOD)).await.is_some() {
            let unused = allowed.map(|bytes| bytes.saturating_sub(self.machine.host.memory_used()));
            let available = memory_statistic(AVAILABLE).into_iter().chain(unused).min();
            self.take_census(available);
            let lacking = available.map_or(0, |available| reserve.saturating_sub(available));
            if lacking > 0 {
                last_short = Some(Instant::now());
            }
            self.pool.set_squeezed(last_short.is_some_and(|then| then.elapsed() < CAUTION));
            if lacking > 0 && !self.pool.drop_stock().await && !self.pool.keeping.free(lacking).await {
                self.offer_longest_frozen();
            }
            let vault = self.machine.vault.clone();
            blocking(move || vault.trim()).await;
        }
    }

    /// Refuses a start that the machine could make room for only by killing an actor. Until the seat is
    /// dropped, later starts count on these bytes being gone.
    pub(crate) async fn find_memory(&self, restored_bytes: u64) -> Result<Seat, Status> {
        let (needed, promised) = (restored_bytes + START_BYTES, || self.restoring.taken().1.unsigned_abs());
        let can_fit = needed <= memory_bytes();
        while let Some(available) = memory_statistic(AVAILABLE).map(|it| it.saturating_sub(promised()))
            && available < needed
        {
            if can_fit {
                if self.pool.drop_stock().await || self.pool.keeping.free(needed - available).await {
                    continue;
                }
                self.offer_longest_frozen();
            }
            let (available, needed) = (available >> 20, needed >> 20);
            let lack = format!("the worker has {available} MiB of memory available, and it needs {needed}");
            return Err(NeverFits::mark(Status::resource_exhausted(lack), !can_fit));
        }
        Ok(self.restoring.squeeze_in(restored_bytes))
    }

    fn offer_longest_frozen(&self) {
        let instances = self.instances.read();
        let frozen =
            instances.values().filter_map(|running| Some((running.meter.lock().frozen_since?, running)));
        if let Some((_, running)) = frozen.min_by_key(|(since, _)| *since) {
            let _ = self.events.send((running.actor.clone(), Event::ShouldMakeRoom));
        }
    }
}
