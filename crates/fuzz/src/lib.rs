//! Runs the tests that feed generated and damaged input to parsers. Each is in a module named `fuzz`.
//!
//! A round is a fixed number of cases, drawn from one seed. A test runs the round of `$HIBERNAL_FUZZ_SEED`,
//! which is 1 by default, and then those of the next seeds until `$HIBERNAL_FUZZ_SECONDS` have passed.

mod mishap;

use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, process, thread};

pub use mishap::{Mishap, mishap};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// No input is larger than a few hundred KiB, so a parser that needs more has believed a length.
const MOST_HEAP_BYTES: u64 = 8 << 20;
/// For one case. It only ends hung ones.
const PATIENCE: Duration = Duration::from_secs(120);

/// Fails if `check` panics, hangs, or holds too much memory on this thread.
pub fn run<S: Strategy>(cases: u32, inputs: S, check: impl Fn(S::Value)) {
    run_within(MOST_HEAP_BYTES, cases, inputs, check);
}

/// As [`run`], for a parser that has a reason to need more memory.
pub fn run_within<S: Strategy>(most_heap_bytes: u64, cases: u32, inputs: S, check: impl Fn(S::Value)) {
    let setting = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first = setting("HIBERNAL_FUZZ_SEED").unwrap_or(1);
    let end = Instant::now() + Duration::from_secs(setting("HIBERNAL_FUZZ_SECONDS").unwrap_or(0));
    let name = thread::current().name().unwrap_or_default().to_owned();
    let heartbeat = watch(name.clone());
    for seed in first.. {
        let rng_seed = RngSeed::Fixed(seed);
        let config =
            Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 500, ..Config::default() };
        let outcome = TestRunner::new(config).run(&inputs, |input| {
            let _ = heartbeat.send(seed);
            let held = most_held(|| check(input));
            assert!(held <= most_heap_bytes, "it held {held} bytes");
            Ok(())
        });
        if let Err(failure) = outcome {
            panic!("with HIBERNAL_FUZZ_SEED={seed}: {:.4000}", failure.to_string());
        }
        if Instant::now() >= end {
            return println!(
                "fuzzed {name}: {} cases, seeds {first} to {seed}",
                (seed - first + 1) * u64::from(cases)
            );
        }
    }
}

fn most_held(work: impl FnOnce()) -> u64 {
    // The counter does not survive a panic.
    let mut outcome = Ok(());
    let counted = allocation_counter::measure(|| outcome = panic::catch_unwind(AssertUnwindSafe(work)));
    outcome.map_or_else(|cause| panic::resume_unwind(cause), |()| counted.bytes_max)
}

/// Ends the program if seeds stop coming while the sender lives.
fn watch(name: String) -> mpsc::SyncSender<u64> {
    let (heartbeat, beats) = mpsc::sync_channel(64);
    thread::spawn(move || {
        let mut seed = 0;
        loop {
            match beats.recv_timeout(PATIENCE) {
                Ok(latest) => seed = latest,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    // `eprintln!` would be captured, and lost.
                    let _ = writeln!(io::stderr(), "{name} hangs with HIBERNAL_FUZZ_SEED={seed}");
                    process::exit(1);
                }
            }
        }
    });
    heartbeat
}
