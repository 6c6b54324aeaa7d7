//! Ringing an actor's alarms. Each is acted on first and then struck off, so a crash repeats it.

use std::sync::Arc;
use std::time::SystemTime;

use futures::TryStreamExt;
use hibernal_api::ate::{ActorState, Alarm, AlarmAction, SuspendOptions};
use hibernal_api::hibernal::{Command, ExecRequest};
use hibernal_api::node::{GuestCall, Span};
use hibernal_store::{ActorRecord, Record};
use prost::Message;
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::errors::Result;
use crate::locks::{Lock, Taker};
use crate::{Control, lifecycle};

/// The actor's lock is held meanwhile, and its guest may never answer.
const START_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

impl Control {
    /// After an error, it is rung again.
    pub(crate) async fn ring(self: &Arc<Self>, lock: Lock, actor: ActorRecord, alarm: Alarm) -> Result<()> {
        let name = actor.reference();
        match alarm.action() {
            AlarmAction::Delete => self.remove_actor(&actor).await.map(|_| self.collector.hurry()),
            AlarmAction::Suspend => {
                let mut actor = self.settle(actor).await?;
                if actor.state() == ActorState::Running {
                    actor = self
                        .save_and_stop(&actor, SuspendOptions { mode: 0, fidelity: alarm.fidelity })
                        .await?;
                }
                self.strike(&actor, &alarm).await
            }
            AlarmAction::Wake | AlarmAction::Unspecified => {
                drop(lock);
                let (_lock, actor) = match self.lock_awake(&name, Taker::Housekeeping).await {
                    Ok((lock, actor, _)) => (lock, actor),
                    Err(passing) if matches!(passing.code(), Code::ResourceExhausted | Code::Unavailable) => {
                        return Err(passing);
                    }
                    Err(lasting) => {
                        warn(&actor, &alarm, &lasting);
                        self.lock(&name, Taker::Housekeeping).await?
                    }
                };
                if actor.state() == ActorState::Running && actor.actor.alarms.contains(&alarm) {
                    self.start_command(&actor, &alarm)
                        .await
                        .unwrap_or_else(|error| warn(&actor, &alarm, &error));
                }
                self.strike(&actor, &alarm).await
            }
        }
    }

    async fn start_command(&self, actor: &ActorRecord, alarm: &Alarm) -> Result<()> {
        let key = lifecycle::id(actor)?.key;
        let Some(pass) = self.node.admit(&key).filter(|_| !alarm.command.is_empty()) else { return Ok(()) };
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
        let started =
            timeout(START_TIMEOUT, async { self.node.call(&key, pass, call).await?.try_next().await });
        started.await.map_err(|_| Status::deadline_exceeded("its guest did not answer"))?.map(drop)
    }

    async fn strike(&self, actor: &ActorRecord, rung: &Alarm) -> Result<()> {
        let next = (!rung.cron.is_empty()).then(|| rung.next_after(SystemTime::now()).ok()).flatten();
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

fn warn(actor: &ActorRecord, alarm: &Alarm, error: &Status) {
    let name = actor.reference();
    tracing::warn!(
        "alarm {} of actor {}/{} failed: {}",
        alarm.name,
        name.atespace,
        name.name,
        error.message()
    );
}
