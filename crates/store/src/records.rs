//! What is stored for each kind of resource: its public form, and what only the server needs.

use hibernal_api::ate::{self, GoldenSnapshotMode, ObjectRef, ResourceMetadata};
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

    fn columns(&self) -> Vec<Option<String>> {
        Vec::new()
    }

    /// Whether a caller who saw this version saw all that matters.
    fn has_version(&self, version: i64) -> bool {
        self.metadata().version == version
    }

    /// Whether it holds its name.
    fn is_listed(&self) -> bool {
        true
    }

    /// The snapshots that it keeps alive.
    fn held_snapshots(&self) -> Vec<&ate::Snapshot> {
        Vec::new()
    }
}

macro_rules! metadata_at {
    ($($field:ident).+) => {
        fn metadata(&self) -> &ResourceMetadata {
            static EMPTY: std::sync::LazyLock<ResourceMetadata> = std::sync::LazyLock::new(Default::default);
            self.$($field).+.as_ref().unwrap_or(&EMPTY)
        }

        fn metadata_mut(&mut self) -> &mut ResourceMetadata {
            self.$($field).+.get_or_insert_default()
        }
    };
}

pub(crate) use metadata_at;

impl Record for ate::Atespace {
    const TABLE: &'static str = "atespaces";
    const NOUN: &'static str = "atespace";
    metadata_at!(metadata);
}

impl Record for ate::Tag {
    const TABLE: &'static str = "tags";
    const NOUN: &'static str = "tag";
    metadata_at!(metadata);

    fn held_snapshots(&self) -> Vec<&ate::Snapshot> {
        self.status.iter().flat_map(|status| &status.snapshot).collect()
    }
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
    /// What a build has captured and is still verifying or uploading.
    #[prost(message, optional, tag = "3")]
    pub candidate: Option<ate::Snapshot>,
    /// The server made it for actors that are launched from an image, and removes it.
    #[prost(bool, tag = "4")]
    pub is_for_image: bool,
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

    pub fn is_golden(&self, snapshot: &ate::Snapshot) -> bool {
        self.golden.as_ref().is_some_and(|golden| golden.uuid == snapshot.uuid)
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

    fn columns(&self) -> Vec<Option<String>> {
        vec![Some(self.state().name().into())]
    }

    fn is_listed(&self) -> bool {
        self.state() != TemplateState::Deleted
    }

    fn held_snapshots(&self) -> Vec<&ate::Snapshot> {
        self.golden.iter().chain(&self.candidate).collect()
    }
}
