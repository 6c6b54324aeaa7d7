//! Who may change an actor. Callers exclude each other by one lock, and everyone takes a second, so
//! that housekeeping delays a caller and never turns one away.

use std::sync::Arc;

use hibernal_api::names::ActorKey;
use hibernal_api::weak_map::WeakMap;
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

#[derive(Default)]
struct Slot {
    caller: Arc<Mutex<()>>,
    record: Arc<Mutex<()>>,
}

#[derive(Default)]
pub struct Locks(WeakMap<ActorKey, Slot>);

impl Locks {
    pub fn is_taken(&self, actor: &ActorKey) -> bool {
        Arc::strong_count(&self.0.get_or(actor.clone(), Slot::default)) > 1
    }

    pub async fn take(&self, actor: &ActorKey, taker: Taker) -> Result<Lock> {
        let slot = self.0.get_or(actor.clone(), Slot::default);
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
}
