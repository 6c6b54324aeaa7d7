//! What an honest kernel never asks. The rest is tested through a real one, by `scripts/test microvm`.

use std::fs;

use rustix::fs::FileType;
use rustix::io::Errno;
use tempfile::TempDir;

use super::nodes::ROOT;
use super::wire::*;
use super::{Files, LARGEST_TRANSFER};

fn served() -> (TempDir, Files) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("file"), vec![1; 2 * LARGEST_TRANSFER]).unwrap();
    let files = Files::new(dir.path().into(), Vec::new());
    (dir, files)
}

fn words(fields: &[u32]) -> Vec<u8> {
    fields.iter().flat_map(|field| field.to_le_bytes()).collect()
}

fn message(opcode: u32, node: u64, body: &[u8]) -> Vec<u8> {
    [&words(&[0, opcode, 7, 0, node as u32, 0, 0, 0, 0, 0]), body].concat()
}

fn ask(files: &mut Files, opcode: u32, node: u64, body: &[u8]) -> Result<Vec<u8>, Errno> {
    let reply = files.serve(&message(opcode, node, body)).unwrap();
    match i32::from_le_bytes(reply.as_chunks().0[1]) {
        0 => Ok(reply[16..].into()),
        code => Err(Errno::from_raw_os_error(-code)),
    }
}

fn node_of(entry: Result<Vec<u8>, Errno>) -> u64 {
    u64::from_le_bytes(entry.unwrap().as_chunks().0[0])
}

#[test]
fn a_name_is_one_entry() {
    let (_dir, mut files) = served();
    for name in ["..\0", ".\0", "\0", "a/b\0", "/etc\0", "unended"] {
        assert_eq!(ask(&mut files, LOOKUP, ROOT, name.as_bytes()), Err(Errno::INVAL), "{name:?}");
    }
    assert_eq!(ask(&mut files, LOOKUP, 99, b"file\0"), Err(Errno::STALE));
}

#[test]
fn only_regular_files_are_opened_and_no_device_is_made() {
    let (_dir, mut files) = served();
    let mut make = |kind: FileType| {
        ask(&mut files, MKNOD, ROOT, &[&words(&[kind.as_raw_mode() | 0o600, 0, 0, 0])[..], b"new\0"].concat())
    };
    assert_eq!(make(FileType::CharacterDevice), Err(Errno::PERM));
    let fifo = node_of(make(FileType::Fifo));
    assert_eq!(ask(&mut files, OPEN, fifo, &[0; 8]), Err(Errno::INVAL));
    let link = node_of(ask(&mut files, SYMLINK, ROOT, b"link\0file\0"));
    assert_eq!(ask(&mut files, OPEN, link, &[0; 8]), Err(Errno::LOOP));
}

#[test]
fn a_read_is_bounded_and_the_hosts_attributes_are_out_of_reach() {
    let (_dir, mut files) = served();
    let file = node_of(ask(&mut files, LOOKUP, ROOT, b"file\0"));
    assert_eq!(ask(&mut files, READ, file, &words(&[0, 0, 0, 0, u32::MAX])).unwrap().len(), LARGEST_TRANSFER);
    let opaque = [&words(&[1, 0])[..], b"trusted.overlay.opaque\0y"].concat();
    assert_eq!(ask(&mut files, SETXATTR, file, &opaque), Err(Errno::NOTSUP));
}

#[test]
fn no_request_that_is_cut_short_or_absurd_panics() {
    let (_dir, mut files) = served();
    for (opcode, filler) in (0..64).flat_map(|opcode| [(opcode, 0), (opcode, 1), (opcode, 0xff)]) {
        let file = node_of(ask(&mut files, LOOKUP, ROOT, b"file\0"));
        for whole in [ROOT, file, 99].map(|node| message(opcode, node, &[filler; 96])) {
            (0..=whole.len()).for_each(|length| drop(files.serve(&whole[..length])));
        }
    }
    assert!(ask(&mut files, GETATTR, ROOT, &[]).is_ok());
}
