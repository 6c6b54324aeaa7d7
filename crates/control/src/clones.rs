//! Tags and forks. Neither copies anything: each holds its source's snapshot, once that is in storage.

use std::sync::Arc;

use hibernal_api::admit::check_own_data;
use hibernal_api::ate::{
    Actor, ActorState, DeleteOptions, EgressPolicy, ObjectRef, ResourceMetadata, Snapshot, SnapshotFidelity,
    Tag, TagScope, TagStatus,
};
use hibernal_api::hibernal;
use hibernal_store::{ActorRecord, Error, Record, TemplateRecord};
use tonic::{Code, Status};

use crate::errors::{OnRecord, Result, check_guards, immutable, title, wrong_state};
use crate::locks::Taker;
use crate::quotas::Demand;
use crate::{Control, actors, history, templates};

const NAMES_LOGGED: usize = 8;

impl Control {
    /// With `live`, a running source is checkpointed at no more than that fidelity.
    pub(crate) async fn create_tag(
        self: &Arc<Self>,
        tag: Tag,
        live: Option<SnapshotFidelity>,
    ) -> Result<Tag> {
        self.check_free::<Tag>(&tag.reference()).await?;
        let source = self.lock_settled(&tag.source_actor.clone().unwrap_or_default(), Taker::Call).await;
        let (_lock, actor) = source.map_err(|error| match error.code() {
            Code::NotFound => Status::failed_precondition(error.message()),
            _ => error,
        })?;
        let actor = match (actor.state(), live) {
            (ActorState::Suspended, _) => actor,
            (ActorState::Running, Some(most)) => {
                self.reserve(&actor.metadata().atespace, Demand::Storage).await?;
                self.save(&actor, false, most, |_, _| ()).await?
            }
            _ => return Err(wrong_state(&actor, "suspend it first, or fork it")),
        };
        let actor = self.upload_newest(actor).await?;
        let snapshot = actor.snapshot().ok_or_else(|| wrong_state(&actor, "it has no snapshot to tag"))?;
        self.create(Tag { status: Some(status(snapshot)), ..tag }).await
    }

    pub(crate) async fn create_golden_tag(
        &self,
        template: &TemplateRecord,
        golden: &Snapshot,
    ) -> Result<Tag> {
        let name = templates::golden_name(template);
        let (metadata, scope) = (Some(named(&name)), TagScope::Published.into());
        self.create(Tag { metadata, status: Some(status(golden)), scope, source_actor: Some(name) }).await
    }

    pub(crate) async fn remove_golden_tag(&self, template: &TemplateRecord) -> Result<()> {
        match self.find::<Tag>(&templates::golden_name(template)).await? {
            Some(tag) => self.delete(&tag).await,
            None => Ok(()),
        }
    }

    pub(crate) async fn update_tag(&self, given: Tag) -> Result<Tag> {
        let tag: Tag = self.addressed(&given.reference()).await?;
        check_guards(&tag, &given.metadata().uid, given.metadata().version)?;
        immutable("tag.source_actor", &tag.source_actor, &given.source_actor)?;
        self.update(&tag, |tag| tag.scope = given.scope).await
    }

    pub(crate) async fn delete_tag(&self, name: ObjectRef, guards: DeleteOptions) -> Result<Tag> {
        let tag: Tag = self.addressed(&name).await?;
        check_guards(&tag, &guards.uid, guards.version)?;
        self.delete(&tag).await?;
        self.collect_briefly().await;
        Ok(tag)
    }

    /// The snapshot that a new actor in `atespace` gets from a tag.
    pub(crate) async fn borrow(
        &self,
        name: &ObjectRef,
        atespace: &str,
        template: &TemplateRecord,
    ) -> Result<Snapshot> {
        let tag: Tag = self.referenced(name).await?;
        let is_shared = tag.scope() == TagScope::Published || name.atespace == atespace;
        let why = match tag.status.and_then(|status| status.snapshot) {
            _ if !is_shared => "is not published",
            Some(snapshot) if snapshot.actor_template_uid == template.metadata().uid => return Ok(snapshot),
            _ => "was made under another template",
        };
        Err(Status::failed_precondition(format!("{} {why}", title::<Tag>(name))))
    }

