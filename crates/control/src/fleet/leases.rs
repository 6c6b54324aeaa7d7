//! Ending the epochs of nodes that have gone silent.
//!
//! A node counts its lease from before it asked, and the database from after, so the node has fenced what
//! may fail over by the time that its lease can be revoked here.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hibernal_store::Notice;
use tokio::sync::broadcast::Receiver;
use tokio::time::timeout;

use super::{Member, Standing};
use crate::Control;
use crate::errors::{OnRecord, Result};

const SURVEYS_PER_LEASE: u32 = 8;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const WORKERS_CHANGED: &str = "workers";

/// Since when nodes have been able to renew. Their silence before that says nothing of them.
#[derive(Default)]
struct Uptime(Option<(Instant, Instant)>);

impl Uptime {
    fn note(&mut self, now: Instant, is_up: bool, lease: Duration) -> Duration {
        // After a long gap, this process or the database stood still.
        let since = self.0.filter(|(_, last)| now - *last < lease / 2).map_or(now, |(since, _)| since);
        self.0 = is_up.then_some((since, now));
        if is_up { now - since } else { Duration::ZERO }
    }
}

impl Control {
    pub(crate) async fn watch_leases(self: Arc<Self>, lease: Duration) {
        let (mut uptime, mut notices) = (Uptime::default(), self.store.notices());
        loop {
            let _ = timeout(LONGEST_PAUSE.min(lease / SURVEYS_PER_LEASE), news(&mut notices)).await;
            // If no node at all is heard, the fault is likely ours, and there is nowhere to fail over to.
            let is_up = self.survey().await.is_ok() && !self.fleet.live().is_empty();
            if uptime.note(Instant::now(), is_up, lease) < lease {
                continue;
            }
            let is_silent = |member: &&Arc<Member>| member.standing == Standing::Silent;
            let silent: Vec<_> = self.fleet.members.read().values().filter(is_silent).cloned().collect();
            for member in silent {
                if self.revoke(member.name()).await.is_ok_and(|is_over| is_over) {
                    tracing::warn!("worker {} has let its lease lapse", member.name());
                    let control = self.clone();
                    self.operations.spawn(async move { control.settle_all_on(member.name()).await });
                }
            }
        }
    }

    /// Says whether its epoch is over. That of a lease which still runs is not.
    pub(super) async fn revoke(&self, worker: &str) -> Result<bool> {
        let Some(lease) = self.store.lease(worker).await.or_internal()? else { return Ok(true) };
        if !lease.is_revoked && !self.store.revoke_lease(worker, lease.epoch).await.or_internal()? {
            return Ok(false);
        }
        self.note_workers_changed().await.map(|()| true)
    }

    pub(super) async fn note_workers_changed(&self) -> Result<()> {
        // The other replicas would see it soon anyway.
        let _ = self.store.announce(WORKERS_CHANGED).await;
        self.survey().await.inspect(|()| self.launches.vacancy.notify_waiters())
    }
}

async fn news(notices: &mut Receiver<Notice>) {
    while matches!(notices.recv().await, Ok(Notice::Heard(notice)) if notice != WORKERS_CHANGED) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_or_a_stall_starts_the_count_again() {
        let (start, mut uptime) = (Instant::now(), Uptime::default());
        let mut at = |second, is_up| {
            uptime.note(start + Duration::from_secs(second), is_up, Duration::from_secs(10)).as_secs()
        };
        assert_eq!([at(0, true), at(4, true), at(8, true), at(12, true)], [0, 4, 8, 12]);
        assert_eq!([at(13, false), at(14, true), at(15, true)], [0, 0, 1]);
        assert_eq!([at(30, true), at(31, true)], [0, 1]);
    }
}
