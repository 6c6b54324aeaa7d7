//! Each snapshot stores only what changed, and needs only the objects that it lists.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use rustix::fs::inotify;

use crate::changes::{apply, changes};
use crate::listing::{assert_same, listing};
use crate::node::{Node, PAGE, Parents, ROOMY, Taken, bytes_under, files_under, noise, path_of};
use crate::{let_the_clock_tick, scratch, seeded};

/// What a process may do to its image of memory, from some page on.
#[derive(Clone, Debug)]
enum PageEdit {
    Overwrite {
        seed: u64,
        pages: usize,
    },
    /// Moves every later page.
    Insert {
        seed: u64,
        pages: usize,
    },
    Remove {
        pages: usize,
    },
    Zero {
        pages: usize,
    },
    Repeat {
        pages: usize,
    },
    FlipByte(usize),
    EndAfter(usize),
}

fn page_edits() -> impl Strategy<Value = Vec<(Index, PageEdit)>> {
    // Few seeds, so that contents which were dropped come back.
    let (seed, pages) = (|| 0..6u64, || 1..200usize);
    let edit = prop_oneof![
        4 => (seed(), pages()).prop_map(|(seed, pages)| PageEdit::Overwrite { seed, pages }),
        4 => (seed(), pages()).prop_map(|(seed, pages)| PageEdit::Insert { seed, pages }),
        2 => pages().prop_map(|pages| PageEdit::Remove { pages }),
        2 => pages().prop_map(|pages| PageEdit::Zero { pages }),
        2 => pages().prop_map(|pages| PageEdit::Repeat { pages }),
        4 => (0..PAGE).prop_map(PageEdit::FlipByte),
        1 => (0..PAGE).prop_map(PageEdit::EndAfter),
    ];
    vec((any::<Index>(), edit), 0..5)
}

fn edit_pages(memory: &mut Vec<u8>, (page, edit): (Index, PageEdit)) {
    let (size, start) = (memory.len(), page.index(memory.len() / PAGE + 1) * PAGE);
    let span = |pages: usize| start..size.min(start + pages * PAGE);
    let (replaced, new) = match edit {
        PageEdit::Overwrite { seed, pages } => (span(pages), noise(seed, pages * PAGE)),
        PageEdit::Insert { seed, pages } => (span(0), noise(seed, pages * PAGE)),
        PageEdit::Remove { pages } => (span(pages), Vec::new()),
        PageEdit::Zero { pages } => (span(pages), vec![0; pages * PAGE]),
        PageEdit::Repeat { pages } => (span(0), memory[span(1)].repeat(pages)),
        PageEdit::FlipByte(offset) => {
            return memory.iter_mut().skip(start + offset).take(1).for_each(|byte| *byte ^= 1);
        }
        PageEdit::EndAfter(bytes) => return memory.truncate(start + bytes),
    };
    memory.splice(replaced, new);
}

/// After each snapshot the actor goes on either where it was, as after a checkpoint, or in a restored tree.
#[test]
fn every_snapshot_of_a_chain_restores_once_the_older_ones_are_gone() {
    let round = || (changes(25), page_edits(), any::<bool>());
    let property = |(has_golden, rounds): (bool, Vec<(Vec<_>, Vec<_>, bool)>)| {
        let (node, mut tree, mut memory) = (Node::new(ROOMY), scratch(), noise(100, 300 * PAGE));
        fs::write(tree.path().join("a"), noise(101, 20 * PAGE + 1)).unwrap();
        let golden = has_golden.then(|| node.store(tree.path(), Some(&memory), Parents::default()));
        let (mut previous, mut stamps) = (None::<Taken>, None);
        for (changes, edits, moves) in rounds {
            let_the_clock_tick();
            apply(&changes, tree.path());
            edits.into_iter().for_each(|edit| edit_pages(&mut memory, edit));
            let expected = listing(tree.path());
            let [base, last] = [&golden, &previous].map(|it| it.as_ref().map(|taken| &taken.reference));
            let parents = Parents { golden: base, previous: last, stamps };
            let mut taken = node.store(tree.path(), Some(&memory), parents);
            stamps = taken.written.stamps.take();

            let kept: Vec<_> = golden.iter().chain([&taken]).collect();
            previous.iter().for_each(|old| node.release(old, &kept));
            let listed: BTreeSet<_> =
                kept.iter().flat_map(|it| &it.written.objects).map(|uri| path_of(uri)).collect();
            assert_eq!(files_under(node.storage.path()), listed);

            let cold = node.cold();
            let restored = cold.restore(&taken.reference).unwrap();
            assert_eq!(listing(restored.tree.path()), expected);
            assert!(restored.pages() == memory, "the memory differs");
            if moves {
                (tree, stamps) = (restored.tree, Some(restored.stamps));
            }
            previous = Some(taken);
        }
        // The golden snapshot's packs live on in what shares them.
        let last = previous.unwrap();
        golden.iter().for_each(|golden| node.release(golden, &[&last]));
        assert_same(tree.path(), node.cold().restore(&last.reference).unwrap().tree.path());
        node.release(&last, &[]);
        for place in [node.storage.path(), node.dir.path()] {
            assert_eq!(files_under(place), BTreeSet::new());
        }
        Ok(())
    };
    seeded(30).run(&(any::<bool>(), vec(round(), 1..7)), property).unwrap();
}

