//! What is packed is what an empty directory becomes.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, XattrFlags};
use tempfile::TempDir;

use crate::changes::{apply, changes};
use crate::inline::pack;
use crate::listing::{assert_same, walk, xattrs};
use crate::node::{Node, PAGE, Parents, ROOMY, TREE, noise};
use crate::{scratch, seeded};

fn copy_of(root: &Path) -> TempDir {
    let node = Node::new(ROOMY);
    node.restore(&node.write(root, None, Parents::default()).reference).unwrap().tree
}

#[test]
fn any_tree_comes_back_the_same() {
    let property = |changes: Vec<_>| {
        let original = scratch();
        apply(&changes, original.path());
        let copy = copy_of(original.path());
        assert_same(original.path(), copy.path());

        let (stream, summary) = pack(original.path()).unwrap();
        assert_eq!(summary.entries, walk(original.path()).len() as u64);
        assert!(stream == pack(copy.path()).unwrap().0, "equal trees give different streams");
        Ok(())
    };
    seeded(200).run(&changes(80), property).unwrap();
}

#[test]
fn holes_are_neither_stored_nor_filled() {
    const SIZE: u64 = 1 << 40;
    let original = scratch();
    let file = File::create(original.path().join("sparse")).unwrap();
    file.set_len(SIZE).unwrap();
    file.write_all_at(b"middle", SIZE / 2).unwrap();
    let written = Node::new(ROOMY).write(original.path(), None, Parents::default()).written;
    assert!(written.new_bytes() < PAGE as u64);
    assert_eq!(written.manifest.tree(TREE).unwrap().bytes, PAGE as u64);

    let copy = copy_of(original.path());
    let file = File::open(copy.path().join("sparse")).unwrap();
    let mut middle = [1; 8];
    file.read_exact_at(&mut middle, SIZE / 2 - 1).unwrap();
    assert_eq!((&middle, file.metadata().unwrap().len()), (b"\0middle\0", SIZE));
    assert!(file.metadata().unwrap().blocks() * 512 < 1 << 20);
}

#[test]
fn files_that_end_around_a_block_a_frame_or_a_batch_come_back() {
    let original = scratch();
    for edge in [1, PAGE, 512 << 10, 8 << 20] {
        for size in edge - 1..=edge + 1 {
            fs::write(original.path().join(size.to_string()), noise(size as u64, size)).unwrap();
        }
    }
    assert_same(original.path(), copy_of(original.path()).path());
}

#[test]
fn overlay_marks_are_kept() {
    let original = scratch();
    let whiteout = original.path().join("gone");
    rustix::fs::mknodat(CWD, whiteout, FileType::CharacterDevice, Mode::empty(), 0).unwrap();
    for (name, value) in [("opaque", "y"), ("redirect", "/old")] {
        let directory = original.path().join(name);
        fs::create_dir(&directory).unwrap();
        let name = format!("trusted.overlay.{name}");
        rustix::fs::setxattr(directory, name, value.as_bytes(), XattrFlags::empty()).unwrap();
    }
    assert_same(original.path(), copy_of(original.path()).path());
    assert!(pack(original.path()).unwrap().1.has_redirects);
}

#[test]
fn what_belongs_to_the_host_is_left_out() {
    let original = scratch();
    let null = rustix::fs::makedev(1, 3);
    rustix::fs::mknodat(CWD, original.path().join("null"), FileType::CharacterDevice, Mode::RUSR, null)
        .unwrap();
    rustix::fs::mknodat(CWD, original.path().join("socket"), FileType::Socket, Mode::RUSR, 0).unwrap();
    rustix::fs::setxattr(original.path(), "trusted.overlay.origin", b"handle", XattrFlags::empty()).unwrap();
    let copy = copy_of(original.path());
    assert_eq!(walk(copy.path()).len(), 1);
    assert!(xattrs(copy.path()).is_empty());
}

/// Goes `levels` directories down, making them if need be, since no one path reaches that far.
fn descend(root: &Path, name: &str, levels: usize) -> OwnedFd {
    (0..levels).fold(File::open(root).unwrap().into(), |parent, _| {
        let _ = rustix::fs::mkdirat(&parent, name, Mode::RWXU);
        rustix::fs::openat(parent, name, OFlags::DIRECTORY, Mode::empty()).unwrap()
    })
}

#[test]
fn the_longest_path_is_kept_and_a_longer_one_is_refused() {
    // With "./" in front and "/end" behind, this is PATH_MAX less its terminator.
    let (name, levels) = ("directory", 409);
    let original = scratch();
    let bottom = descend(original.path(), name, levels);
    rustix::fs::symlinkat("found", &bottom, "end").unwrap();
    let copy = copy_of(original.path());
    let target = rustix::fs::readlinkat(descend(copy.path(), name, levels), "end", Vec::new()).unwrap();
    assert_eq!(target.to_str(), Ok("found"));

    rustix::fs::renameat(&bottom, "end", &bottom, "ends").unwrap();
    let one_more = pack(original.path()).unwrap_err().to_string();
    descend(original.path(), name, levels + 50);
    for message in [one_more, pack(original.path()).unwrap_err().to_string()] {
        assert!(message.contains("directory/directory") && message.contains("longer than 4095"), "{message}");
        assert!(message.len() < 400, "{message}");
    }
}
