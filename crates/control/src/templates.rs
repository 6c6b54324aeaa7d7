//! Templates. A deleted one is hidden at once, and collected when its last actor has let go of it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hibernal_api::ate::{ActorTemplate, DeleteOptions, ObjectRef, SnapshotFidelity};
use hibernal_api::cached::{BRIEFLY, Cached, Epoch};
use hibernal_api::location::Location;
use hibernal_api::node::{SnapshotRef, Template};
use hibernal_store::{ActorRecord, Record, TemplateRecord, TemplateState};
use tonic::Status;

use crate::Control;
use crate::errors::{OnRecord, Result, check_guards};
use crate::fleet::Member;
use crate::quotas::Demand;
use crate::replicas::News;

/// The others get their sandboxes after their first wake.
const WORKERS_WARMED: usize = 8;
const MOST_REMEMBERED: usize = 1024;

/// A golden snapshot never changes, so wakes and suspends need not read it, or its template, each time.
pub struct Goldens {
    epoch: Epoch,
    /// Both by the template's uid.
    templates: Cached<String, Arc<TemplateRecord>>,
    unlocked: Cached<String, SnapshotRef>,
}

impl Default for Goldens {
    fn default() -> Self {
        let (templates, unlocked) = (Cached::new(MOST_REMEMBERED), Cached::new(MOST_REMEMBERED));
        Self { epoch: Epoch::default(), templates, unlocked }
    }
}

impl Control {
    pub(crate) async fn create_template(self: Arc<Self>, template: ActorTemplate) -> Result<ActorTemplate> {
        let mut record = TemplateRecord { template, ..Default::default() };
        record.golden_status_mut();
        self.check_location(&record)?;
        self.reserve(&record.metadata().atespace, Demand::Storage).await?;
        let record = self.create(record).await?;
        match record.state() {
            TemplateState::Building => self.start_build(&record.metadata().uid),
            _ => self.warm_in_background(&record),
        }
        Ok(self.show_template(record))
    }

    pub(crate) async fn delete_template(
        &self,
        name: ObjectRef,
        guards: DeleteOptions,
    ) -> Result<ActorTemplate> {
        let found: TemplateRecord = self.addressed(&name).await?;
        check_guards(&found, &guards.uid, guards.version)?;
        let uid = &found.metadata().uid;
        let unbuilt = self.stop_build(&found).await?;
        let template = self.store.template(uid).await.or_internal()?.unwrap_or_else(|| found.clone());
        self.remove_golden_tag(&template).await?;
        let hide = |it: &mut TemplateRecord| it.metadata_mut().delete_time = Some(SystemTime::now().into());
        let deleted = self.update(&template, hide).await?;
        drop(unbuilt);
        self.spread(News::BuildEnded(uid.clone()));
        self.cool(uid).await;
        self.collect_briefly().await;
        Ok(deleted.template)
    }

    /// With the progress of its build, which is not stored.
    pub(crate) fn show_template(&self, mut record: TemplateRecord) -> ActorTemplate {
        if record.state() == TemplateState::Building {
            let uid = &record.metadata().uid;
            let own = self.builds.lock().get(uid).map(|build| build.progress());
            let progress = own.or_else(|| self.replicas.progress.lock().get(uid).cloned());
            record.golden_status_mut().progress = progress;
        }
        record.template
    }

    pub(crate) async fn template(&self, uid: &str) -> Result<TemplateRecord> {
        let found = self.store.template(uid).await.or_internal()?;
        found.ok_or_else(|| Status::failed_precondition(format!("the template with uid {uid} was deleted")))
    }

    /// It may not show that it has been deleted.
    pub(crate) async fn template_of(&self, actor: &ActorRecord) -> Result<Arc<TemplateRecord>> {
        let fetch = async || {
            let template = self.template(&actor.template_uid).await?;
            let lifetime = if template.golden.is_some() { BRIEFLY } else { Duration::ZERO };
            Result::Ok((Arc::new(template), self.goldens.epoch.validity(lifetime)))
        };
        Ok(self.goldens.templates.get_or(&actor.template_uid, fetch).await?.0)
    }

    pub(crate) async fn unlock_golden(&self, template: &TemplateRecord) -> Result<Option<SnapshotRef>> {
        let Some(golden) = &template.golden else { return Ok(None) };
        let fetch = async || Result::Ok((self.unlock(golden).await?, self.goldens.epoch.validity(BRIEFLY)));
        Ok(Some(self.goldens.unlocked.get_or(&template.metadata().uid, fetch).await?.0))
    }

    pub(crate) fn warm_in_background(self: &Arc<Self>, template: &TemplateRecord) {
        self.fleet
            .suited_to(template)
            .take(WORKERS_WARMED)
            .for_each(|member| self.warm_on(&member, template));
    }

    pub(crate) fn warm_on(self: &Arc<Self>, member: &Member, template: &TemplateRecord) {
        let (control, node, record) = (self.clone(), self.fleet.node(member, 0), template.clone());
        self.operations.spawn(async move {
            // A failure will be met again by the first wake, which has somebody to tell.
            let Ok(template) = control.for_node(&record).await else { return };
            control.stopping.run_until_cancelled(node.warm(&template)).await;
            if control.template(&template.uid).await.is_err() {
                let _ = node.cool(&template.uid).await;
            }
        });
    }

    /// A node that misses it gives those sandboxes up when others want their memory.
    pub(crate) async fn cool(&self, uid: &str) {
        self.fleet.each(|node| async move { node.cool(uid).await }).await;
    }

    pub(crate) async fn for_node(&self, record: &TemplateRecord) -> Result<Template> {
        let golden = self.unlock_golden(record).await?;
        Ok(Template { uid: record.metadata().uid.clone(), definition: record.template.clone(), golden })
    }

    fn check_location(&self, template: &TemplateRecord) -> Result<()> {
        let allowed = self.config.allowed_storage.iter().chain([&self.config.storage]);
        let wanted = self.location(template).parse();
        if wanted.is_ok_and(|wanted| {
            allowed.flat_map(|url| url.parse::<Location>()).any(|it| it.contains(&wanted))
        }) {
            return Ok(());
        }
        Err(Status::invalid_argument(
            "actor_template.snapshot_config.storage_location: is outside the locations that the server allows; \
             remove it, or start the server with --allow-storage",
        ))
    }

    /// The URL under which the template's snapshots go.
    pub(crate) fn location<'a>(&'a self, template: &'a TemplateRecord) -> &'a str {
        let own = template.template.snapshot_config.as_ref().map(|config| config.storage_location.as_str());
        own.filter(|own| !own.is_empty()).unwrap_or(&self.config.storage).trim_end_matches('/')
    }
}

pub fn fidelity(template: &TemplateRecord) -> SnapshotFidelity {
    template.template.snapshot_config.as_ref().map_or(SnapshotFidelity::Memory, |it| it.preferred_fidelity())
}

/// The name of its golden actor, and then of its golden tag.
pub fn golden_name(template: &TemplateRecord) -> ObjectRef {
    ObjectRef { atespace: template.metadata().atespace.clone(), name: template.metadata().uid.clone() }
}
