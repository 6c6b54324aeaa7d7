//! Taking a snapshot: memory and files at one instant, while the sandbox is paused.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hibernal_api::ate::SnapshotFidelity;
use hibernal_api::node::{CaptureRequest, Captured};
use hibernal_sandbox::{Incarnation, blocking};
use hibernal_snapshot::{Writer, Written};
use hibernal_telemetry::metrics::METRICS;
use tracing::{Instrument, info_span};

use crate::LocalNode;
use crate::instance::Running;
use crate::launch::are_few;
use crate::pool::LastCapture;

impl LocalNode {
    pub(crate) async fn take_snapshot(&self, running: &Running, request: CaptureRequest) -> Result<Captured> {
        let started = Instant::now();
        if request.is_last {
            running.notebook.wants_suspend.store(false, Ordering::Relaxed);
            running.entrance.close();
            // Requests that outlast this are cut when the instance stops.
            let drained = running.entrance.drained().instrument(info_span!("drain"));
            let _ = tokio::time::timeout(self.drain_timeout, drained).await;
        }
        if running.desk.is_none() {
            // A first reseeding sets up the generators. Done in the golden, that is in no actor's delta.
            running.sandbox.greet(&Incarnation { uid: running.actor.uid.clone(), generation: 0 });
            running.sandbox.greeted().await?;
        }
        let written = match self.write(running, &request).await {
            Ok(written) => written,
            Err(error) => {
                running.recorder.tell(format_args!("could not be saved: {error:#}"));
                METRICS.snapshot_failures.inc();
                self.make_disk_room().await;
                return Err(error);
            }
        };
        let new_bytes = written.new_bytes();
        let Written { manifest, objects, new_objects, stamps } = written;
        *running.stamps.lock() = stamps;
        let (spec, has_roots) = (running.sandbox.spec(), request.fidelity >= SnapshotFidelity::Rootfs);
        *running.last_capture.lock() = request.is_last.then(|| LastCapture {
            uri: request.snapshot.uri,
            memory_bytes: manifest.memory_bytes(),
            is_worth_parking: has_roots
                && !are_few(spec.trees(true).filter_map(|tree| manifest.tree(&tree.name()))),
        });
        let (took, fidelity) = (started.elapsed(), request.fidelity);
        running.recorder.tell(format_args!("saved in {took:.1?} ({fidelity:?}, {new_bytes} new bytes)"));
        let kind = if request.is_last { "suspend" } else { "checkpoint" };
        METRICS.snapshot_seconds.of([kind]).observe(took.as_secs_f64());
        METRICS.snapshot_bytes.inc_by(new_bytes);
        tracing::debug!(actor = %running.actor.key, kind, seconds = took.as_secs_f64(), new_bytes, "saved");
        let runtimes = manifest.memory_bytes().map(|_| spec.runtime.id.names().into()).unwrap_or_default();
        Ok(Captured { objects, runtimes, new_objects, exit_code: running.describe().exit_code })
    }

    async fn write(&self, running: &Running, request: &CaptureRequest) -> Result<Written> {
        let CaptureRequest { snapshot, golden, previous, hash_key, fidelity, is_last, .. } = request;
        let (provenance, stamps) =
            (running.notebook.read(|note| note.provenance.clone()), running.stamps.lock().take());
        let (vault, golden, previous) = (&self.machine.vault, golden.as_ref(), previous.as_ref());
        let writer = Writer::create(vault, snapshot.clone(), provenance, *hash_key, golden, previous, stamps);

        let unfenced = running.unfenced().await?;
        let began = Instant::now();
        let (writer, paused) = tokio::join!(writer, running.pause().instrument(info_span!("pause")));
        let filled = async { fill(writer?, paused.map(|()| running)?, *fidelity).await }.await;
        // The image of memory is a copy, so the workload need not wait for it to be stored.
        let released = if *is_last { Ok(()) } else { running.release().await };
        drop(unfenced);
        running.meter.lock().note_capture(began);
        let writer = filled?;
        released?;
        Ok(blocking(move || writer.finish()).instrument(info_span!("write packs")).await?)
    }
}

async fn fill(mut writer: Writer, running: &Running, fidelity: SnapshotFidelity) -> Result<Writer> {
    let sandbox = Arc::clone(&running.sandbox);
    ensure!(!sandbox.has_ended(), "its workload has ended");
    if fidelity == SnapshotFidelity::Memory {
        // gVisor's checkpoint empties the pipes that it holds.
        running.recorder.catch_up();
        sandbox
            .checkpoint(writer.memory_dir())
            .instrument(info_span!("save memory"))
            .await
            .context("cannot save its memory")?;
    }
    blocking(move || {
        let disk = sandbox.disk()?;
        sandbox.check_writes()?;
        disk.give_back_freed();
        sandbox.spec().external_volumes().try_for_each(crate::volumes::sync)?;
        for tree in sandbox.spec().trees(fidelity >= SnapshotFidelity::Rootfs) {
            writer.add_tree(&tree.name(), disk.tree(tree)?.as_fd())?;
        }
        Ok(writer)
    })
    .instrument(info_span!("save files"))
    .await
}

impl Running {
    async fn pause(&self) -> Result<()> {
        self.unfreeze()?;
        // One that is held already was paused by an earlier server, and cannot answer.
        if !self.notebook.read(|note| note.is_held) {
            self.sandbox.hush().await?;
            self.notebook.change(|note| note.is_held = true)?;
        }
        self.sandbox.pause().await
    }

    /// Undoes a capture's pause, or the closed entrance of an adoption.
    pub async fn release(&self) -> Result<()> {
        if self.notebook.read(|note| note.is_held) {
            self.last_capture.lock().take();
            self.sandbox.unpause().await?;
            self.notebook.change(|note| note.is_held = false)?;
        }
        self.sandbox.unhush();
        if self.meter.lock().frozen_since.is_none() {
            self.entrance.open();
        }
        Ok(())
    }
}
