//! Snapshots and their trees, on real file systems. These tests need root.

mod caches;
mod chain;
mod changes;
mod fuzz;
mod hostile;
mod inline;
mod listing;
mod moving;
mod node;
mod overlay;
mod round_trip;
mod stored;
mod streaming;

use std::time::Duration;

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

/// Before Linux 6.13 a file's ctime moves only once in each tick, which is at most 10 ms.
fn let_the_clock_tick() {
    std::thread::sleep(Duration::from_millis(11));
}
