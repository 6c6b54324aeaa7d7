//! A node's lease, and the right to run that an instance draws from it.
//!
//! Whether it holds is read from the clock each time, so it is right even in a process that has just been
//! stopped for an hour and whose timers have not fired yet.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::Notify;

/// Timers stand still while the machine sleeps, and the lease's clock does not.
const LONGEST_TIMER: Duration = Duration::from_secs(1);

/// It is held in *terms*, one for each registration. A term can lapse and be extended again.
pub struct Lease {
    clock: Box<dyn Fn() -> Duration + Send + Sync>,
    /// Written before `until` and read after it, so that no term is seen with a later one's end.
    term: AtomicU64,
    /// In nanoseconds, by the clock.
    until: AtomicU64,
    changed: Notify,
    /// That of the latest registration.
    pub nonce: AtomicU64,
}

impl Lease {
    /// It does not hold yet. The clock must go on while the process is stopped, and outlive it.
    pub fn new(clock: impl Fn() -> Duration + Send + Sync + 'static) -> Arc<Self> {
        let (term, until, changed, nonce) = Default::default();
        Arc::new(Self { clock: Box::new(clock), term, until, changed, nonce })
    }

    pub fn now(&self) -> Duration {
        (self.clock)()
    }

    /// 0 before the first. No two on one machine are the same.
    pub fn term(&self) -> u64 {
        self.term.load(SeqCst)
    }

    pub fn begin_term(&self, until: Duration) {
        self.term.store((self.now().as_nanos() as u64).max(self.term() + 1), SeqCst);
        self.last_until(until);
    }

    pub fn last_until(&self, until: Duration) {
        self.until.store(until.as_nanos() as u64, SeqCst);
        self.changed.notify_waiters();
    }

    pub fn holds(&self) -> bool {
        !self.left().is_zero()
    }

    pub async fn held(&self) {
        loop {
            let changed = self.changed.notified();
            if self.holds() {
                return;
            }
            changed.await;
        }
    }

    fn left(&self) -> Duration {
        Duration::from_nanos(self.until.load(SeqCst)).saturating_sub(self.now())
    }
}

/// Holds while the lease does, in the term that it has joined.
pub struct Tenure {
    lease: Arc<Lease>,
    term: AtomicU64,
    joined: Notify,
}

impl Tenure {
    /// It has joined no term.
    pub fn new(lease: Arc<Lease>) -> Arc<Self> {
        Arc::new(Self { lease, term: 0.into(), joined: Notify::new() })
    }

    /// Joins the present term, unless that has lapsed. Says whether it now holds.
    pub fn join(&self) -> bool {
        if self.lease.holds() {
            self.term.store(self.lease.term(), SeqCst);
            self.joined.notify_waiters();
        }
        self.holds()
    }

    pub fn holds(&self) -> bool {
        self.lease.holds() && self.lease.term() == self.term.load(SeqCst)
    }

    /// Waits until it holds, or until it does not.
    pub async fn until_holding(&self, wanted: bool) {
        loop {
            let (changed, joined) = (self.lease.changed.notified(), self.joined.notified());
            if self.holds() == wanted {
                return;
            }
            tokio::select! {
                () = changed => {}
                () = joined => {}
                () = tokio::time::sleep(self.lease.left().min(LONGEST_TIMER)), if !wanted => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::time::Instant;

    use super::*;
    use crate::gate::Gate;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn a_tenure_comes_back_with_its_own_term_and_must_join_a_new_one() {
        let start = Instant::now();
        let lease = Lease::new(move || start.elapsed());
        let tenure = Tenure::new(lease.clone());
        assert!(!tenure.join());
        lease.begin_term(10 * SECOND);
        assert!(!tenure.holds() && tenure.join());

        tenure.until_holding(false).await;
        assert_eq!(start.elapsed(), 10 * SECOND);
        lease.last_until(20 * SECOND);
        assert!(tenure.holds());

        lease.begin_term(30 * SECOND);
        assert!(!tenure.holds() && tenure.join());
    }

    #[tokio::test]
    async fn a_gate_shuts_and_stalls_by_the_clock_with_no_timer_having_fired() {
        let seconds = Arc::new(AtomicU64::new(1));
        let clock = seconds.clone();
        let lease = Lease::new(move || Duration::from_secs(clock.load(SeqCst)));
        let tenure = Tenure::new(lease.clone());
        let gate = Arc::new(Gate::under(Some(tenure.clone())));
        gate.open();
        lease.begin_term(10 * SECOND);
        assert!(tenure.join() && gate.admit().is_some());

        seconds.store(10, SeqCst);
        assert!(gate.admit().is_none() && !gate.is_open());
        let stalled = |gate: Arc<Gate>| tokio::spawn(async move { gate.unless_cut(async {}).await });
        let mut work = stalled(gate.clone());
        tokio::task::yield_now().await;
        assert!((&mut work).now_or_never().is_none());
        lease.last_until(20 * SECOND);
        assert_eq!(work.await.unwrap(), Some(()));

        seconds.store(20, SeqCst);
        let work = stalled(gate.clone());
        tokio::task::yield_now().await;
        gate.cut();
        assert_eq!(work.await.unwrap(), None);
    }
}
