//! What the wrapper notes of each Pod, for itself and for the agent. Notes outlive both, and a reboot.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::runsc::Runsc;

/// With the version of their format.
const FOLDER: &str = "pods-v1";
const PAUSED: &str = "paused";

/// Only the wrapper writes it, and the kubelet starts a Pod's containers one at a time.
#[derive(Serialize, Deserialize)]
pub struct Record {
    /// containerd's id for the Pod's latest sandbox.
    pub sandbox: String,
    pub runsc: Runsc,
    pub start: Start,
}

#[derive(Serialize, Deserialize)]
pub enum Start {
    Cold,
    Restoring(Restore),
    Restored {
        snapshot: String,
    },
    /// Its sandbox ended after that, and the next one started cold.
    Restarted {
        snapshot: String,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Restore {
    pub snapshot: String,
    /// The directory of the checkpoint.
    pub image: PathBuf,
    /// The containers that have yet to start, and the image that each had.
    pub awaited: BTreeMap<String, String>,
    /// The init containers, whose work is in the snapshot.
    pub finished: Vec<String>,
    /// Why this try failed, or the one before.
    pub trouble: Option<String>,
}

/// By Pod uid.
#[derive(Clone)]
pub struct Records(PathBuf);

impl Records {
    pub fn within(data_dir: &Path) -> Self {
        Self(data_dir.join(FOLDER))
    }

    pub fn create(data_dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(data_dir.join(FOLDER)).map(|()| Self::within(data_dir))
    }

    pub fn read(&self, pod: &str) -> Result<Option<Record>> {
        let path = self.0.join(pod);
        let read = || match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => anyhow::Ok(None),
            read => Ok(Some(serde_json::from_slice(&read?)?)),
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn write(&self, pod: &str, record: &Record) -> Result<()> {
        let path = self.0.join(pod);
        let write = || {
            let staged = path.with_extension("new");
            let mut file = File::create(&staged)?;
            file.write_all(&serde_json::to_vec(record)?)?;
            file.sync_data()?;
            fs::rename(staged, &path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn remove(&self, pod: &str) {
        let _ = fs::remove_file(self.0.join(pod));
    }

    pub fn keep_only(&self, pods: &HashSet<String>) {
        for (_, file) in self.files().filter(|(pod, _)| !pods.contains(pod)) {
            let _ = fs::remove_file(file);
        }
    }

    /// This file exists while the agent may have the Pod paused.
    pub fn pause_mark(&self, pod: &str) -> PathBuf {
        self.0.join(pod).with_extension(PAUSED)
    }

    pub fn paused(&self) -> Vec<String> {
        self.files().filter(|(pod, file)| *file == self.pause_mark(pod)).map(|(pod, _)| pod).collect()
    }

    /// Each with its Pod.
    fn files(&self) -> impl Iterator<Item = (String, PathBuf)> {
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        files.filter_map(|file| Some((file.file_stem()?.to_str()?.to_owned(), file)))
    }
}
