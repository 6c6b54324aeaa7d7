//! Random things that a workload may do to a tree.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};

use crate::listing::{walk, xattrs};

/// Few, so that changes often meet.
const NAMES: &[&[u8]] = &[b"a", b"b", b"c", b".wh.a", b"\xff \n*\\", b"...", &[b'n'; 255]];
const TARGETS: &[&str] = &["a", "../b", ".", "/nowhere", "caf\u{e9}//x/"];
/// CAP_NET_BIND_SERVICE, permitted and effective.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\0\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
/// user::rwx, user:7:r--, group::r-x, mask::r-x, other::---
const ACL: &[u8] = b"\x02\0\0\0\x01\0\x07\0\xff\xff\xff\xff\x02\0\x04\0\x07\0\0\0\
    \x04\0\x05\0\xff\xff\xff\xff\x10\0\x05\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff";
const XATTRS: &[(&str, &[u8])] = &[
    ("user.empty", b""),
    ("user.binary", b"\0\n\xff"),
    ("security.capability", CAPABILITY),
    ("system.posix_acl_access", ACL),
    ("system.posix_acl_default", ACL),
];

#[derive(Clone, Debug)]
pub struct Change {
    action: Action,
    /// Picks what to act on.
    subject: Index,
    /// With `name`, picks where something new goes.
    directory: Index,
    name: Index,
}

#[derive(Clone, Debug)]
enum Action {
    MakeDirectory,
    MakeFile,
    MakeFifo,
    Symlink(&'static str),
    HardLink,
    Write {
        offset: u64,
        length: usize,
    },
    Resize(u64),
    Chmod(u32),
    Chown(u32, u32),
    Touch(i64, i64),
    SetXattr((&'static str, &'static [u8])),
    ClearXattrs,
    Rename,
    Remove,
    /// Removes something, and puts a directory there that has a directory in it.
    Replace,
}

pub fn changes(most: usize) -> impl Strategy<Value = Vec<Change>> {
    let id = || select(&[0, 1000, 65534, u32::MAX - 1][..]);
    let action = prop_oneof![
        5 => Just(Action::MakeDirectory),
        5 => Just(Action::MakeFile),
        1 => Just(Action::MakeFifo),
        2 => select(TARGETS).prop_map(Action::Symlink),
        3 => Just(Action::HardLink),
        3 => (0..200_000u64, 1..300_000usize).prop_map(|(offset, length)| Action::Write { offset, length }),
        1 => (0..600_000u64).prop_map(Action::Resize),
        3 => (0..0o10000u32).prop_map(Action::Chmod),
        2 => (id(), id()).prop_map(|(uid, gid)| Action::Chown(uid, gid)),
        2 => (-1i64 << 30..1 << 33, 0..1_000_000_000i64).prop_map(|(seconds, nanos)| Action::Touch(seconds, nanos)),
        4 => select(XATTRS).prop_map(Action::SetXattr),
        2 => Just(Action::ClearXattrs),
        2 => Just(Action::Rename),
        2 => Just(Action::Remove),
        1 => Just(Action::Replace),
    ];
    let change = (action, any::<[Index; 3]>()).prop_map(|(action, [subject, directory, name])| Change {
        action,
        subject,
        directory,
        name,
    });
    prop::collection::vec(change, 0..most)
}

/// Leaves out the changes that make no sense for the tree as it then is.
pub fn apply(changes: &[Change], root: &Path) {
    use ErrorKind::*;
    for change in changes {
        if let Err(error) = change.apply(root) {
            let senseless = [
                AlreadyExists,
                // An overlay refuses to rename a lower directory whose path is long.
                CrossesDevices,
                DirectoryNotEmpty,
                InvalidInput,
                IsADirectory,
                NotADirectory,
                PermissionDenied,
            ];
            assert!(senseless.contains(&error.kind()), "{change:?}: {error}");
        }
    }
}

impl Change {
    fn apply(&self, root: &Path) -> io::Result<()> {
        let tree = walk(root);
        let pick = |index: &Index, suits: &dyn Fn(&Path, &Metadata) -> bool| -> io::Result<&PathBuf> {
            let choices: Vec<_> = tree.iter().filter(|(path, metadata)| suits(path, metadata)).collect();
            if choices.is_empty() { Err(ErrorKind::InvalidInput.into()) } else { Ok(&index.get(&choices).0) }
        };
        let subject = |suits: fn(&Metadata) -> bool| pick(&self.subject, &|_, metadata| suits(metadata));
        let below_root = || pick(&self.subject, &|path, _| path != root);
        let file = || File::options().write(true).open(subject(Metadata::is_file)?);
        let file_or_directory = || subject(|metadata| metadata.is_file() || metadata.is_dir());
        let name = OsStr::from_bytes(NAMES[self.name.index(NAMES.len())]);
        let new = pick(&self.directory, &|_, metadata| metadata.is_dir())?.join(name);
        match self.action {
            Action::MakeDirectory => fs::create_dir(new),
            Action::MakeFile => File::create_new(&new)?.write_all_at(new.as_os_str().as_bytes(), 0),
            Action::MakeFifo => Ok(rustix::fs::mknodat(CWD, new, FileType::Fifo, Mode::RUSR, 0)?),
            Action::Symlink(target) => symlink(target, new),
            Action::HardLink => fs::hard_link(subject(|metadata| !metadata.is_dir())?, new),
            Action::Write { offset, length } => {
                file()?.write_all_at(&(0..length).map(|n| (n % 251) as u8).collect::<Vec<_>>(), offset)
            }
            Action::Resize(size) => file()?.set_len(size),
            Action::Chmod(mode) => {
                fs::set_permissions(subject(|metadata| !metadata.is_symlink())?, Permissions::from_mode(mode))
            }
            Action::Chown(uid, gid) => lchown(subject(|_| true)?, Some(uid), Some(gid)),
            Action::Touch(tv_sec, tv_nsec) => {
                let time = Timespec { tv_sec, tv_nsec };
                let times = Timestamps { last_access: time, last_modification: time };
                Ok(rustix::fs::utimensat(CWD, subject(|_| true)?, &times, AtFlags::SYMLINK_NOFOLLOW)?)
            }
            Action::SetXattr((name, value)) => {
                Ok(rustix::fs::lsetxattr(file_or_directory()?, name, value, XattrFlags::empty())?)
            }
            Action::ClearXattrs => {
                let path = file_or_directory()?;
                Ok(xattrs(path).into_keys().try_for_each(|name| rustix::fs::lremovexattr(path, name))?)
            }
            Action::Rename => fs::rename(below_root()?, new),
            Action::Remove => remove(below_root()?),
            Action::Replace => {
                let path = below_root()?;
                remove(path).and_then(|()| fs::create_dir_all(path.join(name)))
            }
        }
    }
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|_| fs::remove_dir_all(path))
}
