//! Work that no caller asks for: recovery at start, crashes, and a periodic look for anything missed.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use hibernal_api::ate::{ActorState, ObjectRef};
use hibernal_api::node::Stop;
use hibernal_store::{ActorRecord, Record, TemplateState};
use tonic::Code;

use crate::Control;
use crate::errors::{OnRecord, Result};
use crate::locks::Taker;

const PERIOD: Duration = Duration::from_secs(15);
const SETTLED_AT_ONCE: usize = 8;
/// The rest get their sandboxes after their first wake.
const WARMED_AT_START: usize = 8;
const TRANSIENT: [ActorState; 4] =
    [ActorState::Resuming, ActorState::Suspending, ActorState::Reverting, ActorState::Deleting];

impl Control {
    pub(crate) async fn recover(self: &Arc<Self>) -> Result<()> {
        let mut unsent = Vec::new();
        for actor in self.store.actors_uploading().await.or_internal()? {
            for snapshot in actor.snapshots() {
                unsent.extend(self.store.objects_of(&snapshot.uuid).await.or_internal()?);
            }
        }
        self.node.keep_unsent(&unsent);

        let mut names = Vec::new();
        for instance in self.node.instances() {
            let name = instance.actor.key.to_ref();
            match self.find::<ActorRecord>(&name).await? {
                Some(actor) if actor.metadata().uid == instance.actor.uid => names.push(name),
                _ => self.node.stop(&instance.actor, Stop::Delete).await,
            }
        }
        let running = self.store.actors_in(ActorState::Running).await.or_internal()?;
        names.extend(running.iter().map(Record::reference));
        self.catch_up(names).await?;

        let mut ready = self.store.templates_in(TemplateState::Ready).await.or_internal()?;
        ready.sort_by_key(|template| template.metadata().create_time.map(|time| time.seconds));
        ready.iter().rev().take(WARMED_AT_START).for_each(|template| self.warm_in_background(template));
        Ok(())
    }

    pub(crate) fn start_upkeep(self: &Arc<Self>) {
        let control = self.clone();
        self.operations.spawn(async move {
            while let Some((actor, event)) =
                control.stopping.run_until_cancelled(control.node.next_event()).await
            {
                control.operations.spawn(control.clone().hear(actor, event));
            }
        });
        self.operations.spawn(self.clone().apply_policies());
        self.operations
            .spawn(self.stopping.clone().run_until_cancelled_owned(self.clone().watch_providers()));
        self.operations
            .spawn(self.stopping.clone().run_until_cancelled_owned(self.clone().keep_trimming_images()));
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(self.clone().keep_collecting()));
        let control = self.clone();
        self.operations.spawn(async move {
            while control.stopping.run_until_cancelled(tokio::time::sleep(PERIOD)).await.is_some() {
                let crashed =
                    control.node.instances().into_iter().filter(|instance| instance.crash.is_some());
                // A failure has been logged, and the next round tries again.
                let _ = control.forget_expired_tokens().await;
                let _ = control.remove_idle_image_templates(None).await;
                let _ = control.catch_up(crashed.map(|instance| instance.actor.key.to_ref()).collect()).await;
            }
        });
    }

    /// Settles these actors and all that are between states, and restarts builds, uploads and collection.
    async fn catch_up(self: &Arc<Self>, mut names: Vec<ObjectRef>) -> Result<()> {
        for state in TRANSIENT {
            names.extend(self.store.actors_in(state).await.or_internal()?.iter().map(Record::reference));
        }
        stream::iter(names).for_each_concurrent(SETTLED_AT_ONCE, |name| self.settle_named(name)).await;
        for template in self.store.templates_in(TemplateState::Building).await.or_internal()? {
            self.start_build(&template.metadata().uid);
        }
        for actor in self.store.actors_uploading().await.or_internal()? {
            self.upload_in_background(&actor);
        }
        self.collector.hurry();
        Ok(())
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
