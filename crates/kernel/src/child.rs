//! What a child process does between `fork` and `exec`, and how its parent learns of its end.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet, Gid, LinkNameSpaceType, Uid};

use crate::check;

/// Makes `command` start in a cgroup (given its open `cgroup.procs`) and a mount namespace.
pub fn start_inside(command: &mut Command, cgroup_procs: File, mounts: File, cwd: &Path) -> io::Result<()> {
    let cwd = CString::new(cwd.as_os_str().as_bytes())?;
    let enter = move || {
        rustix::io::write(&cgroup_procs, b"0")?;
        thread::move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
        Ok(rustix::process::chdir(cwd.as_c_str())?)
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(enter) };
    Ok(())
}

pub struct Credentials {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    /// The most that the child and its descendants can ever hold.
    pub capabilities: CapabilitySet,
}

/// Makes `command` start in a session of its own with `credentials`. If it `has_terminal`, that is its
/// standard input.
pub fn start_as(command: &mut Command, credentials: Credentials, has_terminal: bool) {
    let become_user = move || {
        mask_signals(libc::SIG_UNBLOCK)?;
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        for capability in CapabilitySet::all().iter_names().map(|(_, capability)| capability) {
            if !credentials.capabilities.contains(capability) {
                match thread::remove_capability_from_bounding_set(capability) {
                    // EINVAL: this kernel has no such capability.
                    Ok(()) | Err(Errno::INVAL) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        thread::set_thread_groups(&credentials.groups)?;
        thread::set_thread_gid(credentials.gid)?;
        Ok(thread::set_thread_uid(credentials.uid)?)
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(become_user) };
}

/// Catches every signal that can be caught: each is a `signalfd_siginfo` to read. Call it before starting
/// any thread.
pub fn signals() -> io::Result<File> {
    let signals = mask_signals(libc::SIG_BLOCK)?;
    // SAFETY: `signals` is initialised, and the new descriptor has no other owner.
    unsafe { Ok(File::from_raw_fd(check(libc::signalfd(-1, &raw const signals, libc::SFD_CLOEXEC))?)) }
}

fn mask_signals(how: libc::c_int) -> io::Result<libc::sigset_t> {
    // SAFETY: `sigfillset` initialises the set, and every pointer is valid for its call.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigfillset(&raw mut signals);
        check(libc::sigprocmask(how, &raw const signals, std::ptr::null_mut()))?;
        Ok(signals)
    }
}
