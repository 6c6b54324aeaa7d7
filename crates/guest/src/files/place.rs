//! Making files and directories for a user, in such a way that a failure loses nothing.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use rustix::fs::{CWD, FallocateFlags, Mode, RenameFlags, fallocate, renameat_with};
use rustix::io::Errno;
use rustix::process::umask;

use super::open_regular;
use crate::failure::{About, Result};
use crate::user::User;

pub const DEFAULT_MODE: u32 = 0o644;
/// Of the names of files that are not whole yet.
pub const STAGING_PREFIX: &str = ".hibernal-";
/// Only a mode with any of these bits needs setting apart. Until learnt, it is gVisor's for a first process.
static UMASK: AtomicU32 = AtomicU32::new(0o022);

/// Call it before starting any thread.
pub fn learn_umask() {
    let own = umask(Mode::empty());
    umask(own);
    UMASK.store(own.bits(), Ordering::Relaxed);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    /// What is made stays its maker's.
    pub const GUEST: Self = Self { uid: 0, gid: 0 };

    pub fn of(user: &User) -> Self {
        Self { uid: user.uid, gid: user.gid }
    }

    /// For what the guest has just made.
    pub fn claim(self, path: &Path) -> io::Result<()> {
        if self == Self::GUEST { Ok(()) } else { lchown(path, Some(self.uid), Some(self.gid)) }
    }
}

pub fn make_directory(path: &Path, owner: Owner) -> io::Result<()> {
    fs::create_dir(path).and_then(|()| owner.claim(path))
}

pub fn make_directories(path: &Path, owner: Owner) -> Result {
    let missing: Vec<_> = path.ancestors().take_while(|it| !it.is_dir()).collect();
    missing.into_iter().rev().try_for_each(|path| match make_directory(path, owner) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            path.is_dir().then_some(()).ok_or(io::ErrorKind::NotADirectory).about(path)
        }
        made => made.about(path),
    })
}

pub fn make_parents(path: &Path, owner: Owner) -> Result {
    path.parent().map_or(Ok(()), |parent| make_directories(parent, owner))
}

/// An unused name in the same directory.
pub fn beside(path: &Path) -> PathBuf {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let time = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    path.with_file_name(format!("{STAGING_PREFIX}{time:x}-{:x}", COUNT.fetch_add(1, Ordering::Relaxed)))
}

/// What a rename does about an entry at its destination.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occupant {
    Replace,
    Keep,
}

pub fn rename(source: &Path, destination: &Path, occupant: Occupant) -> io::Result<()> {
    if occupant == Occupant::Replace {
        return fs::rename(source, destination);
    }
    match renameat_with(CWD, source, CWD, destination, RenameFlags::NOREPLACE) {
        // Some file systems, such as NFS, cannot do it in one step.
        Err(Errno::INVAL) if fs::symlink_metadata(destination).is_ok() => Err(Errno::EXIST.into()),
        Err(Errno::INVAL) => fs::rename(source, destination),
        renamed => Ok(renamed?),
    }
}

/// A file that is being written. Unless it is committed, what was at its path stays.
pub struct Replacement {
    file: File,
    way: Way,
}

enum Way {
    New(PathBuf),
    Staged { staged: PathBuf, path: PathBuf },
    InPlace(Option<u32>),
    Committed,
}

impl Replacement {
    /// Whatever is at the path is replaced, a link too.
    pub fn of_entry(path: &Path, owner: Owner, mode: u32) -> io::Result<Self> {
        match Self::create(path, owner, mode, Way::New(path.into())) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Self::staged(path, owner, mode),
            created => created,
        }
    }

    /// A link is followed, and an old file keeps its owner. `in_place` suits what comes in one write.
    pub fn of_contents(path: &Path, owner: Owner, mode: Option<u32>, in_place: bool) -> io::Result<Self> {
        let file = match open_regular(path, File::options().write(true)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let mode = mode.unwrap_or(DEFAULT_MODE);
                return if in_place {
                    Self::of_entry(path, owner, mode)
                } else {
                    Self::staged(path, owner, mode)
                };
            }
            opened => opened?,
        };
        if in_place {
            return Ok(Self { file, way: Way::InPlace(mode) });
        }
        let old = file.metadata()?;
        Self::staged(
            &path.canonicalize()?,
            Owner { uid: old.uid(), gid: old.gid() },
            mode.unwrap_or(old.mode()),
        )
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn write_all(&mut self, data: &[u8]) -> io::Result<()> {
        if let Way::InPlace(_) = self.way {
            // A full disk must show before any of the old contents is gone.
            if let Err(full @ Errno::NOSPC) =
                fallocate(&self.file, FallocateFlags::empty(), 0, data.len() as u64)
            {
                return Err(full.into());
            }
        }
        self.file.write_all(data)
    }

    pub fn commit(self) -> io::Result<()> {
        self.commit_over(Occupant::Replace)
    }

    pub fn commit_over(mut self, occupant: Occupant) -> io::Result<()> {
        match &self.way {
            Way::Staged { staged, path } => rename(staged, path, occupant)?,
            Way::InPlace(mode) => {
                self.file.set_len((&self.file).stream_position()?)?;
                mode.map_or(Ok(()), |mode| self.file.set_permissions(Permissions::from_mode(mode)))?;
            }
            Way::New(_) | Way::Committed => {}
        }
        self.way = Way::Committed;
        Ok(())
    }

    /// Nothing shows at the path until it is committed, and no link there is followed.
    pub fn staged(path: &Path, owner: Owner, mode: u32) -> io::Result<Self> {
        let staged = beside(path);
        Self::create(&staged.clone(), owner, mode, Way::Staged { staged, path: path.into() })
    }

    fn create(path: &Path, owner: Owner, mode: u32, way: Way) -> io::Result<Self> {
        let new =
            Self { file: File::options().write(true).create_new(true).mode(mode & 0o777).open(path)?, way };
        if owner != Owner::GUEST {
            fchown(&new.file, Some(owner.uid), Some(owner.gid))?;
        }
        if mode & (UMASK.load(Ordering::Relaxed) | 0o7000) != 0 {
            new.file.set_permissions(Permissions::from_mode(mode & 0o7777))?;
        }
        Ok(new)
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if let Way::New(unfinished) | Way::Staged { staged: unfinished, .. } = &self.way {
            let _ = fs::remove_file(unfinished);
        }
    }
}
