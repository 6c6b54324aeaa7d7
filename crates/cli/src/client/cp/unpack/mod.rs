//! Unpacks a hostile tar archive.
//!
//! Every path is opened one part at a time from the destination's directory, and never through a link.
//! Nothing that exists is written to or has its mode changed: a file is replaced whole, by a rename.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, AtFlags, Mode, OFlags, RawMode};
use rustix::io::Errno;
use tar::{Entry, EntryType};

use super::path_of;
use super::place::Place;
use crate::client::output::note;

/// The parser keeps in memory all that it reads before an entry's data.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_PATH_BYTES: usize = 4096;
const WRITE_BYTES: usize = 256 << 10;
const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Every entry must be `asked` or lie under it. With none, the archive is of a directory's contents.
pub fn unpack(archive: impl Read, asked: Option<&OsStr>, place: &Place) -> Result<()> {
    let root = fs::open(&place.directory, DIRECTORY, Mode::empty())
        .with_context(|| format!("cannot open {}", place.directory.display()))?;
    let mut unpacker = Unpacker {
        asked,
        name: place.name.as_deref(),
        tree: Tree { root, last: None },
        unfinished: Vec::new(),
        buffer: vec![0; WRITE_BYTES],
    };
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(Rationed { source: archive, allowance: &allowance });
    let mut is_empty = true;
    for entry in archive.entries()? {
        let mut entry = entry.context("cannot read the archive")?;
        let name = path_of(&entry.path_bytes()).to_owned();
        ensure!(name.as_os_str().len() <= MAX_PATH_BYTES, "a name is over {MAX_PATH_BYTES} bytes long");
        allowance.set(u64::MAX);
        unpacker.entry(&name, &mut entry).with_context(|| format!("cannot unpack {name:?}"))?;
        allowance.set(MAX_HEADER_BYTES);
        is_empty = false;
    }
    // The parser takes a stream that stops between entries for a whole one, and reads one of two end marks.
    let rest = io::copy(&mut archive.into_inner(), &mut io::sink())?;
    ensure!(rest > 0, "the archive is cut short");
    ensure!(!is_empty || asked.is_none(), "the archive is empty");
    unpacker.finish_directories(None)
}

struct Rationed<'a, R> {
    source: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.source.read(buffer)?;
        let left = self.allowance.get().checked_sub(read as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(read)
    }
}

struct Unpacker<'a> {
    asked: Option<&'a OsStr>,
    /// What to call it here.
    name: Option<&'a OsStr>,
    tree: Tree,
    /// The new directories around the latest entry, outermost first, whose modes and times come last.
    unfinished: Vec<(PathBuf, Mode, SystemTime)>,
    buffer: Vec<u8>,
}

