//! Removing what nothing refers to any more. A failure here fails no operation, and is tried again.

use hibernal_store::Record;
use tokio::sync::{Mutex, Notify};

use crate::Control;
use crate::errors::{OnRecord, Result};

#[derive(Default)]
pub struct Collector {
    wanted: Notify,
    running: Mutex<()>,
}

impl Collector {
    pub fn hurry(&self) {
        self.wanted.notify_one();
    }

    pub async fn wanted(&self) {
        self.wanted.notified().await;
    }
}

impl Control {
    pub(crate) async fn collect(&self) {
        let _running = self.collector.running.lock().await;
        if let Err(error) = self.sweep().await {
            tracing::warn!("cannot collect garbage: {}", error.message());
        }
    }

    async fn sweep(&self) -> Result<()> {
        for template in self.store.unused_templates().await.or_internal()? {
            // This fails if an actor that was being created has just come to need it.
            if self.store.delete(&template).await.is_ok() {
                self.node.cool(&template.metadata().uid).await;
            }
        }
        for uri in self.store.garbage().await.or_internal()? {
            match self.node.remove_stored(&uri).await {
                Ok(()) => self.store.forget_garbage(&uri).await.or_internal()?,
                Err(error) => tracing::warn!("cannot remove {uri}: {}", error.message()),
            }
        }
        Ok(())
    }
}
