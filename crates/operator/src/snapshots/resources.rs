//! The kinds, and the fields that several passes read.

use anyhow::{Context, Result};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::{Deserialize, Serialize};

use crate::machinery::conditions::is_true;
use crate::machinery::objects::{Kind, is_deleting};
use crate::pods::resources::{SANDBOX, controller_name, controller_uid, text, time};

const GROUP: &str = "podsnapshot.gke.io";

pub const SNAPSHOT: Kind = Kind::new(GROUP, "PodSnapshot", "podsnapshots");
pub const TRIGGER: Kind = Kind::new(GROUP, "PodSnapshotManualTrigger", "podsnapshotmanualtriggers");
pub const POLICY: Kind = Kind::new(GROUP, "PodSnapshotPolicy", "podsnapshotpolicies");
pub const STORAGE_CONFIG: Kind = Kind::new(GROUP, "PodSnapshotStorageConfig", "podsnapshotstorageconfigs");

/// On a Pod: the snapshot that it must be restored from.
pub const WANTED_SNAPSHOT: &str = "podsnapshot.gke.io/ps-name";
pub const ORIGIN_POD: &str = "podsnapshot.gke.io/origin-pod";
/// A snapshot's label: see `owner_of`.
pub const OWNER: &str = "hibernal.internal/owner-uid";
pub const FINALIZER: &str = "hibernal.internal/stored-data";

/// A snapshot's `spec.origin`, which is ours and not GKE's.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Origin {
    pub node: String,
    pub pod_spec_hash: String,
    /// As a label selector.
    pub group: String,
    /// The storage config's URL at that time.
    pub location: String,
    /// The last part of each one's name.
    pub objects: Vec<String>,
    /// It outlasts a backup, which the creation time does not.
    pub taken_at: Time,
}

impl Origin {
    pub fn of(snapshot: &DynamicObject) -> Result<Self> {
        Self::deserialize(&snapshot.data["spec"]["origin"]).context("no agent made this PodSnapshot")
    }
}

pub fn group_of(snapshot: &DynamicObject) -> &str {
    text(&snapshot.data["spec"]["origin"]["group"])
}

pub fn policy_of(snapshot: &DynamicObject) -> &str {
    text(&snapshot.data["spec"]["policyName"])
}

pub fn is_usable(snapshot: &DynamicObject) -> bool {
    is_true(snapshot, "Ready") && !is_deleting(snapshot)
}

pub fn newest_first(one: &DynamicObject, other: &DynamicObject) -> std::cmp::Ordering {
    let taken = |it: &DynamicObject| time(&it.data["spec"]["origin"]["takenAt"]);
    taken(other).cmp(&taken(one)).then_with(|| one.metadata.name.cmp(&other.metadata.name))
}

/// What a Pod shares with those that replace it. A name may be used again, and a uid cannot.
pub fn owner_of(pod: &DynamicObject) -> String {
    match controller_uid(pod) {
        Some(uid) if controller_name(pod, SANDBOX).is_some() => uid.into(),
        // Each replica is an owner.
        Some(uid) => format!("{uid}.{:.16}", blake3::hash(pod.name_any().as_bytes()).to_hex()),
        None => uid_of(pod).into(),
    }
}

pub fn uid_of(object: &DynamicObject) -> &str {
    object.metadata.uid.as_deref().unwrap_or_default()
}

pub fn namespace_of(object: &DynamicObject) -> &str {
    object.metadata.namespace.as_deref().unwrap_or_default()
}
