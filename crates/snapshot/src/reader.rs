//! Opening snapshots, each checked against its manifest before use.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::tree::{self, Target};
use crate::{Error, MEMORY, Manifest, Writer, at, checksum, manifest, tree_object};

/// Forgetting costs only time, so the memo is simply emptied when it has this many.
const MOST_REMEMBERED: usize = 65536;

/// Remembers which snapshots it has checked, so that a wake does not read all of memory first.
#[derive(Default)]
pub struct Snapshots {
    checked: Mutex<HashMap<PathBuf, blake3::Hash>>,
}

impl Snapshots {
    /// Completes a snapshot, and returns once it is on disk.
    pub fn commit(&self, writer: Writer) -> Result<Snapshot, Error> {
        let (dir, manifest) = writer.finish()?;
        let snapshot = Snapshot { dir, manifest };
        self.remember(&snapshot.dir, snapshot.fingerprint()?);
        Ok(snapshot)
    }

    pub fn open(&self, dir: &Path) -> Result<Snapshot, Error> {
        let path = dir.join(manifest::FILE);
        let manifest = Manifest::unseal(&fs::read(&path).map_err(at(&path))?, &path)?;
        let snapshot = Snapshot { dir: dir.to_owned(), manifest };
        let fingerprint = snapshot.fingerprint()?;
        if self.checked.lock().get(dir) != Some(&fingerprint) {
            snapshot.verify()?;
            self.remember(dir, fingerprint);
        }
        Ok(snapshot)
    }

    /// Removes a snapshot, whole or not. It may be repeated.
    pub fn remove(&self, dir: &Path) -> Result<(), Error> {
        self.checked.lock().remove(dir);
        match fs::remove_dir_all(dir) {
            Err(error) if !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Err(at(dir)(error))
            }
            _ => Ok(()),
        }
    }

    fn remember(&self, dir: &Path, fingerprint: blake3::Hash) {
        let mut checked = self.checked.lock();
        if checked.len() >= MOST_REMEMBERED {
            checked.clear();
        }
        checked.insert(dir.to_owned(), fingerprint);
    }
}

#[derive(Clone)]
pub struct Snapshot {
    dir: PathBuf,
    manifest: Manifest,
}

impl Snapshot {
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The runtime's image of memory, and its size, if it was captured.
    pub fn memory(&self) -> Option<(PathBuf, u64)> {
        let objects = self.manifest.objects.iter().filter(|(name, _)| Path::new(name).starts_with(MEMORY));
        let bytes = objects.map(|(_, object)| object.size).reduce(|sum, size| sum + size)?;
        Some((self.dir.join(MEMORY), bytes))
    }

    pub fn unpack(&self, name: &str, root: BorrowedFd<'_>, target: Target) -> Result<(), Error> {
        let path = self.dir.join(tree_object(name));
        let unpack =
            || tree::unpack(&mut BufReader::with_capacity(1 << 16, File::open(&path)?), root, target);
        unpack().map_err(at(&path))
    }

    /// Changes whenever an object is written to or replaced.
    fn fingerprint(&self) -> Result<blake3::Hash, Error> {
        let mut hasher = blake3::Hasher::new();
        for (name, object) in &self.manifest.objects {
            let path = self.dir.join(name);
            let file = fs::metadata(&path).map_err(at(&path))?;
            if file.len() != object.size {
                return Err(Error::Damaged { path, how: "its size has changed" });
            }
            hasher.update(&object.blake3).update(&file.ino().to_le_bytes());
            hasher.update(&file.ctime().to_le_bytes()).update(&file.ctime_nsec().to_le_bytes());
        }
        Ok(hasher.finalize())
    }

    fn verify(&self) -> Result<(), Error> {
        for (name, object) in &self.manifest.objects {
            let path = self.dir.join(name);
            if File::open(&path).and_then(|file| checksum(&file)).map_err(at(&path))? != object.blake3 {
                return Err(Error::Damaged { path, how: "its checksum does not match" });
            }
        }
        Ok(())
    }
}
