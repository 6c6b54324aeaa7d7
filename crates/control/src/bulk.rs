//! Calls about many actors. Each actor's operation runs to its end; those not begun end with the call.

use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, stream};
use hibernal_api::ate::{Actor, ActorState, ObjectRef, Selector, SuspendOptions};
use hibernal_api::hibernal::{ActorResult, DeleteActorsRequest, MoveActorsRequest};
use hibernal_store::{ActorRecord, Record};
use tonic::Status;
use tonic::codegen::BoxStream;
use tracing::Instrument;

use crate::clones::named;
use crate::errors::Result;
use crate::locks::{Lock, Taker};
use crate::{Control, actors, history, saves_at_once};

/// How many one call keeps busy.
const MOST_WORKERS: usize = 64;

impl Control {
    /// In an atespace, or in all if that is empty.
    pub(crate) fn selected(
        self: Arc<Self>,
        atespace: String,
        selector: Selector,
    ) -> impl Stream<Item = Result<ActorRecord>> {
        self.every::<ActorRecord>(atespace)
            .try_filter(move |record| std::future::ready(selector.matches(&record.actor.labels)))
    }

    /// Runs the operations, a few at a time. Each comes with the name to report a failure under.
    pub(crate) fn results<F>(
        self: &Arc<Self>,
        operations: impl Stream<Item = Result<(ObjectRef, F)>> + Send + 'static,
    ) -> BoxStream<ActorResult>
    where
        F: Future<Output = Result<ActorRecord>> + Send + 'static,
    {
        let (control, call) = (self.clone(), tracing::Span::current());
        let results = operations.zip(stream::iter(0..)).map(move |(operation, index)| {
            let (control, call) = (control.clone(), call.clone());
            async move {
                let (name, operation) = operation?;
                let operation = control.operations.spawn(operation.instrument(call));
                let outcome = operation.await.map_err(|_| crate::errors::panicked());
                Ok(match outcome.flatten() {
                    Ok(record) => ActorResult {
                        index,
                        actor: Some(control.show_actor(record).await),
                        ..Default::default()
                    },
                    Err(failure) => ActorResult {
                        index,
                        actor: Some(Actor { metadata: Some(named(&name)), ..Default::default() }),
                        code: failure.code().into(),
                        message: failure.message().into(),
                    },
                })
            }
        });
        self.until_stopping(
            results.buffer_unordered(saves_at_once() * self.fleet.live().len().clamp(1, MOST_WORKERS)),
        )
    }

    pub(crate) fn delete_actors(self: Arc<Self>, request: DeleteActorsRequest) -> BoxStream<ActorResult> {
        self.on_selected(request.atespace, request.selector, async |control, _lock, actor| {
            control.remove_actor(&actor).await.inspect(|_| control.collector.hurry())
        })
    }

    pub(crate) fn move_actors(self: Arc<Self>, request: MoveActorsRequest) -> BoxStream<ActorResult> {
        let template = request.actor_template.unwrap_or_default();
        self.on_selected(request.atespace, request.selector, move |control, lock, actor| {
            control.move_actor(lock, actor, template.clone())
        })
    }

    async fn move_actor(
        self: Arc<Self>,
        lock: Lock,
        actor: ActorRecord,
        template: ObjectRef,
    ) -> Result<ActorRecord> {
        let mut actor = self.settle(actor).await?;
        let ((old, new), state) = (self.check_template_change(&actor, &template).await?, actor.state());
        match state {
            _ if old.metadata().uid == new.metadata().uid => return Ok(actor),
            ActorState::Running => actor = self.save_and_stop(&actor, SuspendOptions::default()).await?,
            ActorState::Suspended => {}
            _ => return Err(crate::errors::wrong_state(&actor, "try again")),
        }
        // Again, now that it has data of its own.
        let moved = async {
            self.check_template_change(&actor, &template).await?;
            let change = |actor: &mut ActorRecord| {
                actors::move_to(actor, &old, &new);
                actors::seed(actor, &new);
                history::prune(actor);
            };
            self.revise(&actor, change).await
        };
        let moved = moved.await;
        drop(lock);
        if state != ActorState::Running {
            return moved;
        }
        let woken = self.lock_awake(&actor.reference(), Taker::Waiter).await;
        moved.and(woken).map(|(_, actor, _)| actor)
    }

    fn on_selected<F>(
        self: Arc<Self>,
        atespace: String,
        selector: Option<Selector>,
        operate: impl Fn(Arc<Self>, Lock, ActorRecord) -> F + Send + Sync + 'static,
    ) -> BoxStream<ActorResult>
    where
        F: Future<Output = Result<ActorRecord>> + Send + 'static,
    {
        let (selector, operate, control) = (selector.unwrap_or_default(), Arc::new(operate), self.clone());
        self.results(self.clone().selected(atespace, selector.clone()).map_ok(move |listed| {
            let (control, operate, selector, name) =
                (control.clone(), operate.clone(), selector.clone(), listed.reference());
            (listed.reference(), async move {
                let (lock, actor) = control.lock(&name, Taker::Waiter).await?;
                if !selector.matches(&actor.actor.labels) {
                    return Err(Status::aborted("its labels were changed meanwhile"));
                }
                operate(control, lock, actor).await
            })
        }))
    }
}
