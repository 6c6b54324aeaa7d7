//! An actor, seen as a sandbox.
//!
//! It is running while its deadline alarm is pending, whatever tier the actor is in, and else paused.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hibernal_api::ate::{
    Actor, ActorState, Alarm, AlarmAction, ListActorsRequest, ListOptions, ObjectRef, Selector, Snapshot,
    SnapshotFidelity, UpdateActorRequest,
};
use hibernal_api::names::ActorKey;
use prost_types::Timestamp;
use serde::{Deserialize, Serialize};
use tonic::Status;
use uuid::Uuid;

use crate::network::Network;
use hibernal_api::client::{Api, Result, patiently};

/// The name of both its label and its annotation.
const MARK: &str = "e2b";
const DEADLINE: &str = "deadline";
const RETENTION: &str = "retention";
const PAGE_SIZE: i32 = 100;
pub const DEFAULT_TIMEOUT: u32 = 300;

/// The actor's uid. It is written without dashes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(Uuid);

impl Id {
    pub fn parse(text: &str) -> Option<Self> {
        Uuid::try_parse(text).ok().map(Self)
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub fn uid(self) -> String {
        self.0.hyphenated().to_string()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.simple().fmt(f)
    }
}

/// What its maker asked for. It holds no times, so that a repeated create is the same request.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Options {
    pub template: String,
    pub timeout: u32,
    pub metadata: BTreeMap<String, String>,
    pub env_vars: BTreeMap<String, String>,
    pub auto_pause: bool,
    pub auto_pause_memory: bool,
    pub auto_resume: bool,
    pub paused_retention_seconds: Option<u32>,
    pub public_ports: bool,
    pub network: Network,
}

impl Options {
    pub fn annotations(&self) -> BTreeMap<String, String> {
        [(MARK.into(), serde_json::json!(self).to_string())].into()
    }

    /// Those of a sandbox that runs until `deadline`.
    pub fn alarms(&self, deadline: SystemTime) -> Vec<Alarm> {
        if !self.auto_pause {
            return vec![alarm(DEADLINE, deadline, AlarmAction::Delete)];
        }
        let fidelity = fidelity(self.auto_pause_memory).into();
        let pause = Alarm { fidelity, ..alarm(DEADLINE, deadline, AlarmAction::Suspend) };
        [pause].into_iter().chain(self.retention(deadline)).collect()
    }

    fn retention(&self, paused: SystemTime) -> Option<Alarm> {
        Some(alarm(RETENTION, paused + seconds(self.paused_retention_seconds?), AlarmAction::Delete))
    }
}

#[derive(Clone)]
pub struct Sandbox {
    pub id: Id,
    pub key: ActorKey,
    pub options: Options,
    pub actor: Actor,
}

impl Sandbox {
    pub fn new(actor: Actor) -> Result<Self> {
        let read = || {
            let metadata = actor.metadata.as_ref()?;
            let key =
                ActorKey { atespace: metadata.atespace.parse().ok()?, name: metadata.name.parse().ok()? };
            Some((Id::parse(&metadata.uid)?, key, serde_json::from_str(actor.annotations.get(MARK)?).ok()?))
        };
        let (id, key, options) =
            read().ok_or_else(|| Status::not_found("the actor is not an E2B sandbox"))?;
        Ok(Self { id, key, options, actor })
    }

    /// An empty atespace stands for all of them.
    pub async fn find(api: &Api, atespace: &str, id: Id) -> Result<Self> {
        let request = ListActorsRequest { uid: id.uid(), ..listing(atespace) };
        let actors = api.control().list_actors(request).await?.into_inner().actors;
        among(actors).next().ok_or_else(|| missing(id))
    }

