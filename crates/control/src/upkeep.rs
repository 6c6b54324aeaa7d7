//! Work that no caller asks for: recovery at start, crashes, and a periodic look for anything missed.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use hibernal_api::ate::{ActorState, ObjectRef};
use hibernal_store::{Record, TemplateState};
use tonic::Code;

use crate::Control;
use crate::errors::{OnRecord, Result};
use crate::locks::Taker;

pub const PERIOD: Duration = Duration::from_secs(15);
pub const SETTLED_AT_ONCE: usize = 8;
const TRANSIENT: [ActorState; 4] =
    [ActorState::Resuming, ActorState::Suspending, ActorState::Reverting, ActorState::Deleting];

impl Control {
    pub(crate) fn start_upkeep(self: &Arc<Self>, lease: Option<Duration>) {
        if let Some(node) = self.fleet.own().cloned() {
            let control = self.clone();
            self.until_stopping_do(async move {
                loop {
                    let (actor, event) = node.next_event().await;
                    control.operations.spawn(control.clone().hear(String::new(), actor, event));
                }
            });
        }
        if let Some(lease) = lease {
            self.until_stopping_do(self.clone().watch_leases(lease));
        }
        self.until_stopping_do(self.clone().watch_due_times());
        self.until_stopping_do(self.clone().watch_providers());
        self.until_stopping_do(self.clone().keep_trimming_images());
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(self.clone().keep_collecting()));
        let control = self.clone();
        self.operations.spawn(async move {
            // A replica may be starting in the place of one that died.
            let mut pause = lease.map_or(PERIOD, |_| Duration::ZERO);
            while control.stopping.run_until_cancelled(tokio::time::sleep(pause)).await.is_some() {
                // A failure has been logged, and the next round tries again.
                let _ = control.forget_expired_tokens().await;
                let _ = control.remove_idle_image_templates(None).await;
                let _ = control.tend_others().await;
                let _ = control.catch_up().await;
                pause = lease.map_or(PERIOD, |lease| lease.min(PERIOD));
            }
        });
    }

    /// For work that may be dropped at any point.
    pub(crate) fn until_stopping_do(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.operations.spawn(self.stopping.clone().run_until_cancelled_owned(work));
    }

    /// Settles the actors that are between states, and restarts builds, uploads and collection.
    pub(crate) async fn catch_up(self: &Arc<Self>) -> Result<()> {
        let mut names = Vec::new();
        for state in TRANSIENT {
            names.extend(self.store.actors_in(state).await.or_internal()?.iter().map(Record::reference));
        }
        self.settle_all(names).await;
        self.until_stopping_do(self.clone().finish_detaching());
        for template in self.store.templates_in(TemplateState::Building).await.or_internal()? {
            self.start_build(&template.metadata().uid);
        }
        self.collector.hurry();
        self.restart_uploads().await
    }

    /// It passes over those that are in use.
    pub(crate) async fn settle_all(self: &Arc<Self>, names: Vec<ObjectRef>) {
        stream::iter(names).for_each_concurrent(SETTLED_AT_ONCE, |name| self.settle_named(name)).await;
    }

    async fn settle_named(self: &Arc<Self>, name: ObjectRef) {
        let settle = async {
            let (_lock, actor) = self.lock(&name, Taker::Sweep).await?;
            self.settle(actor).await
        };
        match settle.await {
            Err(error) if !matches!(error.code(), Code::Aborted | Code::NotFound) => {
                tracing::warn!("cannot settle actor {}/{}: {}", name.atespace, name.name, error.message());
            }
            _ => {}
        }
    }
}
