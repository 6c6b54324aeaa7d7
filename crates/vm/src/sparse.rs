//! Copying files that are mostly holes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

const BATCH_BYTES: u64 = 1 << 20;

/// Copies the data in `range` of `from`, so that the range starts at `at` in `to`.
pub fn copy(from: &File, range: Range<u64>, to: &File, at: u64) -> io::Result<()> {
    let mut offset = range.start;
    while offset < range.end {
        let start = match seek(from, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            found => found?,
        };
        offset = seek(from, SeekFrom::Hole(start))?.min(range.end);
        copy_all(from, start..offset, to, at + (start - range.start))?;
    }
    Ok(())
}

/// The same, holes and all.
pub fn copy_all(from: &File, range: Range<u64>, to: &File, at: u64) -> io::Result<()> {
    let mut buffer = vec![0; range.end.saturating_sub(range.start).min(BATCH_BYTES) as usize];
    for offset in range.clone().step_by(BATCH_BYTES as usize) {
        let batch = &mut buffer[..(range.end - offset).min(BATCH_BYTES) as usize];
        from.read_exact_at(batch, offset)?;
        to.write_all_at(batch, at + (offset - range.start))?;
    }
    Ok(())
}
