//! What each golden snapshot changed in its images, unpacked once as one more shared layer. A new actor
//! then copies nothing, and its snapshots hold only its own changes.
//!
//! It is a cache that is never synced, so a restart keeps only what live sandboxes have mounted.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use hibernal_api::node::SnapshotRef;
use hibernal_api::weak_map::WeakMap;
use hibernal_sandbox::{Spec, blocking};
use hibernal_snapshot::tree::Target;
use hibernal_snapshot::{Vault, id_of};
use tokio::sync::Mutex;

pub struct Bases {
    dir: PathBuf,
    locks: WeakMap<PathBuf, Mutex<()>>,
}

impl Bases {
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        hibernal_sandbox::create_private_dir(&dir)?;
        Ok(Self { dir, locks: WeakMap::default() })
    }

    /// The directory of each of the golden snapshot's `roots`.
    pub async fn layers(
        &self,
        vault: &Arc<Vault>,
        golden: &SnapshotRef,
        roots: &[String],
    ) -> Result<Vec<PathBuf>> {
        let base = self.path(&golden.uri);
        let lock = self.locks.get_or(base.clone(), Mutex::default);
        let _changing = lock.lock().await;
        if !base.exists() {
            let (golden, staged) = (vault.open(golden).await?, Arc::new(tempfile::tempdir_in(&self.dir)?));
            for name in roots {
                let tree = golden.stage(name).await?.with_context(|| format!("it has no tree {name}"))?;
                let (staged, name) = (staged.clone(), name.clone());
                let unpack = move || {
                    fs::create_dir(staged.path().join(&name))?;
                    tree.unpack(File::open(staged.path().join(name))?.as_fd(), Target::Empty, None)
                };
                blocking(unpack).await?;
            }
            fs::rename(staged.path(), &base)?;
        }
        Ok(roots.iter().map(|name| base.join(name)).collect())
    }

    pub fn path(&self, golden_uri: &str) -> PathBuf {
        self.dir.join(id_of(golden_uri))
    }

    pub fn keep_only<'a>(&self, in_use: impl Iterator<Item = &'a Spec>) -> io::Result<()> {
        let layers = in_use.flat_map(|spec| &spec.containers).flat_map(|container| &container.layers);
        let kept: HashSet<_> = layers.filter_map(|layer| layer.parent()).collect();
        for entry in fs::read_dir(&self.dir)? {
            let base = entry?.path();
            if !kept.contains(base.as_path()) {
                fs::remove_dir_all(base)?;
            }
        }
        Ok(())
    }
}
