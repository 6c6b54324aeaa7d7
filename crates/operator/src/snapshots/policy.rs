//! What policies and storage configs say.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hibernal_api::location::Location;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;

use super::Agent;
use super::resources::{POLICY, STORAGE_CONFIG, namespace_of};
use crate::machinery::objects::items;
use crate::pods::resources::{Texts, text};

impl Agent {
    /// From the API server, so that a policy holds from the moment that it is made.
    pub(super) async fn policies_of(&self, pod: &DynamicObject) -> Result<Vec<DynamicObject>> {
        let mut policies = POLICY.within(&self.client, namespace_of(pod)).list("").await?;
        policies.retain(|policy| selector(policy).is_ok_and(|it| it.matches(pod.labels())));
        Ok(policies)
    }

    /// Where the policy's snapshots go, if it can be served.
    pub(super) async fn location_under(&self, policy: &DynamicObject) -> Result<String> {
        let spec = &policy.data["spec"];
        selector(policy)?;
        last_access_timeout(policy)?;
        for (field, given, served) in [
            ("triggerConfig.type", &spec["triggerConfig"]["type"], "manual"),
            ("triggerConfig.postCheckpoint", &spec["triggerConfig"]["postCheckpoint"], "resume"),
            ("snapshotScope", &spec["snapshotScope"], "whole-pod"),
        ] {
            ensure!(
                given.is_null() || given == served,
                "{field} is {given}, and only \"{served}\" is served"
            );
        }
        let name = text(&spec["storageConfigName"]);
        let Some(config) = STORAGE_CONFIG.all(&self.client).get(name).await? else {
            bail!("there is no PodSnapshotStorageConfig {name}");
        };
        location(&config).with_context(|| format!("PodSnapshotStorageConfig {name}"))
    }
}

fn selector(policy: &DynamicObject) -> Result<Selector> {
    let given = LabelSelector::deserialize(&policy.data["spec"]["selector"])?;
    Selector::try_from(given).context("its selector is invalid")
}

pub fn location(config: &DynamicObject) -> Result<String> {
    let storage = &config.data["spec"]["snapshotStorageConfig"];
    let (bucket, path) = (text(&storage["gcs"]["bucket"]), text(&storage["gcs"]["path"]));
    let url = storage["url"]
        .as_str()
        .map_or_else(|| format!("gs://{bucket}/{}", path.trim_matches('/')), String::from);
    url.parse::<Location>().with_context(|| format!("cannot use {url}"))?;
    Ok(url.trim_end_matches('/').into())
}

/// The Pod's values of the labels that the policy groups by.
pub fn group_labels(policy: &DynamicObject, pod: &DynamicObject) -> Result<Texts> {
    let keys = items(&policy.data["spec"]["snapshotGroupingRules"]["groupByLabelValue"]["labels"]);
    let of_pod = |key: &str| match pod.labels().get(key) {
        Some(value) => Ok((key.to_owned(), value.clone())),
        None => bail!("the Pod has no label {key}, by which PodSnapshotPolicy {} groups", policy.name_any()),
    };
    keys.iter().map(text).map(of_pod).collect()
}

pub fn as_selector(labels: &Texts) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

pub fn most_in_group(policy: &DynamicObject) -> Option<usize> {
    let rules = &policy.data["spec"]["snapshotGroupingRules"]["groupByLabelValue"];
    rules["groupRetentionPolicy"]["maxSnapshotCountPerGroup"].as_u64()?.try_into().ok()
}

pub fn last_access_timeout(policy: &DynamicObject) -> Result<Option<Duration>> {
    let given = policy.data["spec"]["retentionConfig"]["lastAccessTimeout"].as_str();
    given.map(humantime::parse_duration).transpose().context("write lastAccessTimeout like 7d or 90m")
}
