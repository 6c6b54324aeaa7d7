//! Keeps the last quarter of the server's file descriptors from actors that hold many, so that it can
//! still answer, suspend and wake the others.

use std::os::fd::{AsFd, AsRawFd};

use hibernal_proxy::Refusal;
use rustix::process::{Resource, getrlimit};

/// An actor may have this many connections, and as many to origins, however few descriptors are left.
const ASSURED_CONNECTIONS: usize = 16;

/// A new descriptor gets the lowest free number, so at least that many are in use.
pub fn are_scarce(newest: impl AsFd) -> bool {
    getrlimit(Resource::Nofile).current.is_some_and(|most| newest.as_fd().as_raw_fd() as u64 > most / 4 * 3)
}

/// `held` counts `newest` too.
pub fn check(newest: impl AsFd, held: usize) -> Result<(), Refusal> {
    if held > ASSURED_CONNECTIONS && are_scarce(newest) {
        return Err(Refusal::unavailable(
            "the server is short of file descriptors, and the actor holds many",
        ));
    }
    Ok(())
}
