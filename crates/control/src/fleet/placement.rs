//! Choosing workers. This only ranks them: a node has the last word on its room and on what memory it can run.

use std::sync::Arc;

use hibernal_api::ate::{Selector, VersionedSandboxCompat, WorkerSandboxClass, WorkerState};
use hibernal_api::node::{NeverFits, Node};
use hibernal_store::{ActorRecord, Record, TemplateRecord};
use tonic::Status;

use super::{Fleet, Member, Standing, home};
use crate::Control;
use crate::errors::Result;

/// Each is worth this much of a worker's capacity. An actor stays where its snapshot is until memory is short.
const HAS_SNAPSHOT: f64 = 1e3;
const IS_SAME_KIND: f64 = 1e2;
const HAS_SPARE: f64 = 0.1;
const HAS_IMAGE: f64 = 0.05;
const IS_SHORT_OF_MEMORY: f64 = -1e4;
/// The emptiest come first, so more would only be slower to say that all are full.
const MOST_REFUSALS: usize = 8;

/// A CPU's features and a microVM's monitor. Workers of one kind can run the same memory.
type Kind<Text> = [Text; 2];

/// The workers that one wake may try.
pub struct Candidates {
    /// The best is last.
    untried: Vec<Arc<Member>>,
    /// Of all that match the selectors, in whatever state, less those that cannot run its memory.
    kinds: Vec<Kind<String>>,
    pub last_resort: Option<Arc<Member>>,
    refusals: usize,
    refusal: Status,
}

impl Candidates {
    /// Also says whether another kind of worker is left that might run the actor's memory.
    pub fn take(&mut self) -> Result<(Arc<Member>, bool)> {
        let member = self.untried.pop().filter(|_| self.refusals < MOST_REFUSALS);
        let member = member.or_else(|| self.last_resort.take());
        Ok((member.ok_or_else(|| self.refusal.clone())?, self.kinds.len() > 1))
    }

    pub fn refused(&mut self, refusal: Status) {
        // It may fit elsewhere later, unless every worker says that it never will.
        if self.refusals == 0 || NeverFits::is_on(&self.refusal) {
            self.refusal = refusal;
        }
        self.refusals += 1;
    }

    /// For a worker that was never tried.
    pub fn passed_over(&mut self, why: Status) {
        if self.refusals == 0 {
            self.refusal = why;
        }
    }

    pub fn unfit(&mut self, member: &Member, why: &str) {
        self.kinds.retain(|kind| *kind != member.kind());
        self.untried.retain(|other| other.kind() != member.kind());
        if self.refusals == 0 {
            self.refusal = Status::resource_exhausted(format!(
                "no worker that could keep its memory is taking actors; on {}, {why}",
                member.name()
            ));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.untried.is_empty()
    }
}

impl Member {
    pub fn count_in(&self, actor: &ActorRecord) {
        let mut sent = self.sent.lock();
        *sent = (sent.0.saturating_add(1), sent.1.saturating_add(actor.memory_limit));
    }

    fn takes_actors(&self) -> bool {
        self.standing == Standing::Live && self.state() == WorkerState::Active
    }

    fn class(&self) -> Option<&WorkerSandboxClass> {
        self.worker.status.as_ref()?.sandbox_classes.first()
    }

    fn kind(&self) -> Kind<&str> {
        kind_of(self.class().and_then(|class| class.default_runtime.as_ref()?.version.as_ref()))
    }

    /// 1 is full, and a worker that overcommits goes past that.
    fn fullness(&self) -> f64 {
        let capacity = self.worker.status.as_ref().and_then(|status| status.capacity).unwrap_or_default();
        let (actors, bytes) = *self.sent.lock();
        let share = |used: f64, most: f64| used / most.max(1.0);
        share(f64::from(self.load.actors) + f64::from(actors), capacity.actors.into())
            .max(share(self.load.memory_bytes as f64 + bytes as f64, capacity.memory_bytes as f64))
    }

