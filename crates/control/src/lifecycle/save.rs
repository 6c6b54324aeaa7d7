//! Capturing a running actor and putting the snapshot on record.

use std::sync::Arc;
use std::time::SystemTime;

use hibernal_api::ate::{self, ActorState, DurabilityMode, ObjectRef, SnapshotFidelity, SnapshotOwner};
use hibernal_api::node::{CaptureRequest, Captured, Secret, SnapshotRef};
use hibernal_store::{ActorRecord, Error, NewSnapshot, Record, TemplateRecord};

use super::id;
use crate::errors::{OnRecord, Result, wrong_state};
use crate::locks::Taker;
use crate::quotas::Demand;
use crate::{Control, fleet, history, templates};

/// A snapshot that is whole on the node, and not yet on record.
pub struct Capture {
    pub snapshot: ate::Snapshot,
    pub reference: SnapshotRef,
    captured: Captured,
}

impl Control {
    pub(crate) async fn checkpoint(
        self: &Arc<Self>,
        name: &ObjectRef,
        mode: DurabilityMode,
    ) -> Result<ActorRecord> {
        let (_lock, actor) = self.lock_settled(name, Taker::Call).await?;
        let actor = self.save_running(&actor).await?;
        if mode == DurabilityMode::Synchronous { self.upload_newest(actor).await } else { Ok(actor) }
    }

    pub(crate) async fn save_running(self: &Arc<Self>, actor: &ActorRecord) -> Result<ActorRecord> {
        if actor.state() != ActorState::Running {
            return Err(wrong_state(actor, "its newest snapshot already has all of it"));
        }
        self.reserve(&actor.metadata().atespace, Demand::Storage).await?;
        self.save(actor, false, SnapshotFidelity::Unspecified, |_, _| ()).await
    }

    /// Adds a snapshot, makes `change` in the same write, and starts the upload. `change` is given the
    /// exit code of its job, if that has completed.
    #[tracing::instrument(skip_all, fields(hibernal.atespace = actor.metadata().atespace, hibernal.actor = actor.metadata().name))]
    pub(crate) async fn save(
        self: &Arc<Self>,
        actor: &ActorRecord,
        is_last: bool,
        most: SnapshotFidelity,
        change: impl FnOnce(&mut ActorRecord, Option<i32>),
    ) -> Result<ActorRecord> {
        let capture = self.capture(actor, &*self.template_of(actor).await?, is_last, most).await?;
        let saved = self.record_capture(actor, &capture, |actor| {
            let locality = actor.status_mut().assigned_node.clone();
            history::add(actor, ate::Snapshot { locality, ..capture.snapshot.clone() });
            actor.current_since = None;
            change(actor, capture.captured.exit_code);
        });
        let saved = saved.await?;
        self.after_write(actor, &saved);
        self.upload_in_background(&saved);
        Ok(saved)
    }

    pub(crate) async fn capture(
        &self,
        actor: &ActorRecord,
        template: &TemplateRecord,
        is_last: bool,
        most: SnapshotFidelity,
    ) -> Result<Capture> {
        let (id, uuid) = (id(actor)?, uuid::Uuid::new_v4().to_string());
        let (owner, folder) = match actor.is_golden {
            true => (SnapshotOwner::Tag, "tags".to_owned()),
            false => (SnapshotOwner::Actor, format!("actors/{}/snapshots", id.uid)),
        };
        let uri = format!("{}/atespaces/{}/{folder}/{uuid}", self.location(template), id.key.atespace);
        let reference = SnapshotRef { uri: uri.clone(), key: Secret::random() };
        let fidelity = capped(templates::fidelity(template), most);
        let hash_key = self.keys.ring.read().await.hash_key();
        let request = CaptureRequest {
            actor: id,
            snapshot: reference.clone(),
            fidelity,
            golden: self.unlock_golden(template).await?,
            previous: self.unlock_any(actor.snapshot()).await?,
            hash_key,
            is_last,
        };
        let captured = self.host(actor).await?.capture(request).await?;
        let assignment = actor.actor.status.as_ref().and_then(|status| status.worker_assignment.as_ref());
        let snapshot = ate::Snapshot {
            uuid,
            worker: fleet::home(actor).into(),
            owner: owner.into(),
            fidelity: fidelity.into(),
            actor_template_uid: actor.template_uid.clone(),
            durable_snapshot: Some(ate::SnapshotStorage {
                state: ate::SnapshotStorageState::Pending.into(),
                object: Some(ate::ObjectSnapshot { snapshot_uri: uri }),
            }),
            sandbox_runtime: assignment.and_then(|assignment| assignment.sandbox_runtime.clone()),
            create_time: Some(SystemTime::now().into()),
            new_bytes: captured.new_objects.iter().map(|(_, bytes)| bytes.cast_signed()).sum(),
            ..Default::default()
        };
        Ok(Capture { snapshot, reference, captured })
    }

    /// `change` must make the record hold the snapshot.
    pub(crate) async fn record_capture<R: Record>(
        &self,
        holder: &R,
        Capture { snapshot, reference, captured }: &Capture,
        change: impl FnOnce(&mut R),
    ) -> Result<R> {
        let ring = self.keys.ring.read().await;
        let added = NewSnapshot {
            record: ring.wrap(&snapshot.uuid, &holder.metadata().atespace, &reference.key),
            template_uid: (snapshot.owner() == SnapshotOwner::Actor)
                .then(|| snapshot.actor_template_uid.clone()),
            runtimes: captured.runtimes.clone(),
            objects: captured.objects.clone(),
            new_objects: captured.new_objects.clone(),
        };
        let recorded = self.store.update(holder, Some(&added), change).await;
        // A write that got no answer may yet land.
        let has_failed = recorded.as_ref().is_err_and(|error| !matches!(error, Error::Unavailable(..)));
        if has_failed && matches!(self.store.snapshot(&snapshot.uuid).await, Ok(None)) {
            let own: Vec<_> = captured.new_objects.iter().map(|(uri, _)| uri.clone()).collect();
            // What stays goes when the outbox is next cleared.
            self.fleet.ask(&snapshot.worker, 0, |node| async move { node.forget(&own).await }).await;
        }
        recorded.on::<R>(&holder.reference())
    }
}

/// An unspecified `most` is no bound.
pub fn capped(fidelity: SnapshotFidelity, most: SnapshotFidelity) -> SnapshotFidelity {
    if most == SnapshotFidelity::Unspecified { fidelity } else { fidelity.min(most) }
}
