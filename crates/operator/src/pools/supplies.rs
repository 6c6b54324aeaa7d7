//! What Pods need in their own namespace: the CA, and the bucket's credentials.

use std::convert::Infallible;

use anyhow::{Context, Result};
use serde_json::json;

use super::Pools;
use crate::machinery::objects::{CONFIG_MAP, SECRET};
use crate::machinery::pace::{PERIOD, Pace};

pub const CA_MAP: &str = "hibernal-ca";
pub const CA_FILE: &str = "ca.pem";
pub const STORAGE_SECRET: &str = "hibernal-worker-storage";

impl Pools {
    pub(super) async fn keep_supplies(&self) -> Infallible {
        let mut pace = Pace::default();
        loop {
            let mut faults = Vec::from_iter(self.publish_ca(&self.operator.namespace).await.err());
            for namespace in self.namespaces() {
                faults.extend(self.publish_ca(namespace).await.err());
                faults.extend(self.copy_storage_secret(namespace).await.err());
            }
            pace.rest(faults, PERIOD).await;
        }
    }

    async fn publish_ca(&self, namespace: &str) -> Result<()> {
        let maps = CONFIG_MAP.within(&self.operator.client, namespace);
        maps.apply(CA_MAP, json!({"data": {CA_FILE: self.settings.ca}})).await.map(drop)
    }

    async fn copy_storage_secret(&self, namespace: &str) -> Result<()> {
        let Some(name) = &self.settings.storage_secret else { return Ok(()) };
        let (client, home) = (&self.operator.client, &self.operator.namespace);
        let secret = SECRET.within(client, home).get(name).await?;
        let secret = secret.with_context(|| format!("there is no Secret {name} in {home}"))?;
        let copy = json!({"data": secret.data["data"]});
        SECRET.within(client, namespace).apply(STORAGE_SECRET, copy).await.map(drop)
    }
}