    fn score(&self, actor: Option<&ActorRecord>, template: &TemplateRecord) -> f64 {
        let own = actor.and_then(ActorRecord::snapshot).filter(|it| !template.is_golden(it));
        let saved_on = own.and_then(|it| it.sandbox_runtime.as_ref()?.version.as_ref());
        let has_image = |image: &str| self.load.images.iter().any(|it| it == image);
        let merits = [
            (HAS_SNAPSHOT, own.map(|it| it.worker.as_str()).or(actor.map(home)) == Some(self.name())),
            (IS_SAME_KIND, own.is_some() && kind_of(saved_on) == self.kind()),
            (HAS_SPARE, own.is_none() && self.load.spares.contains(&template.metadata().uid)),
            (HAS_IMAGE, template.template.image_references().all(has_image)),
            (IS_SHORT_OF_MEMORY, self.load.is_short_of_memory),
        ];
        merits.iter().filter(|(_, has_it)| *has_it).map(|(worth, _)| worth).sum::<f64>() - self.fullness()
    }
}

impl Fleet {
    pub fn candidates(&self, actor: Option<&ActorRecord>, template: &TemplateRecord) -> Candidates {
        let own = actor.and_then(|actor| actor.actor.worker_selector.as_ref());
        let selectors: Vec<&Selector> = own.into_iter().chain(&template.template.worker_selector).collect();
        let members = self.members.read();
        let is_selected = |member: &&Arc<Member>| {
            let labels = &member.worker.labels;
            (self.own().is_some() && labels.is_empty()) || selectors.iter().all(|it| it.matches(labels))
        };
        let mut selected: Vec<_> = members.values().filter(is_selected).collect();
        // An older manifest's class is a hint, which holds wherever there is such a worker.
        if let Some(hints) = &template.template.pre_v1 {
            let is_hinted = |member: &&Arc<Member>| {
                member.class().is_some_and(|it| it.sandbox_class == hints.sandbox_class)
            };
            if selected.iter().any(is_hinted) {
                selected.retain(is_hinted);
            }
        }
        let mut kinds: Vec<_> = selected.iter().map(|member| member.kind()).collect();
        kinds.sort_unstable();
        kinds.dedup();
        let open = selected.iter().filter(|member| member.takes_actors());
        let mut scored: Vec<_> =
            open.map(|member| (member.score(actor, template), Arc::clone(member))).collect();
        scored.sort_by(|a, b| a.0.total_cmp(&b.0));
        let refusal = match selected[..] {
            [] if members.is_empty() => Status::resource_exhausted("no worker has joined"),
            [] => {
                let wanted = selectors.iter().flat_map(|selector| &selector.match_labels);
                let wanted: Vec<_> = wanted.map(|(key, value)| format!("{key}={value}")).collect();
                let refusal =
                    Status::resource_exhausted(format!("no worker has the label {}", wanted.join(" and ")));
                // A cluster may yet get such a worker.
                NeverFits::mark(refusal, self.own().is_some())
            }
            [only] if only.standing == Standing::Live => {
                Status::resource_exhausted(format!("the only worker is {}", only.state().as_str_name()))
            }
            _ => Status::resource_exhausted("each worker that it may use is draining, unavailable or silent"),
        };
        Candidates {
            untried: scored.into_iter().map(|(_, member)| member).collect(),
            kinds: kinds.into_iter().map(|kind| kind.map(String::from)).collect(),
            last_resort: None,
            refusals: 0,
            refusal,
        }
    }

    /// Those that could be given the template's actors, best first.
    pub fn suited_to(&self, template: &TemplateRecord) -> impl Iterator<Item = Arc<Member>> + use<> {
        self.candidates(None, template).untried.into_iter().rev()
    }

    pub fn is_short_of_memory(&self) -> bool {
        let live = self.live();
        match self.own() {
            Some(node) => node.load().is_short_of_memory,
            None => !live.is_empty() && live.iter().all(|member| member.load.is_short_of_memory),
        }
    }

    pub async fn answers(&self, member: &Member) -> bool {
        self.ask(member.name(), 0, |node| async move { node.glance(Vec::new()).await }).await.is_some()
    }
}

impl Control {
    pub(crate) async fn place(&self, actor: &ActorRecord, template: &TemplateRecord) -> Result<Candidates> {
        let candidates = self.fleet.candidates(Some(actor), template);
        if candidates.is_empty() && self.fleet.own().is_none() {
            // One may have just come.
            return self.survey().await.map(|()| self.fleet.candidates(Some(actor), template));
        }
        Ok(candidates)
    }

    /// For work on images or storage, which any node can do. Those `preferred` are tried first.
    pub(crate) async fn any_member(&self, preferred: Vec<Arc<Member>>) -> Result<Arc<Member>> {
        if self.fleet.live().is_empty() {
            self.survey().await?;
        }
        let mut others = self.fleet.live();
        others.sort_by_cached_key(|member| (!member.takes_actors(), uuid::Uuid::new_v4()));
        for member in preferred.into_iter().chain(others).take(MOST_REFUSALS) {
            if self.fleet.answers(&member).await {
                return Ok(member);
            }
        }
        Err(Status::unavailable("no worker answers"))
    }

    pub(crate) async fn any_node(&self) -> Result<Arc<dyn Node>> {
        Ok(self.fleet.node(&*self.any_member(Vec::new()).await?, 0))
    }
}

fn kind_of(runtime: Option<&VersionedSandboxCompat>) -> Kind<&str> {
    ["cpu_hash", "monitor"].map(|key| {
        let mut attributes = runtime.into_iter().flat_map(|runtime| &runtime.attributes);
        attributes.find(|it| it.key == key).map_or("", |it| &it.value)
    })
}

#[cfg(test)]
mod tests {
    use hibernal_api::ate::{Container, Worker, WorkerResources, WorkerStatus};
    use hibernal_api::node::Load;

    use super::*;

    #[test]
    fn a_spare_and_then_the_image_outweigh_a_few_more_actors_but_not_many() {
        let mut template = TemplateRecord::default();
        template.metadata_mut().uid = "template".into();
        template.template.containers.push(Container { image: "image".into(), ..Default::default() });
        let score = |actors, spare: &str, image: &str| {
            let capacity = Some(WorkerResources { actors: 100, ..Default::default() });
            let status = Some(WorkerStatus { capacity, ..Default::default() });
            let member = Member {
                worker: Worker { metadata: Some(Default::default()), status, ..Default::default() },
                standing: Standing::Live,
                registration: Default::default(),
                load: Load {
                    actors,
                    spares: vec![spare.into()],
                    images: vec![image.into()],
                    ..Default::default()
                },
                sent: Default::default(),
            };
            member.score(None, &template)
        };
        let best_first = [
            score(4, "template", "image"),
            score(2, "other", "image"),
            score(0, "other", "other"),
            score(20, "template", "image"),
        ];
        assert!(best_first.is_sorted_by(|a, b| a > b), "{best_first:?}");
    }
}
