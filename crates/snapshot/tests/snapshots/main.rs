//! Snapshots and their trees, on real file systems. These tests need root.

mod changes;
mod hostile;
mod listing;
mod overlay;
mod round_trip;
mod stored;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use hibernal_snapshot::TreeSummary;
use hibernal_snapshot::tree::{self, Target};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tempfile::TempDir;

fn scratch() -> TempDir {
    assert!(
        rustix::process::geteuid().is_root(),
        "these tests set owners and mount overlays; run them as root"
    );
    tempfile::tempdir().unwrap()
}

fn seeded(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(1);
    TestRunner::new(Config {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 300,
        ..Config::default()
    })
}

fn pack(root: &Path) -> io::Result<(Vec<u8>, TreeSummary)> {
    let mut stream = Vec::new();
    let summary = tree::pack(File::open(root)?.as_fd(), &mut stream)?;
    Ok((stream, summary))
}

fn unpack(mut stream: &[u8], root: &Path, target: Target) -> io::Result<()> {
    tree::unpack(&mut stream, File::open(root)?.as_fd(), target)
}
