//! Starting a program as a user without `fork`, which under gVisor costs as much again as the program's
//! own start. `posix_spawn` cannot change the user.

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::{io, ptr};

use rustix::process::{self, Pid};
use rustix::stdio;
use rustix::thread::{self, Gid, Uid};

use crate::check;
use crate::child::mask_signals;

const STACK_BYTES: usize = 32 << 10;

/// It starts in a session of its own, with no signal blocked or ignored.
pub struct Program<'a> {
    /// Where it may be, in the order to try.
    pub paths: &'a [CString],
    pub argv: &'a [CString],
    pub env: &'a [CString],
    pub directory: &'a CStr,
    /// None may be a standard stream that comes before it.
    pub streams: [BorrowedFd<'a>; 3],
    /// Its standard input is a terminal, for it to control.
    pub has_terminal: bool,
    /// With none, it keeps the caller's.
    pub identity: Option<Identity<'a>>,
}

pub struct Identity<'a> {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: &'a [Gid],
}

struct Errand<'a> {
    program: &'a Program<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failure: Option<io::Error>,
}

/// The caller must have no signal handlers that can run, and must reap the child even after a failure.
pub fn spawn(program: &Program<'_>) -> io::Result<Pid> {
    let pointers = |texts: &[CString]| texts.iter().map(|it| it.as_ptr()).chain([ptr::null()]).collect();
    let mut errand =
        Errand { program, argv: pointers(program.argv), env: pointers(program.env), failure: None };
    let mut stack = [MaybeUninit::<u128>::uninit(); STACK_BYTES / 16];
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: this thread waits until the child has called `execve` or exited, so the stack and the errand
    // outlive its use of them, and nothing else touches them or this thread's `errno` meanwhile.
    let pid = check(unsafe {
        libc::clone(run, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut errand).cast())
    })?;
    errand.failure.map_or_else(|| Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidData.into()), Err)
}

extern "C" fn run(errand: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its errand, and is waiting.
    let errand = unsafe { &mut *errand.cast::<Errand<'_>>() };
    let Err(failure) = become_program(errand);
    errand.failure = Some(failure);
    127
}

/// It shares the parent's memory, so it only makes system calls: it neither allocates nor locks.
fn become_program(Errand { program, argv, env, .. }: &Errand<'_>) -> io::Result<Infallible> {
    process::setsid()?;
    stdio::dup2_stdin(program.streams[0])?;
    stdio::dup2_stdout(program.streams[1])?;
    stdio::dup2_stderr(program.streams[2])?;
    if program.has_terminal {
        process::ioctl_tiocsctty(stdio::stdin())?;
    }
    process::chdir(program.directory)?;
    if let Some(Identity { uid, gid, groups }) = program.identity {
        thread::set_thread_groups(groups)?;
        thread::set_thread_gid(gid)?;
        thread::set_thread_uid(uid)?;
    }
    // Rust ignores the first, and handles the others on the stack of the thread that is waiting.
    for signal in [libc::SIGPIPE, libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: the child has a table of handlers of its own.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    mask_signals(libc::SIG_UNBLOCK)?;

    let mut failure = io::Error::from_raw_os_error(libc::ENOENT);
    for path in program.paths {
        // SAFETY: both lists end in a null pointer, and what they point to is alive.
        unsafe { libc::execve(path.as_ptr(), argv.as_ptr(), env.as_ptr()) };
        match io::Error::last_os_error() {
            error if error.raw_os_error() == Some(libc::EACCES) => failure = error,
            error if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => {}
            error => return Err(error),
        }
    }
    Err(failure)
}
