//! Saving a running Pod on its node. gVisor keeps memory and root file systems, and the agent emptyDirs.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use hibernal_api::node::{Secret, SnapshotRef};
use hibernal_sandbox::blocking;
use hibernal_sandbox::runsc::{check_checkpoint, empty_checkpoint};
use hibernal_snapshot::{Provenance, Writer, Written};
use kube::api::DynamicObject;

use super::record::{Record, Records, Start};
use super::resources::uid_of;
use super::{Agent, fit};
use crate::machinery::cache::Key;
use crate::pods::resources::text;

pub const NOT_WRAPPED: &str = "its runtime class does not run gVisor through hibernal-runsc";

impl Agent {
    /// Leaves the snapshot in the outbox, and the Pod running whatever happens.
    pub(super) async fn checkpoint(&self, pod: &DynamicObject, to: &SnapshotRef) -> Result<Written> {
        let record = self.records.read(uid_of(pod))?.context(NOT_WRAPPED)?;
        ensure!(!matches!(record.start, Start::Restoring(_)), "it is being restored");
        let running = self.containerd.running(&record.sandbox).await?;
        let names: Vec<_> = fit::lasting(pod).into_iter().map(|it| text(&it["name"])).collect();
        if let Some(name) = names.iter().find(|name| !running.contains_key(**name)) {
            bail!("its container {name} is not running");
        }
        if let Some(name) = running.keys().find(|name| !names.contains(&name.as_str())) {
            bail!("its container {name} is running, and a new Pod would not have it");
        }

        let build = self.builds.examine(&record.runsc).await?;
        let provenance = Provenance {
            runsc_digest: build.digest,
            cpu_features: build.cpu_features,
            images: running.iter().map(|(name, it)| format!("{name}={}", it.image)).collect(),
            ..Provenance::default()
        };
        let vault = &self.store.vault;
        let writer =
            Writer::create(vault, to.clone(), provenance, Secret::random(), None, None, None).await?;
        let volumes = self.empty_dirs(pod);
        let writer = if volumes.is_empty() {
            capture(&record, writer, volumes).await?
        } else {
            // So that they and memory are of one instant.
            File::create(self.records.pause_mark(uid_of(pod)))?;
            let paused = record.runsc.run(&["pause"], &record.sandbox).await;
            let captured = async {
                paused?;
                capture(&record, writer, volumes).await
            }
            .await;
            let resumed = resume(&self.records, uid_of(pod)).await;
            self.pods.queue.add(Key::of(pod));
            captured.and_then(|writer| resumed.map(|()| writer))?
        };
        let is_same = self.containerd.running(&record.sandbox).await? == running;
        ensure!(is_same, "a container started or ended meanwhile");
        Ok(blocking(move || writer.finish()).await?)
    }

    /// Resumes a Pod that a checkpoint could not.
    pub(super) async fn keep_running(&self, pod: &DynamicObject) -> Result<()> {
        if self.records.pause_mark(uid_of(pod)).exists()
            && let Some(_turn) = self.try_turn(&Key::of(pod), &self.pods.queue, Key::of(pod))
        {
            resume(&self.records, uid_of(pod)).await?;
        }
        Ok(())
    }

    /// Each one's name in a snapshot, and its place.
    pub(super) fn empty_dirs(&self, pod: &DynamicObject) -> Vec<(String, PathBuf)> {
        let all =
            self.settings.kubelet_dir.join(format!("pods/{}/volumes/kubernetes.io~empty-dir", uid_of(pod)));
        fit::empty_dirs(pod).into_iter().map(|name| (format!("volume.{name}"), all.join(name))).collect()
    }
}

async fn capture(record: &Record, mut writer: Writer, volumes: Vec<(String, PathBuf)>) -> Result<Writer> {
    let image = format!("--image-path={}", writer.memory_dir().display());
    let saved = record.runsc.run(&["checkpoint", "--leave-running", &image], &record.sandbox).await;
    blocking(move || {
        let image = writer.memory_dir();
        saved.and_then(|()| check_checkpoint(image)).inspect_err(|_| empty_checkpoint(image))?;
        for (name, dir) in volumes {
            let mut add = || anyhow::Ok(writer.add_tree(&name, File::open(&dir)?.as_fd())?);
            add().with_context(|| format!("cannot save {}", dir.display()))?;
        }
        Ok(writer)
    })
    .await
}

/// Those whose checkpoints were cut short.
pub async fn resume_paused(records: &Records) {
    for pod in records.paused() {
        if let Err(error) = resume(records, &pod).await {
            tracing::warn!("Pod {pod} may have been left paused: {error:#}");
        }
    }
}

/// For a Pod that has gone from the API. One that was deleted by force may be paused, and so unable to end.
pub async fn forget(records: Records, pod: String) {
    if records.pause_mark(&pod).exists() && resume(&records, &pod).await.is_err() {
        let _ = fs::remove_file(records.pause_mark(&pod));
    }
    records.remove(&pod);
}

/// If it fails, the mark stays.
async fn resume(records: &Records, pod: &str) -> Result<()> {
    if let Some(Record { runsc, sandbox, .. }) = records.read(pod)?
        && let Err(error) = runsc.run(&["resume"], &sandbox).await
        && runsc.is_paused(&sandbox).await.unwrap_or(true)
    {
        return Err(error);
    }
    Ok(fs::remove_file(records.pause_mark(pod))?)
}
