//! The data directory. Anyone may pass through it; only the client's three files are not root's alone.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::client::config::{ClientConfig, FILE_NAME};

pub const DATABASE_FILE: &str = "hibernal.db";
const LOCK_FILE: &str = "lock";
const UNSAFE_IN_URL: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'?').add(b'#');

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readers {
    Root,
    /// The user who ran `sudo`.
    Operator,
    Anyone,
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
        Ok(dir)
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
            let id = |variable| std::env::var(variable).ok()?.parse().ok();
            match readers {
                Readers::Root => {}
                Readers::Operator => fchown(&file, id("SUDO_UID"), id("SUDO_GID"))?,
                Readers::Anyone => file.as_file().set_permissions(Permissions::from_mode(0o644))?,
            }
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
            Err(error) if error.kind() == io::ErrorKind::NotFound => make()?,
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        // Written each time, since the operator may be another user now.
        self.write(name, &contents, readers)?;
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

fn private_file(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(path)
}
