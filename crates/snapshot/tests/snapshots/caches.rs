//! The outbox holds the only copy and loses nothing. The caches hold copies, within their bound.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use hibernal_snapshot::{Error, Presence};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::listing::assert_same;
use crate::node::{Node, PAGE, Parents, ROOMY, TREE, Taken, bytes_under, files_under, noise, path_of, wait};
use crate::{let_the_clock_tick, scratch, seeded};

#[derive(Clone, Debug)]
enum Step {
    Write { pages: usize },
    Upload,
    Restore,
    Evict(Presence),
    Restart,
    DiskFull,
}

#[test]
fn whatever_happens_the_cache_keeps_its_bound_and_every_snapshot_restores() {
    let step = prop_oneof![
        4 => (1..150usize).prop_map(|pages| Step::Write { pages }),
        3 => Just(Step::Upload),
        3 => Just(Step::Restore),
        1 => Just(Step::Evict(Presence::Packed)),
        2 => Just(Step::Evict(Presence::Remote)),
        1 => Just(Step::Restart),
        1 => Just(Step::DiskFull),
    ];
    let property = |(bound, steps): (u64, Vec<(Step, Index)>)| {
        let (mut node, tree, memory) = (Node::new(bound), scratch(), noise(0, 50 * PAGE));
        let mut all = vec![(node.write(tree.path(), Some(&memory), Parents::default()), memory)];
        for (step, subject) in steps {
            let (taken, memory) = subject.get(&all);
            match step {
                Step::Write { pages } => {
                    let memory = [&memory[..40 * PAGE], &noise(all.len() as u64, pages * PAGE)].concat();
                    all.push((node.write(tree.path(), Some(&memory), taken.as_previous()), memory));
                }
                Step::Upload => {
                    node.upload(taken).unwrap();
                    assert!(node.cold().restore(&taken.reference).unwrap().pages() == *memory);
                }
                Step::Restore => assert!(node.restore(&taken.reference).unwrap().pages() == *memory),
                Step::Evict(to) => {
                    let is_unsent = !taken.written.objects.iter().all(|uri| path_of(uri).exists());
                    let evicted = node.vault.evict(&node.open(taken), None, to);
                    assert_eq!(evicted.is_err(), is_unsent && to == Presence::Remote, "{evicted:?}");
                }
                Step::Restart => node.restart(bound),
                Step::DiskFull => node.vault.drop_plain(),
            }
            node.vault.trim();
            assert!(bytes_under(&node.at("cache")) <= bound);
        }
        for (taken, memory) in all {
            assert!(node.restore(&taken.reference).unwrap().pages() == memory);
        }
        Ok(())
    };
    let bound = prop_oneof![Just(0), 1..4_000_000u64];
    seeded(30).run(&(bound, vec((step, any::<Index>()), 1..25)), property).unwrap();
}

fn unsent(node: &Node, seed: u64) -> Taken {
    node.write(scratch().path(), Some(&noise(seed, 100 * PAGE)), Parents::default())
}

#[test]
fn only_a_remote_snapshot_is_fetched() {
    let node = Node::new(ROOMY);
    let taken = unsent(&node, 1);
    assert!(matches!(node.vault.evict(&node.open(&taken), None, Presence::Remote), Err(Error::Unsent(_))));
    node.upload(&taken).and_then(|()| node.upload(&taken)).unwrap();
    assert_eq!(files_under(&node.at("outbox")), BTreeSet::new());
    for (presence, fetched) in
        [(Presence::Plain, 0), (Presence::Packed, 0), (Presence::Remote, taken.written.new_bytes())]
    {
        node.vault.evict(&node.open(&taken), None, presence).unwrap();
        assert_eq!(node.vault.presence(&taken.reference.uri), presence);
        assert_eq!(node.restore(&taken.reference).unwrap().snapshot.fetched_bytes(), fetched);
    }
}

