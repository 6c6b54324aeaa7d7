//! The temporary directory, and the one way in which everything is cleaned up: after each trial, an
//! error or an interruption.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};

use super::{processes, server, stock};
use crate::client::output::note;

const LOG_LINES: usize = 10;

pub struct Scratch {
    root: PathBuf,
}

impl Scratch {
    pub fn create(parent: &Path) -> Result<Self> {
        let create = || tempfile::Builder::new().prefix("hibernal-bench-").tempdir_in(parent.canonicalize()?);
        let root = create().with_context(|| format!("cannot make a directory in {}", parent.display()))?;
        Ok(Self { root: root.keep() })
    }

    /// For what lasts the whole run.
    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn server_dir(&self) -> PathBuf {
        self.root.join("server")
    }

    pub fn server_log(&self) -> PathBuf {
        self.root.join("server.log")
    }

    /// For after an error, as the log is about to be removed.
    pub fn show_server_log(&self) {
        let log = fs::read_to_string(self.server_log()).unwrap_or_default();
        let skipped = log.lines().count().saturating_sub(LOG_LINES);
        log.lines().skip(skipped).for_each(|line| note(format_args!("server: {line}")));
    }

    pub fn baseline_dir(&self) -> PathBuf {
        self.root.join("baseline")
    }

    pub fn bucket_dir(&self) -> PathBuf {
        self.root.join("bucket")
    }

    pub fn database_dir(&self) -> PathBuf {
        self.root.join("database")
    }

    /// Ends every process that was started, and removes what they left.
    pub async fn clear(&self) -> Result<()> {
        processes::end_all().await?;
        let swept = server::sweep(&self.server_dir()).await;
        stock::sweep(&self.baseline_dir()).and(swept)?;
        [self.server_dir(), self.baseline_dir(), self.bucket_dir(), self.database_dir()]
            .iter()
            .filter(|dir| dir.exists())
            .try_for_each(|dir| remove(dir))
    }

    pub async fn remove(&self) -> Result<()> {
        self.clear().await.with_context(|| format!("cannot clean up {}", self.root.display()))?;
        remove(&self.root)
    }
}

/// Every file under `dir`, with its size.
pub fn file_sizes(dir: &Path) -> io::Result<Vec<(PathBuf, u64)>> {
    let (mut sizes, mut pending) = (Vec::new(), vec![dir.to_owned()]);
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            if metadata.is_dir() {
                pending.push(entry.path());
            } else {
                sizes.push((entry.path(), metadata.len()));
            }
        }
    }
    Ok(sizes)
}

pub fn bytes_in(dir: &Path) -> Result<u64> {
    let sizes = file_sizes(dir).with_context(|| format!("cannot read {}", dir.display()))?;
    Ok(sizes.iter().map(|(_, size)| size).sum())
}

fn remove(dir: &Path) -> Result<()> {
    fs::remove_dir_all(dir).with_context(|| format!("cannot remove {}", dir.display()))
}
