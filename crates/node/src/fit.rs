//! The highest layer of a snapshot that can be restored here.

use hibernal_api::ate::SnapshotFidelity::{self, Memory, Rootfs, Unspecified, Volumes};
use hibernal_api::fidelity::Ceiling;
use hibernal_sandbox::{Runtime, RuntimeId};
use hibernal_snapshot::Snapshot;

use crate::machine::Machine;

const BY_TEMPLATE: &str = "the template's preferred fidelity, or its suspend's, keeps no more";

pub struct Fit {
    /// Unspecified if there is no snapshot.
    pub fidelity: SnapshotFidelity,
    pub reason: String,
    pub runtime: Runtime,
}

impl Fit {
    /// `root` names the tree of one container's root file system.
    pub fn of(machine: &Machine, snapshot: Option<&Snapshot>, root: &str, ceiling: Ceiling) -> Self {
        let anew = |fidelity, reason: &str| Self {
            fidelity,
            reason: reason.into(),
            runtime: machine.runtimes.current().clone(),
        };
        let Some(manifest) = snapshot.map(Snapshot::manifest) else { return anew(Unspecified, "") };
        let captured = match (manifest.memory_bytes(), manifest.tree(root)) {
            (Some(_), _) => Memory,
            (None, Some(_)) => Rootfs,
            (None, None) => Volumes,
        };
        if ceiling.fidelity < Memory && ceiling.fidelity <= captured {
            return anew(ceiling.fidelity, ceiling.reason);
        }
        if captured < Memory {
            return anew(captured, BY_TEMPLATE);
        }
        let saved = &manifest.provenance;
        let id = RuntimeId { runsc: saved.runsc_digest.clone(), guest: saved.guest_digest.clone() };
        let offered = machine.runtimes.cpu_features(&id);
        match (machine.runtimes.find(&id), saved.cpu_features.iter().find(|it| !offered.contains(it))) {
            (None, _) => anew(Rootfs, "the runtime that saved its memory has been retired"),
            (_, Some(feature)) => {
                anew(Rootfs, &format!("this CPU lacks {feature}, which its memory was saved with"))
            }
            (Some(runtime), None) => Self { fidelity: Memory, reason: String::new(), runtime },
        }
    }
}
