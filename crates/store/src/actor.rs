//! An actor's record, and what follows from it alone.

use std::time::{Duration, SystemTime};

use hibernal_api::ate::{self, ActorState, OnCrash, ResourceMetadata};
use hibernal_api::volumes::Volume;
use prost::Message;

use crate::Record;
use crate::records::metadata_at;

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_mins(5);
/// A crash this long after the last starts the back-off again.
const HEALTHY: Duration = Duration::from_mins(10);
const WAKE_AGAIN: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Message)]
pub struct ActorRecord {
    #[prost(message, required, tag = "1")]
    pub actor: ate::Actor,
    /// A template's name may pass to another template; this does not.
    #[prost(string, tag = "2")]
    pub template_uid: String,
    #[prost(message, optional, tag = "3")]
    pub template_policy: Option<ate::Policy>,
    /// Its share of its worker.
    #[prost(message, optional, tag = "4")]
    pub resources: Option<ate::Resources>,
    /// It exists to build its template's golden snapshot.
    #[prost(bool, tag = "5")]
    pub is_golden: bool,
    #[prost(message, optional, tag = "6")]
    pub last_crash: Option<prost_types::Timestamp>,
    #[prost(uint32, tag = "7")]
    pub crashes_in_a_row: u32,
    /// The versions from this one on differ only in that uploads have ended, and so all pass as current.
    #[prost(int64, optional, tag = "8")]
    pub current_since: Option<i64>,
    /// Its template's, which is what it takes of a quota while it runs.
    #[prost(int64, tag = "9")]
    pub memory_limit: i64,
    /// The idempotency key that it was launched with, if any, and a hash of that request.
    #[prost(string, tag = "10")]
    pub launch_key: String,
    #[prost(bytes, tag = "11")]
    pub launch_hash: Vec<u8>,
    /// As its node was told at its wake.
    #[prost(bool, tag = "12")]
    pub fails_over: bool,
    /// The last few workers that it ran on, which hold its logs.
    #[prost(string, repeated, tag = "13")]
    pub visited: Vec<String>,
    /// It was stopped to be moved, and is woken until that works.
    #[prost(bool, tag = "22")]
    pub should_run: bool,
    #[prost(message, repeated, tag = "20")]
    pub volumes: Vec<Volume>,
    /// The worker that they are, or may be, attached to.
    #[prost(string, tag = "21")]
    pub volumes_on: String,
}

impl ActorRecord {
    pub fn new(actor: ate::Actor) -> Self {
        Self { actor, ..Default::default() }
    }

    pub fn state(&self) -> ActorState {
        self.actor.status.as_ref().map_or(ActorState::Unspecified, ate::ActorStatus::state)
    }

    pub fn status_mut(&mut self) -> &mut ate::ActorStatus {
        self.actor.status.get_or_insert_default()
    }

    pub fn wake_generation(&self) -> i64 {
        self.actor.status.as_ref().map_or(0, |status| status.wake_generation)
    }

    pub fn has_completed(&self) -> bool {
        self.actor.status.as_ref().is_some_and(|status| status.completion.is_some())
    }

    pub fn next_alarm(&self) -> Option<&ate::Alarm> {
        self.actor.alarms.iter().min_by_key(|alarm| alarm.due())
    }

    /// Oldest first.
    pub fn snapshots(&self) -> &[ate::Snapshot] {
        self.actor.status.as_ref().map_or(&[], |status| &status.snapshots)
    }

    /// The newest, which may be its template's golden snapshot.
    pub fn snapshot(&self) -> Option<&ate::Snapshot> {
        self.snapshots().last()
    }

    /// Its own settings, over its template's.
    pub fn policy(&self) -> ate::Policy {
        let (own, template) =
            (self.actor.policy.unwrap_or_default(), self.template_policy.unwrap_or_default());
        let either = |own, template| if own == 0 { template } else { own };
        ate::Policy {
            freeze_after: own.freeze_after.or(template.freeze_after),
            suspend_after: own.suspend_after.or(template.suspend_after),
            delete_after: own.delete_after.or(template.delete_after),
            checkpoint_every: own.checkpoint_every.or(template.checkpoint_every),
            keep_snapshots: either(own.keep_snapshots, template.keep_snapshots).max(1),
            on_crash: either(own.on_crash, template.on_crash),
            on_node_loss: either(own.on_node_loss, template.on_node_loss),
        }
    }

    pub fn will_recover(&self) -> bool {
        self.state() == ActorState::Crashed && self.policy().on_crash() == OnCrash::Recover
    }

    pub fn count_crash(&mut self, now: SystemTime) {
        let last = self.last_crash.replace(now.into()).and_then(|last| SystemTime::try_from(last).ok());
        let is_recent = last.is_some_and(|last| now < last + HEALTHY);
        self.crashes_in_a_row = if is_recent { self.crashes_in_a_row.saturating_add(1) } else { 0 };
    }

    /// When it is to be recovered, woken, or else deleted.
    pub fn due(&self) -> Option<SystemTime> {
        let delay = if self.will_recover() {
            LONGEST_BACK_OFF.min(FIRST_BACK_OFF * 2u32.saturating_pow(self.crashes_in_a_row))
        } else if self.should_run && self.state() == ActorState::Suspended {
            WAKE_AGAIN
        } else {
            let is_at_rest = matches!(self.state(), ActorState::Suspended | ActorState::Crashed);
            self.policy().delete().filter(|_| is_at_rest)?
        };
        Some(SystemTime::try_from(self.metadata().update_time?).ok()? + delay)
    }

    pub fn worker(&self) -> Option<&String> {
        Some(&self.actor.status.as_ref()?.worker_assignment.as_ref()?.worker.as_ref()?.name)
    }
}

impl Record for ActorRecord {
    const TABLE: &'static str = "actors";
    const NOUN: &'static str = "actor";
    const COLUMNS: &'static [&'static str] =
        &["state", "template_uid", "worker", "uploading", "due", "launch_key", "detaching"];
    metadata_at!(actor.metadata);

    fn columns(&self) -> Vec<Option<String>> {
        // A deletion can wait long for a node, and must not keep others' alarms behind it.
        let alarm =
            self.next_alarm().and_then(ate::Alarm::due).filter(|_| self.state() != ActorState::Deleting);
        vec![
            Some(self.state().as_str_name().into()),
            Some(self.template_uid.clone()),
            self.worker().cloned(),
            self.snapshots().iter().rfind(|snapshot| !snapshot.is_durable()).map(|it| it.worker.clone()),
            self.due().into_iter().chain(alarm).min().map(sortable),
            Some(self.launch_key.clone()).filter(|key| !key.is_empty()),
            Some(self.volumes_on.clone()).filter(|worker| !worker.is_empty() && self.worker().is_none()),
        ]
    }

    fn held_snapshots(&self) -> Vec<&ate::Snapshot> {
        self.snapshots().iter().collect()
    }

    fn has_version(&self, version: i64) -> bool {
        let newest = self.metadata().version;
        (self.current_since.unwrap_or(newest)..=newest).contains(&version)
    }
}

pub(crate) fn sortable(time: SystemTime) -> String {
    format!("{:020}", time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis())
}
