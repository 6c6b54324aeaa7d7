//! Running a closure in another namespace without moving the rest of the process.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// Runs `work` on a thread that ends with it, so `work` may change that thread's namespaces.
pub fn on_scratch_thread<T: Send>(work: impl FnOnce(&ScratchThread) -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(|| work(&ScratchThread(std::marker::PhantomData))).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Makes the cgroup that the process is in the root of all that it sees, and gives it mounts of its own.
/// Only this thread and those that it starts later are moved.
pub fn take_own_cgroups_and_mounts() -> io::Result<()> {
    // SAFETY: as in `ScratchThread::new_network`.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWCGROUP | UnshareFlags::NEWNS) }?)
}

/// The same, and a host name and System V objects of its own too.
pub fn isolate() -> io::Result<()> {
    take_own_cgroups_and_mounts()?;
    // SAFETY: as in `ScratchThread::new_network`.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWUTS | UnshareFlags::NEWIPC) }?)
}

/// Proof that the current thread is disposable. It cannot be sent to another.
pub struct ScratchThread(std::marker::PhantomData<*const ()>);

impl ScratchThread {
    /// Moves into a new, empty network namespace and returns it.
    pub fn new_network(&self) -> io::Result<File> {
        // SAFETY: only `UnshareFlags::FILES` can invalidate descriptors that other code holds.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
        File::open("/proc/thread-self/ns/net")
    }

    /// Moves into a copy of the current mount namespace and returns it.
    pub fn new_mounts(&self) -> io::Result<File> {
        // SAFETY: as in `new_network`.
        unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
        File::open("/proc/thread-self/ns/mnt")
    }

    /// The next process that this thread starts is PID 1 of a new namespace.
    pub fn new_processes(&self) -> io::Result<()> {
        // SAFETY: as in `new_network`.
        Ok(unsafe { unshare_unsafe(UnshareFlags::NEWPID) }?)
    }

    pub fn enter_mounts(&self, namespace: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: as in `new_network`.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
        Ok(move_into_link_name_space(namespace, Some(LinkNameSpaceType::Mount))?)
    }
}

/// Runs `work` in a network namespace on this very thread: two system calls, for hot paths.
pub fn in_network<T>(namespace: BorrowedFd<'_>, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    struct Home(File);
    impl Drop for Home {
        fn drop(&mut self) {
            // A shared thread left behind would open every later socket in one actor's network.
            if move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).is_err() {
                std::process::abort();
            }
        }
    }
    let _home = Home(File::open("/proc/thread-self/ns/net")?);
    move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network))?;
    work()
}
