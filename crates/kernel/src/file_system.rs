//! Handing a file system's blocks on to its device.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::check;

const FITRIM: libc::Ioctl = 0xC018_5879_u32 as libc::Ioctl;

/// Discards every free block of the file system that `directory` is on.
pub fn trim(directory: BorrowedFd<'_>) -> io::Result<()> {
    let mut start_length_and_least = [0, u64::MAX, 0];
    // SAFETY: the array has the layout of `struct fstrim_range`, and outlives the call.
    check(unsafe { libc::ioctl(directory.as_raw_fd(), FITRIM, start_length_and_least.as_mut_ptr()) })
        .map(drop)
}

/// Starts writing the file out, so that a later sync has less to wait for. Only that sync tells of errors.
pub fn start_sync(file: BorrowedFd<'_>) {
    // SAFETY: it takes no pointer.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
