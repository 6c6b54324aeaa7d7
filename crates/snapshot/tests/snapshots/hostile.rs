//! Neither a workload's links nor a forged stream reach outside the root.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use hibernal_snapshot::tree::Target;
use prost::Message;
use tempfile::TempDir;

use crate::inline::{pack, unpack};
use crate::listing::{assert_same, listing};
use crate::scratch;

const SECRET: &[u8] = b"not the actor's";
pub const FILE: u32 = 0o100_777;
pub const DIRECTORY: u32 = 0o040_777;
pub const SYMLINK: u32 = 0o120_777;
pub const FIFO: u32 = 0o010_777;
pub const WHITEOUT: u32 = 0o020_000;

/// A root, and beside it a directory that must stay unread and unchanged.
pub struct Scene {
    pub _parent: TempDir,
    pub root: PathBuf,
    pub outside: PathBuf,
}

pub fn scene() -> Scene {
    let parent = scratch();
    let (root, outside) = (parent.path().join("root"), parent.path().join("outside"));
    fs::create_dir(&root).unwrap();
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("secret"), SECRET).unwrap();
    Scene { _parent: parent, root, outside }
}

/// Written from `docs/snapshot-format.md`.
#[derive(Clone, Message)]
pub struct Forged {
    #[prost(bytes = "vec", tag = "1")]
    pub path: Vec<u8>,
    #[prost(uint32, tag = "2")]
    pub mode: u32,
    #[prost(uint32, tag = "3")]
    pub uid: u32,
    #[prost(bytes = "vec", tag = "8")]
    pub symlink_target: Vec<u8>,
    #[prost(bytes = "vec", tag = "9")]
    pub hard_link_to: Vec<u8>,
}

pub fn entry(path: impl Into<Vec<u8>>, mode: u32) -> Forged {
    Forged { path: path.into(), mode, uid: 7, ..Forged::default() }
}

pub fn stream(entries: &[Forged]) -> Vec<u8> {
    let mut stream = Vec::new();
    for entry in entries.iter().chain([&Forged::default()]) {
        stream.extend((entry.encoded_len() as u32).to_le_bytes());
        stream.extend(entry.encode_to_vec());
    }
    stream
}

#[test]
fn links_are_packed_as_links() {
    let Scene { _parent, root, outside } = scene();
    symlink(&outside, root.join("absolute")).unwrap();
    symlink("../outside/secret", root.join("relative")).unwrap();
    symlink("loop", root.join("loop")).unwrap();
    fs::hard_link(root.join("relative"), root.join("twin")).unwrap();
    let before = listing(&outside);

    let (stream, summary) = pack(&root).unwrap();
    assert_eq!((summary.entries, summary.bytes), (5, 0));
    assert!(!stream.windows(SECRET.len()).any(|window| window == SECRET));
    let copy = root.with_file_name("copy");
    fs::create_dir(&copy).unwrap();
    unpack(&stream, &copy, Target::Empty).unwrap();
    assert_same(&root, &copy);
    assert_eq!(listing(&outside), before);
}

#[test]
fn a_link_in_the_image_is_replaced_and_not_followed() {
    for mode in [FILE, DIRECTORY, FIFO, WHITEOUT] {
        let Scene { _parent, root, outside } = scene();
        symlink("../outside", root.join("directory")).unwrap();
        symlink("../outside/secret", root.join("file")).unwrap();
        let before = listing(&outside);
        unpack(&stream(&[entry("./directory", mode), entry("./file", mode)]), &root, Target::Merged).unwrap();
        assert!(!root.join("directory").is_symlink() && !root.join("file").is_symlink());
        assert_eq!(root.join("file").exists(), mode != WHITEOUT);
        assert_eq!(listing(&outside), before);
    }
}

#[test]
fn forged_paths_are_refused() {
    for target in [Target::Empty, Target::Merged] {
        for mode in [FILE, DIRECTORY, FIFO, WHITEOUT] {
            let Scene { _parent, root, outside } = scene();
            let before = listing(&outside);
            let link = Forged { symlink_target: "../outside".into(), ..entry("./link", SYMLINK) };
            unpack(&stream(&[link]), &root, target).unwrap();
            let absolute = outside.join("secret");
            let paths: [&[u8]; 6] = [
                b"./link/secret",
                b"./link/new",
                b"../outside/secret",
                b"./..",
                b"/",
                absolute.as_os_str().as_bytes(),
            ];
            for path in paths {
                let hard_link = Forged { hard_link_to: path.into(), ..entry("./copy", FILE) };
                for forged in [entry(path, mode), hard_link] {
                    assert!(
                        unpack(&stream(std::slice::from_ref(&forged)), &root, target).is_err(),
                        "{forged:?}"
                    );
                }
            }
            assert_eq!(listing(&outside), before);
            assert_eq!(listing(&root).len(), 2);
        }
    }
}

#[test]
fn devices_are_never_made() {
    let root = scratch();
    let error = unpack(&stream(&[entry("./disk", 0o060_666)]), root.path(), Target::Empty).unwrap_err();
    assert!(error.to_string().contains("unknown file type"), "{error}");
    assert_eq!(listing(root.path()).len(), 1);
}

#[test]
fn a_stream_that_is_cut_or_overlong_is_refused() {
    let original = scratch();
    fs::create_dir(original.path().join("directory")).unwrap();
    fs::write(original.path().join("directory/file"), "contents").unwrap();
    let (stream, _) = pack(original.path()).unwrap();
    for length in 0..stream.len() {
        assert!(unpack(&stream[..length], scratch().path(), Target::Empty).is_err(), "cut at {length}");
    }
    let error = unpack(&u32::MAX.to_le_bytes(), scratch().path(), Target::Empty).unwrap_err();
    assert!(error.to_string().contains("too long"), "{error}");
}
