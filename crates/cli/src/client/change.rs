//! What a change of template costs an actor, and the way back.

use hibernal_api::ate::{Actor, ActorTemplate, Snapshot, SnapshotFidelity};
use hibernal_api::hibernal::PreviewTemplateChangeResponse;

use super::output::note;
use super::{actor, calls};

/// `durable` is what to call the actor's durable directories.
pub fn cost(preview: &PreviewTemplateChangeResponse, durable: &str) -> String {
    let reason = if preview.reason.is_empty() { String::new() } else { format!(", as {}", preview.reason) };
    match preview.fidelity() {
        SnapshotFidelity::Memory => "it loses nothing".into(),
        SnapshotFidelity::Rootfs => format!("it keeps all its files, but loses its memory{reason}"),
        _ => format!("it keeps {durable}, but loses its memory and other files{reason}"),
    }
}

/// For an actor that has just been moved to `template`. One that had never run may have no way back.
pub fn note_way_back(actor: &Actor, template: &ActorTemplate) {
    let uid = template.metadata.as_ref().map(|metadata| &metadata.uid);
    let earlier = actor::snapshots(actor).iter().rfind(|snapshot| Some(&snapshot.actor_template_uid) != uid);
    let Some(Snapshot { generation, .. }) = earlier else { return };
    let name = calls::reference(&actor.metadata);
    note(format_args!(
        "To undo it: hibernal rollback actor {} -a {} --generation {generation}",
        name.name, name.atespace
    ));
}
