//! Who may change an actor. Callers exclude each other by one lock, and everyone takes a second, so
//! that housekeeping delays a caller and never turns one away. Replicas exclude each other through the
//! database, and wait for each other. A replica can lose that lock unawares, so safety rests on versions.

use std::sync::Arc;
use std::time::Duration;

use hibernal_api::names::ActorKey;
use hibernal_api::weak_map::WeakMap;
use hibernal_store::{Claim, Store};
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tonic::Status;

use crate::errors::{OnRecord, Result};

const CALL_WAITS: Duration = Duration::from_secs(10);
/// PostgreSQL's sessions share room for about 6,400 locks, and none can work once it is full. Turns do not
/// count, since they and locks wait for each other.
const MOST_SHARED_LOCKS: usize = 1500;

pub struct Lock {
    claim: Claim,
    _place: Option<OwnedSemaphorePermit>,
    _record: OwnedMutexGuard<()>,
    _caller: Option<OwnedMutexGuard<()>>,
    _slot: Arc<Slot>,
}

pub struct Turn {
    _claim: Claim,
    _here: OwnedMutexGuard<()>,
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

pub struct Locks {
    store: Store,
    actors: WeakMap<ActorKey, Slot>,
    turns: WeakMap<String, Mutex<()>>,
    places: Option<Arc<Semaphore>>,
}

impl Lock {
    /// False if another replica may have it too.
    pub fn is_held(&self) -> bool {
        self.claim.is_held()
    }
}

impl Locks {
    pub fn new(store: Store, is_shared: bool) -> Self {
        let places = is_shared.then(|| Arc::new(Semaphore::new(MOST_SHARED_LOCKS)));
        Self { store, actors: WeakMap::default(), turns: WeakMap::default(), places }
    }

    pub async fn take(&self, actor: &ActorKey, taker: Taker) -> Result<Lock> {
        let slot = self.actors.get_or(actor.clone(), Slot::default);
        let busy = || Status::aborted(format!("another operation on actor {actor} is under way; try again"));
        let caller = match taker {
            Taker::Call => Some(slot.caller.clone().try_lock_owned().map_err(|_| busy())?),
            Taker::Waiter => Some(slot.caller.clone().lock_owned().await),
            Taker::Housekeeping | Taker::Sweep => None,
        };
        let record = match taker {
            Taker::Sweep => slot.record.clone().try_lock_owned().map_err(|_| busy())?,
            _ => slot.record.clone().lock_owned().await,
        };
        let place = match &self.places {
            Some(places) => places.clone().acquire_owned().await.ok(),
            None => None,
        };
        let name = format!("actor/{actor}");
        let claim = match taker {
            Taker::Sweep => self.store.try_claim(&name).await.transpose(),
            Taker::Call => timeout(CALL_WAITS, self.store.claim(&name)).await.ok(),
            Taker::Waiter | Taker::Housekeeping => Some(self.store.claim(&name).await),
        };
        Ok(Lock {
            claim: claim.ok_or_else(busy)?.or_internal()?,
            _place: place,
            _record: record,
            _caller: caller,
            _slot: slot,
        })
    }

    /// For anything else that one at a time may do, on all replicas.
    pub async fn turn(&self, name: String) -> Result<Turn> {
        let here = self.turns.get_or(name.clone(), Mutex::default).lock_owned().await;
        Ok(Turn { _claim: self.store.claim(&name).await.or_internal()?, _here: here })
    }
}
