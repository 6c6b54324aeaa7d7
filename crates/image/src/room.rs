//! Keeps images from filling the disk, which running actors and their snapshots share with them.

use std::{
    io,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// A twentieth of the disk's bytes and inodes stays free, up to these.
const RESERVED_SHARE: u64 = 20;
const MOST_RESERVED_BYTES: u64 = 2 << 30;
const MOST_RESERVED_INODES: u64 = 100_000;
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
        let disk = rustix::fs::statvfs(&self.on_disk)?;
        let reserved_bytes = MOST_RESERVED_BYTES.min(disk.f_blocks * disk.f_frsize / RESERVED_SHARE);
        let reserved_inodes = MOST_RESERVED_INODES.min(disk.f_files / RESERVED_SHARE);
        let reserve = if disk.f_bavail * disk.f_frsize < reserved_bytes.saturating_add(bytes) {
            format!("{} MiB", reserved_bytes >> 20)
        } else if disk.f_favail < reserved_inodes {
            format!("{reserved_inodes} inodes")
        } else {
            return Ok(());
        };
        let message = format!("the server's disk has no room for it: the last {reserve} are kept for actors");
        Err(io::Error::new(io::ErrorKind::StorageFull, message))
    }
}
