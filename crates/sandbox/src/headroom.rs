//! A little of each disk that its workload cannot have. Mounting an overlay takes inodes for a moment, and
//! the same files may take more blocks when they are restored, so without this a full disk could not wake.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{self, AtFlags, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

const INODES: usize = 8;
const FEWEST_BYTES: u64 = 128 << 10;
/// Of the disk's bytes.
const SHARE: u64 = 1024;

fn name(number: usize) -> String {
    format!("headroom.{number}")
}

/// Before mounting. A new disk has none yet, which is what leaves room for unpacking.
pub(crate) fn release(root: BorrowedFd<'_>) {
    (0..INODES).for_each(|number| _ = fs::unlinkat(root, name(number), AtFlags::empty()));
}

/// After mounting, as much of it as is free. The blocks are never written, so the host gives none.
pub(crate) fn take(root: BorrowedFd<'_>) -> io::Result<()> {
    let space = fs::fstatvfs(root)?;
    let create = |number| {
        fs::openat(root, name(number), OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::RUSR)
    };
    let bytes = FEWEST_BYTES.max(space.f_blocks * space.f_frsize / SHARE);
    let blocks = create(0).and_then(|file| fs::fallocate(file, FallocateFlags::empty(), 0, bytes));
    let inodes = (1..INODES).try_for_each(|number| create(number).map(drop));
    [blocks, inodes].into_iter().filter(|taken| *taken != Err(Errno::NOSPC)).try_for_each(|taken| Ok(taken?))
}

pub(crate) fn bytes(root: BorrowedFd<'_>) -> u64 {
    fs::statat(root, name(0), AtFlags::empty()).map_or(0, |stat| stat.st_blocks as u64 * 512)
}
