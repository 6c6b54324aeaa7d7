//! The clock that leases go by, and those of a virtual machine.

use std::io;
use std::time::Duration;

/// Unlike `Instant`, it goes on while the machine sleeps.
pub fn since_boot() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is valid for the write.
    crate::check(unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut now) })
        .expect("Linux has this clock");
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

pub fn set_wall_clock(since_epoch: Duration) -> io::Result<()> {
    let now =
        libc::timespec { tv_sec: since_epoch.as_secs() as _, tv_nsec: since_epoch.subsec_nanos().into() };
    // SAFETY: `now` is valid for the read.
    crate::check(unsafe { libc::clock_settime(libc::CLOCK_REALTIME, &now) }).map(drop)
}

/// The CPU's time stamp counter, or 0 where there is none.
pub fn cycles() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, which touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}