/// Both a history of crumbs that all stay live, and one of large packs that each keep one live page.
#[test]
fn what_a_long_chain_holds_on_to_stays_bounded() {
    const PAGES: usize = 256;
    /// Twelve small shared packs, a new one for the tree and one for memory, and the manifest.
    const MOST_OBJECTS: usize = 15;
    let rewritten: [fn(usize) -> usize; 2] = [|_| 1, |round| PAGES - round];
    for rewritten in rewritten {
        let (node, tree, mut memory) = (Node::new(ROOMY), scratch(), noise(0, PAGES * PAGE));
        let mut previous = node.store(tree.path(), Some(&memory), Parents::default());
        for round in 1..60 {
            let new = noise(round as u64, rewritten(round) * PAGE);
            memory[round * PAGE..][..new.len()].copy_from_slice(&new);
            let taken = node.store(tree.path(), Some(&memory), previous.as_previous());
            node.release(&previous, &[&taken]);
            assert!(
                taken.written.objects.len() <= MOST_OBJECTS,
                "round {round}: {:?}",
                taken.written.objects
            );
            let stored = bytes_under(node.storage.path());
            assert!(stored < 3 * memory.len() as u64, "round {round}: {stored} bytes");
            previous = taken;
        }
        assert!(node.cold().restore(&previous.reference).unwrap().pages() == memory);
    }
}

#[test]
fn only_new_pages_are_stored_wherever_the_old_ones_move() {
    let (node, tree, mut memory) = (Node::new(ROOMY), scratch(), noise(0, 10_000 * PAGE));
    let golden = node.store(tree.path(), Some(&memory), Parents::default());
    assert!(golden.written.objects.len() > 3, "the memory should not fit one pack");
    memory.rotate_left(777 * PAGE);
    memory.splice(..0, [noise(1, 10 * PAGE).repeat(5), vec![0; 1000 * PAGE]].concat());

    // The tables of the golden's packs have to come from storage.
    let other = node.cold();
    let taken = other.store(
        tree.path(),
        Some(&memory),
        Parents { golden: Some(&golden.reference), ..Parents::default() },
    );
    assert_eq!(taken.written.new_bytes() as usize / PAGE, 10);
    assert_eq!(bytes_under(&path_of(&taken.reference.uri)), taken.written.new_bytes());
    assert!(node.cold().restore(&taken.reference).unwrap().pages() == memory);
}

/// The files in `dir` that are read during `work`, as the kernel reports them.
fn reads_during<T>(dir: &Path, work: impl FnOnce() -> T) -> (BTreeSet<String>, T) {
    let watcher = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    inotify::add_watch(&watcher, dir, inotify::WatchFlags::ACCESS).unwrap();
    let outcome = work();
    let (mut buffer, mut names) = ([MaybeUninit::uninit(); 4096], BTreeSet::new());
    let mut events = inotify::Reader::new(&watcher, &mut buffer);
    while let Ok(event) = events.next() {
        names.extend(event.file_name().map(|name| name.to_str().unwrap().to_owned()));
    }
    (names, outcome)
}

#[test]
fn a_file_is_read_again_only_if_it_changed_even_with_its_mtime_put_back() {
    for restores in [false, true] {
        let (node, mut tree) = (Node::new(ROOMY), scratch());
        for (seed, name) in (0..).zip(["same", "edited", "replaced"]) {
            fs::write(tree.path().join(name), noise(seed, 100 * PAGE)).unwrap();
        }
        let mut first = node.store(tree.path(), None, Parents::default());
        let mut stamps = first.written.stamps.take();
        if restores {
            let restored = node.restore(&first.reference).unwrap();
            (tree, stamps) = (restored.tree, Some(restored.stamps));
        }
        let root = tree.path();
        let (read, mut second) =
            reads_during(root, || node.store(root, None, Parents { stamps, ..first.as_previous() }));
        assert_eq!(read, BTreeSet::new());
        assert_eq!(files_under(&path_of(&second.reference.uri)).len(), 1, "only a manifest is new");

        let_the_clock_tick();
        fs::copy(root.join("replaced"), root.join("draft")).unwrap();
        for (written, name) in [("edited", "edited"), ("draft", "replaced")] {
            let before = fs::metadata(root.join(name)).unwrap();
            let file = File::options().write(true).open(root.join(written)).unwrap();
            file.write_all_at(b"changed", 5000).and_then(|()| file.set_modified(before.modified()?)).unwrap();
            assert_eq!(file.metadata().unwrap().size(), before.size());
        }
        fs::rename(root.join("draft"), root.join("replaced")).unwrap();
        let stamps = second.written.stamps.take();
        let (read, third) =
            reads_during(root, || node.store(root, None, Parents { stamps, ..second.as_previous() }));
        assert_eq!(Vec::from_iter(read), ["edited", "replaced"]);
        assert_eq!(third.written.new_bytes() as usize / PAGE, 2);
        assert_same(root, node.cold().restore(&third.reference).unwrap().tree.path());
    }
}

#[test]
fn the_stamps_of_another_snapshot_are_not_trusted() {
    let (node, tree, other_tree) = (Node::new(ROOMY), scratch(), scratch());
    fs::write(tree.path().join("file"), noise(1, 3 * PAGE)).unwrap();
    fs::write(other_tree.path().join("file"), noise(2, 3 * PAGE)).unwrap();
    let stamps = node.store(tree.path(), None, Parents::default()).written.stamps;
    let other = node.store(other_tree.path(), None, Parents::default());
    let taken = node.store(tree.path(), None, Parents { stamps, ..other.as_previous() });
    assert_same(tree.path(), node.cold().restore(&taken.reference).unwrap().tree.path());
}
