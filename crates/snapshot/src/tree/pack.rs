//! From a directory to a stream.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use std::path::{Path, PathBuf};

use prost::Message;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};

use super::{Entry, REDIRECT, Xattr, count, list, naming, open_directory, past_limit, xattr_names};
use crate::TreeSummary;

/// `PATH_MAX`, less its terminator.
const LONGEST_PATH: usize = 4095;

pub trait Sink: Write {
    /// Stores a regular file's contents and writes where they went. Returns their size without holes.
    fn add_contents(&mut self, file: &File, stat: &Stat) -> io::Result<u64>;
}

pub fn pack(root: BorrowedFd<'_>, archive: &mut impl Sink) -> io::Result<TreeSummary> {
    let mut packer = Packer {
        archive,
        summary: TreeSummary::default(),
        listed_bytes: 0,
        links: HashMap::new(),
        buffer: vec![0; 1 << 16],
    };
    let top = PathBuf::from(".");
    packer.add(&open_directory(root, &top)?, top.as_os_str(), &top)?;
    // Depth first, with only the names of the directories on the way down in memory.
    let mut descents = vec![(top, None::<Vec<_>>)];
    while let Some((path, waiting)) = descents.last_mut() {
        let waiting = match waiting {
            Some(waiting) => waiting,
            None => waiting.insert(packer.add_children(root, path)?),
        };
        match waiting.pop() {
            Some(name) => {
                let child = path.join(name);
                descents.push((child, None));
            }
            None => drop(descents.pop()),
        }
    }
    Entry::default().write(packer.archive)?;
    Ok(packer.summary)
}

struct Packer<'a, W> {
    archive: &'a mut W,
    summary: TreeSummary,
    listed_bytes: usize,
    /// The first path of each inode that has several.
    links: HashMap<u64, Vec<u8>>,
    buffer: Vec<u8>,
}

impl<W: Sink> Packer<'_, W> {
    /// Returns the names of the children that are directories.
    fn add_children(&mut self, root: BorrowedFd<'_>, path: &Path) -> io::Result<Vec<std::ffi::OsString>> {
        let directory = open_directory(root, path).map_err(naming(path))?;
        let mut directories = Vec::new();
        for name in list(&directory).map_err(naming(path))? {
            let child = path.join(&name);
            if self.add(&directory, &name, &child).map_err(naming(&child))? == FileType::Directory {
                directories.push(name);
            }
        }
        Ok(directories)
    }

    fn add(&mut self, parent: &OwnedFd, name: &OsStr, path: &Path) -> io::Result<FileType> {
        let path = path.as_os_str().as_bytes();
        if path.len() > LONGEST_PATH {
            return Err(past_limit(format!("paths longer than {LONGEST_PATH} bytes cannot be saved")));
        }
        let stat = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        let mut entry = Entry {
            path: path.to_vec(),
            mode: stat.st_mode,
            uid: stat.st_uid,
            gid: stat.st_gid,
            mtime_seconds: stat.st_mtime,
            mtime_nanos: stat.st_mtime_nsec as u32,
            ..Entry::default()
        };
        if matches!(kind, FileType::RegularFile | FileType::Symlink | FileType::Fifo) && stat.st_nlink > 1 {
            let first = self.links.entry(stat.st_ino).or_insert_with(|| path.to_vec());
            if first != path {
                entry.hard_link_to = first.clone();
                return self.write(&entry).map(|()| kind);
            }
        }
        match kind {
            FileType::Directory | FileType::RegularFile => {
                let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let file = File::from(rustix::fs::openat(parent, name, flags, Mode::empty())?);
                entry.xattrs = self.read_xattrs(&file)?;
                if kind == FileType::Directory {
                    self.summary.has_redirects |= entry.has_xattr(REDIRECT);
                    self.write(&entry)?;
                } else {
                    entry.size = stat.st_size as u64;
                    self.write(&entry)?;
                    self.summary.bytes += self.archive.add_contents(&file, &stat)?;
                }
            }
            FileType::Symlink => {
                entry.symlink_target = rustix::fs::readlinkat(parent, name, Vec::new())?.into_bytes();
                self.write(&entry)?;
            }
            FileType::CharacterDevice if stat.st_rdev == 0 => self.write(&entry)?,
            FileType::Fifo => self.write(&entry)?,
            // gVisor keeps sockets in memory and cannot make devices.
            _ => {}
        }
        Ok(kind)
    }

    fn write(&mut self, entry: &Entry) -> io::Result<()> {
        self.summary.entries += 1;
        count(&mut self.listed_bytes, entry.encoded_len())?;
        entry.write(self.archive)
    }

    fn read_xattrs(&mut self, file: &File) -> io::Result<Vec<Xattr>> {
        let mut xattrs = Vec::new();
        for name in xattr_names(file.as_fd())? {
            let length = rustix::fs::fgetxattr(file, &name[..], &mut self.buffer[..])?;
            xattrs.push(Xattr { name, value: self.buffer[..length].to_vec() });
        }
        Ok(xattrs)
    }
}
