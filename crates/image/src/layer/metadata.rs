//! Owners, modes, times and extended attributes.

use std::{
    ffi::OsStr,
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
};

use rustix::{
    fs::{self, AtFlags, Gid, Mode, Stat, Timespec, Timestamps, Uid, XattrFlags},
    io::Errno,
};

use crate::{archive::Metadata, error::malformed};

/// Linux's limit on a list of attribute names, and on one value.
const XATTR_BYTES: usize = 64 << 10;

/// The rest would speak to the host: `trusted.*` to overlayfs, other `security.*` to its security modules.
fn is_allowed(name: &OsStr) -> bool {
    let prefixes: [&[u8]; 3] = [b"user.", b"system.posix_acl_", b"security.capability"];
    prefixes.iter().any(|prefix| name.as_bytes().starts_with(prefix))
}

impl Metadata {
    /// For a directory that no layer describes.
    pub(super) fn unstated() -> Self {
        Self { mode: 0o755, uid: 0, gid: 0, mtime: Timespec::default(), xattrs: Vec::new() }
    }

    pub(super) fn from_stat(stat: &Stat) -> Self {
        let mtime = Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as _ };
        Self { mode: stat.st_mode & 0o7777, uid: stat.st_uid, gid: stat.st_gid, mtime, xattrs: Vec::new() }
    }

    pub(super) fn read(file: impl AsFd) -> io::Result<Self> {
        let mut metadata = Self::from_stat(&fs::fstat(&file)?);
        let (mut names, mut value) = (vec![0; XATTR_BYTES], vec![0; XATTR_BYTES]);
        let length = fs::flistxattr(&file, &mut names[..])?;
        for name in names[..length].split(|&byte| byte == 0).map(OsStr::from_bytes).filter(|n| is_allowed(n))
        {
            let length = fs::fgetxattr(&file, name, &mut value[..])?;
            metadata.xattrs.push((name.into(), value[..length].into()));
        }
        Ok(metadata)
    }

    /// A change of owner clears setuid bits and capabilities, so it comes first.
    pub(super) fn apply(&self, file: impl AsFd) -> io::Result<()> {
        fs::fchown(&file, Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid)))?;
        fs::fchmod(&file, Mode::from_raw_mode(self.mode))?;
        self.apply_xattrs_and_times(file)
    }

    pub(super) fn apply_xattrs_and_times(&self, file: impl AsFd) -> io::Result<()> {
        for (name, value) in self.xattrs.iter().filter(|(name, _)| is_allowed(name)) {
            match fs::fsetxattr(&file, name, value, XattrFlags::empty()) {
                Ok(()) | Err(Errno::NOTSUP) => {}
                // ext4 says that it is full when a file's attributes pass one block.
                Err(error @ (Errno::NOSPC | Errno::RANGE | Errno::PERM | Errno::ACCESS)) => {
                    return Err(malformed(format!(
                        "it cannot have the attribute {:.100}: {error}",
                        format!("{name:?}")
                    )));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(fs::futimens(&file, &self.times())?)
    }

    /// A symlink has no mode, and none of the allowed attributes means anything on it.
    pub(super) fn apply_to_symlink(&self, parent: BorrowedFd, name: &OsStr) -> io::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(fs::utimensat(parent, name, &self.times(), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn times(&self) -> Timestamps {
        Timestamps { last_access: self.mtime, last_modification: self.mtime }
    }
}
