//! When a controller compares again what is wanted with what is: changes hurry it, and a timer guarantees it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

pub const PERIOD: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// A burst of changes makes one pass.
const SETTLING: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Pace {
    pub changed: Arc<Notify>,
    failed_passes: u32,
    reported: Vec<String>,
}

impl Pace {
    /// Logs those of a pass's faults that are new, and waits until the next pass is due.
    pub async fn rest(&mut self, faults: Vec<anyhow::Error>, period: Duration) {
        let faults: Vec<_> = faults.iter().map(|fault| format!("{fault:#}")).collect();
        for fault in faults.iter().filter(|fault| !self.reported.contains(fault)) {
            tracing::warn!("{fault}; trying again");
        }
        let retry = FIRST_RETRY * (1 << self.failed_passes.min(5));
        let (pause, failed_passes) =
            if faults.is_empty() { (period, 0) } else { (retry.min(period), self.failed_passes + 1) };
        (self.failed_passes, self.reported) = (failed_passes, faults);
        let _ = timeout(pause, self.changed.notified()).await;
        sleep(SETTLING).await;
    }
}
