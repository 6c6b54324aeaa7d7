//! What an image may cost. `docs/images.md` lists these for users.

use std::{
    io,
    path::Path,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use crate::{error::malformed, room::Room};

pub const LAYERS: usize = 128;
/// A manifest, an index, a configuration or a token reply.
pub const DOCUMENT_BYTES: u64 = 4 << 20;
pub const INDEX_DEPTH: usize = 4;
/// Files in an imported archive, and images in it.
pub const ARCHIVE_FILES: usize = 10_000;
pub const ARCHIVE_IMAGES: usize = 256;
/// All the extension headers of one tar entry, and its map of holes.
pub const HEADER_BYTES: u64 = 1 << 20;
pub const PATH_BYTES: usize = 4095;
pub const PATH_DEPTH: usize = 256;
pub const SYMLINK_HOPS: usize = 40;
/// In the targets of all the links on one path. Each is looked up again for every entry beneath.
pub const SYMLINK_PARTS: usize = 256;
/// For one pull or import: its blobs, and again what they unpack to.
pub const TOTAL_BYTES: u64 = 128 << 30;
const TOTAL_ENTRIES: u64 = 4_000_000;
/// Directories stay in memory until their layer ends.
const DIRECTORY_BYTES: u64 = 256 << 20;
/// What an entry may take on disk beside its contents: a block for itself, and one for its attributes.
const ENTRY_BYTES: u64 = 8 << 10;

/// The most that a compressed stream may grow to. Real ones grow less than tenfold.
pub fn inflated_bytes(compressed: u64) -> u64 {
    compressed.saturating_mul(200).saturating_add(2 << 30).min(TOTAL_BYTES)
}

/// What the layers of one pull or import have used between them.
pub struct Budget {
    pub room: Room,
    bytes: AtomicU64,
    entries: AtomicU64,
    directory_bytes: AtomicU64,
    cancelled: AtomicBool,
}

impl Budget {
    pub fn new(directory: &Path) -> Self {
        let [bytes, entries, directory_bytes] = Default::default();
        Self { room: Room::at(directory), bytes, entries, directory_bytes, cancelled: false.into() }
    }

    pub fn spend_bytes(&self, bytes: u64) -> io::Result<()> {
        self.spend(&self.bytes, bytes, TOTAL_BYTES, "unpacked bytes")
    }

    pub fn spend_entry(&self) -> io::Result<()> {
        self.spend(&self.entries, 1, TOTAL_ENTRIES, "entries")?;
        self.room.ask(ENTRY_BYTES)
    }

    pub fn spend_directory(&self, bytes: usize) -> io::Result<()> {
        self.spend(&self.directory_bytes, bytes as u64, DIRECTORY_BYTES, "bytes of directory metadata")
    }

    /// Stops every layer at its next entry.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    fn spend(&self, used: &AtomicU64, amount: u64, limit: u64, unit: &str) -> io::Result<()> {
        if self.cancelled.load(Relaxed) {
            return Err(io::Error::other("cancelled"));
        }
        if amount > limit || used.fetch_add(amount, Relaxed) + amount > limit {
            return Err(malformed(format!("the image is over the limit of {limit} {unit}")));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_runs_out_exactly_at_its_limit() {
        let budget = Budget::new(&std::env::temp_dir());
        assert!(budget.spend_bytes(u64::MAX).is_err());
        budget.spend_bytes(TOTAL_BYTES).unwrap();
        assert!(budget.spend_bytes(1).is_err());
        budget.entries.store(TOTAL_ENTRIES - 1, Relaxed);
        budget.spend_entry().unwrap();
        assert!(budget.spend_entry().unwrap_err().to_string().contains("4000000 entries"));
    }
}
