//! A directory tree as one listing: owners, modes, times, xattrs, hard links and overlay marks.
//!
//! An untrusted workload shaped the tree. Every path is resolved beneath the root with no symbolic link
//! followed, and only directories and regular files are ever opened.

mod pack;
mod unpack;

use std::ffi::OsStr;
use std::fmt;
use std::io::{self, Read, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use pack::{Sink, pack};
use prost::Message;
use rustix::fs::{Mode, OFlags, ResolveFlags};
pub use unpack::{Source, Target, unpack};

const OPAQUE: &[u8] = b"trusted.overlay.opaque";
const REDIRECT: &[u8] = b"trusted.overlay.redirect";
/// Above a path, a link target and all the xattrs that ext4 holds for a file.
const LONGEST_ENTRY: u32 = 1 << 20;

/// For a tree's entries together, since a workload chooses them and some are held in memory.
const LONGEST_LISTING: usize = 256 << 20;

/// The tree passes a limit of the format, and will until its owner changes it.
#[derive(Debug)]
struct PastLimit(String);

impl fmt::Display for PastLimit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for PastLimit {}

fn past_limit(message: String) -> io::Error {
    io::Error::other(PastLimit(message))
}

/// Whether the tree is to blame for a failure, and not the machine.
pub fn is_past_limit(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<PastLimit>())
}

/// Parents come before their children. A regular file's entry is followed by what the `Sink` says of its contents.
#[derive(Clone, PartialEq, Message)]
struct Entry {
    /// Relative to the root, which is `.`.
    #[prost(bytes = "vec", tag = "1")]
    path: Vec<u8>,
    /// With the file type. A character device stands for an overlay whiteout.
    #[prost(uint32, tag = "2")]
    mode: u32,
    #[prost(uint32, tag = "3")]
    uid: u32,
    #[prost(uint32, tag = "4")]
    gid: u32,
    #[prost(int64, tag = "5")]
    mtime_seconds: i64,
    #[prost(uint32, tag = "6")]
    mtime_nanos: u32,
    #[prost(uint64, tag = "7")]
    size: u64,
    #[prost(bytes = "vec", tag = "8")]
    symlink_target: Vec<u8>,
    /// The path of an earlier entry that is the same file. Nothing follows.
    #[prost(bytes = "vec", tag = "9")]
    hard_link_to: Vec<u8>,
    #[prost(message, repeated, tag = "10")]
    xattrs: Vec<Xattr>,
}

#[derive(Clone, PartialEq, Message)]
struct Xattr {
    #[prost(bytes = "vec", tag = "1")]
    name: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

impl Entry {
    fn write(&self, to: &mut impl Write) -> io::Result<()> {
        to.write_all(&(self.encoded_len() as u32).to_le_bytes())?;
        to.write_all(&self.encode_to_vec())
    }

    /// `None` at the empty entry that ends the stream.
    fn read(from: &mut impl Read) -> io::Result<Option<Self>> {
        let length = u32::from_le_bytes(read_array(from)?);
        if length > LONGEST_ENTRY {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "an entry is too long"));
        }
        let mut encoded = vec![0; length as usize];
        from.read_exact(&mut encoded)?;
        Ok(if length == 0 { None } else { Some(Self::decode(&*encoded)?) })
    }

    fn has_xattr(&self, name: &[u8]) -> bool {
        self.xattrs.iter().any(|xattr| xattr.name == name)
    }
}

pub(crate) fn read_array<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map(|()| bytes)
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn open_directory(root: BorrowedFd<'_>, path: &Path) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    Ok(rustix::fs::openat2(root, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), resolve)?)
}

/// Adds one entry to a listing's size.
fn count(total: &mut usize, bytes: usize) -> io::Result<()> {
    const OVERHEAD: usize = 32;
    *total += bytes + OVERHEAD;
    if *total <= LONGEST_LISTING {
        return Ok(());
    }
    let most = LONGEST_LISTING >> 20;
    Err(past_limit(format!("there are too many files: their paths and attributes pass {most} MiB")))
}

/// Sorted, so that equal trees give equal streams.
fn list(directory: &OwnedFd) -> io::Result<Vec<std::ffi::OsString>> {
    let (mut names, mut bytes) = (Vec::new(), 0);
    for entry in rustix::fs::Dir::read_from(directory)? {
        let entry = entry?;
        count(&mut bytes, entry.file_name().count_bytes())?;
        match entry.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(OsStr::from_bytes(name).to_owned()),
        }
    }
    names.sort();
    Ok(names)
}

/// The xattrs that belong to the tree. Others, such as `trusted.overlay.origin`, name things on this host.
fn xattr_names(file: BorrowedFd<'_>) -> io::Result<Vec<Vec<u8>>> {
    let mut names = vec![0; rustix::fs::flistxattr_query(file)?];
    if !names.is_empty() {
        rustix::fs::flistxattr(file, &mut names[..])?;
    }
    let kept = |name: &&[u8]| match *name {
        OPAQUE | REDIRECT | b"security.capability" => true,
        _ => name.starts_with(b"user.") || name.starts_with(b"system.posix_acl_"),
    };
    let mut names: Vec<_> = names.split(|byte| *byte == 0).filter(kept).map(<[u8]>::to_vec).collect();
    names.sort();
    Ok(names)
}

fn naming(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| {
        let message = format!("{:.200}: {error}", format!("{path:?}"));
        if is_past_limit(&error) { past_limit(message) } else { io::Error::new(error.kind(), message) }
    }
}
