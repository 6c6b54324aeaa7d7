//! Listings with each file's contents in line, so that trees can be tested, and forged, without a vault.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;

use hibernal_snapshot::TreeSummary;
use hibernal_snapshot::tree::{self, Target};
use rustix::fs::Stat;

struct Inline<T>(T);

pub fn pack(root: &Path) -> io::Result<(Vec<u8>, TreeSummary)> {
    let mut stream = Inline(Vec::new());
    let summary = tree::pack(File::open(root)?.as_fd(), &mut stream)?;
    Ok((stream.0, summary))
}

pub fn unpack(stream: &[u8], root: &Path, target: Target) -> io::Result<()> {
    tree::unpack(&mut Inline(stream), File::open(root)?.as_fd(), target)
}

impl Write for Inline<Vec<u8>> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl tree::Sink for Inline<Vec<u8>> {
    fn add_contents(&mut self, mut file: &File, _: &Stat) -> io::Result<u64> {
        io::copy(&mut file, &mut self.0)
    }
}

impl Read for Inline<&[u8]> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl tree::Source for Inline<&[u8]> {
    fn fill(
        &mut self,
        mut file: &File,
        size: u64,
        finish: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        file.write_all(self.0.split_off(..size as usize).ok_or(io::ErrorKind::UnexpectedEof)?)?;
        finish()
    }
}
