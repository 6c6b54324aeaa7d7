//! Fencing an instance that may be woken elsewhere once the node's lease has lapsed.
//!
//! What makes that safe is its gates, which go by the clock: nothing gets in or out. Freezing it as well
//! keeps its work from running into timeouts meanwhile, and may come later.

use std::sync::Arc;
use std::time::Instant;

use hibernal_api::lease::Tenure;
use tokio::sync::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::LocalNode;
use crate::instance::Running;

pub struct Fence {
    /// `None` if it never fails over.
    pub tenure: Option<Arc<Tenure>>,
    /// Locked by whatever pauses or thaws the sandbox: `runsc` would hang on one that froze meanwhile.
    has_frozen: Mutex<bool>,
    over: CancellationToken,
}

impl Fence {
    pub fn is_up(&self) -> bool {
        self.tenure.as_ref().is_some_and(|tenure| !tenure.holds())
    }

    pub fn check(&self) -> Result<(), Status> {
        if self.is_up() { Err(lapsed()) } else { Ok(()) }
    }

    /// Lets it run under the lease as that now is.
    pub fn join_term(&self) -> Result<(), Status> {
        if self.tenure.as_ref().is_none_or(|tenure| tenure.join()) { Ok(()) } else { Err(lapsed()) }
    }

    /// For as long as the handle is kept.
    pub fn cancel_on_lapse(&self, cancel: &CancellationToken) -> Option<AbortOnDropHandle<()>> {
        let (tenure, cancel) = (self.tenure.clone()?, cancel.clone());
        Some(AbortOnDropHandle::new(tokio::spawn(async move {
            tenure.until_holding(false).await;
            cancel.cancel();
        })))
    }

    pub fn end(&self) {
        self.over.cancel();
    }
}

fn lapsed() -> Status {
    Status::unavailable("it may fail over, and its worker's lease has lapsed")
}

impl LocalNode {
    /// It is up until it joins a term.
    pub(crate) fn fence(&self, fails_over: bool) -> Fence {
        let tenure = self.lease.clone().filter(|_| fails_over).map(Tenure::new);
        Fence { tenure, has_frozen: Mutex::default(), over: CancellationToken::new() }
    }
}

impl Running {
    pub fn watch_lease(self: &Arc<Self>) {
        let Some(tenure) = self.fence.tenure.clone() else { return };
        let running = self.clone();
        tokio::spawn(self.fence.over.clone().run_until_cancelled_owned(async move {
            loop {
                tenure.until_holding(false).await;
                running.freeze_if_fenced().await;
                tenure.until_holding(true).await;
                let _ = running.unfenced().await;
            }
        }));
    }

    /// Fails while it is fenced. Otherwise no fence freezes it for as long as the guard is kept.
    pub async fn unfenced(&self) -> Result<MutexGuard<'_, bool>, Status> {
        let mut has_frozen = self.fence.has_frozen.lock().await;
        self.fence.check()?;
        if std::mem::take(&mut *has_frozen) {
            let mut meter = self.meter.lock();
            if meter.frozen_since.is_none() {
                // It fails only for a sandbox that has died, which the watch will tell.
                let _ = self.sandbox.thaw();
            }
            meter.note_activity(Instant::now());
            self.recorder.tell("unfenced");
        }
        Ok(has_frozen)
    }

    async fn freeze_if_fenced(&self) {
        let mut has_frozen = self.fence.has_frozen.lock().await;
        // One that is held is paused already, and may yet be kept as a resident copy.
        if self.fence.is_up() && !*has_frozen && !self.notebook.read(|note| note.is_held) {
            *has_frozen = true;
            let _ = self.sandbox.freeze().await;
            self.recorder.tell("fenced: its worker has no lease for it");
        }
    }
}
