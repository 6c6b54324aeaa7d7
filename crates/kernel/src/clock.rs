//! The clock that leases go by.

use std::time::Duration;

/// Unlike `Instant`, it goes on while the machine sleeps.
pub fn since_boot() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is valid for the write.
    crate::check(unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut now) })
        .expect("Linux has this clock");
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
