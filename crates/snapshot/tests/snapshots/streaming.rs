//! The process's own memory does not grow with a snapshot.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::fd::AsFd;
use std::process::Command;
use std::time::Duration;
use std::{env, io, thread};

use crate::node::{Node, PAGE, PAGES, TREE, Taken, noise};
use crate::scratch;

/// Set for the copy of this program that does the work, so that no other test's memory is counted.
const INPUT_MIB: &str = "HIBERNAL_TEST_INPUT_MIB";

#[test]
fn anonymous_memory_does_not_grow_with_the_input() {
    if let Ok(mib) = env::var(INPUT_MIB) {
        return println!("peak={}", peak_anonymous_mib(|| store_twice_and_restore(mib.parse().unwrap())));
    }
    let [small, large] = ["128", "512"].map(|mib| {
        let test = thread::current().name().unwrap().to_owned();
        let mut child = Command::new(env::current_exe().unwrap());
        // Otherwise glibc keeps freed buffers, in as many arenas as happen to have been used.
        child.env("MALLOC_MMAP_THRESHOLD_", "131072").env(INPUT_MIB, mib);
        let output = child.args(["--exact", &test, "--nocapture"]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        number_after("peak=", &String::from_utf8(output.stdout).unwrap())
    });
    println!("{small} MiB for an input of 128 MiB, and {large} MiB for one of 512 MiB");
    assert!(large < small + 24 && large < 96);
}

fn store_twice_and_restore(mib: u64) {
    let (node, tree) = (Node::new(0), scratch());
    let (mut previous, mut expected) = (None::<Taken>, blake3::Hasher::new());
    for _ in 0..2 {
        let (reference, mut writer) =
            node.begin(previous.as_ref().map(Taken::as_previous).unwrap_or_default());
        writer.add_tree(TREE, File::open(&tree).unwrap().as_fd()).unwrap();
        let mut pages = BufWriter::new(File::create(writer.memory_dir().join(PAGES)).unwrap());
        expected.reset();
        for number in 0..mib * 256 {
            // Every page is distinct, and compresses to an eighth.
            let page = noise(number, PAGE / 8).repeat(8);
            pages.write_all(&page).and_then(|()| expected.write_all(&page)).unwrap();
        }
        pages.flush().unwrap();
        let taken = Taken { reference, written: writer.finish().unwrap() };
        node.upload(&taken).unwrap();
        previous = Some(taken);
    }
    let cold = node.cold();
    let image = cold.restore(&previous.unwrap().reference).unwrap().memory.unwrap();
    let mut found = blake3::Hasher::new();
    io::copy(&mut File::open(image.path().join(PAGES)).unwrap(), &mut found).unwrap();
    assert_eq!(found.finalize(), expected.finalize());
}

fn peak_anonymous_mib(work: impl FnOnce() + Send) -> u64 {
    thread::scope(|scope| {
        let (worker, mut peak) = (scope.spawn(work), 0);
        while !worker.is_finished() {
            peak = peak.max(number_after("RssAnon:", &fs::read_to_string("/proc/self/status").unwrap()));
            thread::sleep(Duration::from_millis(2));
        }
        peak >> 10
    })
}

fn number_after(label: &str, text: &str) -> u64 {
    text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok()).expect(label)
}
