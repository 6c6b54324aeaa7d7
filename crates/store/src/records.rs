//! What is stored for each kind of resource: its public form, and what only the server needs.

use std::sync::LazyLock;

use hibernal_api::ate::{self, ActorState, GoldenSnapshotMode, ObjectRef, ResourceMetadata, SnapshotOwner};
use prost::Message;

pub trait Record: Message + Default + Clone {
    const TABLE: &'static str;
    /// What people call it.
    const NOUN: &'static str;
    /// Beyond those that every table has.
    const COLUMNS: &'static [&'static str] = &[];

    fn metadata(&self) -> &ResourceMetadata;

    fn metadata_mut(&mut self) -> &mut ResourceMetadata;

    fn reference(&self) -> ObjectRef {
        ObjectRef { atespace: self.metadata().atespace.clone(), name: self.metadata().name.clone() }
    }

    fn columns(&self) -> Vec<Option<&str>> {
        Vec::new()
    }

    /// Whether it holds its name.
    fn is_listed(&self) -> bool {
        true
    }

    /// The stored objects that become garbage when it no longer names them.
    fn owned_uris(&self) -> Vec<&str> {
        Vec::new()
    }
}

macro_rules! metadata_at {
    ($($field:ident).+) => {
        fn metadata(&self) -> &ResourceMetadata {
            static EMPTY: LazyLock<ResourceMetadata> = LazyLock::new(Default::default);
            self.$($field).+.as_ref().unwrap_or(&EMPTY)
        }

        fn metadata_mut(&mut self) -> &mut ResourceMetadata {
            self.$($field).+.get_or_insert_default()
        }
    };
}

impl Record for ate::Atespace {
    const TABLE: &'static str = "atespaces";
    const NOUN: &'static str = "atespace";
    metadata_at!(metadata);
}

impl Record for ate::Worker {
    const TABLE: &'static str = "workers";
    const NOUN: &'static str = "worker";
    metadata_at!(metadata);
}

#[derive(Clone, PartialEq, Message)]
pub struct TemplateRecord {
    #[prost(message, required, tag = "1")]
    pub template: ate::ActorTemplate,
    #[prost(message, optional, tag = "2")]
    pub golden: Option<ate::Snapshot>,
    /// The URI that a golden build is writing to.
    #[prost(string, optional, tag = "3")]
    pub pending_uri: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TemplateState {
    Building,
    /// With its golden snapshot, unless that is disabled.
    Ready,
    Failed,
    Deleted,
}

impl TemplateState {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Building => "building",
            Self::Ready => "ready",
            Self::Failed => "failed",
            Self::Deleted => "deleted",
        }
    }
}

impl TemplateRecord {
    pub fn state(&self) -> TemplateState {
        let golden = self.template.snapshot_config.as_ref().and_then(|config| config.golden_snapshot_config);
        if self.metadata().delete_time.is_some() {
            TemplateState::Deleted
        } else if self.golden_error().is_some() {
            TemplateState::Failed
        } else if self.golden.is_some() || golden.is_some_and(|it| it.mode() == GoldenSnapshotMode::Disabled)
        {
            TemplateState::Ready
        } else {
            TemplateState::Building
        }
    }

    pub fn golden_error(&self) -> Option<&str> {
        let status = self.template.status.as_ref()?.golden_snapshot_status.as_ref()?;
        Some(status.error_message.as_str()).filter(|message| !message.is_empty())
    }

    pub fn golden_uri(&self) -> Option<&str> {
        uri(self.golden.as_ref()?)
    }

    pub fn golden_status_mut(&mut self) -> &mut ate::GoldenSnapshotStatus {
        self.template.status.get_or_insert_default().golden_snapshot_status.get_or_insert_default()
    }
}

impl Record for TemplateRecord {
    const TABLE: &'static str = "templates";
    const NOUN: &'static str = "template";
    const COLUMNS: &'static [&'static str] = &["state"];
    metadata_at!(template.metadata);

    fn columns(&self) -> Vec<Option<&str>> {
        vec![Some(self.state().name())]
    }

    fn is_listed(&self) -> bool {
        self.state() != TemplateState::Deleted
    }

    fn owned_uris(&self) -> Vec<&str> {
        self.golden_uri().into_iter().chain(self.pending_uri.as_deref()).collect()
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct ActorRecord {
    #[prost(message, required, tag = "1")]
    pub actor: ate::Actor,
    /// A template's name may pass to another template; this does not.
    #[prost(string, tag = "2")]
    pub template_uid: String,
    /// The URI that a suspend is writing to.
    #[prost(string, optional, tag = "3")]
    pub pending_uri: Option<String>,
    /// The URIs that its snapshots have been written under. They go when the actor does.
    #[prost(string, repeated, tag = "4")]
    pub directories: Vec<String>,
    /// Its share of its worker.
    #[prost(message, optional, tag = "5")]
    pub resources: Option<ate::Resources>,
    /// It exists to build its template's golden snapshot.
    #[prost(bool, tag = "6")]
    pub is_golden: bool,
}

impl ActorRecord {
    pub fn state(&self) -> ActorState {
        self.actor.status.as_ref().map_or(ActorState::Unspecified, ate::ActorStatus::state)
    }

    pub fn status_mut(&mut self) -> &mut ate::ActorStatus {
        self.actor.status.get_or_insert_default()
    }

    /// The newest, which may be its template's golden snapshot.
    pub fn snapshot(&self) -> Option<&ate::Snapshot> {
        self.actor.status.as_ref()?.snapshots.last()
    }

    /// The newest that a suspend of this actor wrote, with its URI.
    pub fn own_snapshot(&self) -> Option<(&ate::Snapshot, &str)> {
        let snapshot = self.snapshot().filter(|snapshot| snapshot.owner() == SnapshotOwner::Actor)?;
        Some((snapshot, uri(snapshot)?))
    }

    fn worker(&self) -> Option<&str> {
        Some(&self.actor.status.as_ref()?.worker_assignment.as_ref()?.worker.as_ref()?.name)
    }
}

impl Record for ActorRecord {
    const TABLE: &'static str = "actors";
    const NOUN: &'static str = "actor";
    const COLUMNS: &'static [&'static str] = &["state", "template_uid", "snapshot_template_uid", "worker"];
    metadata_at!(actor.metadata);

    fn columns(&self) -> Vec<Option<&str>> {
        let snapshot_template = self.snapshot().map(|snapshot| snapshot.actor_template_uid.as_str());
        vec![Some(self.state().as_str_name()), Some(&self.template_uid), snapshot_template, self.worker()]
    }

    fn owned_uris(&self) -> Vec<&str> {
        let snapshot = self.own_snapshot().map(|(_, uri)| uri);
        self.directories.iter().chain(&self.pending_uri).map(String::as_str).chain(snapshot).collect()
    }
}

fn uri(snapshot: &ate::Snapshot) -> Option<&str> {
    Some(&snapshot.durable_snapshot.as_ref()?.object.as_ref()?.snapshot_uri)
}
