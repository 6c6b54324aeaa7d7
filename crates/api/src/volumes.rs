//! External volumes, as they are recorded and as a node is told of them.

use std::collections::BTreeMap;

use crate::ate;

pub type Entries = BTreeMap<String, String>;

/// A part of a cluster, such as a zone, in a driver's own terms.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Topology {
    #[prost(btree_map = "string, string", tag = "1")]
    pub segments: Entries,
}

/// It holds all that it needs of its StorageClass, which may be changed or deleted afterwards.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Volume {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(int64, tag = "2")]
    pub capacity_bytes: i64,
    #[prost(string, tag = "3")]
    pub driver: String,
    #[prost(btree_map = "string, string", tag = "4")]
    pub parameters: Entries,
    #[prost(string, tag = "5")]
    pub fs_type: String,
    #[prost(string, repeated, tag = "6")]
    pub mount_flags: Vec<String>,
    /// It outlives its actor.
    #[prost(bool, tag = "7")]
    pub is_retained: bool,
    /// Where it may be made, and then where it can be reached. With none, anywhere.
    #[prost(message, repeated, tag = "8")]
    pub topologies: Vec<Topology>,
    /// Set before the driver is asked to make it, so that the same can be asked again.
    #[prost(message, optional, tag = "9")]
    pub ordered_for: Option<Topology>,
    /// Empty until the driver has answered.
    #[prost(string, tag = "10")]
    pub id: String,
    #[prost(btree_map = "string, string", tag = "11")]
    pub context: Entries,
    /// The driver's id of the node that it is, or may be, attached to.
    #[prost(string, tag = "12")]
    pub attached_to: String,
}

/// A node, as a driver knows it.
#[derive(Clone, PartialEq, prost::Message)]
pub struct VolumeHost {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, required, tag = "2")]
    pub topology: Topology,
}

/// A volume that has been attached to a node, for that node to mount.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Attachment {
    #[prost(message, required, tag = "1")]
    pub volume: Volume,
    /// Where the driver listens on that node.
    #[prost(string, tag = "2")]
    pub socket: String,
    #[prost(btree_map = "string, string", tag = "3")]
    pub context: Entries,
    /// Its actor has never run.
    #[prost(bool, tag = "4")]
    pub is_new: bool,
}

impl Volume {
    pub fn suits(&self, host: &VolumeHost) -> bool {
        let holds_host = |place: &Topology| {
            place.segments.iter().all(|(key, value)| host.topology.segments.get(key) == Some(value))
        };
        // An order that has had no answer may have been carried out.
        let unanswered = self.ordered_for.as_ref().filter(|_| self.id.is_empty());
        unanswered.is_none_or(holds_host)
            && (self.topologies.is_empty() || self.topologies.iter().any(holds_host))
    }
}

impl ate::ActorTemplate {
    /// Each with its name.
    pub fn external_volumes(&self) -> impl Iterator<Item = (&str, &ate::ExternalVolumeTemplate)> {
        self.volumes
            .iter()
            .filter_map(|it| Some((it.name.as_str(), it.external.as_ref()?.template.as_ref()?)))
    }
}
