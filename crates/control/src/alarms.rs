//! Ringing an actor's alarms. Each is acted on first and then struck off, so a crash repeats it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::TryStreamExt;
use hibernal_api::ate::{ActorState, Alarm, AlarmAction, ObjectRef, SuspendOptions};
use hibernal_api::hibernal::{Command, ExecRequest};
use hibernal_api::node::{GuestCall, Span};
use hibernal_store::{ActorRecord, Record};
use prost::Message;
use tokio::time::timeout;
use tonic::Status;

use crate::errors::Result;
use crate::locks::{Lock, Taker};
use crate::{Control, lifecycle};

/// The actor's lock is held meanwhile, and its guest may never answer.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_secs(10);

impl Control {
    pub(crate) async fn ring(self: &Arc<Self>, lock: Lock, actor: ActorRecord, alarm: Alarm) -> Result<()> {
        let name = actor.reference();
        let rung = match alarm.action() {
            AlarmAction::Delete => return self.remove_actor(&actor).await.map(|_| self.collector.hurry()),
            AlarmAction::Suspend => {
                let options = SuspendOptions { mode: 0, fidelity: alarm.fidelity };
                async {
                    self.suspend_locked(lock, self.settle(actor).await?, Taker::Housekeeping, options).await
                }
                .await
            }
            AlarmAction::Wake | AlarmAction::Unspecified => {
                drop(lock);
                let (lock, actor, _) = match self.lock_awake(&name, Taker::Housekeeping).await {
                    Ok(awake) => awake,
                    Err(failure) => return self.give_up_or_put_off(&name, &alarm, &failure).await,
                };
                if actor.actor.alarms.contains(&alarm) {
                    self.start_command(&actor, &alarm)
                        .await
                        .unwrap_or_else(|error| warn(&name, &alarm, &error));
                }
                Ok((lock, actor))
            }
        };
        match rung {
            Ok((_lock, actor)) => self.reset(&actor, &alarm, next_time(&alarm)).await,
            Err(failure) => self.give_up_or_put_off(&name, &alarm, &failure).await,
        }
    }

    /// One that stayed due would keep every later alarm from ringing, and its actor from being recovered.
    async fn give_up_or_put_off(&self, name: &ObjectRef, alarm: &Alarm, failure: &Status) -> Result<()> {
        warn(name, alarm, failure);
        let (_lock, actor) = self.lock(name, Taker::Housekeeping).await?;
        let is_hopeless = actor.state() == ActorState::Crashed && !actor.will_recover();
        self.reset(
            &actor,
            alarm,
            if is_hopeless { next_time(alarm) } else { Some(SystemTime::now() + RETRY_DELAY) },
        )
        .await
    }

    async fn start_command(&self, actor: &ActorRecord, alarm: &Alarm) -> Result<()> {
        if alarm.command.is_empty() {
            return Ok(());
        }
        let Some(visit) = self.host(actor).await?.visit(&lifecycle::id(actor)?.key).await? else {
            return Ok(());
        };
        let (argv, tag) =
            (alarm.command.iter().cloned().map(Into::into).collect(), format!("alarm-{}", alarm.name));
        let request = ExecRequest {
            idempotency_key: format!("{tag}-{}-{}", actor.metadata().uid, alarm.time.unwrap_or_default()),
            command: Some(Command { argv, tag, ..Default::default() }),
            detach: true,
            ..Default::default()
        };
        let request = request.encode_to_vec();
        let call =
            GuestCall { container: String::new(), method: "Exec", request, input: None, span: Span::Brief };
        let started = timeout(START_TIMEOUT, async { visit.call(call).await?.try_next().await });
        started.await.map_err(|_| Status::deadline_exceeded("its guest did not answer"))?.map(drop)
    }

    /// With no time, it is removed.
    async fn reset(&self, actor: &ActorRecord, rung: &Alarm, next: Option<SystemTime>) -> Result<()> {
        let strike = |actor: &mut ActorRecord| {
            actor.actor.alarms.retain_mut(|alarm| {
                if alarm == rung {
                    alarm.time = next.map(Into::into);
                }
                alarm.time.is_some()
            });
        };
        self.revise(actor, strike).await.map(drop)
    }
}

/// A schedule that an update leaves as it is keeps its time, which may have just come.
pub fn keep_times(new: &mut [Alarm], old: &[Alarm]) {
    for alarm in new.iter_mut().filter(|alarm| !alarm.cron.is_empty()) {
        let is_same =
            |it: &&Alarm| (&it.name, &it.cron, &it.time_zone) == (&alarm.name, &alarm.cron, &alarm.time_zone);
        alarm.time = old.iter().find(is_same).map_or(alarm.time, |old| old.time);
    }
}

fn next_time(alarm: &Alarm) -> Option<SystemTime> {
    (!alarm.cron.is_empty()).then(|| alarm.next_after(SystemTime::now()).ok()).flatten()
}

fn warn(name: &ObjectRef, alarm: &Alarm, error: &Status) {
    tracing::warn!(
        "alarm {} of actor {}/{} failed: {}",
        alarm.name,
        name.atespace,
        name.name,
        error.message()
    );
}
