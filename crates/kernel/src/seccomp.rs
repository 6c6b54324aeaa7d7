//! Limiting the system calls of a process.

use std::io;
use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_int, c_ulong, seccomp_data, sock_filter};

use crate::namespace::ScratchThread;

const ALLOW: sock_filter = step(BPF_RET, libc::SECCOMP_RET_ALLOW);
const LOAD_CALL: sock_filter = load(offset_of!(seccomp_data, nr));

const fn step(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

const fn load(at: usize) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, at as u32)
}

/// Skips so many steps if what was loaded is `value`, and so many if not.
fn skip(value: u32, if_so: u8, if_not: u8) -> sock_filter {
    sock_filter { jt: if_so, jf: if_not, ..step(BPF_JMP | BPF_JEQ, value) }
}

fn refuse(errno: c_int) -> sock_filter {
    step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32)
}

fn install(steps: &mut [sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let mode = c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `program` and its steps outlive the call, which copies them.
    crate::check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }).map(drop)
}

impl ScratchThread {
    /// For this thread and the programs that it starts, the kernel has no such call. Needs root.
    pub fn hide_membarrier(&self) -> io::Result<()> {
        install(&mut [LOAD_CALL, skip(libc::SYS_membarrier as u32, 0, 1), refuse(libc::ENOSYS), ALLOW])
    }
}

/// From now on this thread can only work on files, and use the sockets and memory that it has. It cannot
/// signal, trace, run a program, make a socket or touch a mount: those calls fail with `EPERM`.
#[cfg(target_arch = "x86_64")]
pub fn keep_to_files() -> io::Result<()> {
    use libc::*;

    const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
    /// Others could have signals sent.
    const FCNTL_COMMANDS: [c_int; 4] = [F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_SETFL];
    #[rustfmt::skip]
    const ALLOWED: &[c_long] = &[
        SYS_read, SYS_write, SYS_pread64, SYS_pwrite64, SYS_lseek, SYS_open, SYS_openat, SYS_close,
        SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_getdents64, SYS_readlinkat,
        SYS_pwritev2, SYS_fsync, SYS_ftruncate, SYS_fallocate, SYS_memfd_create,
        SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_unlinkat, SYS_renameat2,
        SYS_fchown, SYS_fchownat, SYS_fchmod, SYS_fchmodat, SYS_utimensat,
        SYS_lgetxattr, SYS_llistxattr, SYS_lsetxattr, SYS_lremovexattr,
        SYS_ppoll, SYS_accept, SYS_recvmsg, SYS_sendto,
        SYS_brk, SYS_mmap, SYS_mremap, SYS_munmap, SYS_madvise, SYS_futex, SYS_getrandom, SYS_clock_gettime,
        // Without the first, `abort` would fault for ever.
        SYS_rt_sigaction, SYS_sigaltstack, SYS_rt_sigreturn, SYS_restart_syscall, SYS_exit, SYS_exit_group,
    ];

    let allow = |value: u32| [skip(value, 0, 1), ALLOW];
    let mut steps = vec![load(offset_of!(seccomp_data, arch)), skip(AUDIT_ARCH_X86_64, 1, 0), refuse(EPERM)];
    steps.push(LOAD_CALL);
    steps.extend(ALLOWED.iter().flat_map(|call| allow(*call as u32)));
    let second_argument = offset_of!(seccomp_data, args) + size_of::<u64>();
    steps.extend([skip(SYS_fcntl as u32, 1, 0), refuse(EPERM), load(second_argument)]);
    steps.extend(FCNTL_COMMANDS.iter().flat_map(|command| allow(*command as u32)));
    steps.push(refuse(EPERM));
    rustix::thread::set_no_new_privs(true)?;
    install(&mut steps)
}

#[cfg(not(target_arch = "x86_64"))]
pub fn keep_to_files() -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use rustix::io::Errno;
    use rustix::process::{getpid, test_kill_process};

    use crate::namespace::on_scratch_thread;

    #[test]
    fn only_the_scratch_thread_loses_membarrier() {
        let is_offered = || !rustix::thread::membarrier_query().is_empty();
        assert!(!on_scratch_thread(|thread| thread.hide_membarrier().map(|()| is_offered())).unwrap());
        assert!(is_offered());
    }

    #[test]
    fn files_are_left_and_signals_and_sockets_are_not() {
        let own = getpid();
        let filtered = std::thread::spawn(move || {
            super::keep_to_files().unwrap();
            // SAFETY: it takes numbers only.
            assert_eq!(unsafe { libc::fcntl(2, libc::F_SETOWN, 0) }, -1);
            (std::fs::read("/dev/null").is_ok(), test_kill_process(own), UnixDatagram::unbound().is_ok())
        });
        assert_eq!(filtered.join().unwrap(), (true, Err(Errno::PERM), false));
    }
}
