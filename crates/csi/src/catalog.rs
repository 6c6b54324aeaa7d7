//! Storage classes and drivers, in the form that Kubernetes gives them.

use async_trait::async_trait;
use hibernal_api::volumes::{Entries, Topology, Volume};
use serde::Deserialize;
use tonic::Status;

/// Parameters under this are for Kubernetes' provisioner, and no driver is given them.
const RESERVED: &str = "csi.storage.k8s.io/";

#[async_trait]
pub trait Catalog: Send + Sync + 'static {
    async fn class(&self, name: &str) -> Result<Option<StorageClass>, Status>;

    /// They may be a few seconds old, if those that are `wanted` are among them.
    async fn drivers(&self, wanted: &[&str]) -> Result<Vec<DriverSpec>, Status>;
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageClass {
    pub(crate) provisioner: String,
    pub(crate) parameters: Entries,
    pub(crate) mount_options: Vec<String>,
    pub(crate) reclaim_policy: ReclaimPolicy,
    pub(crate) allowed_topologies: Vec<TopologyTerm>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
pub(crate) enum ReclaimPolicy {
    #[default]
    Delete,
    Retain,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TopologyTerm {
    match_label_expressions: Vec<OneOf>,
}

#[derive(Clone, Deserialize)]
struct OneOf {
    key: String,
    values: Vec<String>,
}

/// The `spec` of a CSIDriverConfig.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DriverSpec {
    pub driver_name: String,
    pub(crate) controller_endpoint: String,
    #[serde(default)]
    node_socket_override: String,
    #[serde(default)]
    pub(crate) tls: Tls,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Tls {
    pub(crate) enabled: bool,
    pub(crate) use_pod_identity: bool,
    pub(crate) server_name: String,
}

impl StorageClass {
    /// A volume of this class that is yet to be made, or what is wrong with the class.
    pub fn volume(&self, name: &str, capacity_bytes: i64) -> Result<Volume, String> {
        let (mut reserved, parameters): (Entries, Entries) =
            self.parameters.clone().into_iter().partition(|(key, _)| key.starts_with(RESERVED));
        let fs_type = reserved.remove(&format!("{RESERVED}fstype")).unwrap_or_default();
        // We never expand or modify a volume, so the secrets for that are not missed.
        if let Some(key) = reserved.keys().find(|key| !key.contains("-expand-") && !key.contains("-modify-"))
        {
            return Err(format!("the parameter {key} is not supported"));
        }
        Ok(Volume {
            name: name.into(),
            capacity_bytes,
            driver: self.provisioner.clone(),
            parameters,
            fs_type,
            mount_flags: self.mount_options.clone(),
            is_retained: self.reclaim_policy == ReclaimPolicy::Retain,
            topologies: self.allowed_topologies.iter().flat_map(TopologyTerm::combinations).collect(),
            ..Default::default()
        })
    }
}

impl TopologyTerm {
    fn combinations(&self) -> Vec<Topology> {
        self.match_label_expressions.iter().fold(
            vec![Topology::default()],
            |so_far, OneOf { key, values }| {
                let narrowed = |mut place: Topology, value: &String| {
                    place.segments.insert(key.clone(), value.clone());
                    place
                };
                so_far
                    .iter()
                    .flat_map(|place| values.iter().map(|value| narrowed(place.clone(), value)))
                    .collect()
            },
        )
    }
}

impl DriverSpec {
    pub fn node_socket(&self) -> String {
        match self.node_socket_override.as_str() {
            "" => format!("unix:///var/lib/kubelet/plugins/{}/csi.sock", self.driver_name),
            socket => socket.into(),
        }
    }
}
