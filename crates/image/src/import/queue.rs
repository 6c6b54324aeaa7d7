//! The layers of an import that wait for a thread.

use std::collections::HashSet;

use parking_lot::{Condvar, Mutex};

use crate::{
    digest::Digest,
    error::{Error, Result},
};

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Smallest first. The largest is taken next, so that no thread is left alone with it at the end.
    waiting: Vec<(u64, Digest)>,
    seen: HashSet<Digest>,
    failures: Vec<(Digest, Error)>,
    closed: bool,
}

impl Queue {
    pub fn push(&self, blob: Digest, size: u64) {
        let mut state = self.state.lock();
        if state.seen.insert(blob) {
            let at = state.waiting.partition_point(|&(other, _)| other < size);
            state.waiting.insert(at, (size, blob));
            self.changed.notify_one();
        }
    }

    pub fn retain(&self, is_wanted: impl Fn(Digest) -> bool) {
        self.state.lock().waiting.retain(|&(_, blob)| is_wanted(blob));
    }

    /// Returns once the queue is closed and empty.
    pub fn work(&self, unpack: impl Fn(Digest) -> Result<()>) {
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.waiting.is_empty() && !state.closed);
            let Some((_, blob)) = state.waiting.pop() else { return };
            drop(state);
            if let Err(error) = unpack(blob) {
                self.state.lock().failures.push((blob, error));
            }
        }
    }

    /// A guard, so that a panic in the caller's reader does not leave the threads waiting.
    pub fn close_on_drop(&self) -> impl Drop {
        struct Closer<'a>(&'a Queue);
        impl Drop for Closer<'_> {
            fn drop(&mut self) {
                self.0.state.lock().closed = true;
                self.0.changed.notify_all();
            }
        }
        Closer(self)
    }

    pub fn failure(self, is_wanted: impl Fn(Digest) -> bool) -> Option<Error> {
        self.state
            .into_inner()
            .failures
            .into_iter()
            .find(|&(blob, _)| is_wanted(blob))
            .map(|(_, error)| error)
    }
}