    pub async fn for_each(api: &Api, atespace: &str, mut visit: impl FnMut(Self)) -> Result<()> {
        let mut page_token = String::new();
        loop {
            let options = Some(ListOptions { page_size: PAGE_SIZE, page_token });
            let page = api
                .control()
                .list_actors(ListActorsRequest { options, ..listing(atespace) })
                .await?
                .into_inner();
            among(page.actors).for_each(&mut visit);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(());
            }
        }
    }

    /// Changes its options and alarms. `change` always sees the newest record.
    pub async fn revise(&self, api: &Api, change: impl Fn(&mut Self) -> Result<()>) -> Result<Self> {
        patiently(async || {
            let mut sandbox = Self::find(api, self.key.atespace.as_str(), self.id).await?;
            let before = sandbox.actor.clone();
            change(&mut sandbox)?;
            sandbox.actor.annotations.extend(sandbox.options.annotations());
            if sandbox.actor == before {
                return Ok(sandbox);
            }
            let request = UpdateActorRequest { actor: Some(sandbox.actor) };
            Self::new(api.control().update_actor(request).await?.into_inner())
        })
        .await
    }

    pub fn reference(&self) -> Option<ObjectRef> {
        Some(self.key.to_ref())
    }

    pub fn deadline(&self) -> Option<SystemTime> {
        self.alarm(DEADLINE)
    }

    /// When it will be deleted, if it is paused.
    pub fn expiry(&self) -> Option<SystemTime> {
        self.alarm(RETENTION).filter(|_| self.deadline().is_none())
    }

    pub fn started(&self) -> SystemTime {
        time(self.actor.metadata.as_ref().and_then(|it| it.create_time)).unwrap_or(UNIX_EPOCH)
    }

    /// Its deadline, or when it was paused.
    pub fn end(&self) -> SystemTime {
        self.deadline().or_else(|| time(self.snapshot()?.create_time)).unwrap_or_else(|| self.started())
    }

    /// Whether its newest snapshot has memory.
    pub fn has_memory(&self) -> bool {
        self.snapshot().is_some_and(|snapshot| snapshot.fidelity() == SnapshotFidelity::Memory)
    }

    pub fn state(&self) -> ActorState {
        self.actor.status.as_ref().map(|status| status.state()).unwrap_or_default()
    }

    pub fn run_until(&mut self, deadline: SystemTime) {
        self.set_alarms(self.options.alarms(deadline));
    }

    /// Never brings its deadline nearer.
    pub fn run_for_at_least(&mut self, timeout: u32) {
        self.run_until(self.deadline().unwrap_or(UNIX_EPOCH).max(after(timeout)));
    }

    pub fn pause_at(&mut self, time: SystemTime) {
        self.set_alarms(self.options.retention(time));
    }

    fn set_alarms(&mut self, alarms: impl IntoIterator<Item = Alarm>) {
        self.actor.alarms.retain(|alarm| ![DEADLINE, RETENTION].contains(&alarm.name.as_str()));
        self.actor.alarms.extend(alarms);
    }

    fn alarm(&self, name: &str) -> Option<SystemTime> {
        time(self.actor.alarms.iter().find(|alarm| alarm.name == name)?.time)
    }

    fn snapshot(&self) -> Option<&Snapshot> {
        self.actor.status.as_ref()?.snapshots.iter().max_by_key(|snapshot| snapshot.generation)
    }
}

pub fn labels() -> BTreeMap<String, String> {
    [(MARK.into(), "sandbox".into())].into()
}

/// The SDKs look for these words.
pub fn missing(id: impl fmt::Display) -> Status {
    Status::not_found(format!("sandbox {id} was not found"))
}

pub fn fidelity(keeps_memory: bool) -> SnapshotFidelity {
    if keeps_memory { SnapshotFidelity::Unspecified } else { SnapshotFidelity::Rootfs }
}

pub fn after(timeout: u32) -> SystemTime {
    SystemTime::now() + seconds(timeout)
}

pub fn time(timestamp: Option<Timestamp>) -> Option<SystemTime> {
    timestamp?.try_into().ok()
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

fn alarm(name: &str, time: SystemTime, action: AlarmAction) -> Alarm {
    Alarm { name: name.into(), time: Some(time.into()), action: action.into(), ..Default::default() }
}

fn listing(atespace: &str) -> ListActorsRequest {
    let selector = Some(Selector { match_labels: labels() });
    ListActorsRequest { atespace: atespace.into(), selector, ..Default::default() }
}

fn among(actors: Vec<Actor>) -> impl Iterator<Item = Sandbox> {
    actors
        .into_iter()
        .filter_map(|actor| Sandbox::new(actor).ok())
        .filter(|it| it.state() != ActorState::Deleting)
}
