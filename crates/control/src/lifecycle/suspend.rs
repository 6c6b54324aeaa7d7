//! RUNNING, SUSPENDING, SUSPENDED. The order is: write, check, commit, and only then stop.

use std::sync::Arc;

use futures::{StreamExt, stream};
use hibernal_api::ate::{ActorState, DurabilityMode, ObjectRef, SuspendOptions};
use hibernal_api::node::{Instance, Stop};
use hibernal_store::{ActorRecord, Record};
use tonic::{Code, Status};

use super::save::capped;
use super::{id, leave_worker, note_completion};
use crate::errors::{Result, wrong_state};
use crate::locks::{Lock, Taker};
use crate::{Control, saves_at_once};

impl Control {
    pub(crate) async fn suspend(
        self: &Arc<Self>,
        name: &ObjectRef,
        taker: Taker,
        options: SuspendOptions,
    ) -> Result<ActorRecord> {
        let (lock, actor) = self.lock_settled(name, taker).await?;
        Ok(self.suspend_locked(lock, actor, taker, options).await?.1)
    }

    /// For a settled actor.
    pub(crate) async fn suspend_locked(
        self: &Arc<Self>,
        mut lock: Lock,
        mut actor: ActorRecord,
        taker: Taker,
        options: SuspendOptions,
    ) -> Result<(Lock, ActorRecord)> {
        let keeps_too_much =
            actor.snapshot().is_some_and(|it| capped(it.fidelity(), options.fidelity()) != it.fidelity());
        if keeps_too_much && actor.state() == ActorState::Suspended {
            drop(lock);
            (lock, actor, _) = self.lock_awake(&actor.reference(), taker).await?;
        }
        if actor.should_run {
            actor = self.revise(&actor, |actor| actor.should_run = false).await?;
        }
        let suspended = match actor.state() {
            ActorState::Running => self.save_and_stop(&actor, options).await?,
            ActorState::Suspended if options.mode() == DurabilityMode::Synchronous => {
                self.upload_newest(actor).await?
            }
            ActorState::Suspended => actor,
            _ => return Err(wrong_state(&actor, "try again")),
        };
        Ok((lock, suspended))
    }

    pub(crate) async fn suspend_all(self: &Arc<Self>, instances: Vec<Instance>) {
        let suspends = stream::iter(instances).for_each_concurrent(saves_at_once(), async |instance| {
            let key = instance.actor.key;
            if let Err(error) = self.suspend(&key.to_ref(), Taker::Waiter, SuspendOptions::default()).await {
                tracing::warn!("cannot suspend actor {key}: {}", error.message());
            }
        });
        suspends.await;
    }

    /// Suspends an actor whose job has just completed, so that its results are kept.
    pub(crate) async fn complete(self: &Arc<Self>, name: &ObjectRef) -> Result<()> {
        let (_lock, actor) = self.lock_settled(name, Taker::Housekeeping).await?;
        if actor.state() != ActorState::Running {
            return Ok(());
        }
        let exit_code =
            self.host(&actor).await?.instance(&id(&actor)?).await?.and_then(|instance| instance.exit_code);
        if exit_code.is_some()
            && !actor.has_completed()
            && self.save_and_stop(&actor, SuspendOptions::default()).await.is_err()
        {
            self.revise(&self.addressed(name).await?, |actor| note_completion(actor, exit_code)).await?;
        }
        Ok(())
    }

    pub(crate) async fn save_and_stop(
        self: &Arc<Self>,
        actor: &ActorRecord,
        options: SuspendOptions,
    ) -> Result<ActorRecord> {
        let (id, name) = (id(actor)?, actor.reference());
        let actor = self.revise(actor, |actor| actor.status_mut().set_state(ActorState::Suspending)).await?;
        let leave = |actor: &mut ActorRecord, exit_code| {
            leave_worker(actor, ActorState::Suspended);
            note_completion(actor, exit_code);
        };
        let mut is_saved = false;
        let save = async {
            if options.mode() != DurabilityMode::Synchronous {
                return self.save(&actor, true, options.fidelity(), leave).await;
            }
            // If the upload fails, the snapshot stays as a checkpoint of an actor that goes on.
            let mut exit_code = None;
            let saved = self.save(&actor, true, options.fidelity(), |_, code| exit_code = code).await?;
            is_saved = true;
            self.revise(&self.upload_newest(saved).await?, |actor| leave(actor, exit_code)).await
        };
        let failure = match save.await {
            Ok(suspended) => {
                // If this fails it stays paused, until its node is next compared with the records.
                let _ = self.end_instance(&actor, Stop::Suspend).await;
                return Ok(self.try_detach(suspended).await);
            }
            Err(failure) => failure,
        };
        tracing::warn!("cannot suspend actor {}: {}", id.key, failure.message());
        self.unwind_suspend(&name).await.map_err(|_| failure.clone())?;
        let code = match failure.code() {
            Code::Unavailable => Code::Unavailable,
            // The caller can mend files that cannot be saved, but not storage that refuses an upload.
            Code::FailedPrecondition if !is_saved => Code::FailedPrecondition,
            _ => Code::Internal,
        };
        Err(Status::new(code, format!("{}; the actor is still running", failure.message())))
    }

    /// The record comes first, because a write that seemed to fail may have made the actor SUSPENDED.
    async fn unwind_suspend(&self, name: &ObjectRef) -> Result<()> {
        let actor: ActorRecord = self.addressed(name).await?;
        if actor.state() != ActorState::Suspending {
            return Err(wrong_state(&actor, "try again"));
        }
        let go_on = |actor: &mut ActorRecord| {
            actor.status_mut().set_state(ActorState::Running);
            actor.should_run = false;
        };
        let running = self.revise(&actor, go_on).await;
        // One machine's database is in no doubt, and its disk may be full.
        if running.is_ok() || self.fleet.own().is_some() {
            self.host(running.as_ref().unwrap_or(&actor)).await?.carry_on(&id(&actor)?).await?;
        }
        running.map(drop)
    }
}
