//! Where snapshots' data is, and under which key. Each stands alone, so deleting one needs no other.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_api::node::{Secret, SnapshotRef};
use hibernal_snapshot::Vault;
use hibernal_storage::{Storage, if_present};
use kube::ResourceExt;
use kube::api::DynamicObject;

use super::Settings;
use super::resources::{Origin, namespace_of};
use crate::Operator;

const KEY_SECRET: &str = "hibernal-pod-snapshots";
const KEY_FILE: &str = "key";
const KEY_CONTEXT: &str = "Hibernal Pod snapshot key, version 1";
const FOLDER: &str = "pods/snapshots";

pub struct Store {
    pub vault: Arc<Vault>,
    storage: Storage,
    key: [u8; 32],
}

impl Store {
    pub async fn open(operator: &Operator, settings: &Settings) -> Result<Self> {
        let make = || Ok([(KEY_FILE.into(), hex::encode(Secret::random().0))].into());
        let files = operator.credentials(KEY_SECRET, &make).await?;
        let key = files.get(KEY_FILE).and_then(|it| hex::decode(it.trim()).ok()?.try_into().ok());
        let key =
            key.with_context(|| format!("the Secret {KEY_SECRET} needs a `{KEY_FILE}` of 64 hex digits"))?;
        // With no room, it drops the copies. Some may be of snapshots that were deleted while no agent ran.
        Vault::new(&settings.data_dir, 0)?;
        let vault = Vault::new(&settings.data_dir, settings.cache_bytes)?;
        // A snapshot is Ready only once it is in storage, so these belong to none.
        vault.keep_unsent(&[], Duration::ZERO)?;
        Ok(Self { vault, storage: Storage::default(), key })
    }

    /// Both its place and its key follow from its namespace, so no PodSnapshot can name another's data.
    pub fn reference(&self, location: &str, namespace: &str, name: &str) -> SnapshotRef {
        let id = format!("{namespace}.{name}");
        let key = blake3::derive_key(KEY_CONTEXT, &[&self.key, id.as_bytes()].concat());
        SnapshotRef { uri: format!("{location}/{FOLDER}/{id}"), key: Secret(key) }
    }

    pub async fn has_whole(&self, snapshot: &DynamicObject) -> Result<bool> {
        let objects = self.objects(snapshot);
        for uri in &objects {
            if if_present(self.storage.size(uri).await)?.is_none() {
                return Ok(false);
            }
        }
        Ok(!objects.is_empty())
    }

    /// From storage. It may be repeated.
    pub async fn remove(&self, snapshot: &DynamicObject) -> Result<()> {
        for uri in self.objects(snapshot) {
            self.vault.remove(&uri).await?;
        }
        Ok(())
    }

    /// Drops this node's copies, some of which are in the clear.
    pub fn forget_later(&self, snapshot: &DynamicObject) {
        tokio::spawn(forget(self.vault.clone(), self.objects(snapshot)));
    }

    /// Writes an object, and deletes it.
    pub async fn probe(&self, location: &str) -> Result<()> {
        let uri = format!("{location}/{FOLDER}/probe/probe");
        self.storage.put(&uri, Vec::new()).await?;
        Ok(self.storage.delete(&uri).await?)
    }

    fn objects(&self, snapshot: &DynamicObject) -> Vec<String> {
        let Ok(origin) = Origin::of(snapshot) else { return Vec::new() };
        let folder = self.reference(&origin.location, namespace_of(snapshot), &snapshot.name_any()).uri;
        origin.objects.iter().filter(|it| !it.contains('/')).map(|it| format!("{folder}/{it}")).collect()
    }
}

pub async fn forget(vault: Arc<Vault>, objects: Vec<String>) {
    for uri in objects {
        if let Err(error) = vault.forget(&uri).await {
            tracing::warn!("cannot drop the copy of {uri}: {error}");
        }
    }
}
