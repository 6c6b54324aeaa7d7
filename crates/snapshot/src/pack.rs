//! A pack: a header, frames of compressed blocks, and a table of the blocks' hashes and lengths. Each
//! frame and the table is sealed by itself. Its plain form is just the blocks, end to end.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use hibernal_api::node::Secret;
use rayon::prelude::*;
use tempfile::NamedTempFile;

use crate::Error;
use crate::cipher::{Cipher, HEADER_BYTES};
use crate::manifest::PackRef;

const MAGIC: &[u8; 8] = b"HIBERPAK";
/// Small enough for one PUT and for a few to be in memory at once.
const MOST_BYTES: u64 = 32 << 20;
const MOST_BLOCKS: usize = 1 << 16;
const FRAME_BYTES: usize = 512 << 10;
/// How much is gathered, to be compressed on every core.
const BATCH_BYTES: usize = 16 * FRAME_BYTES;
const LEVEL: i32 = 1;
const TABLE_PART: u32 = u32::MAX;
const ROW_BYTES: usize = 18;

pub(crate) struct PackWriter {
    uri: String,
    key: Secret,
    cipher: Cipher,
    file: NamedTempFile,
    checksum: blake3::Hasher,
    frames: u32,
    batch: Vec<u8>,
    table: Vec<u8>,
    plain_bytes: u64,
}

impl PackWriter {
    pub(crate) fn create(uri: String, dir: &Path) -> io::Result<Self> {
        let key = Secret::random();
        let mut writer = Self {
            uri,
            key,
            cipher: Cipher::new(MAGIC, &key),
            file: NamedTempFile::new_in(dir)?,
            checksum: blake3::Hasher::new(),
            frames: 0,
            batch: Vec::new(),
            table: Vec::new(),
            plain_bytes: 0,
        };
        writer.write(&Vec::from(writer.cipher.header()))?;
        Ok(writer)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.plain_bytes >= MOST_BYTES || self.table.len() >= MOST_BLOCKS * ROW_BYTES
    }

    /// Returns the block's offset in the plain form.
    pub(crate) fn add(&mut self, hash: u128, block: &[u8]) -> io::Result<u32> {
        let offset = self.plain_bytes as u32;
        self.plain_bytes += block.len() as u64;
        self.table.extend(hash.to_le_bytes());
        self.table.extend((block.len() as u16).to_le_bytes());
        self.batch.extend_from_slice(block);
        if self.batch.len() >= BATCH_BYTES {
            self.write_frames(BATCH_BYTES)?;
        }
        Ok(offset)
    }

    /// The file is on its way to the disk, but not synced.
    pub(crate) fn finish(mut self) -> io::Result<(PackRef, tempfile::TempPath)> {
        self.write_frames(self.batch.len())?;
        let table_offset = self.checksum.count();
        let table = std::mem::take(&mut self.table);
        self.write(&self.cipher.seal(TABLE_PART, table))?;
        hibernal_kernel::file_system::start_sync(self.file.as_fd());
        let pack = PackRef {
            uri: self.uri,
            key: self.key.0.into(),
            size: self.checksum.count(),
            blake3: self.checksum.finalize().as_bytes().into(),
            table_offset,
            plain_bytes: self.plain_bytes,
            live_bytes: 0,
        };
        Ok((pack, self.file.into_temp_path()))
    }

    fn write_frames(&mut self, bytes: usize) -> io::Result<()> {
        let seal = |(index, frame)| {
            Ok(self.cipher.seal(self.frames + index as u32, zstd::bulk::compress(frame, LEVEL)?))
        };
        let frames: Vec<_> =
            self.batch[..bytes].par_chunks(FRAME_BYTES).enumerate().map(seal).collect::<io::Result<_>>()?;
        self.batch.drain(..bytes);
        for frame in frames {
            self.write(&(frame.len() as u32).to_le_bytes())?;
            self.write(&frame)?;
            self.frames += 1;
        }
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        self.file.write_all(bytes)
    }
}

impl PackRef {
    pub(crate) fn is_coherent(&self) -> bool {
        (HEADER_BYTES as u64..self.size).contains(&self.table_offset) && self.plain_bytes <= 2 * MOST_BYTES
    }

    pub(crate) fn check(&self, object: &[u8]) -> Result<(), Error> {
        self.check_size(object.len() as u64)?;
        if blake3::hash(object).as_bytes()[..] == self.blake3 {
            return Ok(());
        }
        Err(self.damaged("its checksum does not match"))
    }

    /// Calls `found` with each block's hash and offset.
    pub(crate) fn read_table(
        &self,
        sealed: &File,
        mut found: impl FnMut(u128, u32) -> io::Result<()>,
    ) -> Result<(), Error> {
        self.check_size(sealed.metadata()?.len())?;
        let mut table = vec![0; (self.size - self.table_offset) as usize];
        sealed.read_exact_at(&mut table, self.table_offset)?;
        let mut offset = 0;
        for row in self.cipher().open(TABLE_PART, &mut table, &self.uri)?.as_chunks::<ROW_BYTES>().0 {
            let [hash @ .., low, high] = *row;
            found(u128::from_le_bytes(hash), offset)?;
            offset += u32::from(u16::from_le_bytes([low, high]));
        }
        Ok(())
    }

    /// Writes the plain form, and authenticates every byte of the object on the way.
    pub(crate) fn expand(&self, mut object: Vec<u8>, plain: &File) -> Result<(), Error> {
        self.check_size(object.len() as u64)?;
        let cipher = self.cipher();
        cipher.check_header(&object, &self.uri)?;
        let (mut rest, table) =
            object[HEADER_BYTES..].split_at_mut(self.table_offset as usize - HEADER_BYTES);
        cipher.open(TABLE_PART, table, &self.uri)?;
        let mut frames = Vec::new();
        while !rest.is_empty() {
            let split = rest.split_first_chunk_mut();
            let split = split
                .and_then(|(length, after)| after.split_at_mut_checked(u32::from_le_bytes(*length) as usize));
            let (frame, after) = split.ok_or_else(|| self.damaged("a frame's length is wrong"))?;
            frames.push(frame);
            rest = after;
        }
        frames.into_par_iter().enumerate().try_for_each(|(index, frame)| {
            let blocks = zstd::bulk::decompress(cipher.open(index as u32, frame, &self.uri)?, FRAME_BYTES)?;
            Ok(plain.write_all_at(&blocks, (index * FRAME_BYTES) as u64)?)
        })
    }

    fn check_size(&self, size: u64) -> Result<(), Error> {
        if size == self.size { Ok(()) } else { Err(self.damaged("its size is wrong")) }
    }

    fn cipher(&self) -> Cipher {
        Cipher::new(MAGIC, &self.secret())
    }

    fn damaged(&self, how: &'static str) -> Error {
        Error::Damaged { uri: self.uri.clone(), how }
    }
}
