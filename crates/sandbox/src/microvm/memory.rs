//! Copying a paused guest's memory out of its monitor, without touching a page that the guest never has.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use hibernal_vm::sparse;
use rustix::process::Pid;

const PAGE_BYTES: u64 = 4096;
const BATCH_PAGES: u64 = 1 << 16;
/// Bits of an entry in `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_FILE: u64 = 1 << 61;

/// Memory is the mapping of a file that has one of the paths `backings`. `to` has its size already.
pub fn copy(monitor: Pid, backings: &[&str], to: &File) -> Result<()> {
    let path = |name: &str| format!("/proc/{}/{name}", monitor.as_raw_pid());
    let (pagemap, memory) = (File::open(path("pagemap"))?, File::open(path("mem"))?);
    let (size, mut copied) = (to.metadata()?.len(), 0);
    for line in fs::read_to_string(path("maps"))?.lines() {
        let Some((addresses, offset)) = mapping_of(line, backings) else { continue };
        let length = addresses.end - addresses.start;
        ensure!(offset == copied && length <= size - copied, "the monitor has mapped its memory oddly");
        let backing = File::open(path(&format!("map_files/{:x}-{:x}", addresses.start, addresses.end)))?;
        sparse::copy(&backing, offset..offset + length, to, offset)?;
        for batch in addresses.clone().step_by((BATCH_PAGES * PAGE_BYTES) as usize) {
            for written in
                private_pages(&pagemap, batch..addresses.end.min(batch + BATCH_PAGES * PAGE_BYTES))?
            {
                sparse::copy_all(&memory, written.clone(), to, offset + (written.start - addresses.start))?;
            }
        }
        copied += length;
    }
    ensure!(copied == size, "the monitor has mapped {copied} bytes of its {size}");
    Ok(())
}

/// Its addresses, and its offset in the file.
fn mapping_of(line: &str, backings: &[&str]) -> Option<(Range<u64>, u64)> {
    let [range, _, offset, _, _, path, ..] = Vec::from_iter(line.split_whitespace())[..] else { return None };
    let number = |hex| u64::from_str_radix(hex, 16).ok();
    let (start, end) = range.split_once('-').filter(|_| backings.iter().any(|it| path.ends_with(it)))?;
    Some((number(start)?..number(end)?, number(offset)?))
}

/// The runs of pages that are no longer the file's.
fn private_pages(pagemap: &File, addresses: Range<u64>) -> Result<Vec<Range<u64>>> {
    let mut entries = vec![0; ((addresses.end - addresses.start) / PAGE_BYTES * 8) as usize];
    pagemap.read_exact_at(&mut entries, addresses.start / PAGE_BYTES * 8).context("reading its page map")?;
    let mut runs: Vec<Range<u64>> = Vec::new();
    for (page, entry) in addresses.step_by(PAGE_BYTES as usize).zip(entries.as_chunks().0) {
        let entry = u64::from_ne_bytes(*entry);
        if entry & (PRESENT | SWAPPED) != 0 && entry & OF_FILE == 0 {
            match runs.last_mut().filter(|run| run.end == page) {
                Some(run) => run.end += PAGE_BYTES,
                None => runs.push(page..page + PAGE_BYTES),
            }
        }
    }
    Ok(runs)
}
