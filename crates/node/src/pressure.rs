//! Giving memory back when the machine runs short: first what is quickest to make again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hibernal_api::node::Event;
use hibernal_sandbox::blocking;

use crate::LocalNode;

const PERIOD: Duration = Duration::from_secs(1);
/// Refilling at once would bring the shortage back.
const CAUTION: Duration = Duration::from_secs(10);

impl LocalNode {
    pub(crate) async fn watch_resources(self: Arc<Self>, reserve: u64, allowed: Option<u64>) {
        let mut last_short = None;
        while self.closing.run_until_cancelled(tokio::time::sleep(PERIOD)).await.is_some() {
            let unused = allowed.map(|bytes| bytes.saturating_sub(self.machine.host.memory_used()));
            let available = available_bytes().into_iter().chain(unused).min();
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

    fn offer_longest_frozen(&self) {
        let instances = self.instances.read();
        let frozen =
            instances.values().filter_map(|running| Some((running.meter.lock().frozen_since?, running)));
        if let Some((_, running)) = frozen.min_by_key(|(since, _)| *since) {
            let _ = self.events.send((running.actor.clone(), Event::ShouldMakeRoom));
        }
    }
}

fn available_bytes() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
