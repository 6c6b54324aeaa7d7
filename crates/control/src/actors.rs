//! Creating, showing and updating actors. Their states are `lifecycle`'s.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::join_all;
use hibernal_api::ate::{
    Actor, ActorState, ActorTemplate, Container, EgressPolicy, ListActorsRequest, ListActorsResponse,
    ObjectRef, Snapshot, Tier,
};
use hibernal_api::fidelity::Ceiling;
use hibernal_api::node::{Glance, Introduction};
use hibernal_store::{ActorRecord, Record, TemplateRecord};
use tonic::Status;

use crate::errors::{OnRecord, Result, check_guards, immutable, wrong_state};
use crate::locks::Taker;
use crate::paging::within;
use crate::quotas::Demand;
use crate::{Control, alarms, fleet, history, lifecycle};

impl Control {
    pub(crate) async fn create_actor(&self, actor: Actor) -> Result<ActorRecord> {
        let template: TemplateRecord =
            self.referenced(&actor.actor_template.clone().unwrap_or_default()).await?;
        self.add_actor(self.draft_actor(actor, &template).await?, None).await
    }

    /// With the snapshot that it starts from.
    pub(crate) async fn draft_actor(&self, actor: Actor, template: &TemplateRecord) -> Result<ActorRecord> {
        let mut record = new_actor(actor, template);
        self.record_volumes(&mut record, template).await?;
        if let Some(tag) = &record.actor.source_tag {
            let snapshot = self.borrow(tag, &record.metadata().atespace, template).await?;
            history::add(&mut record, snapshot);
        }
        seed(&mut record, template);
        Ok(record)
    }

    pub(crate) async fn add_actor(
        &self,
        record: ActorRecord,
        policy: Option<EgressPolicy>,
    ) -> Result<ActorRecord> {
        let _room = self.reserve(&record.metadata().atespace, Demand::Actors(1)).await?;
        self.create_with(record, policy).await.inspect(|_| self.access.actors_epoch.end())
    }

    pub(crate) async fn list_actors(&self, request: ListActorsRequest) -> Result<ListActorsResponse> {
        let ListActorsRequest { atespace, options, selector, uid } = request;
        let (mut records, next_page_token) = match uid.as_str() {
            "" => self.page(within(&atespace), options).await?,
            uid => (Vec::from_iter(self.store.actor(uid).await.or_internal()?), String::new()),
        };
        records.retain(|it| atespace.is_empty() || it.metadata().atespace == atespace);
        records.retain(|it| selector.as_ref().is_none_or(|selector| selector.matches(&it.actor.labels)));
        Ok(ListActorsResponse { actors: self.show_actors(records).await, next_page_token })
    }

    pub(crate) async fn show_actor(&self, record: ActorRecord) -> Actor {
        self.show_actors(vec![record]).await.remove(0)
    }

    /// With what only their nodes know, from those that answer.
    pub(crate) async fn show_actors(&self, mut records: Vec<ActorRecord>) -> Vec<Actor> {
        let mut by_worker: HashMap<String, Vec<&mut ActorRecord>> = HashMap::new();
        for record in &mut records {
            by_worker.entry(fleet::home(record).into()).or_default().push(record);
        }
        join_all(by_worker.into_iter().map(|(worker, records)| self.glance_at(worker, records))).await;
        records.into_iter().map(|record| record.actor).collect()
    }

    async fn glance_at(&self, worker: String, records: Vec<&mut ActorRecord>) {
        let of = |it: &ActorRecord| Ok((lifecycle::id(it)?, it.snapshot().map(|it| it.uri().to_owned())));
        let asked: Result<_> = records.iter().map(|record| of(record)).collect();
        let glances = self.fleet.ask(&worker, 0, |node| async move { node.glance(asked?).await }).await;
        let mut glances = glances.into_iter().flatten();
        for record in records {
            let is_stored = record.worker().is_none() && record.snapshot().is_some_and(Snapshot::is_durable);
            let tier = if is_stored { Tier::Remote } else { Tier::Unspecified };
            let glance = glances.next().unwrap_or(Glance { tier, holds: Vec::new() });
            let upload_error = self.uploads.error(&record.metadata().uid);
            let status = record.status_mut();
            status.set_tier(glance.tier);
            (status.holds, status.upload_error) = (glance.holds, upload_error);
        }
    }

