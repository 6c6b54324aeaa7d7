//! What can be read off a message.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::ate;

impl ate::ActorTemplate {
    /// Those of its containers, and then those of its volumes.
    pub fn image_references(&self) -> impl Iterator<Item = &str> {
        let volumes =
            self.volumes.iter().filter_map(|volume| Some(volume.image.as_ref()?.reference.as_str()));
        self.containers.iter().map(|container| container.image.as_str()).chain(volumes)
    }
}

impl ate::Resources {
    pub fn disk_or_default(&self) -> i64 {
        if self.disk_bytes > 0 { self.disk_bytes } else { 10 << 30 }
    }
}

impl ate::Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}

impl ate::Snapshot {
    pub fn uri(&self) -> &str {
        let object = self.durable_snapshot.as_ref().and_then(|storage| storage.object.as_ref());
        object.map_or("", |object| &object.snapshot_uri)
    }

    pub fn is_durable(&self) -> bool {
        self.durable_snapshot.as_ref().is_some_and(|it| it.state() == ate::SnapshotStorageState::Completed)
    }

    pub fn set_durable(&mut self) {
        self.durable_snapshot.get_or_insert_default().set_state(ate::SnapshotStorageState::Completed);
    }
}

/// Each is `None` for never.
impl ate::Policy {
    pub fn freeze(&self) -> Option<Duration> {
        positive(self.freeze_after)
    }

    pub fn suspend(&self) -> Option<Duration> {
        positive(self.suspend_after)
    }

    pub fn delete(&self) -> Option<Duration> {
        positive(self.delete_after)
    }

    pub fn checkpoint(&self) -> Option<Duration> {
        positive(self.checkpoint_every)
    }
}

fn positive(duration: Option<prost_types::Duration>) -> Option<Duration> {
    Duration::try_from(duration?).ok().filter(|duration| !duration.is_zero())
}
