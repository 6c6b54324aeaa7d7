//! Unpacking a tar archive. The sandbox is what confines it: a link that is there already is followed.

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use crate::frame::LARGEST_DATA;
use rustix::fs::{AtFlags, CWD, Mode, Timespec, Timestamps, mkfifoat, utimensat};
use tar::{Archive, Entry, EntryType};

use super::place::{Owner, Replacement, beside, make_directories, make_directory, make_parents};
use crate::failure::{About, Code, Result};

const OWNERS_RIGHTS: u32 = 0o700;

struct Unpacker<'a> {
    root: &'a Path,
    owner: Option<Owner>,
    buffer: Vec<u8>,
    /// Filling a directory changes its time, and its mode may forbid that, so both are set last.
    directories: Vec<(PathBuf, u64, u32)>,
    /// Known to exist, which spares most entries a look.
    last_parent: PathBuf,
}

/// With no `owner`, entries get the ones that the archive names.
pub fn unpack(input: impl Read, root: &Path, owner: Option<Owner>) -> Result {
    let malformed = |error: io::Error| match error.kind() {
        io::ErrorKind::ConnectionAborted => error.into(),
        _ => Code::InvalidArgument.because(format!("it is not a whole, uncompressed tar archive: {error}")),
    };
    let mut archive = Archive::new(input);
    let mut unpacker = Unpacker {
        root,
        owner,
        buffer: vec![0; LARGEST_DATA],
        directories: Vec::new(),
        last_parent: root.into(),
    };
    for entry in archive.entries().map_err(malformed)? {
        unpacker.add(entry.map_err(malformed)?)?;
    }
    for (path, time, mode) in unpacker.directories.into_iter().rev() {
        set_time(&path, time).about(&path)?;
        if mode & OWNERS_RIGHTS != OWNERS_RIGHTS {
            fs::set_permissions(&path, Permissions::from_mode(mode)).about(&path)?;
        }
    }
    // The parser stops at the first of the two blocks that end an archive, and also at the end of its input.
    match io::copy(&mut archive.into_inner(), &mut io::sink())? {
        0 => Err(malformed(io::Error::other("it is cut short"))),
        _ => Ok(()),
    }
}

impl Unpacker<'_> {
    fn add(&mut self, mut entry: Entry<'_, impl Read>) -> Result {
        let (path, header) = (self.under_root(&entry.path()?)?, entry.header());
        if header.entry_type().is_pax_global_extensions() {
            return Ok(());
        }
        let owner = match self.owner {
            Some(owner) => owner,
            None => Owner { uid: header.uid()? as u32, gid: header.gid()? as u32 },
        };
        let (kind, mode) = (header.entry_type(), header.mode()?);
        let time = header.mtime()?.min(u32::MAX.into());
        if path.parent() != Some(&self.last_parent) {
            make_parents(&path, owner)?;
            self.last_parent = path.parent().unwrap_or(self.root).into();
        }
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match kind {
            EntryType::Directory => match make_directory(&path, owner) {
                // One that is there already, such as /tmp, is not the archive's to change.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => make_directories(&path, owner),
                made => {
                    made.and_then(|()| {
                        fs::set_permissions(&path, Permissions::from_mode(mode | OWNERS_RIGHTS))
                    })
                    .about(&path)?;
                    self.directories.push((path, time, mode));
                    Ok(())
                }
            },
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.add_file(&mut entry, &path, owner, mode, time).about(&path)
            }
            EntryType::Symlink => replace(&path, |at| {
                symlink(&target, at)?;
                owner.claim(at).and_then(|()| set_time(at, time))
            }),
            EntryType::Link => {
                let first = self.under_root(&target)?;
                replace(&path, |at| fs::hard_link(&first, at))
            }
            EntryType::Fifo => replace(&path, |at| {
                mkfifoat(CWD, at, Mode::from_raw_mode(mode & 0o777))?;
                owner.claim(at).and_then(|()| set_time(at, time))
            }),
            _ => {
                Err(Code::InvalidArgument.because(format!("{path:?}: an actor cannot have a {kind:?} file")))
            }
        }
    }

    fn add_file(
        &mut self,
        entry: &mut Entry<'_, impl Read>,
        path: &Path,
        owner: Owner,
        mode: u32,
        time: u64,
    ) -> io::Result<()> {
        let (mut new, mut left) = (Replacement::of_entry(path, owner, mode)?, entry.size());
        while left > 0 {
            let piece = &mut self.buffer[..left.min(LARGEST_DATA as u64) as usize];
            entry.read_exact(piece)?;
            new.write_all(piece)?;
            left -= piece.len() as u64;
        }
        new.file().set_modified(UNIX_EPOCH + Duration::from_secs(time))?;
        new.commit()
    }

    fn under_root(&self, name: &Path) -> Result<PathBuf> {
        if name.components().any(|part| part == Component::ParentDir) {
            return Err(
                Code::InvalidArgument.because(format!("the archive's entry {name:?} has `..` in its name"))
            );
        }
        let parts = name.components().filter(|part| matches!(part, Component::Normal(_)));
        Ok(self.root.components().chain(parts).collect())
    }
}

fn set_time(path: &Path, seconds: u64) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds.cast_signed(), tv_nsec: 0 };
    Ok(utimensat(
        CWD,
        path,
        &Timestamps { last_access: time, last_modification: time },
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}

fn replace(path: &Path, make: impl Fn(&Path) -> io::Result<()>) -> Result {
    let made = match make(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            let staged = beside(path);
            let renamed = make(&staged).and_then(|()| fs::rename(&staged, path));
            // Renaming one name of a file onto another leaves both.
            let _ = fs::remove_file(staged);
            renamed
        }
        made => made,
    };
    made.about(path)
}
