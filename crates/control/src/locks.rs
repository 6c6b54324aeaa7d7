//! Who may change an actor. Callers exclude each other by one lock, and everyone takes a second, so
//! that housekeeping delays a caller and never turns one away.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use hibernal_api::names::ActorKey;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tonic::Status;

use crate::errors::Result;

pub struct Lock {
    _record: OwnedMutexGuard<()>,
    _caller: Option<OwnedMutexGuard<()>>,
    _slot: Arc<Slot>,
}

#[derive(Clone, Copy, Debug)]
pub enum Taker {
    /// An API call, which is ABORTED if it overlaps another operation.
    Call,
    /// An operation that waits in order of arrival, so that a run of suspends cannot starve a request.
    Waiter,
    Housekeeping,
    /// Housekeeping that has nothing to do for an actor that is in use.
    Sweep,
}

struct Slot {
    caller: Arc<Mutex<()>>,
    record: Arc<Mutex<()>>,
}

#[derive(Default)]
pub struct Locks(parking_lot::Mutex<HashMap<ActorKey, Weak<Slot>>>);

impl Locks {
    pub async fn take(&self, actor: &ActorKey, taker: Taker) -> Result<Lock> {
        let slot = self.of(actor);
        let busy = |_| Status::aborted(format!("another operation on actor {actor} is under way; try again"));
        let caller = match taker {
            Taker::Call => Some(slot.caller.clone().try_lock_owned().map_err(busy)?),
            Taker::Waiter => Some(slot.caller.clone().lock_owned().await),
            Taker::Housekeeping | Taker::Sweep => None,
        };
        let record = match taker {
            Taker::Sweep => slot.record.clone().try_lock_owned().map_err(busy)?,
            _ => slot.record.clone().lock_owned().await,
        };
        Ok(Lock { _record: record, _caller: caller, _slot: slot })
    }

    fn of(&self, actor: &ActorKey) -> Arc<Slot> {
        let mut slots = self.0.lock();
        if let Some(slot) = slots.get(actor).and_then(Weak::upgrade) {
            return slot;
        }
        if slots.len() == slots.capacity() {
            slots.retain(|_, slot| slot.strong_count() > 0);
        }
        let slot = Arc::new(Slot { caller: Arc::default(), record: Arc::default() });
        slots.insert(actor.clone(), Arc::downgrade(&slot));
        slot
    }
}
