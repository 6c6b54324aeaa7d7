//! The highest layer of a snapshot that can be restored here.

use std::sync::Arc;

use anyhow::Result;
use hibernal_api::ate::SnapshotFidelity::{self, Memory, Rootfs, Unspecified, Volumes};
use hibernal_api::fidelity::Ceiling;
use hibernal_sandbox::{Runtime, RuntimeId};
use hibernal_snapshot::{Manifest, Snapshot};

use crate::machine::Machine;

const BY_TEMPLATE: &str = "the template's preferred fidelity, or its suspend's, keeps no more";

pub struct Fit {
    /// Unspecified if there is no snapshot.
    pub fidelity: SnapshotFidelity,
    pub reason: String,
    /// Its memory would be dropped only because of this worker's CPU, sandbox class or monitor.
    pub needs_other_worker: bool,
    pub runtime: Runtime,
}

impl Fit {
    /// `root` names the tree of one container's root file system.
    pub async fn of(
        machine: &Arc<Machine>,
        snapshot: Option<&Snapshot>,
        root: &str,
        ceiling: Ceiling,
    ) -> Result<Self> {
        if ceiling.fidelity >= Memory
            && let Some(id) = snapshot.map(Snapshot::manifest).and_then(saved_with)
            && id.class() == machine.runtimes.current().id.class()
        {
            machine.fetch_runtime(&id).await?;
        }
        Ok(Self::as_things_stand(machine, snapshot, root, ceiling))
    }

    fn as_things_stand(machine: &Machine, snapshot: Option<&Snapshot>, root: &str, ceiling: Ceiling) -> Self {
        let anew = |fidelity, reason: &str| Self {
            fidelity,
            reason: reason.into(),
            needs_other_worker: false,
            runtime: machine.runtimes.current().clone(),
        };
        let elsewhere = |reason: String| Self { needs_other_worker: true, ..anew(Rootfs, &reason) };
        let Some(manifest) = snapshot.map(Snapshot::manifest) else { return anew(Unspecified, "") };
        let captured = match (manifest.memory_bytes(), manifest.tree(root)) {
            (Some(_), _) => Memory,
            (None, Some(_)) => Rootfs,
            (None, None) => Volumes,
        };
        if ceiling.fidelity < Memory && ceiling.fidelity <= captured {
            return anew(ceiling.fidelity, ceiling.reason);
        }
        let Some(id) = saved_with(manifest) else { return anew(captured, BY_TEMPLATE) };
        let (saver, own) = (id.class(), machine.runtimes.current().id.class());
        if saver != own {
            return elsewhere(format!("its memory was saved under {saver}, and this worker runs {own}"));
        }
        let runtime = machine.runtimes.find(&id);
        if let Some(monitor) = runtime.as_ref().and_then(Runtime::missing_monitor) {
            return elsewhere(format!("its memory was saved under another monitor: {monitor}"));
        }
        let saved = &manifest.provenance;
        let offered = machine.runtimes.cpu_features(&id);
        match (runtime, saved.cpu_features.iter().find(|it| !offered.contains(it))) {
            (None, _) => anew(Rootfs, "the runtime that saved its memory has been retired"),
            (_, Some(feature)) => {
                elsewhere(format!("this CPU lacks {feature}, which its memory was saved with"))
            }
            (Some(runtime), None) => Self { runtime, ..anew(Memory, "") },
        }
    }
}

/// The runtime that its memory needs, if it has any.
pub fn saved_with(manifest: &Manifest) -> Option<RuntimeId> {
    let saved = &manifest.provenance;
    manifest
        .memory_bytes()
        .map(|_| RuntimeId { kernel: saved.runsc_digest.clone(), guest: saved.guest_digest.clone() })
}
