//! Reading back all that the records need, while they go on changing. Nothing is locked or mended.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::ate::{ObjectRef, Snapshot, SnapshotOwner, Tag};
use hibernal_api::hibernal::{CheckStorageResponse, Damage};
use hibernal_api::node::{Stored, Verdicts};
use hibernal_store::{ActorRecord, KeyPoolRecord, Record, Sealing, SecretRecord, TemplateRecord};
use parking_lot::Mutex;
use tonic::Code;
use tonic::codegen::BoxStream;

use crate::Control;
use crate::errors::{OnRecord, Result};

/// Each holds a pack in a node's memory.
const AT_ONCE: usize = 4;

struct Check {
    control: Arc<Control>,
    /// So that what many share is read once.
    verdicts: Mutex<Verdicts>,
}

impl Control {
    pub(crate) async fn check_storage(self: Arc<Self>) -> Result<BoxStream<CheckStorageResponse>> {
        self.keys.check_file(&self.store).await?;
        let check = Arc::new(Check { control: self.clone(), verdicts: Mutex::default() });
        let secrets = check.sealed::<SecretRecord>().await?.into_iter();
        let sealed = stream::iter(secrets.chain(check.sealed::<KeyPoolRecord>().await?)).map(Ok);
        // Templates come first, since their snapshots are the most shared.
        let templates = check.each::<TemplateRecord>(|template| Some(&template.metadata().uid));
        let tags = check.each::<Tag>(|tag| Some(&tag.status.as_ref()?.actor_template_uid));
        let actors = check.each::<ActorRecord>(|actor| Some(&actor.template_uid));
        Ok(self.until_stopping(sealed.chain(templates).chain(tags).chain(actors)))
    }
}

impl Check {
    async fn sealed<R: Sealing>(&self) -> Result<Vec<CheckStorageResponse>> {
        let ring = self.control.keys.ring.read().await;
        let open = |record: &R| {
            let failure = ring.open(record).err();
            outcome(record, failure.map(|it| (0, it.message().to_owned())))
        };
        Ok(self.control.store.all::<R>().await.or_internal()?.iter().map(open).collect())
    }

    fn each<R: Record + 'static>(
        self: &Arc<Self>,
        template_uid: fn(&R) -> Option<&String>,
    ) -> BoxStream<CheckStorageResponse> {
        let check = self.clone();
        let one = move |record: R| {
            let check = check.clone();
            async move { check.record(&record, template_uid(&record)).await }
        };
        self.control.clone().every::<R>(String::new()).map_ok(one).try_buffered(AT_ONCE).boxed()
    }

    async fn record<R: Record>(
        &self,
        record: &R,
        template_uid: Option<&String>,
    ) -> Result<CheckStorageResponse> {
        let (mut problems, mut held) = (BTreeSet::new(), record.held_snapshots());
        // What a build has not finished with is dropped if the build starts again.
        held.retain(|it| it.is_durable() || it.owner() == SnapshotOwner::Actor);
        let mut templates: BTreeSet<_> = held.iter().map(|it| &it.actor_template_uid).collect();
        templates.extend(template_uid);
        let mut golden = None;
        for uid in templates {
            let Some(template) = self.control.store.template(uid).await.or_internal()? else { continue };
            // Nothing will ever start from it.
            if R::TABLE == TemplateRecord::TABLE && template.golden_error().is_some() {
                continue;
            }
            for reference in template.template.image_references() {
                let problem = self.one(reference, Stored::Image).await?;
                problems.extend(problem.map(|problem| (0, problem)));
            }
            golden = template.golden.filter(|_| held.is_empty());
        }
        // An actor with no snapshot of its own will start from that one.
        held.extend(&golden);
        for snapshot in held {
            problems.extend(self.snapshot(snapshot).await?.into_iter().map(|it| (snapshot.generation, it)));
        }
        Ok(outcome(record, problems))
    }

    async fn snapshot(&self, snapshot: &Snapshot) -> Result<Vec<String>> {
        let store = &self.control.store;
        let objects = store.objects_of(&snapshot.uuid).await.or_internal()?;
        let mut wanted = objects.clone();
        wanted.retain(|uri| !self.verdicts.lock().contains_key(uri));
        let mut problems = Vec::new();
        if !wanted.is_empty() {
            match self.read(snapshot, wanted).await {
                Ok(verdicts) => self.verdicts.lock().extend(verdicts),
                Err(doubt) if doubt.code() == Code::Unavailable && snapshot.is_durable() => {
                    return Err(doubt);
                }
                Err(failure) if snapshot.is_durable() => problems.push(failure.message().into()),
                Err(failure) => problems.push(format!(
                    "it is not in storage yet, and cannot be read on worker {}: {}",
                    snapshot.worker,
                    failure.message()
                )),
            }
        }
        problems.extend(objects.iter().filter_map(|uri| self.problem(uri)));
        // A cluster's runtimes go to storage with the first snapshot that needs them.
        if snapshot.is_durable() || self.control.fleet.own().is_some() {
            for name in store.runtimes_of(&snapshot.uuid).await.or_internal()? {
                problems.extend(self.one(&name, Stored::Runtime).await?);
            }
        }
        // It may have been dropped, and its objects collected, since its holder was read.
        if !problems.is_empty() && store.snapshot(&snapshot.uuid).await.or_internal()?.is_none() {
            problems.clear();
        }
        Ok(problems)
    }

    async fn read(&self, snapshot: &Snapshot, wanted: Vec<String>) -> Result<Verdicts> {
        let node = match snapshot.is_durable() {
            true => self.control.any_node().await?,
            false => self.control.node_at(&snapshot.worker, 0).await?,
        };
        node.check(Stored::Snapshot(self.control.unlock(snapshot).await?, wanted)).await
    }

    /// What is wrong with an image or a runtime.
    async fn one(&self, name: &str, kind: fn(String) -> Stored) -> Result<Option<String>> {
        if !self.verdicts.lock().contains_key(name) {
            let verdicts = self.control.any_node().await?.check(kind(name.into())).await?;
            self.verdicts.lock().extend(verdicts);
        }
        Ok(self.problem(name))
    }

    fn problem(&self, name: &str) -> Option<String> {
        self.verdicts.lock().get(name).filter(|problem| !problem.is_empty()).cloned()
    }
}

/// Each problem comes with the generation that it spoils.
fn outcome<R: Record>(record: &R, problems: impl IntoIterator<Item = (i32, String)>) -> CheckStorageResponse {
    let ObjectRef { atespace, name } = record.reference();
    let damage = |(generation, problem)| Damage {
        kind: R::NOUN.into(),
        atespace: atespace.clone(),
        name: name.clone(),
        generation: if R::TABLE == ActorRecord::TABLE { generation } else { 0 },
        problem,
    };
    CheckStorageResponse { checked: 1, damage: problems.into_iter().map(damage).collect() }
}
