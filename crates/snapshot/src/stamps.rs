//! Which files on a sandbox's disk are still as one snapshot has them, so that the next need not read them.
//!
//! A file is known by its inode and ctime, which a workload cannot set. The disk is synced while the
//! sandbox is paused, so a later write through a shared mapping faults and moves the ctime too.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;

use rustix::fs::Stat;

use crate::run::Run;
use crate::table::Table;
use crate::tree::read_array;

/// In a file with no name: for each file its stamp, and its runs in that snapshot.
pub struct Stamps {
    pub(crate) snapshot_uri: String,
    spool: BufWriter<File>,
    count: usize,
}

impl Stamps {
    pub(crate) fn new(dir: &Path, snapshot_uri: &str) -> io::Result<Self> {
        let spool = BufWriter::new(tempfile::tempfile_in(dir)?);
        Ok(Self { snapshot_uri: snapshot_uri.to_owned(), spool, count: 0 })
    }

    /// Each run of a file, and then `end_file`.
    pub(crate) fn add_run(&mut self, run: &Run) -> io::Result<()> {
        run.write(&mut self.spool)
    }

    pub(crate) fn end_file(&mut self, stat: &Stat) -> io::Result<()> {
        self.count += 1;
        Run::write_end(&mut self.spool)?;
        self.spool.write_all(&stamp(stat).to_le_bytes())
    }

    pub(crate) fn index(self, dir: &Path) -> io::Result<Unchanged> {
        let mut spool = BufReader::with_capacity(1 << 10, self.spool.into_inner()?);
        spool.rewind()?;
        let mut offsets = Table::new(dir, self.count)?;
        while !spool.fill_buf()?.is_empty() {
            let offset = spool.stream_position()?;
            while Run::read(&mut spool)?.is_some() {}
            offsets.insert(u128::from_le_bytes(read_array(&mut spool)?), offset)?;
        }
        Ok(Unchanged { spool, offsets })
    }
}

pub(crate) struct Unchanged {
    spool: BufReader<File>,
    offsets: Table,
}

impl Unchanged {
    pub(crate) fn runs(&mut self, stat: &Stat) -> io::Result<Option<Vec<Run>>> {
        let Some(offset) = self.offsets.get(stamp(stat)) else { return Ok(None) };
        self.spool.seek(SeekFrom::Start(offset))?;
        std::iter::from_fn(|| Run::read(&mut self.spool).transpose()).collect::<io::Result<_>>().map(Some)
    }
}

fn stamp(stat: &Stat) -> u128 {
    let ctime = (stat.st_ctime as u64).wrapping_mul(1_000_000_000).wrapping_add(stat.st_ctime_nsec);
    u128::from(stat.st_ino) << 64 | u128::from(ctime)
}
