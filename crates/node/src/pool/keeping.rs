//! What suspended actors leave behind, so that their next wake is quick.
//!
//! A resident copy is the paused sandbox itself. When its memory is wanted, one with many files is
//! parked: a new sandbox is prepared on its disk. Either way nothing has run since before the capture,
//! so it is exactly the snapshot. It is used once, and only for that snapshot and template.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use futures::future::join_all;
use hibernal_sandbox::{Sandbox, Spec};
use hibernal_snapshot::{Provenance, Stamps};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use super::{PREPARED_BYTES, SPARE_BYTES};
use crate::machine::Machine;

/// Each holds a second copy of its actor's files on the host's disk.
const MOST_PARKED: usize = 32;

/// A capture after which nothing has run.
pub struct LastCapture {
    pub uri: String,
    /// `None` if it did not take the memory.
    pub memory_bytes: Option<u64>,
    /// It took the root file systems, and copying its files back would be slow.
    pub is_worth_parking: bool,
}

pub struct Remains {
    pub actor_uid: String,
    pub template_uid: String,
    pub capture: LastCapture,
    pub spec: Spec,
    pub provenance: Provenance,
    pub stamps: Option<Stamps>,
}

pub struct Kept {
    pub remains: Remains,
    pub form: Form,
}

pub enum Form {
    Resident(Arc<Sandbox>),
    Parked(JoinHandle<Option<Sandbox>>),
}

pub struct Keeping {
    machine: Arc<Machine>,
    budget: u64,
    /// Oldest first.
    kept: Mutex<VecDeque<Kept>>,
    chores: TaskTracker,
}

impl Keeping {
    pub fn new(machine: Arc<Machine>, budget: u64) -> Self {
        Self { machine, budget, kept: Mutex::default(), chores: TaskTracker::new() }
    }

    /// Takes over a paused sandbox, and keeps as much of it as is allowed and fits.
    pub fn keep(&self, remains: Remains, sandbox: Arc<Sandbox>, may_stay: bool) {
        let new = Kept { remains, form: Form::Resident(sandbox) };
        let stays = may_stay && new.remains.capture.memory_bytes.is_some() && new.bytes() <= self.budget;
        let mut kept = self.kept.lock();
        kept.extend(if stays { Some(new) } else { self.demote(new) });
        self.shrink(&mut kept, self.budget);
    }

    pub fn take(&self, actor_uid: &str) -> Option<Kept> {
        self.remove(|remains| remains.actor_uid == actor_uid).pop()
    }

    pub fn is_resident(&self, actor_uid: &str, uri: &str) -> bool {
        let is_it = |remains: &Remains| remains.actor_uid == actor_uid && remains.capture.uri == uri;
        self.kept.lock().iter().any(|kept| kept.is_resident() && is_it(&kept.remains))
    }

    pub fn census(&self) -> [(&'static str, usize); 2] {
        let kept = self.kept.lock();
        let resident = kept.iter().filter(|kept| kept.is_resident()).count();
        [("resident", resident), ("parked", kept.len() - resident)]
    }

    /// Returns once the actor's memory is free, and its disk parked if that is worth it.
    pub async fn drop_resident(&self, actor_uid: &str) {
        match self.take(actor_uid) {
            Some(kept) if kept.remains.capture.is_worth_parking => self.kept.lock().extend(self.demote(kept)),
            Some(kept) => kept.destroy().await,
            None => {}
        }
    }

    /// Frees about this much memory, and says whether there was any to free.
    pub async fn free(&self, bytes: u64) -> bool {
        let mut freed = 0;
        let dropped = self.remove_kept(|kept| {
            let is_needed = freed < bytes;
            freed += kept.bytes();
            is_needed
        });
        !join_all(dropped.into_iter().map(Kept::destroy)).await.is_empty()
    }

    pub async fn discard(&self, unwanted: impl Fn(&Remains) -> bool) {
        join_all(self.remove(unwanted).into_iter().map(Kept::destroy)).await;
    }

    pub async fn close(&self) {
        self.discard(|_| true).await;
        self.chores.close();
        self.chores.wait().await;
    }

    fn shrink(&self, kept: &mut VecDeque<Kept>, budget: u64) {
        loop {
            let oldest = |resident| kept.iter().position(|it| it.is_resident() == resident);
            let victim = if kept.iter().filter(|it| !it.is_resident()).count() > MOST_PARKED {
                oldest(false)
            } else if kept.iter().map(Kept::bytes).sum::<u64>() > budget {
                oldest(true).or(oldest(false))
            } else {
                None
            };
            match victim.and_then(|place| kept.remove(place)) {
                Some(victim) if victim.is_resident() => kept.extend(self.demote(victim)),
                Some(victim) => drop(self.chores.spawn(victim.destroy())),
                None => return,
            }
        }
    }

    /// The parked form, if it is worth having.
    fn demote(&self, kept: Kept) -> Option<Kept> {
        match kept.form {
            Form::Resident(old) if kept.remains.capture.is_worth_parking && self.budget >= PREPARED_BYTES => {
                let machine = self.machine.clone();
                let parking = tokio::spawn(async move {
                    let parked = succeed(&machine, &old).await;
                    parked.inspect_err(|error| tracing::warn!("cannot park a sandbox: {error:#}")).ok()
                });
                Some(Kept { remains: kept.remains, form: Form::Parked(parking) })
            }
            Form::Resident(_) => {
                self.chores.spawn(kept.destroy());
                None
            }
            Form::Parked(_) => Some(kept),
        }
    }

    fn remove(&self, wanted: impl Fn(&Remains) -> bool) -> Vec<Kept> {
        self.remove_kept(|kept| wanted(&kept.remains))
    }

    fn remove_kept(&self, wanted: impl FnMut(&Kept) -> bool) -> Vec<Kept> {
        let mut kept = self.kept.lock();
        let (removed, left): (VecDeque<_>, _) = kept.drain(..).partition(wanted);
        *kept = left;
        removed.into()
    }
}

impl Kept {
    pub fn is_resident(&self) -> bool {
        matches!(self.form, Form::Resident(_))
    }

    pub async fn destroy(self) {
        if let Some(sandbox) = self.form.sandbox().await {
            sandbox.destroy().await;
        }
    }

    fn bytes(&self) -> u64 {
        match (&self.form, self.remains.capture.memory_bytes) {
            (Form::Resident(_), Some(bytes)) => SPARE_BYTES + bytes,
            _ => PREPARED_BYTES,
        }
    }
}

impl Form {
    pub async fn sandbox(self) -> Option<Arc<Sandbox>> {
        match self {
            Self::Resident(sandbox) => Some(sandbox),
            Self::Parked(parking) => parking.await.ok()?.map(Arc::new),
        }
    }
}

async fn succeed(machine: &Machine, old: &Sandbox) -> Result<Sandbox> {
    let disk = old.disk();
    old.destroy().await;
    // Not in the background: the next wake waits for it.
    machine.host.prepare(old.spec().clone(), disk?, false).await
}
