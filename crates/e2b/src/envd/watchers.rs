//! Watches whose changes are kept until a client asks for them, as the synchronous Python SDK does.
//!
//! They are only in memory, and end with the server.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::hibernal::{FileChange, FileChanges};
use parking_lot::Mutex;
use prost::Message;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};
use uuid::Uuid;

use super::Call;
use super::filesystem::{About, change};
use crate::sandbox::Id;
use hibernal_api::client::Result;

const MOST_WATCHERS: usize = 1024;
const MOST_PER_SANDBOX: usize = 32;
const MAX_WAITING_BYTES: usize = 1 << 20;
/// Since it was last polled.
const LIFETIME: Duration = Duration::from_secs(600);

type Key = (Id, String);

#[derive(Default)]
pub struct Watchers(Mutex<HashMap<Key, Watcher>>);

struct Watcher {
    waiting: Vec<FileChange>,
    waiting_bytes: usize,
    /// Why no more will come.
    failure: Option<Status>,
    expiry: Instant,
    _task: AbortOnDropHandle<()>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Named {
    watcher_id: String,
}

impl Call<'_> {
    pub async fn create_watcher(&self, about: About) -> Result<Value> {
        let (changes, id) = (self.changes(about).await?, Uuid::new_v4().to_string());
        let mut watchers = self.e2b.watchers.0.lock();
        let is_full = |watchers: &HashMap<Key, Watcher>| {
            let own = watchers.keys().filter(|(sandbox, _)| *sandbox == self.sandbox.id);
            watchers.len() >= MOST_WATCHERS || own.count() >= MOST_PER_SANDBOX
        };
        if is_full(&watchers) {
            // Those that have ended make room, once they have nothing left to tell.
            watchers.retain(|_, watcher| watcher.failure.is_none() || !watcher.waiting.is_empty());
        }
        if is_full(&watchers) {
            return Err(Status::resource_exhausted(format!(
                "a sandbox may have {MOST_PER_SANDBOX} watchers, and the server {MOST_WATCHERS}; stop some"
            )));
        }
        let key = (self.sandbox.id, id.clone());
        let _task = AbortOnDropHandle::new(spawn_local(self.e2b.watchers.clone().keep(key.clone(), changes)));
        let expiry = Instant::now() + LIFETIME;
        watchers.insert(key, Watcher { waiting: Vec::new(), waiting_bytes: 0, failure: None, expiry, _task });
        Ok(json!({"watcherId": id}))
    }

    pub async fn poll_watcher(&self, named: Named) -> Result<Value> {
        let changes = self.e2b.watchers.take(&(self.sandbox.id, named.watcher_id))?;
        Ok(json!({"events": changes.iter().map(change).collect::<Vec<_>>()}))
    }

    pub async fn remove_watcher(&self, named: Named) -> Result<Value> {
        let removed = self.e2b.watchers.0.lock().remove(&(self.sandbox.id, named.watcher_id));
        removed.map(|_| json!({})).ok_or_else(unknown)
    }
}

impl Watchers {
    fn take(&self, key: &Key) -> Result<Vec<FileChange>> {
        let mut watchers = self.0.lock();
        let watcher = watchers.get_mut(key).ok_or_else(unknown)?;
        (watcher.expiry, watcher.waiting_bytes) = (Instant::now() + LIFETIME, 0);
        match &watcher.failure {
            Some(failure) if watcher.waiting.is_empty() => Err(failure.clone()),
            _ => Ok(std::mem::take(&mut watcher.waiting)),
        }
    }

    /// Gathers changes until the watch fails, and removes the watcher once it has expired.
    async fn keep(self: Arc<Self>, key: Key, changes: Streaming<FileChanges>) {
        let mut changes = Some(changes);
        let expiry = || self.0.lock().get(&key).map(|it| it.expiry).filter(|expiry| *expiry > Instant::now());
        while let Some(expiry) = expiry() {
            let Some(stream) = &mut changes else {
                sleep_until(expiry).await;
                continue;
            };
            if let Ok(next) = timeout_at(expiry, stream.message()).await
                && let Some(watcher) = self.0.lock().get_mut(&key)
                && let Err(failure) = watcher.add(next)
            {
                (watcher.failure, changes) = (Some(failure), None);
            }
        }
        self.0.lock().remove(&key);
    }
}

impl Watcher {
    fn add(&mut self, next: Result<Option<FileChanges>>) -> Result<()> {
        let next = next?.ok_or_else(|| Status::aborted("the watch has ended"))?;
        self.waiting_bytes += next.encoded_len() + size_of_val(&next.changes[..]);
        if self.waiting_bytes > MAX_WAITING_BYTES {
            return Err(Status::out_of_range(
                "too many changes came between two polls, so the watch has ended",
            ));
        }
        self.waiting.extend(next.changes);
        Ok(())
    }
}

fn unknown() -> Status {
    Status::not_found("there is no such watcher; it may have expired")
}
