//! What a child process does between `fork` and `exec`, and how its parent learns of its end.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::thread::{self, LinkNameSpaceType};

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

/// Catches every signal that can be caught: each is a `signalfd_siginfo` to read. Call it before starting
/// any thread.
pub fn signals() -> io::Result<File> {
    let signals = mask_signals(libc::SIG_BLOCK)?;
    // `nohup` and a shell's `&` leave these ignored, and children would go on ignoring them.
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: it installs no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    // SAFETY: `signals` is initialised, and the new descriptor has no other owner.
    unsafe { Ok(File::from_raw_fd(check(libc::signalfd(-1, &raw const signals, libc::SFD_CLOEXEC))?)) }
}

/// Waits for one of those that [`signals`] catches, and gives its number.
pub fn next_signal(signals: &mut File) -> io::Result<i32> {
    let mut info = [0; size_of::<libc::signalfd_siginfo>()];
    signals.read_exact(&mut info)?;
    Ok(i32::from_ne_bytes(info.as_chunks().0[0]))
}

pub(crate) fn mask_signals(how: libc::c_int) -> io::Result<libc::sigset_t> {
    // SAFETY: `sigfillset` initialises the set, and every pointer is valid for its call.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigfillset(&raw mut signals);
        check(libc::sigprocmask(how, &raw const signals, std::ptr::null_mut()))?;
        Ok(signals)
    }
}
