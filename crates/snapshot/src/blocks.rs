//! Turning files into runs: each block is found by its hash, or else added to a new pack.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hibernal_api::node::Secret;
use rayon::prelude::*;
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use tempfile::TempPath;

use crate::Error;
use crate::manifest::PackRef;
use crate::pack::PackWriter;
use crate::run::Run;
use crate::table::Table;

pub(crate) const BLOCK_BYTES: usize = 4096;
/// What one core reads and hashes at a time, while it is in its cache.
const SLICE_BYTES: usize = 64 * BLOCK_BYTES;
const BATCH_BYTES: usize = 32 * SLICE_BYTES;

pub(crate) struct Blocks {
    snapshot_uri: String,
    dir: PathBuf,
    hash_key: Secret,
    /// From a hash to a pack's place and an offset in it.
    known: Table,
    pub(crate) packs: Vec<PackRef>,
    /// It has the last place in `packs`.
    filling: Option<PackWriter>,
    /// The new packs' URIs and files.
    pub(crate) finished: Vec<(String, TempPath)>,
    /// The places of the packs used since this was last taken.
    pub(crate) touched: BTreeSet<u32>,
    buffer: Vec<u8>,
}

impl Blocks {
    pub(crate) fn new(snapshot_uri: &str, dir: &Path, hash_key: Secret, expected: usize) -> io::Result<Self> {
        Ok(Self {
            snapshot_uri: snapshot_uri.to_owned(),
            dir: dir.to_owned(),
            hash_key,
            known: Table::new(dir, expected)?,
            packs: Vec::new(),
            filling: None,
            finished: Vec::new(),
            touched: BTreeSet::new(),
            buffer: Vec::new(),
        })
    }

    /// Offers an earlier pack's blocks. Call it before adding any file.
    pub(crate) fn share(&mut self, pack: &PackRef, sealed: &File) -> Result<(), Error> {
        let place = self.packs.len() as u64;
        pack.read_table(sealed, |hash, offset| self.known.insert(hash, place << 32 | u64::from(offset)))?;
        self.packs.push(PackRef { live_bytes: 0, ..pack.clone() });
        Ok(())
    }

    /// Gives the file's runs to `found`.
    pub(crate) fn add_file(
        &mut self,
        file: &File,
        size: u64,
        mut found: impl FnMut(&Run) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = std::mem::take(&mut self.buffer);
        let mut growing: Option<Run> = None;
        let mut offset = 0;
        let mut end = 0;
        while let Some(start) = next_data(file, offset, &mut end, size)? {
            let length = (end - start).min(BATCH_BYTES as u64) as usize;
            if buffer.len() < length {
                buffer = vec![0; length.next_power_of_two()];
            }
            let hashes = self.read_and_hash(file, start, &mut buffer[..length])?;
            offset = start;
            for (block, hash) in buffer[..length].chunks(BLOCK_BYTES).zip(hashes.into_iter().flatten()) {
                if let Some(hash) = hash {
                    let run = self.place(hash, block, offset)?;
                    if !growing.as_mut().is_some_and(|growing| growing.absorb(&run)) {
                        growing.replace(run).map_or(Ok(()), |run| found(self.count(&run)))?;
                    }
                }
                offset += block.len() as u64;
            }
        }
        self.buffer = buffer;
        growing.map_or(Ok(()), |run| found(self.count(&run)))
    }

    /// Notes that the snapshot uses a run.
    pub(crate) fn count<'a>(&mut self, run: &'a Run) -> &'a Run {
        self.packs[run.pack as usize].live_bytes += u64::from(run.length);
        self.touched.insert(run.pack);
        run
    }

    /// Later blocks go into another pack.
    pub(crate) fn close_pack(&mut self) -> io::Result<()> {
        if let (Some(filling), Some(place)) = (self.filling.take(), self.packs.last_mut()) {
            let (pack, file) = filling.finish()?;
            self.finished.push((pack.uri.clone(), file));
            *place = PackRef { live_bytes: place.live_bytes, ..pack };
        }
        Ok(())
    }

    /// For each slice, each block's hash. A block of zeroes has none, and becomes a hole.
    fn read_and_hash(&self, file: &File, start: u64, batch: &mut [u8]) -> io::Result<Vec<Vec<Option<u128>>>> {
        let key = &self.hash_key.0;
        let hash = |block: &[u8]| {
            let has_data = *block != [0; BLOCK_BYTES][..block.len()];
            has_data.then(|| u128::from_le_bytes(blake3::keyed_hash(key, block).as_bytes().as_chunks().0[0]))
        };
        let slices = batch.par_chunks_mut(SLICE_BYTES).enumerate().map(|(index, slice)| {
            file.read_exact_at(slice, start + (index * SLICE_BYTES) as u64)?;
            Ok(slice.chunks(BLOCK_BYTES).map(hash).collect())
        });
        slices.collect()
    }

    fn place(&mut self, hash: u128, block: &[u8], file_offset: u64) -> io::Result<Run> {
        let location = match self.known.get(hash) {
            Some(location) => location,
            None => self.store(hash, block)?,
        };
        Ok(Run {
            length: block.len() as u32,
            file_offset,
            pack: (location >> 32) as u32,
            pack_offset: location as u32,
        })
    }

    fn store(&mut self, hash: u128, block: &[u8]) -> io::Result<u64> {
        if self.filling.as_ref().is_some_and(PackWriter::is_full) {
            self.close_pack()?;
        }
        let filling = match &mut self.filling {
            Some(filling) => filling,
            none => {
                let uri = format!("{}/pack-{}", self.snapshot_uri, self.finished.len());
                let created = PackWriter::create(uri, &self.dir)?;
                self.packs.push(PackRef::default());
                none.insert(created)
            }
        };
        let location = (self.packs.len() as u64 - 1) << 32 | u64::from(filling.add(hash, block)?);
        self.known.insert(hash, location).map(|()| location)
    }
}

/// The start of the first block at or after `offset` that is not in a hole. `end` is where its data ends.
fn next_data(file: &File, offset: u64, end: &mut u64, size: u64) -> io::Result<Option<u64>> {
    const BLOCK: u64 = BLOCK_BYTES as u64;
    if size - offset <= BLOCK {
        *end = size;
    }
    if offset < *end || offset == size {
        return Ok((offset < size).then_some(offset));
    }
    let start = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => return Ok(None),
        start => start?,
    };
    *end = rustix::fs::seek(file, SeekFrom::Hole(start))?.next_multiple_of(BLOCK).min(size);
    Ok(Some(start / BLOCK * BLOCK))
}
