//! Watching a process that is not our child.

use std::io;
use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Readable once the process has ended. `None` if it already has.
pub fn watch(pid: Pid) -> io::Result<Option<AsyncFd<OwnedFd>>> {
    let pidfd = match pidfd_open(pid, PidfdFlags::NONBLOCK) {
        Err(rustix::io::Errno::SRCH) => return Ok(None),
        opened => opened?,
    };
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    Ok(Some(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?))
}
