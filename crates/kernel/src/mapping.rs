//! Mapped files.

use std::fs::File;
use std::io;
use std::path::Path;

use memmap2::{Mmap, MmapMut};
use rustix::fs::{FallocateFlags, Mode, OFlags};

/// Zeroes that the kernel may write out, to a file with no name in `dir`: for working data that grows
/// with its input.
pub fn scratch(dir: &Path, bytes: usize) -> io::Result<MmapMut> {
    let flags = OFlags::TMPFILE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(dir, flags, Mode::RUSR)?);
    // A full disk must fail here, and not with SIGBUS later.
    rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes as u64)?;
    // SAFETY: the file has no name and is closed on return, so nothing else can change or shorten it.
    unsafe { MmapMut::map_mut(&file) }
}

/// An item of the node's cache.
pub fn cached(path: &Path) -> io::Result<Mmap> {
    // SAFETY: the cache is root's alone, and replaces or unlinks its files but never writes to one.
    unsafe { Mmap::map(&File::open(path)?) }
}
