//! Taking a snapshot: memory and files at one instant, while the sandbox is paused.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hibernal_api::ate::SnapshotFidelity;
use hibernal_sandbox::blocking;
use hibernal_snapshot::{Snapshot, Writer};

use crate::LocalNode;
use crate::instance::Running;
use crate::launch::are_few;
use crate::machine::snapshot_dir;

impl LocalNode {
    pub(crate) async fn take_snapshot(
        &self,
        running: &Running,
        uri: &str,
        fidelity: SnapshotFidelity,
    ) -> Result<()> {
        let (started, dir) = (Instant::now(), snapshot_dir(uri)?);
        running.held.store(true, SeqCst);
        running.entrance.close();
        // Requests that outlast this are cut when the instance stops.
        let _ = tokio::time::timeout(self.drain_timeout, running.entrance.drained()).await;

        match self.write(running, &dir, fidelity).await {
            Ok(snapshot) => {
                let is_large = !are_few(snapshot.manifest().trees.values().copied());
                // With less than that, the disk would bring back files that the snapshot does not hold.
                let has_roots = fidelity >= SnapshotFidelity::Rootfs;
                *running.worth_parking.lock() = (is_large && has_roots).then(|| uri.to_owned());
                running.recorder.tell(format_args!("saved in {:.1?} ({fidelity:?})", started.elapsed()));
                Ok(())
            }
            Err(error) => {
                // At once, since the disk may be full. The collector makes sure of it.
                let machine = self.machine.clone();
                let _ = blocking(move || machine.snapshots.remove(&dir)).await;
                running.recorder.tell(format_args!("could not be saved: {error:#}"));
                Err(error)
            }
        }
    }

    async fn write(&self, running: &Running, dir: &Path, fidelity: SnapshotFidelity) -> Result<Snapshot> {
        let (dir, provenance) = (dir.to_owned(), running.note.provenance.clone());
        let mut writer = blocking(move || Writer::create(&dir, provenance)).await?;
        let (sandbox, memory_dir) = (&running.sandbox, writer.memory_dir());
        sandbox.pause().await?;
        ensure!(!sandbox.has_ended(), "its workload has ended");
        if fidelity == SnapshotFidelity::Memory {
            sandbox.checkpoint(&memory_dir).await.context("cannot save its memory")?;
        }
        let (machine, sandbox) = (self.machine.clone(), Arc::clone(sandbox));
        blocking(move || {
            let disk = sandbox.disk()?;
            for tree in sandbox.spec().trees(fidelity >= SnapshotFidelity::Rootfs) {
                writer.add_tree(&tree.name(), disk.tree(tree)?.as_fd())?;
            }
            disk.check_writes().context("the host's disk has lost some of its files' contents")?;
            Ok(machine.snapshots.commit(writer)?)
        })
        .await
    }

    pub(crate) async fn release(&self, running: &Running) -> Result<()> {
        if running.held.load(SeqCst) {
            running.sandbox.unpause().await?;
            running.worth_parking.lock().take();
            running.held.store(false, SeqCst);
        }
        running.entrance.open();
        Ok(())
    }
}
