//! Getting actors' PENDING snapshots into storage: at once, and again until it works.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use hibernal_api::ate::{ObjectRef, Snapshot};
use hibernal_store::{ActorRecord, Record};
use parking_lot::Mutex;

use crate::errors::{OnRecord, Result};
use crate::locks::Taker;
use crate::{Control, history};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// What is left after this is safe in the outbox until the next start.
const AT_SHUTDOWN: Duration = Duration::from_secs(20);
const AT_ONCE: usize = 8;

/// By the uid of each actor that has a task at work.
#[derive(Default)]
pub struct Uploads(Mutex<HashMap<String, Progress>>);

#[derive(Default)]
struct Progress {
    has_news: bool,
    error: String,
}

impl Uploads {
    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    pub fn error(&self, uid: &str) -> String {
        self.0.lock().get(uid).map(|progress| progress.error.clone()).unwrap_or_default()
    }
}

impl Control {
    pub(crate) fn upload_in_background(self: &Arc<Self>, actor: &ActorRecord) {
        if actor.snapshots().iter().all(|snapshot| snapshot.is_durable()) {
            return;
        }
        let uid = actor.metadata().uid.clone();
        match self.uploads.0.lock().entry(uid.clone()) {
            Entry::Occupied(mut working) => return working.get_mut().has_news = true,
            Entry::Vacant(idle) => drop(idle.insert(Progress::default())),
        }
        self.operations.spawn(self.clone().keep_uploading(actor.reference(), uid));
    }

    /// With the actor's lock held. Returns once its newest snapshot is in storage.
    pub(crate) async fn upload_newest(&self, actor: ActorRecord) -> Result<ActorRecord> {
        let Some(newest) = actor.snapshot().filter(|newest| !newest.is_durable()) else { return Ok(actor) };
        self.upload(newest).await?;
        self.record_upload(&actor, &newest.uuid).await
    }

    pub(crate) async fn restart_uploads(self: &Arc<Self>) -> Result<()> {
        let actors = self.store.actors_uploading().await.or_internal()?;
        actors.iter().for_each(|actor| self.upload_in_background(actor));
        Ok(())
    }

    pub(crate) async fn upload(&self, snapshot: &Snapshot) -> Result<()> {
        self.node_at(&snapshot.worker, 0).await?.upload(&self.unlock(snapshot).await?).await
    }

    pub(crate) async fn upload_all(&self) {
        let all = async {
            let actors = self.store.actors_uploading().await.or_internal()?;
            let uploads = stream::iter(actors).map(Ok).try_for_each_concurrent(AT_ONCE, async |actor| {
                self.upload_pending(&actor.reference(), &actor.metadata().uid).await
            });
            uploads.await
        };
        if !matches!(tokio::time::timeout(AT_SHUTDOWN, all).await, Ok(Ok(()))) {
            tracing::warn!("some snapshots are not in storage yet; the next start will upload them");
        }
    }

    fn keep_uploading(self: Arc<Self>, name: ObjectRef, uid: String) -> BoxFuture<'static, ()> {
        let work = async move {
            let mut pause = FIRST_PAUSE;
            while let Some(outcome) =
                self.stopping.run_until_cancelled(self.upload_pending(&name, &uid)).await
            {
                {
                    let mut uploads = self.uploads.0.lock();
                    let progress = uploads.entry(uid.clone()).or_default();
                    match outcome {
                        Ok(()) if std::mem::take(progress).has_news => continue,
                        Ok(()) => return drop(uploads.remove(&uid)),
                        Err(error) if progress.error.is_empty() => {
                            tracing::warn!(
                                "an upload for {}/{} is delayed: {}",
                                name.atespace,
                                name.name,
                                error.message()
                            );
                            progress.error = error.message().into();
                        }
                        Err(error) => progress.error = error.message().into(),
                    }
                }
                self.stopping.run_until_cancelled(tokio::time::sleep(pause)).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        };
        work.boxed()
    }

    /// Newest first, and without the lock while the bytes move, so that the actor can wake meanwhile.
    async fn upload_pending(&self, name: &ObjectRef, uid: &str) -> Result<()> {
        let find =
            async || Result::Ok(self.find::<ActorRecord>(name).await?.filter(|it| it.metadata().uid == uid));
        while let Some(actor) = find().await?
            && let Some(pending) = actor.snapshots().iter().rfind(|snapshot| !snapshot.is_durable())
        {
            let uploaded = self.upload(pending).await;
            let _lock = self.locks.take(&crate::lifecycle::key(name)?, Taker::Housekeeping).await?;
            let is_pending = |actor: &ActorRecord| {
                actor.snapshots().iter().any(|it| it.uuid == pending.uuid && !it.is_durable())
            };
            if let Some(actor) = find().await?.filter(is_pending) {
                let is_old = actor.snapshot().is_some_and(|newest| newest.uuid != pending.uuid);
                if uploaded.is_err() && is_old && self.stranded(&actor, false).await?.contains(&pending.uuid)
                {
                    self.revise(&actor, |it| it.status_mut().snapshots.retain(|it| it.uuid != pending.uuid))
                        .await?;
                    continue;
                }
                uploaded?;
                self.record_upload(&actor, &pending.uuid).await?;
            }
        }
        Ok(())
    }

    async fn record_upload(&self, actor: &ActorRecord, uuid: &str) -> Result<ActorRecord> {
        let recorded = self.update(actor, |actor| {
            actor.current_since = actor.current_since.or(Some(actor.metadata().version));
            actor
                .status_mut()
                .snapshots
                .iter_mut()
                .filter(|it| it.uuid == uuid)
                .for_each(|it| it.set_durable());
            history::prune(actor);
        });
        recorded.await.inspect(|_| self.collector.hurry())
    }
}
