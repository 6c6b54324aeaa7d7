//! One lock for each actor that an operation is using.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use hibernal_api::names::ActorKey;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tonic::Status;

use crate::errors::Result;

pub type Lock = OwnedMutexGuard<()>;

/// What to do when another operation has the actor.
#[derive(Clone, Copy, Debug)]
pub enum IfBusy {
    Abort,
    /// In order of arrival, so that a run of suspends cannot starve a request.
    Wait,
}

#[derive(Default)]
pub struct Locks(parking_lot::Mutex<HashMap<ActorKey, Weak<Mutex<()>>>>);

impl Locks {
    pub async fn take(&self, actor: &ActorKey, if_busy: IfBusy) -> Result<Lock> {
        let lock = self.of(actor);
        match if_busy {
            IfBusy::Wait => Ok(lock.lock_owned().await),
            IfBusy::Abort => lock.try_lock_owned().map_err(|_| {
                Status::aborted(format!("another operation on actor {actor} is under way; try again"))
            }),
        }
    }

    fn of(&self, actor: &ActorKey) -> Arc<Mutex<()>> {
        let mut locks = self.0.lock();
        if let Some(lock) = locks.get(actor).and_then(Weak::upgrade) {
            return lock;
        }
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let lock = Arc::default();
        locks.insert(actor.clone(), Arc::downgrade(&lock));
        lock
    }
}