#[test]
fn the_least_recently_used_image_goes_first_and_one_in_use_never() {
    // Three quarters of it are for plain files: room for two images.
    let node = Node::new(300 * PAGE as u64);
    let has_image = |taken: &Taken| node.vault.presence(&taken.reference.uri) == Presence::Plain;
    let image = |taken| wait(node.open(taken).memory()).unwrap().unwrap();
    let [first, second] = [1, 2].map(|seed| unsent(&node, seed));
    image(&first);
    let third = unsent(&node, 3);
    assert_eq!([&first, &second, &third].map(has_image), [true, false, true]);

    let in_use = image(&first);
    node.vault.drop_plain();
    assert_eq!([&first, &third].map(has_image), [true, false]);
    assert_eq!(files_under(in_use.path()).len(), 1);
}

#[test]
fn a_damaged_cache_file_is_made_again() {
    let (mut node, tree, memory) = (Node::new(ROOMY), scratch(), noise(1, 10 * PAGE));
    fs::write(tree.path().join("file"), noise(2, 10 * PAGE)).unwrap();
    let taken = node.store(tree.path(), Some(&memory), Parents::default());
    for while_stopped in [false, true] {
        node.restore(&taken.reference).unwrap();
        let_the_clock_tick();
        for file in files_under(&node.at("cache")) {
            File::options().write(true).open(file).unwrap().write_all_at(b"damage", 100).unwrap();
        }
        if while_stopped {
            node.restart(ROOMY);
        }
        let restored = node.restore(&taken.reference).unwrap();
        assert_same(tree.path(), restored.tree.path());
        assert!(restored.pages() == memory);
    }
}

#[test]
fn a_failed_upload_loses_nothing_and_can_be_repeated() {
    let node = Node::new(0);
    let (taken, obstacle) = (unsent(&node, 1), node.storage.path().join("atespaces"));
    fs::write(&obstacle, "").unwrap();
    let error = node.upload(&taken).unwrap_err();
    assert!(error.to_string().contains(&taken.reference.uri), "{error}");
    node.restore(&taken.reference).unwrap();
    fs::remove_file(obstacle).unwrap();
    node.upload(&taken).unwrap();
    assert!(node.cold().restore(&taken.reference).unwrap().pages() == noise(1, 100 * PAGE));
}

#[test]
fn an_object_that_is_damaged_or_lost_in_the_outbox_fails_only_its_own_upload() {
    for is_lost in [false, true] {
        let node = Node::new(ROOMY);
        let taken = unsent(&node, 1);
        let file = files_under(&node.at("outbox")).pop_last().unwrap();
        let damage = || File::options().write(true).open(&file)?.write_all_at(b"damage", 100);
        if is_lost { fs::remove_file(&file) } else { damage() }.unwrap();
        let uri = format!("{}/pack-1", taken.reference.uri);
        assert!(node.upload(&taken).unwrap_err().to_string().starts_with(&uri));
        assert!(!path_of(&uri).exists());

        let memory = noise(1, 100 * PAGE);
        let next = node.store(scratch().path(), Some(&memory), taken.as_previous());
        assert!(node.cold().restore(&next.reference).unwrap().pages() == memory);
    }
}

#[test]
fn what_was_never_finished_or_recorded_leaves_nothing() {
    let (node, tree) = (Node::new(0), scratch());
    fs::write(tree.path().join("file"), noise(1, 100 * PAGE)).unwrap();
    let (reference, mut writer) = node.begin(Parents::default());
    writer.add_tree(TREE, File::open(&tree).unwrap().as_fd()).unwrap();
    fs::write(writer.memory_dir().join("pages"), "some").unwrap();
    drop(writer);
    assert!(matches!(node.restore(&reference), Err(Error::Missing { .. })));
    assert_eq!(files_under(node.dir.path()), BTreeSet::new());

    let [recorded, abandoned] = [1, 2].map(|seed| unsent(&node, seed));
    node.vault.keep_unsent(&recorded.written.objects, std::time::Duration::ZERO).unwrap();
    assert_eq!(bytes_under(&node.at("outbox")), recorded.written.new_bytes());
    assert!(matches!(node.restore(&abandoned.reference), Err(Error::Missing { .. })));
    node.restore(&recorded.reference).unwrap();
}
