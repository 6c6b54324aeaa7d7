//! Moving bytes: decompression, and writes that reach the disk early.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    num::NonZeroU64,
    os::unix::fs::FileExt,
};

use rustix::fs::Advice;

use crate::{digest::Hasher, error::malformed, limits};

/// Fits a core's own cache, so bytes are inflated, hashed and written while they are there.
pub const BUFFER_BYTES: usize = 256 << 10;
const WRITEBACK_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Goes by the first bytes, since an imported blob may come before the manifest that describes it.
    pub fn of(head: &[u8]) -> Self {
        match head {
            [0x1f, 0x8b, 0x08, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            _ => Self::None,
        }
    }
}

/// A stream, decompressed, that fails if it grows out of proportion.
pub struct Inflated<R: Read> {
    decoder: Decoder<R>,
    produced: u64,
    /// Sees every byte that comes out, if set.
    pub hasher: Option<Hasher>,
}

/// `Take` counts the bytes that went in.
type Source<R> = io::Chain<io::Cursor<Vec<u8>>, io::Take<R>>;

enum Decoder<R: Read> {
    Plain(Source<R>),
    Gzip(Box<flate2::bufread::MultiGzDecoder<BufReader<Source<R>>>>),
    Zstd(zstd::Decoder<'static, BufReader<Source<R>>>),
}

impl<R: Read> Inflated<R> {
    pub fn new(mut input: R) -> io::Result<Self> {
        let mut head = Vec::new();
        input.by_ref().take(4).read_to_end(&mut head)?;
        let compression = Compression::of(&head);
        let source = io::Cursor::new(head).chain(input.take(u64::MAX));
        let buffered = |source| BufReader::with_capacity(BUFFER_BYTES / 2, source);
        let decoder = match compression {
            Compression::None => Decoder::Plain(source),
            Compression::Gzip => Decoder::Gzip(flate2::bufread::MultiGzDecoder::new(buffered(source)).into()),
            Compression::Zstd => Decoder::Zstd(zstd::Decoder::with_buffer(buffered(source))?),
        };
        Ok(Self { decoder, produced: 0, hasher: None })
    }

    pub fn is_compressed(&self) -> bool {
        !matches!(self.decoder, Decoder::Plain(_))
    }
}

impl<R: Read> Read for Inflated<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, source) = match &mut self.decoder {
            Decoder::Plain(source) => (source.read(buffer)?, &*source),
            Decoder::Gzip(decoder) => (decoder.read(buffer)?, decoder.get_ref().get_ref()),
            Decoder::Zstd(decoder) => (decoder.read(buffer)?, decoder.get_ref().get_ref()),
        };
        let consumed = u64::MAX - source.get_ref().1.limit();
        let limit = limits::inflated_bytes(consumed);
        self.produced += count as u64;
        if self.produced > limit {
            return Err(malformed(format!("{consumed} bytes grow past their limit of {limit}")));
        }
        if let Some(hasher) = &mut self.hasher {
            hasher.update(&buffer[..count]);
        }
        Ok(count)
    }
}

/// Hands the next `length` bytes to `take`, straight from the reader's buffer.
pub fn for_each_chunk(
    input: &mut impl BufRead,
    mut length: u64,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    while length > 0 {
        let available = input.fill_buf()?;
        if available.is_empty() {
            return Err(malformed("the archive ends in the middle of a file"));
        }
        let count = length.min(available.len() as u64) as usize;
        take(&available[..count])?;
        input.consume(count);
        length -= count as u64;
    }
    Ok(())
}

/// Writes one run of a file and starts its writeback as it goes, which leaves the last sync little to do.
pub struct EagerWriter<'a> {
    file: &'a File,
    offset: u64,
    started: u64,
}

impl<'a> EagerWriter<'a> {
    pub fn new(file: &'a File, offset: u64) -> Self {
        Self { file, offset, started: offset }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.offset)?;
        self.offset += bytes.len() as u64;
        if self.offset - self.started >= WRITEBACK_BYTES {
            self.start_writeback();
        }
        Ok(())
    }

    /// Linux answers this advice by starting to write dirty pages, which stay cached. It is only a hint.
    fn start_writeback(&mut self) {
        let length = NonZeroU64::new(self.offset - self.started);
        let _ = rustix::fs::fadvise(self.file, self.started, length, Advice::DontNeed);
        self.started = self.offset;
    }
}

impl Drop for EagerWriter<'_> {
    fn drop(&mut self) {
        // Small files are cheaper to write back together.
        if self.offset - self.started >= BUFFER_BYTES as u64 {
            self.start_writeback();
        }
    }
}
