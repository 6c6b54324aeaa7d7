//! A little of each disk that its workload cannot have. Mounting an overlay takes inodes for a moment, and
//! the same files may take more blocks when they are restored, so without this a full disk could not wake.
//! It grows to hold whatever free space the host could not back.

use std::cmp::Ordering;
use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{self, AtFlags, FallocateFlags, Mode, OFlags, StatVfs};
use rustix::io::Errno;

const INODES: usize = 8;
const FEWEST_BYTES: u64 = 128 << 10;
/// Of the disk's bytes.
const SHARE: u64 = 1024;
/// Never taken from a workload, so that one which writes little goes on whatever its neighbours do.
const ALLOWANCE_BYTES: u64 = 4 << 20;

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
    let blocks = create(0).and_then(|file| fs::fallocate(file, FallocateFlags::empty(), 0, least(&space)));
    let inodes = (1..INODES).try_for_each(|number| create(number).map(drop));
    [blocks, inodes].into_iter().filter(|taken| *taken != Err(Errno::NOSPC)).try_for_each(|taken| Ok(taken?))
}

/// Grows or shrinks it, so that at most about `wanted` bytes are free.
pub(crate) fn leave(root: BorrowedFd<'_>, wanted: u64) -> io::Result<()> {
    let file = match fs::openat(root, name(0), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        file => file?,
    };
    let (space, held) = (fs::fstatvfs(root)?, fs::fstat(&file)?.st_size.cast_unsigned());
    let free = space.f_bavail * space.f_frsize;
    let to_hold =
        (held + free).saturating_sub(wanted.max(free.min(ALLOWANCE_BYTES))).max(least(&space).min(held));
    let changed = match to_hold.cmp(&held) {
        Ordering::Less => fs::ftruncate(file, to_hold),
        Ordering::Equal => Ok(()),
        Ordering::Greater => fs::fallocate(file, FallocateFlags::empty(), held, to_hold - held),
    };
    if changed == Err(Errno::NOSPC) { Ok(()) } else { Ok(changed?) }
}

fn least(space: &StatVfs) -> u64 {
    FEWEST_BYTES.max(space.f_blocks * space.f_frsize / SHARE)
}

pub(crate) fn bytes(root: BorrowedFd<'_>) -> u64 {
    fs::statat(root, name(0), AtFlags::empty()).map_or(0, |stat| stat.st_blocks as u64 * 512)
}
