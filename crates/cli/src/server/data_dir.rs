//! The data directory. Anyone may pass through it; only the client's three files are not root's alone.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use rustix::fs::FallocateFlags;
use rustix::process::{getegid, geteuid};

use crate::client::config::{ClientConfig, FILE_NAME};

pub const DATABASE_FILE: &str = "hibernal.db";
pub const BACKUP_LOCK_FILE: &str = "backup.lock";
const LOCK_FILE: &str = "lock";
/// How `tempfile` begins its names.
const TEMPORARY: &str = ".tmp";
/// SQLite starts its log again at 4 MiB, for as long as the database itself has room to grow.
const LOG_RESERVE_BYTES: u64 = 32 << 20;
const UNSAFE_IN_URL: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'?').add(b'#');

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readers {
    Root,
    /// The user who ran `sudo`.
    Operator,
    Anyone,
}

impl Readers {
    fn admit_to(self, file: &File) -> io::Result<()> {
        let id = |variable, own| {
            let operator = std::env::var(variable).ok().filter(|_| self == Self::Operator);
            operator.and_then(|id| id.parse().ok()).or(Some(own))
        };
        fchown(file, id("SUDO_UID", geteuid().as_raw()), id("SUDO_GID", getegid().as_raw()))?;
        file.set_permissions(Permissions::from_mode(if self == Self::Anyone { 0o644 } else { 0o600 }))
    }
}

pub struct DataDir {
    pub path: PathBuf,
    _lock: File,
}

impl DataDir {
    pub fn claim(given: &Path) -> Result<Self> {
        let open = || -> io::Result<_> {
            fs::create_dir_all(given)?;
            Ok((given.canonicalize()?, private_file(&given.join(LOCK_FILE))?))
        };
        let (path, lock) =
            open().with_context(|| format!("cannot use {} as the data directory", given.display()))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another server is using {}; stop it, or choose another --data-dir", path.display());
        }
        let dir = Self { path, _lock: lock };
        dir.withdraw();
        dir.remove_half_written();
        Ok(dir)
    }

    /// What a killed process left, which may hold keys.
    fn remove_half_written(&self) {
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if name.len() == TEMPORARY.len() + 6 && name.as_bytes().starts_with(TEMPORARY.as_bytes()) {
                let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
            }
        }
    }

    /// A directory that is root's alone.
    pub fn scratch(&self) -> io::Result<tempfile::TempDir> {
        tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(&self.path)
    }

    /// Sets room aside for the log of the open database, so that on a full disk operations can still be
    /// undone, and actors deleted.
    pub fn reserve_for_database(&self) {
        let log = File::options().write(true).open(self.path.join(format!("{DATABASE_FILE}-wal")));
        let reserve = |log| Ok(rustix::fs::fallocate(log, FallocateFlags::KEEP_SIZE, 0, LOG_RESERVE_BYTES)?);
        if let Err(error) = log.and_then(reserve) {
            tracing::warn!("cannot set room aside for the database, which a full disk will stop: {error}");
        }
    }

    /// It holds templates' environments, so it is made here, closed to others, before SQLite opens it.
    pub fn database(&self) -> io::Result<PathBuf> {
        let file = self.path.join(DATABASE_FILE);
        private_file(&file).map(|_| file)
    }

    pub fn default_storage(&self) -> io::Result<String> {
        let dir = self.path.join("storage");
        hibernal_sandbox::create_private_dir(&dir)?;
        Ok(format!("file://{}", percent_encode(dir.as_os_str().as_bytes(), UNSAFE_IN_URL)))
    }

    /// Replaces a file at a stroke, and syncs it.
    pub fn write(&self, name: &str, contents: &str, readers: Readers) -> Result<PathBuf> {
        let path = self.path.join(name);
        let write = || -> io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
            file.write_all(contents.as_bytes())?;
            readers.admit_to(file.as_file())?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            File::open(&self.path)?.sync_all()
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// A file's contents, which are made the first time.
    pub fn read_or_make(
        &self,
        name: &str,
        readers: Readers,
        make: impl FnOnce() -> Result<String>,
    ) -> Result<String> {
        let path = self.path.join(name);
        let contents = match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let contents = make()?;
                return self.write(name, &contents, readers).map(|_| contents);
            }
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        // The operator may be another user now. It is not written again, since the disk may be full.
        let admitted = File::open(&path).and_then(|file| readers.admit_to(&file));
        admitted.with_context(|| format!("cannot set who may read {}", path.display()))?;
        Ok(contents)
    }

    /// For a directory that no server goes on to use.
    pub fn release(self) -> io::Result<PathBuf> {
        fs::remove_file(self.path.join(LOCK_FILE)).map(|()| self.path)
    }

    /// Tells clients that a server is ready, and where.
    pub fn publish(&self, client: &ClientConfig) -> Result<PathBuf> {
        self.write(FILE_NAME, &(serde_json::to_string_pretty(client)? + "\n"), Readers::Operator)
    }

    /// Tells clients that no server is ready.
    pub fn withdraw(&self) {
        let _ = fs::remove_file(self.path.join(FILE_NAME));
    }
}

pub fn sync_file_system(of: &Path) -> io::Result<()> {
    Ok(rustix::fs::syncfs(File::open(of)?)?)
}

pub fn private_file(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(path)
}
