//! The catalog of a machine that has no Kubernetes: one YAML file, read anew for each question.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use hibernal_api::volumes::Entries;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tonic::Status;

use crate::catalog::{ReclaimPolicy, TopologyTerm};
use crate::{Catalog, DriverSpec, StorageClass, connect};

pub struct CatalogFile(PathBuf);

#[derive(Default)]
struct Contents {
    classes: HashMap<String, StorageClass>,
    drivers: HashMap<String, DriverSpec>,
}

/// The fields of both kinds, so that a misspelt one is refused.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Document {
    kind: String,
    metadata: Metadata,
    spec: Option<DriverSpec>,
    provisioner: String,
    parameters: Option<Entries>,
    mount_options: Option<Vec<String>>,
    reclaim_policy: ReclaimPolicy,
    allowed_topologies: Vec<TopologyTerm>,
    #[serde(rename = "apiVersion")]
    _version: IgnoredAny,
    #[serde(rename = "volumeBindingMode")]
    _binding: IgnoredAny,
    #[serde(rename = "allowVolumeExpansion")]
    _expansion: IgnoredAny,
}

#[derive(Default, Deserialize)]
struct Metadata {
    name: String,
}

impl CatalogFile {
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = Self(path);
        file.read().map(|_| file)
    }

    fn read(&self) -> Result<Contents> {
        let contents = std::fs::read_to_string(&self.0).map_err(Into::into).and_then(|text| parse(&text));
        contents.with_context(|| format!("cannot use {}", self.0.display()))
    }

    fn contents(&self) -> Result<Contents, Status> {
        self.read().map_err(|error| {
            tracing::error!("{error:#}");
            Status::unavailable("the server cannot use its --volume-config; see its log")
        })
    }
}

#[async_trait]
impl Catalog for CatalogFile {
    async fn class(&self, name: &str) -> Result<Option<StorageClass>, Status> {
        Ok(self.contents()?.classes.remove(name))
    }

    async fn drivers(&self, _: &[&str]) -> Result<Vec<DriverSpec>, Status> {
        Ok(self.contents()?.drivers.into_values().collect())
    }
}

fn parse(text: &str) -> Result<Contents> {
    let mut contents = Contents::default();
    for document in serde_saphyr::from_multiple::<Document>(text.trim_start_matches('\u{feff}'))? {
        let Document { kind, metadata: Metadata { name }, .. } = &document;
        let (kind, name) = (kind.clone(), name.clone());
        contents.add(document).with_context(|| format!("{kind} {name:?}"))?;
    }
    Ok(contents)
}

impl Contents {
    fn add(&mut self, document: Document) -> Result<()> {
        let is_repeated = match document.kind.as_str() {
            "StorageClass" => {
                ensure!(!document.metadata.name.is_empty(), "metadata.name is required");
                ensure!(!document.provisioner.is_empty(), "provisioner is required");
                let class = StorageClass {
                    provisioner: document.provisioner,
                    parameters: document.parameters.unwrap_or_default(),
                    mount_options: document.mount_options.unwrap_or_default(),
                    reclaim_policy: document.reclaim_policy,
                    allowed_topologies: document.allowed_topologies,
                };
                self.classes.insert(document.metadata.name, class).is_some()
            }
            "CSIDriverConfig" => {
                let driver = document.spec.context("spec is required")?;
                connect::endpoint(&driver.controller_endpoint, driver.tls.enabled)?;
                connect::endpoint(&driver.node_socket(), false)?;
                self.drivers.insert(driver.driver_name.clone(), driver).is_some()
            }
            _ => bail!("the kind must be StorageClass or CSIDriverConfig"),
        };
        ensure!(!is_repeated, "it is there twice");
        Ok(())
    }
}
