//! What a tree looks like, read with none of the code under test.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Debug, PartialEq)]
pub struct Seen {
    mode: String,
    owner: (u32, u32),
    mtime: (i64, i64),
    content: Option<blake3::Hash>,
    target: Option<PathBuf>,
    /// The first path that is the same file.
    same_as: PathBuf,
    xattrs: BTreeMap<String, Vec<u8>>,
}

/// `root` and all beneath it, in order. No link is followed.
pub fn walk(root: &Path) -> Vec<(PathBuf, Metadata)> {
    let metadata = fs::symlink_metadata(root).unwrap_or_else(|error| panic!("{root:?}: {error}"));
    let mut children = Vec::new();
    if metadata.is_dir() {
        children.extend(fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()));
        children.sort();
    }
    [(root.to_owned(), metadata)].into_iter().chain(children.iter().flat_map(|child| walk(child))).collect()
}

pub fn listing(root: &Path) -> BTreeMap<PathBuf, Seen> {
    let mut inodes = HashMap::new();
    let describe = |(path, metadata): (PathBuf, Metadata)| {
        let relative = path.strip_prefix(root).unwrap().to_owned();
        let seen = Seen {
            mode: format!("{:o}", metadata.mode()),
            owner: (metadata.uid(), metadata.gid()),
            mtime: (metadata.mtime(), metadata.mtime_nsec()),
            content: metadata.is_file().then(|| blake3::hash(&fs::read(&path).unwrap())),
            target: fs::read_link(&path).ok(),
            same_as: inodes.entry((metadata.dev(), metadata.ino())).or_insert(relative.clone()).clone(),
            xattrs: if metadata.is_file() || metadata.is_dir() { xattrs(&path) } else { BTreeMap::new() },
        };
        (relative, seen)
    };
    walk(root).into_iter().map(describe).collect()
}

#[track_caller]
pub fn assert_same(expected: &Path, found: &Path) {
    let (expected, found) = (listing(expected), listing(found));
    for path in expected.keys().chain(found.keys()) {
        assert_eq!(expected.get(path), found.get(path), "{path:?}");
    }
}

pub fn xattrs(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut buffer = [0; 4096];
    let length = rustix::fs::llistxattr(path, &mut buffer).unwrap();
    let names = String::from_utf8(buffer[..length].to_vec()).unwrap();
    let read = |name: &str| {
        let length = rustix::fs::lgetxattr(path, name, &mut buffer).unwrap();
        (name.to_owned(), buffer[..length].to_vec())
    };
    names.split_terminator('\0').map(read).collect()
}