impl Unpacker<'_> {
    fn entry(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> Result<()> {
        let kind = entry.header().entry_type();
        let path = self.local_path(name)?;
        self.finish_directories(Some(&path))?;
        if kind.is_dir() && path.as_os_str().is_empty() {
            return Ok(());
        }
        let mode = Mode::from_bits_truncate((entry.header().mode()? & 0o777) as RawMode);
        let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime()?));
        let time = time.unwrap_or(SystemTime::UNIX_EPOCH);
        let target = path_of(&entry.link_name_bytes().unwrap_or_default()).to_owned();
        match kind {
            EntryType::Directory => self.directory(path, mode, time),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let (parent, name) = self.tree.parent_of(&path)?;
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let create = |name: &OsStr| fs::openat(parent, name, flags, mode).map(File::from);
                put(parent, name, create, |file| fill(file, entry, &mut self.buffer, time))
            }
            EntryType::Symlink => {
                let (parent, name) = self.tree.parent_of(&path)?;
                put(parent, name, |name| fs::symlinkat(&target, parent, name), Ok)
            }
            EntryType::Link => {
                let first =
                    self.local_path(&target).with_context(|| format!("it is a link to {target:?}"))?;
                let (first_parent, first_name) = self.tree.parent_of(&first)?;
                let first_parent = first_parent.try_clone_to_owned()?;
                let (parent, name) = self.tree.parent_of(&path)?;
                put(
                    parent,
                    name,
                    |name| fs::linkat(&first_parent, first_name, parent, name, AtFlags::empty()),
                    Ok,
                )
            }
            _ => {
                note(format_args!("warning: left out {name:?}, which is not a file, a directory or a link"));
                Ok(())
            }
        }
    }

    /// From the root of the tree, with plain names only.
    fn local_path(&self, name: &Path) -> Result<PathBuf> {
        let mut parts = name.components().filter(|part| *part != Component::CurDir);
        if let Some(asked) = self.asked {
            ensure!(parts.next() == Some(Component::Normal(asked)), "it is not under {asked:?}");
        }
        let plain = parts.map(|part| match part {
            Component::Normal(part) => Ok(part),
            _ => bail!("it leads out of the destination"),
        });
        self.name.map(Ok).into_iter().chain(plain).collect()
    }

    fn directory(&mut self, path: PathBuf, mode: Mode, time: SystemTime) -> Result<()> {
        let (parent, name) = self.tree.parent_of(&path)?;
        match fs::mkdirat(parent, name, mode | Mode::RWXU) {
            Ok(()) => self.unfinished.push((path, mode, time)),
            Err(Errno::EXIST) => _ = self.tree.open(&path)?,
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// All but those that hold `next`.
    fn finish_directories(&mut self, next: Option<&Path>) -> Result<()> {
        let holds_next = |path: &Path| next.is_some_and(|next| next.starts_with(path));
        while let Some((path, mode, time)) = self.unfinished.pop_if(|(path, ..)| !holds_next(path)) {
            let directory = File::from(self.tree.open(&path)?.try_clone_to_owned()?);
            directory.set_modified(time)?;
            if !mode.contains(Mode::RWXU) {
                fs::fchmod(&directory, Mode::from_raw_mode(fs::fstat(&directory)?.st_mode) & mode)?;
            }
        }
        Ok(())
    }
}

struct Tree {
    root: OwnedFd,
    /// Most entries are in the same directory as the one before.
    last: Option<(PathBuf, OwnedFd)>,
}

impl Tree {
    fn parent_of<'a>(&mut self, path: &'a Path) -> Result<(BorrowedFd<'_>, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).context("it has no name")?;
        Ok((self.open(parent)?, name))
    }

    fn open(&mut self, path: &Path) -> Result<BorrowedFd<'_>> {
        let (opened, mut directory) = match self.last.take() {
            Some((opened, directory)) if path.starts_with(&opened) => (opened, directory),
            _ => (PathBuf::new(), self.root.try_clone()?),
        };
        for part in path.strip_prefix(opened)? {
            directory = match fs::openat(&directory, part, DIRECTORY | OFlags::NOFOLLOW, Mode::empty()) {
                Err(Errno::LOOP | Errno::NOTDIR) => {
                    bail!("{part:?} is a link or a file here, not a directory")
                }
                other => other?,
            };
        }
        Ok(self.last.insert((path.into(), directory)).1.as_fd())
    }
}

/// Makes `name` whole or not at all. `create` must fail if its name is taken.
fn put<T>(
    parent: BorrowedFd,
    name: &OsStr,
    create: impl Fn(&OsStr) -> Result<T, Errno>,
    complete: impl FnOnce(T) -> Result<()>,
) -> Result<()> {
    let remove = |name: &OsStr| _ = fs::unlinkat(parent, name, AtFlags::empty());
    match create(name) {
        Err(Errno::EXIST) => {}
        created => return complete(created?).inspect_err(|_| remove(name)),
    }
    let draft = format!(".hibernal-{:016x}", fastrand::u64(..));
    let replaced =
        complete(create(draft.as_ref())?).and_then(|()| Ok(fs::renameat(parent, &draft, parent, name)?));
    // Even after a success: renaming one link to a file over another leaves both.
    remove(draft.as_ref());
    replaced
}

fn fill(mut file: File, entry: &mut Entry<impl Read>, buffer: &mut [u8], time: SystemTime) -> Result<()> {
    let mut left = entry.size();
    while left > 0 {
        let piece = &mut buffer[..left.min(WRITE_BYTES as u64) as usize];
        entry.read_exact(piece).context("the archive is cut short")?;
        file.write_all(piece)?;
        left -= piece.len() as u64;
    }
    Ok(file.set_modified(time)?)
}

#[cfg(test)]
mod tests;
