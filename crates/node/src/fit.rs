//! The highest layer of a snapshot that can be restored here.

use hibernal_api::ate::SnapshotFidelity::{self, Memory, Rootfs, Unspecified, Volumes};
use hibernal_api::fidelity::Ceiling;
use hibernal_sandbox::{Runtime, RuntimeId};
use hibernal_snapshot::Snapshot;

use crate::machine::Machine;

const BY_TEMPLATE: &str = "the template's preferred fidelity keeps no more";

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
        if let Some(feature) = saved.cpu_features.iter().find(|it| !machine.cpu_features.contains(it)) {
            return anew(Rootfs, &format!("this CPU lacks {feature}, which its memory was saved with"));
        }
        let id = RuntimeId { runsc: saved.runsc_digest.clone(), guest: saved.guest_digest.clone() };
        match machine.runtimes.find(&id) {
            Some(runtime) => Self { fidelity: Memory, reason: String::new(), runtime },
            None => anew(Rootfs, "the runtime that saved its memory has been retired"),
        }
    }
}
