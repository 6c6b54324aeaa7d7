//! Keeps images from filling the disk, which running actors and their snapshots share with them.

use std::{
    io,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use rustix::fs::{StatVfs, statvfs};

/// A twentieth of the disk's bytes and inodes stays free, up to these: a large disk is often nearly full.
const RESERVED_SHARE: u64 = 20;
const MOST_RESERVED_BYTES: u64 = 512 << 20;
const MOST_RESERVED_INODES: u64 = 32_768;
/// The disk is asked once for so many bytes. Other writers share it, so its answer is never kept.
const STEP_BYTES: u64 = 1 << 20;

pub struct Room {
    on_disk: PathBuf,
    asked: AtomicU64,
}

impl Room {
    pub fn at(on_disk: impl Into<PathBuf>) -> Self {
        Self { on_disk: on_disk.into(), asked: AtomicU64::new(0) }
    }

    /// Fails if so much more would eat into the reserve. Ask for a whole file, to refuse it before any of
    /// it is written, and then for each piece.
    pub fn ask(&self, bytes: u64) -> io::Result<()> {
        if bytes < STEP_BYTES - self.asked.fetch_add(bytes, Relaxed) % STEP_BYTES {
            return Ok(());
        }
        check(&statvfs(&self.on_disk)?, bytes)
    }
}

fn check(disk: &StatVfs, bytes: u64) -> io::Result<()> {
    let reserved_bytes = MOST_RESERVED_BYTES.min(disk.f_blocks * disk.f_frsize / RESERVED_SHARE);
    let reserved_inodes = MOST_RESERVED_INODES.min(disk.f_files / RESERVED_SHARE);
    // A file system with no fixed size says that it has no blocks.
    let reserve = if disk.f_blocks > 0 && disk.f_bavail * disk.f_frsize < reserved_bytes.saturating_add(bytes)
    {
        format!("{} MiB", reserved_bytes >> 20)
    } else if disk.f_favail < reserved_inodes {
        format!("{reserved_inodes} inodes")
    } else {
        return Ok(());
    };
    let message = format!("the server's disk has no room for it: the last {reserve} are kept for actors");
    Err(io::Error::new(io::ErrorKind::StorageFull, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn disk(bytes: u64, free: u64) -> StatVfs {
        let mut disk = statvfs("/").unwrap();
        (disk.f_frsize, disk.f_blocks, disk.f_bavail) = (4096, bytes / 4096, free / 4096);
        (disk.f_files, disk.f_favail) = (bytes >> 14, free >> 14);
        disk
    }

    #[test]
    fn a_large_disk_that_is_nearly_full_still_takes_what_fits() {
        check(&disk(2000 * GIB, GIB), GIB / 2).unwrap();
        check(&disk(2000 * GIB, 6 * GIB), 5 * GIB).unwrap();
        let refusal = check(&disk(2000 * GIB, GIB), GIB / 2 + 1).unwrap_err();
        assert!(refusal.to_string().contains("the last 512 MiB"), "{refusal}");
    }

    #[test]
    fn a_disk_that_states_no_size_takes_anything() {
        check(&disk(0, 0), 5 * GIB).unwrap();
    }
}
