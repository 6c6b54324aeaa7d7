//! Removing what nothing refers to any more. A failure here fails no operation, and is tried again.

use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use hibernal_api::node::Node;
use hibernal_store::{GARBAGE_BATCH, Record, TemplateRecord};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tonic::Code;

use crate::Control;
use crate::errors::{OnRecord, Result};

/// How long a delete waits for its data to be gone. Storage may be slow, or out of reach.
const PATIENCE: Duration = Duration::from_secs(2);
const IMAGE_PERIOD: Duration = Duration::from_mins(5);
const AT_ONCE: usize = 8;

#[derive(Default)]
pub struct Collector {
    /// Counts of requests: those made, and those that a finished sweep began after.
    asked: watch::Sender<u64>,
    served: watch::Sender<u64>,
    pub images_changed: Notify,
}

impl Collector {
    pub fn hurry(&self) {
        self.asked.send_modify(|count| *count += 1);
    }
}

impl Control {
    pub(crate) async fn collect_briefly(&self) {
        self.collector.hurry();
        let (ticket, mut served) = (*self.collector.asked.borrow(), self.collector.served.subscribe());
        let _ = tokio::time::timeout(PATIENCE, served.wait_for(|served| *served >= ticket)).await;
    }

    /// Runs until it is dropped, which may be at any point.
    pub(crate) async fn keep_collecting(self: Arc<Self>) {
        let mut asked = self.collector.asked.subscribe();
        loop {
            let ticket = *asked.borrow_and_update();
            if let Err(error) = self.sweep().await {
                tracing::warn!("cannot collect garbage: {}", error.message());
            }
            self.collector.served.send_replace(ticket);
            let _ = asked.changed().await;
        }
    }

    pub(crate) async fn keep_trimming_images(self: Arc<Self>) {
        loop {
            if let Ok(templates) = self.store.all::<TemplateRecord>().await {
                let in_use = templates.iter().flat_map(|record| record.template.image_references());
                let in_use = &in_use.map(String::from).collect::<Vec<_>>();
                let trimmed =
                    self.fleet.each(|node| async move { node.trim_images(in_use.clone()).await }).await;
                for error in trimmed.into_iter().filter_map(Result::err) {
                    tracing::warn!("cannot trim an image cache: {}", error.message());
                }
            }
            let _ = tokio::time::timeout(IMAGE_PERIOD, self.collector.images_changed.notified()).await;
        }
    }

    pub(crate) fn is_being_backed_up(&self) -> bool {
        let file = self.config.backup_lock.as_ref().and_then(|path| File::open(path).ok());
        file.is_some_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    async fn sweep(self: &Arc<Self>) -> Result<()> {
        for template in self.store.unused_templates().await.or_internal()? {
            // This fails if an actor that was being created has just come to need it.
            if self.store.delete(&template).await.is_ok() {
                let (control, uid) = (self.clone(), template.metadata().uid.clone());
                let _ = self.operations.spawn(async move { control.cool(&uid).await }).await;
                self.collector.images_changed.notify_one();
            }
        }
        let _turn = self.locks.turn("garbage".into()).await?;
        loop {
            let garbage = &self.store.garbage().await.or_internal()?;
            // Asked after the reading, so that a backup that begins later needs none of these.
            if garbage.is_empty() || self.is_being_backed_up() {
                return Ok(());
            }
            // First, so that no upload puts one back, and no node's disk fills while storage is away.
            self.fleet.each(|node| async move { node.forget(garbage).await }).await;
            let (node, out_of_reach) = (self.any_node().await?, Mutex::new(HashSet::new()));
            let removals = stream::iter(garbage.clone()).map(|uri| remove(&*node, uri, &out_of_reach));
            let removed: Vec<_> = removals.buffer_unordered(AT_ONCE).filter_map(ready).collect().await;
            self.store.forget_all_garbage(&removed).await.or_internal()?;
            if removed.is_empty() || garbage.len() < GARBAGE_BATCH {
                return Ok(());
            }
        }
    }
}

/// Returns the URI if it is gone.
async fn remove(node: &dyn Node, uri: String, out_of_reach: &Mutex<HashSet<String>>) -> Option<String> {
    let location = uri.rsplit_once("/atespaces/").unwrap_or_default().0;
    if out_of_reach.lock().contains(location) {
        return None;
    }
    let Err(error) = node.remove_stored(&uri).await else { return Some(uri) };
    if error.code() != Code::Unavailable || out_of_reach.lock().insert(location.to_owned()) {
        tracing::warn!("cannot remove {uri}: {}", error.message());
    }
    None
}
