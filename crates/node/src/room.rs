//! How many actors may run, and how much memory they may be promised.

use std::sync::Arc;

use hibernal_api::node::NeverFits;
use parking_lot::Mutex;
use tonic::Status;

pub struct Room {
    pub most_actors: usize,
    most_bytes: u64,
    /// Actors, and the sum of their memory limits.
    taken: Mutex<(usize, u128)>,
}

pub struct Seat {
    room: Arc<Room>,
    bytes: u64,
}

impl Room {
    pub fn new(most_actors: usize, most_bytes: Option<u64>) -> Arc<Self> {
        Arc::new(Self { most_actors, most_bytes: most_bytes.unwrap_or(u64::MAX), taken: Mutex::default() })
    }

    pub fn admit(self: &Arc<Self>, bytes: u64) -> Result<Seat, Status> {
        let (seat, (actors, promised)) = self.take(bytes);
        let full = if actors > self.most_actors {
            format!("the worker runs its limit of {} actors", self.most_actors)
        } else if promised > self.most_bytes.into() && self.most_bytes < u64::MAX {
            format!("the memory limits of the worker's actors would pass {} MiB", self.most_bytes >> 20)
        } else {
            return Ok(seat);
        };
        Err(NeverFits::mark(
            Status::resource_exhausted(format!("{full}; suspend some")),
            bytes > self.most_bytes,
        ))
    }

    /// How many actors, and how many bytes.
    pub fn taken(&self) -> (i32, i64) {
        let (actors, bytes) = *self.taken.lock();
        (actors.try_into().unwrap_or(i32::MAX), bytes.try_into().unwrap_or(i64::MAX))
    }

    /// For an actor that is running already, whether or not there is room.
    pub fn squeeze_in(self: &Arc<Self>, bytes: u64) -> Seat {
        self.take(bytes).0
    }

    fn take(self: &Arc<Self>, bytes: u64) -> (Seat, (usize, u128)) {
        let mut taken = self.taken.lock();
        *taken = (taken.0 + 1, taken.1 + u128::from(bytes));
        (Seat { room: self.clone(), bytes }, *taken)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = self.room.taken.lock();
        *taken = (taken.0 - 1, taken.1 - u128::from(self.bytes));
    }
}
