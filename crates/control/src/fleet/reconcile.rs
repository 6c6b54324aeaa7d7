//! Comparing what a node has with what the records say that it has.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use hibernal_api::ate::Worker;
use hibernal_api::node::{ActorId, Stop};
use hibernal_store::{ActorRecord, Record, TemplateState};

use super::{BUILT_IN, Standing};
use crate::Control;
use crate::errors::{OnRecord, Result};
use crate::locks::Taker;
use crate::upkeep::{PERIOD, SETTLED_AT_ONCE};

/// The rest get their sandboxes after their first wake.
const WARMED_AT_START: usize = 8;
/// Longer than any capture may take to be put on record.
const UNSENT_GRACE: Duration = Duration::from_mins(30);

impl Control {
    /// With no capture under way, as at the start.
    pub(crate) async fn adopt_own(self: &Arc<Self>) -> Result<()> {
        self.clear_outbox(BUILT_IN, Duration::ZERO).await?;
        self.reconcile(BUILT_IN).await?;
        self.warm_newest(BUILT_IN).await
    }

    pub(super) async fn welcome(self: Arc<Self>, worker: String) {
        let welcome = async {
            self.reconcile(&worker).await?;
            self.restart_uploads().await?;
            self.warm_newest(&worker).await
        };
        if let Err(error) = welcome.await {
            tracing::warn!("cannot take stock of worker {worker}: {}", error.message());
            self.fleet.tended.lock().remove(&worker);
        }
    }

    /// The replica that a node renews with looks after it.
    pub(super) fn tend_when_due(self: &Arc<Self>, worker: &str) {
        let mut tended = self.fleet.tended.lock();
        if tended.get(worker).is_some_and(|then| then.elapsed() < PERIOD) || self.stopping.is_cancelled() {
            return;
        }
        tended.insert(worker.into(), Instant::now());
        let (control, worker) = (self.clone(), worker.to_owned());
        self.operations.spawn(async move {
            if control
                .reconcile(&worker)
                .await
                .and(control.clear_outbox(&worker, UNSENT_GRACE).await)
                .is_err()
            {
                control.fleet.tended.lock().remove(&worker);
            }
        });
    }

    /// For the workers that renew with nobody.
    pub(crate) async fn tend_others(self: &Arc<Self>) -> Result<()> {
        if self.fleet.own().is_some() {
            return self.reconcile(BUILT_IN).await;
        }
        for worker in self.store.all::<Worker>().await.or_internal()? {
            let name = &worker.metadata().name;
            if worker.metadata().delete_time.is_some() {
                // The next round tries again.
                let _ = self.finish_deleting(&worker).await;
            } else if self.fleet.seen(name).is_some_and(|member| member.standing == Standing::Lost) {
                self.settle_all_on(name).await;
            }
        }
        Ok(())
    }

    /// Of a worker that is lost or deleted: those that need not wait for it.
    pub(super) async fn settle_all_on(self: &Arc<Self>, worker: &str) {
        let is_deleted = matches!(self.member(worker).await, Ok(None));
        let actors = self.store.actors_on(worker).await.unwrap_or_default();
        let freed = actors.iter().filter(|actor| is_deleted || actor.fails_over);
        self.settle_all(freed.map(Record::reference).collect()).await;
    }

    async fn reconcile(self: &Arc<Self>, worker: &str) -> Result<()> {
        let instances = self.node_at(worker, 0).await?.instances().await?;
        let recorded = self.store.actors_on(worker).await.or_internal()?;
        let mut unsettled: HashMap<_, _> =
            recorded.iter().map(|it| (it.metadata().uid.clone(), it.reference())).collect();
        let mut strays = Vec::new();
        for instance in instances {
            if !unsettled.contains_key(&instance.actor.uid) {
                strays.push(instance.actor);
            } else if instance.crash.is_none() && !instance.is_waiting {
                unsettled.remove(&instance.actor.uid);
            }
        }
        // What fails is met again in the next round.
        self.settle_all(unsettled.into_values().collect()).await;
        let stop = |stray| async move { _ = self.stop_if_stray(worker, stray).await };
        stream::iter(strays).for_each_concurrent(SETTLED_AT_ONCE, stop).await;
        Ok(())
    }

    async fn stop_if_stray(&self, worker: &str, id: ActorId) -> Result<()> {
        // It waits, since an actor that has failed over may always be in use elsewhere.
        let _lock = self.locks.take(&id.key, Taker::Housekeeping).await?;
        let (fence, how) = match self.find::<ActorRecord>(&id.key.to_ref()).await? {
            Some(actor) if actor.metadata().uid != id.uid => (i64::MAX, Stop::Delete),
            Some(actor) if actor.worker().is_some_and(|it| it == worker) => return Ok(()),
            Some(actor) => (actor.metadata().version, Stop::Discard),
            None => (i64::MAX, Stop::Delete),
        };
        self.node_at(worker, fence).await?.stop(&id, how).await
    }

    async fn clear_outbox(&self, worker: &str, grace: Duration) -> Result<()> {
        let actors = self.store.actors_uploading().await.or_internal()?;
        let builds = self.store.templates_in(TemplateState::Building).await.or_internal()?;
        // A build that was cut short by a restart begins again.
        let candidates = builds.iter().flat_map(|build| &build.candidate).filter(|_| !grace.is_zero());
        let pending: Vec<_> = actors.iter().flat_map(ActorRecord::snapshots).chain(candidates).collect();
        let mut unsent = Vec::new();
        for snapshot in pending {
            if snapshot.worker == worker || self.fleet.own().is_some() {
                let objects = self.store.objects_of(&snapshot.uuid).await.or_internal()?;
                if objects.is_empty() {
                    // It has just given way to one that is not in the list, and may share its objects.
                    return Ok(());
                }
                unsent.extend(objects);
            }
        }
        // A backup may need a PENDING snapshot that has since given way to another.
        if self.is_being_backed_up() {
            return Ok(());
        }
        if let Err(error) = self.node_at(worker, 0).await?.keep_unsent(&unsent, grace).await {
            tracing::warn!("cannot clear the outbox of worker {worker}: {}", error.message());
        }
        Ok(())
    }

    async fn warm_newest(self: &Arc<Self>, worker: &str) -> Result<()> {
        let mut ready = self.store.templates_in(TemplateState::Ready).await.or_internal()?;
        ready.sort_by_key(|template| template.metadata().create_time.map(|time| time.seconds));
        let suited = ready.iter().rev().filter_map(|template| {
            Some((self.fleet.suited_to(template).find(|member| member.name() == worker)?, template))
        });
        suited.take(WARMED_AT_START).for_each(|(member, template)| self.warm_on(&member, template));
        Ok(())
    }
}
