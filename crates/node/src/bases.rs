//! What each golden snapshot changed in its images, unpacked once as one more shared layer. A new actor
//! then copies nothing, and its snapshots hold only its own changes.
//!
//! It is a cache that is never synced, so a restart keeps only what live sandboxes have mounted.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::Result;
use hibernal_sandbox::{Spec, Tree};
use hibernal_snapshot::Snapshot;
use hibernal_snapshot::tree::Target;
use parking_lot::Mutex;

pub struct Bases {
    dir: PathBuf,
    changing: Mutex<()>,
}

impl Bases {
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        hibernal_sandbox::create_private_dir(&dir)?;
        Ok(Self { dir, changing: Mutex::default() })
    }

    pub fn layer(&self, golden_id: &str, container: &str) -> PathBuf {
        self.dir.join(golden_id).join(Tree::Rootfs(container).name())
    }

    pub fn has(&self, golden_id: &str) -> bool {
        self.dir.join(golden_id).exists()
    }

    /// Blocks.
    pub fn unpack(&self, golden_id: &str, golden: &Snapshot, containers: &[String]) -> Result<()> {
        let _changing = self.changing.lock();
        if self.has(golden_id) {
            return Ok(());
        }
        let staged = tempfile::tempdir_in(&self.dir)?;
        for name in containers.iter().map(|container| Tree::Rootfs(container).name()) {
            let root = staged.path().join(&name);
            fs::create_dir(&root)?;
            golden.unpack(&name, File::open(root)?.as_fd(), Target::Empty)?;
        }
        Ok(fs::rename(staged.keep(), self.dir.join(golden_id))?)
    }

    /// Blocks.
    pub fn remove(&self, golden_id: &str) -> io::Result<()> {
        if self.has(golden_id) {
            let _changing = self.changing.lock();
            fs::remove_dir_all(self.dir.join(golden_id))?;
        }
        Ok(())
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
