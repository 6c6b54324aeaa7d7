//! A hash table in a mapped file, so that the process's own memory does not grow with a snapshot.

use std::io;
use std::path::{Path, PathBuf};

use memmap2::MmapMut;

/// A key and a value. A key of zero marks a free slot.
const SLOT_BYTES: usize = 24;
const FEWEST_SLOTS: usize = 1 << 10;

pub(crate) struct Table {
    dir: PathBuf,
    slots: MmapMut,
    used: usize,
}

impl Table {
    pub(crate) fn new(dir: &Path, expected: usize) -> io::Result<Self> {
        let slots = hibernal_kernel::mapping::scratch(dir, FEWEST_SLOTS.max(expected * 2) * SLOT_BYTES)?;
        Ok(Self { dir: dir.to_owned(), slots, used: 0 })
    }

    pub(crate) fn get(&self, key: u128) -> Option<u64> {
        let (found, value) = read(&self.slots.as_chunks().0[self.place(key)]);
        (found != 0).then_some(value)
    }

    /// The first value for a key stands.
    pub(crate) fn insert(&mut self, key: u128, value: u64) -> io::Result<()> {
        let capacity = self.slots.len() / SLOT_BYTES;
        if self.used * 4 >= capacity * 3 {
            let mut larger = Self::new(&self.dir, capacity)?;
            self.slots
                .as_chunks()
                .0
                .iter()
                .map(read)
                .try_for_each(|(key, value)| larger.insert(key, value))?;
            *self = larger;
        }
        let place = self.place(key);
        let slot = &mut self.slots.as_chunks_mut().0[place];
        if key != 0 && read(slot).0 == 0 {
            slot[..16].copy_from_slice(&key.to_le_bytes());
            slot[16..].copy_from_slice(&value.to_le_bytes());
            self.used += 1;
        }
        Ok(())
    }

    /// The key's slot, or the free one where it would go.
    fn place(&self, key: u128) -> usize {
        let slots = self.slots.as_chunks().0;
        let mixed = ((key >> 64) as u64 ^ key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut place = ((u128::from(mixed) * slots.len() as u128) >> 64) as usize;
        while ![0, key].contains(&read(&slots[place]).0) {
            place = (place + 1) % slots.len();
        }
        place
    }
}

fn read(slot: &[u8; SLOT_BYTES]) -> (u128, u64) {
    let [key @ .., a, b, c, d, e, f, g, h] = *slot;
    (u128::from_le_bytes(key), u64::from_le_bytes([a, b, c, d, e, f, g, h]))
}
