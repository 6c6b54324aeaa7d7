//! Giving revisions to committed changes. Each replica does it after its own writes, watched or not.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::pool::Pool;
use crate::Error;
use crate::sql::{Row, sql};

const AT_ONCE: i64 = 2048;
/// Lets a batch gather.
const PAUSE: Duration = Duration::from_millis(25);
/// For what a replica wrote just before it died.
const PERIOD: Duration = Duration::from_secs(2);
/// Autovacuum comes once a minute at best, and until then each stamping steps over all that were stamped.
const VACUUM_AFTER: i64 = 20_000;

pub struct Stamper {
    pool: Arc<Pool>,
    pub written: Notify,
    since_vacuum: AtomicI64,
}

impl Stamper {
    pub fn start(pool: Arc<Pool>, tasks: &mut JoinSet<()>) -> Arc<Self> {
        let stamper = Arc::new(Self { pool, written: Notify::new(), since_vacuum: AtomicI64::new(0) });
        tasks.spawn(stamper.clone().keep_stamping());
        stamper
    }

    /// All that was committed before the call has a revision after it.
    pub async fn stamp(&self, has_written: bool) -> Result<(), Error> {
        let statement = sql!("SELECT stamp_changes($1, $2 = 1)", AT_ONCE, i64::from(has_written));
        loop {
            let mut stamped = 0;
            let mut keep = |row: Row| {
                stamped = row.integer(0).unwrap_or_default();
                true
            };
            self.pool.run(&statement, &mut keep).await?;
            self.since_vacuum.fetch_add(stamped, Ordering::Relaxed);
            if stamped < AT_ONCE {
                return Ok(());
            }
        }
    }

    async fn keep_stamping(self: Arc<Self>) {
        loop {
            let has_written = timeout(PERIOD, self.written.notified()).await.is_ok();
            // After a failure, the next round does this one's work.
            let _ = self.stamp(has_written).await;
            if self.since_vacuum.load(Ordering::Relaxed) > VACUUM_AFTER {
                self.since_vacuum.store(0, Ordering::Relaxed);
                let vacuum = sql!("VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON) unstamped_changes");
                let _ = self.pool.run(&vacuum, &mut |_| true).await;
            }
            sleep(PAUSE).await;
        }
    }
}
