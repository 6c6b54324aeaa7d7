//! A copy of some objects, which a watch keeps current.

use std::sync::Arc;

use futures::StreamExt;
use kube::api::DynamicObject;
use kube::runtime::reflector::Store;
use kube::runtime::reflector::store::Writer;
use kube::runtime::{WatchStreamExt, watcher};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::objects::Objects;

pub struct Mirror {
    store: Store<DynamicObject>,
    _watching: AbortOnDropHandle<()>,
}

impl Mirror {
    /// Of those that the label selector matches. Each of `readers` is told of every change.
    pub fn start(objects: Objects, selector: &str, readers: Vec<Arc<Notify>>) -> Self {
        let kind = objects.resource.kind.clone();
        let mut writer = Writer::new(objects.resource);
        let store = writer.as_reader();
        let mut events = watcher(objects.api, watcher::Config::default().labels(selector))
            .modify(|object| object.metadata.managed_fields = None)
            .default_backoff()
            .boxed();
        let watching = tokio::spawn(async move {
            while let Some(event) = events.next().await {
                match event {
                    Ok(event) => writer.apply_watcher_event(&event),
                    Err(error) => tracing::warn!("cannot watch each {kind}: {error}"),
                }
                readers.iter().for_each(|reader| reader.notify_one());
            }
        });
        Self { store, _watching: AbortOnDropHandle::new(watching) }
    }

    /// `None` until it has been filled once: what is not there yet must not be taken for gone.
    pub fn all(&self) -> Option<Vec<Arc<DynamicObject>>> {
        futures::FutureExt::now_or_never(self.store.wait_until_ready()).map(|_| self.store.state())
    }
}
