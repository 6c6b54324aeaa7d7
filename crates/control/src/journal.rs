//! Following the changes to actors, and the events that they post.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::{Stream, StreamExt, TryStreamExt, stream};
use hibernal_api::ate::{Actor, ObjectRef, Selector};
use hibernal_api::hibernal::{ActorChange, ChangeKind, Event, StreamEventsRequest, WatchActorsRequest};
use hibernal_api::weak_map::WeakMap;
use hibernal_store::{ActorRecord, Changes, Record};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Status;
use tonic::codegen::BoxStream;

use crate::Control;
use crate::errors::{self, OnRecord, Result};
use crate::replicas::News;

const SYNC_PERIOD: Duration = Duration::from_secs(30);
/// After a write that was of no interest, so that many watches cost little under many writes.
const PAUSE: Duration = Duration::from_millis(10);

/// By uid, for the actors whose events somebody follows. Each is told of a new event, and of the deletion.
#[derive(Default)]
pub struct Audiences {
    each: WeakMap<String, watch::Sender<()>>,
    all: watch::Sender<()>,
}

impl Audiences {
    pub fn tell(&self, uid: &str) {
        self.of(uid).send_replace(());
    }

    pub fn tell_all(&self) {
        self.all.send_replace(());
    }

    fn of(&self, uid: &str) -> Arc<watch::Sender<()>> {
        self.each.get_or(uid.into(), Default::default)
    }
}

impl Control {
    pub(crate) async fn post_event(&self, uid: &str, event: Event) -> Option<i64> {
        let added = self.store.add_event(uid, &Event { time: Some(SystemTime::now().into()), ..event }).await;
        added.ok().inspect(|_| self.spread(News::Events(uid.into())))
    }

    pub(crate) async fn stream_events(
        self: Arc<Self>,
        request: StreamEventsRequest,
    ) -> Result<BoxStream<Event>> {
        let actor: ActorRecord = self.addressed(&request.actor.unwrap_or_default()).await?;
        let (uid, follow, control) = (actor.metadata().uid.clone(), request.follow, self.clone());
        let audience = self.audiences.of(&uid);
        let pages = stream::try_unfold(request.after_id, move |after| {
            let (control, uid, mut told) = (control.clone(), uid.clone(), audience.subscribe());
            let mut all_told = control.audiences.all.subscribe();
            async move {
                loop {
                    let events = control.store.events(&uid, after).await.or_internal()?;
                    if let Some(last) = events.last().map(|last| last.id) {
                        return Ok(Some((events, last)));
                    }
                    if !follow || control.store.actor(&uid).await.or_internal()?.is_none() {
                        return Ok(None);
                    }
                    tokio::select! {
                        _ = told.changed() => {}
                        _ = all_told.changed() => {}
                        // A replica may have died before it told this one.
                        () = sleep(SYNC_PERIOD) => {}
                    }
                }
            }
        });
        Ok(self.until_stopping(flatten(pages)))
    }

    pub(crate) async fn watch_actors(
        self: Arc<Self>,
        request: WatchActorsRequest,
    ) -> Result<BoxStream<ActorChange>> {
        let (request, control) = (Arc::new(request), self.clone());
        let (present, after) = match request.after_revision {
            0 => {
                // First, so that a change during the listing comes twice and is never missed.
                let revision = self.store.revision().await.or_internal()?;
                let present =
                    |actor| ActorChange { revision: 0, kind: ChangeKind::Present.into(), actor: Some(actor) };
                let present = self.clone().present(&request).map_ok(present);
                (present.chain(stream::iter([Ok(synced(revision))])).boxed(), revision)
            }
            after => (stream::empty().boxed(), after),
        };
        let pages = stream::try_unfold(after, move |after| {
            let (control, request) = (control.clone(), request.clone());
            async move { control.next_changes(&request, after).await.map(Some) }
        });
        Ok(self.until_stopping(present.chain(flatten(pages))))
    }

    fn present(self: Arc<Self>, request: &WatchActorsRequest) -> BoxStream<Actor> {
        let WatchActorsRequest { atespace, name, selector, .. } = request.clone();
        let selector = selector.unwrap_or_default();
        if name.is_empty() {
            return self.selected(atespace, selector).map_ok(|record| record.actor).boxed();
        }
        let one = async move {
            let found = self.find::<ActorRecord>(&ObjectRef { atespace, name }).await?;
            Ok(Vec::from_iter(found.map(|it| it.actor).filter(|it| selector.matches(&it.labels))))
        };
        flatten(stream::once(one)).boxed()
    }

    /// At least one, and the revision to go on from.
    async fn next_changes(
        &self,
        request: &WatchActorsRequest,
        mut after: i64,
    ) -> Result<(Vec<ActorChange>, i64)> {
        let (mut writes, sync_time) = (self.store.writes(), Instant::now() + SYNC_PERIOD);
        let is_selected = |change: &ActorChange| {
            let wanted = |(selector, actor): (&Selector, &Actor)| selector.matches(&actor.labels);
            request.selector.as_ref().zip(change.actor.as_ref()).is_none_or(wanted)
        };
        loop {
            let found = self.store.changes(after, &request.atespace, &request.name).await.or_internal()?;
            let Changes { mut changes, revision, has_more } = found.ok_or_else(|| {
                Status::out_of_range(format!(
                    "the changes after revision {after} are not kept; watch again from 0"
                ))
            })?;
            changes.retain(is_selected);
            if changes.is_empty() && Instant::now() >= sync_time {
                changes.push(synced(revision));
            }
            if !changes.is_empty() {
                return Ok((changes, revision));
            }
            if !has_more {
                if revision != after {
                    sleep(PAUSE).await;
                }
                let _ = timeout_at(sync_time, writes.changed()).await;
            }
            after = revision;
        }
    }

    /// So that a client can tell a stream that was cut short from one that is over.
    pub(crate) fn until_stopping<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> BoxStream<T> {
        let stopping = self.stopping.clone();
        let last = async move { stopping.is_cancelled().then(|| Err(errors::stopping())) };
        let last = stream::once(last).filter_map(std::future::ready);
        items.take_until(self.stopping.clone().cancelled_owned()).chain(last).boxed()
    }
}

pub fn flatten<T>(pages: impl Stream<Item = Result<Vec<T>>>) -> impl Stream<Item = Result<T>> {
    pages.map_ok(|page| stream::iter(page).map(Ok)).try_flatten()
}

fn synced(revision: i64) -> ActorChange {
    ActorChange { revision, kind: ChangeKind::Synced.into(), actor: None }
}
