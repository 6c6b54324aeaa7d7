//! Which snapshots an actor keeps.

use hibernal_api::ate::{Snapshot, SnapshotOwner};
use hibernal_store::ActorRecord;

/// Makes the snapshot the actor's newest, as a new generation.
pub fn add(actor: &mut ActorRecord, snapshot: Snapshot) {
    let status = actor.status_mut();
    status.last_assigned_generation += 1;
    status.snapshots.retain(|kept| kept.uuid != snapshot.uuid);
    status.snapshots.push(Snapshot { generation: status.last_assigned_generation, ..snapshot });
    prune(actor);
}

/// A snapshot as its borrowers show it.
pub fn lent(snapshot: &Snapshot) -> Snapshot {
    Snapshot { owner: SnapshotOwner::Tag.into(), locality: String::new(), ..snapshot.clone() }
}

/// Keeps as many as the policy asks for, the newest that is in storage, and the last from before the
/// template was changed.
pub fn prune(actor: &mut ActorRecord) {
    let snapshots = actor.snapshots();
    let oldest_wanted = snapshots.len().saturating_sub(actor.policy().keep_snapshots.unsigned_abs() as usize);
    let durable = snapshots.iter().rposition(Snapshot::is_durable);
    let before_change = snapshots.iter().rposition(|it| it.actor_template_uid != actor.template_uid);
    let is_kept = |place| place >= oldest_wanted || [durable, before_change].contains(&Some(place));
    let mut places = 0..;
    actor.status_mut().snapshots.retain(|_| places.next().is_some_and(is_kept));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_durable_one_and_the_one_before_a_change_outlast_the_count() {
        let mut actor = ActorRecord::default();
        let mut after = |template: &str, is_durable| {
            actor.template_uid = template.into();
            let uuid = format!("after {}", actor.status_mut().last_assigned_generation);
            let mut snapshot = Snapshot { uuid, actor_template_uid: template.into(), ..Default::default() };
            if is_durable {
                snapshot.set_durable();
            }
            add(&mut actor, snapshot);
            actor.snapshots().iter().map(|it| it.generation).collect::<Vec<_>>()
        };
        assert_eq!(after("a", true), [1]);
        assert_eq!(after("a", false), [1, 2]);
        assert_eq!(after("a", false), [1, 3]);
        assert_eq!(after("a", true), [4]);
        assert_eq!(after("b", true), [4, 5]);
        assert_eq!(after("b", false), [4, 5, 6]);
        assert_eq!(after("c", true), [6, 7]);
    }
}