    pub(crate) async fn fork(
        self: &Arc<Self>,
        source: &ObjectRef,
        wanted: Vec<hibernal::Clone>,
    ) -> Result<Vec<ActorRecord>> {
        let (_lock, actor) = self.lock_settled(source, Taker::Call).await?;
        if !actor.volumes.is_empty() {
            let why = "an actor with external volumes cannot be forked: no snapshot holds their contents";
            return Err(Status::failed_precondition(why));
        }
        let names: Vec<_> = wanted
            .iter()
            .map(|it| ObjectRef { atespace: source.atespace.clone(), name: it.name.clone() })
            .collect();
        let likenesses: Vec<_> =
            names.iter().zip(wanted).map(|(name, it)| likeness(&actor.actor, name, it)).collect();
        likenesses.iter().try_for_each(check_own_data).map_err(Status::invalid_argument)?;
        for name in &names {
            self.check_free::<ActorRecord>(name).await?;
        }
        let demand = Demand::Actors(names.len() as i64);
        self.reserve(&source.atespace, demand).await?;
        let actor = match actor.state() {
            ActorState::Running => self.save(&actor, false, SnapshotFidelity::Unspecified, |_, _| ()).await?,
            ActorState::Suspended => actor,
            _ => return Err(wrong_state(&actor, "try again")),
        };
        let (template, actor) = (self.template(&actor.template_uid).await?, self.upload_newest(actor).await?);
        let clone = |like| {
            let mut clone = actors::new_actor(like, &template);
            actor
                .snapshot()
                .into_iter()
                .for_each(|snapshot| history::add(&mut clone, history::lent(snapshot)));
            clone
        };
        let mut clones: Vec<_> = likenesses.into_iter().map(clone).collect();
        let policy = self.find::<EgressPolicy>(source).await?;
        let copy = |name| Some(EgressPolicy { metadata: Some(named(name)), ..policy.clone()? });
        let mut policies: Vec<_> = names.iter().filter_map(copy).collect();
        let _room = self.reserve(&source.atespace, demand).await?;
        match self.store.create_together(&mut clones, &mut policies).await {
            Err(Error::Exists) => Err(Status::already_exists("one of the names has just been taken")),
            created => created.or_internal(),
        }?;
        let shown = names.iter().take(NAMES_LOGGED).map(|it| it.name.as_str());
        let shown = Vec::from_iter(shown.chain((names.len() > NAMES_LOGGED).then_some("and more")));
        self.tell(&actor, &format!("forked into {}", shown.join(", "))).await;
        Ok(clones)
    }

    /// Before work that a taken name would waste.
    async fn check_free<R: Record>(&self, name: &ObjectRef) -> Result<()> {
        self.find::<R>(name).await?.map_or(Ok(()), |_| Err(Error::Exists)).on::<R>(name)
    }
}

pub fn named(name: &ObjectRef) -> ResourceMetadata {
    ResourceMetadata { atespace: name.atespace.clone(), name: name.name.clone(), ..Default::default() }
}

fn likeness(source: &Actor, name: &ObjectRef, own: hibernal::Clone) -> Actor {
    let mut like = Actor {
        metadata: Some(named(name)),
        source_tag: None,
        status: None,
        public_ports: Vec::new(),
        alarms: own.alarms,
        ..source.clone()
    };
    like.labels.extend(own.labels);
    like.parameters.extend(own.parameters);
    like.annotations.extend(own.annotations);
    like
}

fn status(snapshot: &Snapshot) -> TagStatus {
    TagStatus {
        actor_template_uid: snapshot.actor_template_uid.clone(),
        snapshot: Some(history::lent(snapshot)),
    }
}
