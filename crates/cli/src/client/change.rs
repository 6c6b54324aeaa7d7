//! What a change of template costs an actor, and the way back.

use hibernal_api::ate::{Actor, Snapshot, SnapshotFidelity};
use hibernal_api::hibernal::PreviewTemplateChangeResponse;

use super::output::note;
use super::{actor, calls};

/// `durable` is what to call the actor's durable directories.
pub fn cost(preview: &PreviewTemplateChangeResponse, durable: &str) -> String {
    let reason = if preview.reason.is_empty() { String::new() } else { format!(", as {}", preview.reason) };
    match preview.fidelity() {
        SnapshotFidelity::Memory => "it keeps its memory and all its files".into(),
        SnapshotFidelity::Rootfs => format!("it keeps all its files, but loses its memory{reason}"),
        _ => format!("it keeps {durable}, but loses its memory and other files{reason}"),
    }
}

/// For an actor that has not run since the change, whose newest snapshot is the one from before it.
pub fn note_way_back(actor: &Actor) {
    let Some(Snapshot { generation, .. }) = actor::snapshots(actor).last() else { return };
    let name = calls::reference(&actor.metadata);
    note(format_args!(
        "To undo it: hibernal rollback actor {} -a {} --generation {generation}",
        name.name, name.atespace
    ));
}
