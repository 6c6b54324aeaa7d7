//! Prepared sandboxes on the disks that suspended actors have just left, so that an actor with many
//! files wakes without copying them.
//!
//! The old sandbox was paused from before its capture until its death, so the disk is exactly the
//! snapshot's files. A parked sandbox is used once, and only for that snapshot.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use hibernal_api::node::Origin;
use hibernal_sandbox::{Sandbox, Spec};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use crate::machine::Machine;

/// Each also holds a second copy of its actor's files on the host's disk.
const MOST_PARKED: usize = 32;

pub struct Parked {
    pub actor_uid: String,
    pub template_uid: String,
    origin: Origin,
    sandbox: JoinHandle<Option<Sandbox>>,
}

pub struct Parking {
    machine: Arc<Machine>,
    capacity: usize,
    /// Newest first.
    parked: Mutex<VecDeque<Parked>>,
    chores: TaskTracker,
}

impl Parking {
    pub fn new(machine: Arc<Machine>, capacity: usize) -> Self {
        Self {
            machine,
            capacity: capacity.min(MOST_PARKED),
            parked: Mutex::default(),
            chores: TaskTracker::new(),
        }
    }

    /// Destroys `old`, whose capture is at `uri`, and parks its successor.
    pub fn park(&self, actor_uid: &str, template_uid: &str, uri: String, old: Arc<Sandbox>) {
        if self.capacity == 0 {
            return drop(self.chores.spawn(async move { old.destroy().await }));
        }
        let machine = self.machine.clone();
        let sandbox = tokio::spawn(async move {
            let prepared = succeed(&machine, &old).await;
            prepared.inspect_err(|error| tracing::warn!("cannot park a sandbox: {error:#}")).ok()
        });
        let (actor_uid, template_uid) = (actor_uid.to_owned(), template_uid.to_owned());
        let mut parked = self.parked.lock();
        parked.push_front(Parked { actor_uid, template_uid, origin: Origin::Snapshot(uri), sandbox });
        if parked.len() > self.capacity {
            self.chores.spawn(destroy(parked.pop_back()));
        }
    }

    pub async fn take(&self, actor_uid: &str, origin: &Origin, spec: &Spec) -> Option<Arc<Sandbox>> {
        let parked = self.remove(|parked| parked.actor_uid == actor_uid).pop()?;
        let sandbox = parked.sandbox.await.ok()??;
        if parked.origin == *origin && sandbox.spec() == spec && !sandbox.has_ended() {
            return Some(Arc::new(sandbox));
        }
        sandbox.destroy().await;
        None
    }

    pub async fn discard(&self, unwanted: impl Fn(&Parked) -> bool) {
        destroy(self.remove(unwanted)).await;
    }

    pub async fn close(&self) {
        self.discard(|_| true).await;
        self.chores.close();
        self.chores.wait().await;
    }

    fn remove(&self, wanted: impl Fn(&Parked) -> bool) -> Vec<Parked> {
        let mut parked = self.parked.lock();
        let (removed, kept): (VecDeque<_>, _) = parked.drain(..).partition(wanted);
        *parked = kept;
        removed.into()
    }
}

async fn succeed(machine: &Machine, old: &Sandbox) -> Result<Sandbox> {
    let disk = old.disk();
    old.destroy().await;
    // Not in the background: the next wake waits for it.
    machine.host.prepare(old.spec().clone(), disk?, false).await
}

async fn destroy(unwanted: impl IntoIterator<Item = Parked>) {
    for parked in unwanted {
        if let Ok(Some(sandbox)) = parked.sandbox.await {
            sandbox.destroy().await;
        }
    }
}
