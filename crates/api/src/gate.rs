//! Counts the exchanges that are under way with one instance, in one direction. A new gate is closed.
//!
//! A suspend calls [`Gate::close`], waits for [`Gate::drained`], and then calls [`Gate::cut`], or
//! [`Gate::open`] if it failed. Whether the gate is open and how many passes are out is one atomic word,
//! so nobody is admitted after `close` returns.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Poll, ready};
use std::{fmt, task};

use futures::FutureExt;
use tokio::sync::Notify;

use crate::lease::Tenure;

const OPEN: usize = 1;
/// Set once anyone has waited for a drain; until then the last pass has nobody to tell.
const WATCHED: usize = 2;
/// Set by each admission, and cleared by whoever asks.
const USED: usize = 4;
const ONE_PASS: usize = 8;

#[derive(Default)]
pub struct Gate {
    /// `OPEN`, `WATCHED` and `USED`, plus `ONE_PASS` for each pass.
    state: AtomicUsize,
    changed: Notify,
    cut: Latch,
    tenure: Option<Arc<Tenure>>,
}

impl Gate {
    /// While its tenure does not hold, it admits nobody, and what runs under [`Self::unless_cut`] stands still.
    pub fn under(tenure: Option<Arc<Tenure>>) -> Self {
        Self { tenure, ..Self::default() }
    }

    /// Starts admitting, or starts again after a failed suspend. Does nothing after a cut.
    pub fn open(&self) {
        self.state.fetch_or(OPEN, SeqCst);
    }

    /// Admits nobody new.
    pub fn close(&self) {
        self.state.fetch_and(!OPEN, SeqCst);
        self.changed.notify_waiters();
    }

    /// Ends for good everything that runs under [`Self::unless_cut`]. A sandbox that is gone resets
    /// none of its connections, so nothing else would.
    pub fn cut(&self) {
        self.cut.set();
        self.close();
    }

    pub fn is_open(&self) -> bool {
        self.state.load(SeqCst) & OPEN != 0 && !self.is_barred()
    }

    fn is_barred(&self) -> bool {
        self.cut.is_set() || self.lapsed().is_some()
    }

    fn lapsed(&self) -> Option<&Tenure> {
        self.tenure.as_deref().filter(|tenure| !tenure.holds())
    }

    pub fn is_cut(&self) -> bool {
        self.cut.is_set()
    }

    pub fn admit(self: &Arc<Self>) -> Option<Pass> {
        let enter = |state| (state & OPEN != 0 && !self.is_barred()).then_some((state | USED) + ONE_PASS);
        self.state.fetch_update(SeqCst, SeqCst, enter).ok()?;
        Some(Pass(self.clone()))
    }

    /// Whether a pass is out, or has been since the last call.
    pub fn was_used(&self) -> bool {
        let keep_if_in_use = |state| (state < ONE_PASS).then_some(state & !USED);
        self.state.fetch_update(SeqCst, SeqCst, keep_if_in_use).unwrap_or_else(|state| state) >= USED
    }

    /// Waits until no pass is left, or until a cut has made them void. The caller bounds the wait.
    pub async fn drained(&self) {
        self.state.fetch_or(WATCHED, SeqCst);
        self.wait_until(|| self.state.load(SeqCst) < ONE_PASS || self.cut.is_set()).await;
    }

    /// Waits until the gate is closed or cut.
    pub async fn closed(&self) {
        self.wait_until(|| !self.is_open()).await;
    }

    /// Runs `work`, or drops it as soon as the gate is cut.
    pub async fn unless_cut<F: Future>(&self, work: F) -> Option<F::Output> {
        let (mut work, mut stall) = (pin!(work), None);
        let while_held = poll_fn(|cx| {
            while let Some(tenure) = self.lapsed() {
                ready!(stall.get_or_insert_with(|| tenure.until_holding(true).boxed()).poll_unpin(cx));
                stall = None;
            }
            work.as_mut().poll(cx)
        });
        self.cut.unless_set(while_held).await
    }

    async fn wait_until(&self, condition: impl Fn() -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition() {
                return;
            }
            changed.await;
        }
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate")
            .field("open", &self.is_open())
            .field("passes", &(self.state.load(SeqCst) / ONE_PASS))
            .finish()
    }
}

/// Holds up a suspend for as long as one request, response body or upgraded stream lives.
#[derive(Debug)]
pub struct Pass(Arc<Gate>);

impl Pass {
    pub fn gate(&self) -> &Arc<Gate> {
        &self.0
    }
}

/// Works on a closed gate too: the original already holds up the drain.
impl Clone for Pass {
    fn clone(&self) -> Self {
        self.0.state.fetch_add(ONE_PASS, SeqCst);
        Self(self.0.clone())
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if self.0.state.fetch_sub(ONE_PASS, SeqCst) & !(OPEN | USED) == ONE_PASS | WATCHED {
            self.0.changed.notify_waiters();
        }
    }
}

/// A flag that is set once. Unlike a `CancellationToken`, watching it takes no lock on each poll.
#[derive(Debug, Default)]
pub struct Latch {
    set: AtomicBool,
    watchers: Notify,
}

impl Latch {
    pub fn set(&self) {
        self.set.store(true, SeqCst);
        self.watchers.notify_waiters();
    }

    pub fn is_set(&self) -> bool {
        self.set.load(SeqCst)
    }

    /// Runs `work`, or drops it as soon as the latch is set.
    pub async fn unless_set<F: Future>(&self, work: F) -> Option<F::Output> {
        let mut work = pin!(work);
        let mut notified = pin!(self.watchers.notified());
        let mut registered: Option<task::Waker> = None;
        poll_fn(|cx| {
            if self.is_set() {
                return Poll::Ready(None);
            }
            if let Poll::Ready(output) = work.as_mut().poll(cx) {
                return Poll::Ready(Some(output));
            }
            if !registered.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
                registered = Some(cx.waker().clone());
                return notified.as_mut().poll(cx).map(|()| None);
            }
            Poll::Pending
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    fn is_ready(future: std::pin::Pin<&mut impl Future>) -> bool {
        future.poll(&mut task::Context::from_waker(task::Waker::noop())).is_ready()
    }

    #[test]
    fn admits_only_while_open_and_never_after_a_cut() {
        let gate = Arc::new(Gate::default());
        assert!(gate.admit().is_none());
        gate.open();
        assert!(gate.admit().is_some());
        gate.close();
        assert!(gate.admit().is_none());
        gate.open();
        assert!(gate.admit().is_some());
        gate.cut();
        gate.open();
        assert!(gate.admit().is_none());
    }

    #[test]
    fn drains_with_the_last_pass_whether_open_or_closed() {
        for closing in [true, false] {
            let gate = Arc::new(Gate::default());
            gate.open();
            let first = gate.admit().unwrap();
            if closing {
                gate.close();
            }
            let second = first.clone();
            let mut drained = pin!(gate.drained());
            drop(first);
            assert!(!is_ready(drained.as_mut()));
            drop(second);
            assert!(is_ready(drained));
        }
    }

    #[tokio::test]
    async fn a_cut_ends_work_and_voids_passes() {
        let gate = Arc::new(Gate::default());
        gate.open();
        let pass = gate.admit().unwrap();
        let held = pass.clone();
        let work = tokio::spawn(async move { held.gate().unless_cut(pending::<()>()).await });
        tokio::task::yield_now().await;
        gate.cut();
        assert_eq!(work.await.unwrap(), None);
        assert!(is_ready(pin!(gate.drained())));
    }
}
