//! From a stream to a directory.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::{Entry, OPAQUE, REDIRECT, as_path, list, naming, open_directory, xattr_names};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// An empty directory, which becomes what was packed, overlay marks included.
    Empty,
    /// A mounted overlay with the same lower layers as the packed upper directory had. The changes are
    /// replayed through it, since a mounted upper directory must not be touched.
    Merged,
}

pub trait Source: Read {
    /// Writes the contents that the listing describes next, and then calls `finish`.
    fn fill(&mut self, file: &File, size: u64, finish: impl FnOnce() -> io::Result<()>) -> io::Result<()>;
}

pub fn unpack(archive: &mut impl Source, root: BorrowedFd<'_>, target: Target) -> io::Result<()> {
    let mut unpacker = Unpacker { root, target, parent: None, whiteouts: HashMap::new() };
    let mut directories = Vec::new();
    let mut replayed = HashSet::new();
    while let Some(entry) = Entry::read(archive)? {
        let path = as_path(&entry.path);
        if path != Path::new(".") {
            unpacker.create(&entry, archive).map_err(naming(path))?;
        }
        if target == Target::Merged {
            replayed.insert(path.to_owned());
        }
        if FileType::from_raw_mode(entry.mode) == FileType::Directory {
            directories.push(entry);
        }
    }
    // Last, because making children changes a directory's time.
    let mut opaque = HashSet::new();
    for entry in &directories {
        let path = as_path(&entry.path);
        let mut finish = || {
            let directory = open_directory(root, path)?;
            let hides_lower = entry.has_xattr(OPAQUE) || path.parent().is_some_and(|it| opaque.contains(it));
            if target == Target::Merged && hides_lower {
                // Emptied rather than made anew: the sandbox may have mounted something inside already.
                opaque.insert(path);
                let stale = list(&directory)?.into_iter().filter(|name| !replayed.contains(&path.join(name)));
                stale.into_iter().try_for_each(|name| remove(&directory, &name))?;
            }
            set_attributes(directory.as_fd(), entry, target)
        };
        finish().map_err(naming(path))?;
    }
    Ok(())
}

struct Unpacker<'a> {
    root: BorrowedFd<'a>,
    target: Target,
    /// Siblings come together, so the last parent is usually the next.
    parent: Option<(PathBuf, OwnedFd)>,
    /// A path for each time that whiteouts have. Overlayfs links all that one mount makes to one inode, and a
    /// disk may have no room for more.
    whiteouts: HashMap<(i64, u32), Vec<u8>>,
}

impl Unpacker<'_> {
    fn create(&mut self, entry: &Entry, archive: &mut impl Source) -> io::Result<()> {
        let (parent_path, name) = split(&entry.path)?;
        let (_, parent) = match &mut self.parent {
            Some(open) if open.0 == parent_path => open,
            other => other.insert((parent_path.to_owned(), open_directory(self.root, parent_path)?)),
        };
        let parent = &*parent;
        let kind = FileType::from_raw_mode(entry.mode);
        if self.target == Target::Merged {
            if entry.has_xattr(REDIRECT) {
                return Err(io::Error::other("a renamed directory cannot be replayed through an overlay"));
            }
            if kind == FileType::Directory && open_directory(parent.as_fd(), name.as_ref()).is_ok() {
                return Ok(());
            }
            remove(parent, name)?;
        }
        let link_to = |first: &[u8]| {
            let (first_parent, first) = split(first)?;
            Ok(rustix::fs::linkat(
                open_directory(self.root, first_parent)?,
                first,
                parent,
                name,
                AtFlags::empty(),
            )?)
        };
        if !entry.hard_link_to.is_empty() {
            return link_to(&entry.hard_link_to);
        }
        if kind == FileType::CharacterDevice && self.target == Target::Empty {
            // Linking to the latest starts a new inode when one has all the links that it may.
            let latest = self.whiteouts.insert((entry.mtime_seconds, entry.mtime_nanos), entry.path.clone());
            if latest.is_some_and(|latest| link_to(&latest).is_ok()) {
                return Ok(());
            }
        }
        match kind {
            FileType::Directory => return Ok(rustix::fs::mkdirat(parent, name, Mode::RWXU)?),
            FileType::RegularFile => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(rustix::fs::openat(parent, name, flags, Mode::RUSR)?);
                return archive.fill(&file, entry.size, || set_attributes(file.as_fd(), entry, self.target));
            }
            FileType::Symlink => rustix::fs::symlinkat(as_path(&entry.symlink_target), parent, name)?,
            FileType::CharacterDevice if self.target == Target::Merged => return Ok(()),
            FileType::CharacterDevice | FileType::Fifo => {
                rustix::fs::mknodat(parent, name, kind, Mode::empty(), 0)?
            }
            _ => return Err(io::Error::new(io::ErrorKind::InvalidData, "unknown file type")),
        }
        let (uid, gid) = owner(entry);
        rustix::fs::chownat(parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
        if kind != FileType::Symlink {
            rustix::fs::chmodat(parent, name, Mode::from_raw_mode(entry.mode), AtFlags::empty())?;
        }
        Ok(rustix::fs::utimensat(parent, name, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

fn split(path: &[u8]) -> io::Result<(&Path, &OsStr)> {
    let path = as_path(path);
    path.parent().zip(path.file_name()).ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "bad path"))
}

fn remove(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    match rustix::fs::unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => {
            std::fs::remove_dir_all(Path::new(&format!("/proc/self/fd/{}", parent.as_raw_fd())).join(name))
        }
        Err(error) => Err(error.into()),
    }
}

fn set_attributes(file: BorrowedFd<'_>, entry: &Entry, target: Target) -> io::Result<()> {
    // A directory may have a lower layer's xattrs, and a new file an ACL from its parent.
    for name in xattr_names(file)? {
        rustix::fs::fremovexattr(file, &name[..])?;
    }
    // The owner next, because changing it clears setuid bits and capabilities.
    let (uid, gid) = owner(entry);
    rustix::fs::fchown(file, uid, gid)?;
    rustix::fs::fchmod(file, Mode::from_raw_mode(entry.mode))?;
    for xattr in entry.xattrs.iter().filter(|xattr| target == Target::Empty || xattr.name != OPAQUE) {
        rustix::fs::fsetxattr(file, &xattr.name[..], &xattr.value, XattrFlags::empty())?;
    }
    Ok(rustix::fs::futimens(file, &times(entry))?)
}

fn owner(entry: &Entry) -> (Option<Uid>, Option<Gid>) {
    (Some(Uid::from_raw_unchecked(entry.uid)), Some(Gid::from_raw_unchecked(entry.gid)))
}

fn times(entry: &Entry) -> Timestamps {
    let time = Timespec { tv_sec: entry.mtime_seconds, tv_nsec: entry.mtime_nanos.into() };
    Timestamps { last_access: time, last_modification: time }
}
