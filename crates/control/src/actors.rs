//! Creating and updating actors. Their states are `lifecycle`'s.

use hibernal_api::ate::{Actor, ActorState, ActorTemplate, Container};
use hibernal_store::{ActorRecord, Record, TemplateRecord};
use tonic::Status;

use crate::errors::{Result, check_guards, immutable, wrong_state};
use crate::locks::Taker;
use crate::{Control, templates};

impl Control {
    pub(crate) async fn create_actor(&self, actor: Actor) -> Result<Actor> {
        let template: TemplateRecord =
            self.referenced(&actor.actor_template.clone().unwrap_or_default()).await?;
        let golden_tag = template.golden.as_ref().map(|_| templates::golden_name(&template));
        if let Some(tag) = actor.source_tag.as_ref().filter(|tag| golden_tag.as_ref() != Some(tag)) {
            let (atespace, name) = (&tag.atespace, &tag.name);
            return Err(Status::failed_precondition(format!("the template has no tag {atespace}/{name}")));
        }
        let mut record = new_actor(actor, &template);
        seed(&mut record, &template);
        Ok(self.create(record).await?.actor)
    }

    pub(crate) async fn update_actor(&self, given: Actor) -> Result<Actor> {
        let given = ActorRecord { actor: given, ..Default::default() };
        let (_lock, actor) = self.lock_settled(&given.reference(), Taker::Call).await?;
        check_guards(&actor, &given.metadata().uid, given.metadata().version)?;
        let Actor { actor_template, worker_selector, source_tag, .. } = given.actor;
        immutable("actor.source_tag", &actor.actor.source_tag, &source_tag)?;

        // The same name means the same template, even if that was deleted and its name taken.
        let template: Option<TemplateRecord> = match &actor_template {
            Some(named) if actor_template != actor.actor.actor_template => {
                Some(self.referenced(named).await?)
            }
            _ => None,
        };
        if let Some(template) = &template {
            self.check_template_change(&actor, template).await?;
        }
        let updated = self.update(&actor, |actor| {
            actor.actor.worker_selector = worker_selector;
            actor.actor.actor_template = actor_template;
            if let Some(template) = &template {
                actor.template_uid.clone_from(&template.metadata().uid);
                if actor.own_snapshot().is_none() {
                    actor.status_mut().snapshots.clear();
                    seed(actor, template);
                }
            }
        });
        let updated = updated.await?;
        self.collector.hurry();
        Ok(updated.actor)
    }

    async fn check_template_change(&self, actor: &ActorRecord, new: &TemplateRecord) -> Result<()> {
        if actor.state() != ActorState::Suspended {
            return Err(wrong_state(actor, "suspend it before changing its template"));
        }
        let old = self.template(&actor.template_uid).await?;
        let difference = if !same_storage(&old.template, &new.template) {
            "volumes or mounts"
        } else if actor.own_snapshot().is_some() && self.location(&old) != self.location(new) {
            "storage location"
        } else {
            return Ok(());
        };
        Err(Status::failed_precondition(format!("the new template must not change the {difference}")))
    }
}

pub fn new_actor(actor: Actor, template: &TemplateRecord) -> ActorRecord {
    let mut record =
        ActorRecord { actor, template_uid: template.metadata().uid.clone(), ..Default::default() };
    record.status_mut().set_state(ActorState::Suspended);
    record
}

/// Gives an actor that has no snapshot its template's golden one, if there is one.
pub fn seed(actor: &mut ActorRecord, template: &TemplateRecord) {
    let status = actor.status_mut();
    if let (Some(mut golden), true) = (template.golden.clone(), status.snapshots.is_empty()) {
        status.last_assigned_generation += 1;
        golden.generation = status.last_assigned_generation;
        status.snapshots.push(golden);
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