    pub(crate) async fn update_actor(self: &Arc<Self>, given: Actor) -> Result<ActorRecord> {
        let given = ActorRecord::new(given);
        let (_lock, actor) = self.lock_settled(&given.reference(), Taker::Call).await?;
        check_guards(&actor, &given.metadata().uid, given.metadata().version)?;
        let mut given = given.actor;
        immutable("actor.source_tag", &actor.actor.source_tag, &given.source_tag)?;
        alarms::keep_times(&mut given.alarms, &actor.actor.alarms);

        // The same name means the same template, even if that was deleted and its name taken.
        let change = match &given.actor_template {
            Some(named) if given.actor_template != actor.actor.actor_template => {
                if actor.state() != ActorState::Suspended {
                    return Err(wrong_state(&actor, "suspend it before changing its template"));
                }
                Some(self.check_template_change(&actor, named).await?)
            }
            _ => None,
        };
        let updated = self.revise(&actor, |actor| {
            actor.actor =
                Actor { metadata: actor.actor.metadata.take(), status: actor.actor.status.take(), ..given };
            if let Some((old, new)) = &change {
                move_to(actor, old, new);
                seed(actor, new);
            }
            history::prune(actor);
        });
        let updated = updated.await?;
        self.access.note_change(&actor.actor, Some(&updated.actor));
        let [before, now] = [&actor, &updated].map(|it| introduction(it, it.wake_generation()));
        let is_news =
            (&before.labels, &before.parameters, before.policy) != (&now.labels, &now.parameters, now.policy);
        if is_news && updated.state() == ActorState::Running {
            self.host(&updated).await?.introduce(&lifecycle::id(&updated)?, &now).await?;
        }
        Ok(updated)
    }

    pub(crate) async fn preview_template_change(
        &self,
        name: &ObjectRef,
        template: &ObjectRef,
    ) -> Result<Ceiling> {
        let actor: ActorRecord = self.addressed(name).await?;
        let (old, new) = self.check_template_change(&actor, template).await?;
        match actor.snapshot() {
            _ if actor.state() == ActorState::Running => Ok(Ceiling::between(&old.template, &new.template)),
            Some(snapshot) if !old.is_golden(snapshot) => self.ceiling(snapshot, &new).await,
            _ => Ok(Ceiling::NONE),
        }
    }

    /// How much of a snapshot can be used under a template.
    pub(crate) async fn ceiling(&self, snapshot: &Snapshot, template: &TemplateRecord) -> Result<Ceiling> {
        if snapshot.actor_template_uid == template.metadata().uid {
            return Ok(Ceiling::NONE);
        }
        Ok(Ceiling::between(&self.template(&snapshot.actor_template_uid).await?.template, &template.template))
    }

    /// The old template and the new one.
    pub(crate) async fn check_template_change(
        &self,
        actor: &ActorRecord,
        new: &ObjectRef,
    ) -> Result<(TemplateRecord, TemplateRecord)> {
        let (old, new): (_, TemplateRecord) =
            (self.template(&actor.template_uid).await?, self.referenced(new).await?);
        let has_data = actor.snapshot().is_some_and(|snapshot| !old.is_golden(snapshot));
        let difference = if !same_storage(&old.template, &new.template) {
            "volumes or mounts"
        } else if has_data && self.location(&old) != self.location(&new) {
            "storage location"
        } else {
            return Ok((old, new));
        };
        Err(Status::failed_precondition(format!("the new template must not change the {difference}")))
    }
}

pub fn new_actor(actor: Actor, template: &TemplateRecord) -> ActorRecord {
    let mut record = ActorRecord::new(actor);
    move_to(&mut record, template, template);
    record.status_mut().set_state(ActorState::Suspended);
    record
}

pub fn introduction(actor: &ActorRecord, generation: i64) -> Introduction {
    Introduction {
        generation,
        labels: actor.actor.labels.clone(),
        parameters: actor.actor.parameters.clone(),
        policy: actor.policy(),
    }
}

pub fn move_to(actor: &mut ActorRecord, old: &TemplateRecord, new: &TemplateRecord) {
    actor.actor.actor_template = Some(new.reference());
    actor.template_uid.clone_from(&new.metadata().uid);
    actor.template_policy = new.template.policy;
    actor.memory_limit = new.template.resources.and_then(|it| it.limits).unwrap_or_default().memory_bytes;
    if old.metadata().uid != new.metadata().uid {
        // Unless its memory is kept, it has the new template's job to do.
        actor.status_mut().completion = None;
        actor.status_mut().snapshots.retain(|snapshot| !old.is_golden(snapshot));
    }
}

/// Gives an actor that has no snapshot its template's golden one, if there is one.
pub fn seed(actor: &mut ActorRecord, template: &TemplateRecord) {
    if let (Some(golden), None) = (&template.golden, actor.snapshot()) {
        history::add(actor, golden.clone());
    }
}

fn same_storage(old: &ActorTemplate, new: &ActorTemplate) -> bool {
    fn same<T: PartialEq>(these: &[T], those: &[T]) -> bool {
        these.len() == those.len() && these.iter().all(|it| those.contains(it))
    }
    let keeps_mounts = |before: &Container| {
        let mut namesakes = new.containers.iter().filter(|after| after.name == before.name);
        namesakes.all(|after| same(&before.volume_mounts, &after.volume_mounts))
    };
    same(&old.volumes, &new.volumes) && old.containers.iter().all(keeps_mounts)
}
