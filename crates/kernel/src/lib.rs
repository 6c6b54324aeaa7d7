//! The few system calls that need `unsafe`, each behind a safe function.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

pub mod child;
pub mod clock;
pub mod file_system;
pub mod heap;
pub mod loop_device;
#[cfg(feature = "memmap2")]
pub mod mapping;
pub mod namespace;
#[cfg(feature = "tokio")]
pub mod process;
pub mod random;
pub mod seccomp;
pub mod spawn;
pub mod steering;
pub mod tap;
pub mod vsock;

use std::io;

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
