//! The Secret that control replicas share: made once, and never changed here.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::json;

use crate::machinery::objects::Objects;

pub type Files = BTreeMap<String, String>;

/// It has no owner, so that it outlasts the chart: without it no snapshot opens.
pub async fn read_or_make(secrets: &Objects, name: &str, make: &dyn Fn() -> Result<Files>) -> Result<Files> {
    let mut secret = secrets.get(name).await?;
    if secret.is_none() {
        if secrets.create(name, json!({"stringData": make()?})).await?.is_some() {
            tracing::info!("made the Secret {name}; back it up, since no snapshot opens without it");
        }
        secret = secrets.get(name).await?;
    }
    let secret = secret.with_context(|| format!("cannot make the Secret {name}; check its namespace"))?;
    let files = BTreeMap::<String, ByteString>::deserialize(&secret.data["data"]).unwrap_or_default();
    Ok(files.into_iter().map(|(name, bytes)| (name, String::from_utf8_lossy(&bytes.0).into())).collect())
}
