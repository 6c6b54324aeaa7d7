//! StorageClasses and CSIDriverConfigs.

use std::time::Duration;

use async_trait::async_trait;
use hibernal_csi::{Catalog, DriverSpec, StorageClass};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams};
use tonic::Status;

use super::{Lookups, unanswered};

const DRIVERS_PERIOD: Duration = Duration::from_secs(5);

#[async_trait]
impl Catalog for Lookups {
    async fn class(&self, name: &str) -> Result<Option<StorageClass>, Status> {
        let classes = self.all("storage.k8s.io", "StorageClass", "storageclasses");
        let class = classes.get_opt(name).await.map_err(|error| unanswered("get a StorageClass", &error))?;
        (class.map(|class| serde_json::from_value(class.data)).transpose())
            .map_err(|error| Status::failed_precondition(format!("cannot use StorageClass {name}: {error}")))
    }

    async fn drivers(&self, wanted: &[&str]) -> Result<Vec<DriverSpec>, Status> {
        let has_all = |known: &Vec<DriverSpec>| {
            wanted.iter().all(|name| known.iter().filter(|it| it.driver_name == *name).count() == 1)
        };
        let known = self.drivers.borrow().clone();
        if let Some(known) = known.filter(has_all) {
            return Ok(known);
        }
        let listed = self.list_drivers().await?;
        if self.drivers.send_replace(Some(listed.clone())).is_none() {
            tokio::spawn(self.clone().keep_listing_drivers());
        }
        Ok(listed)
    }
}

impl Lookups {
    async fn keep_listing_drivers(self) {
        loop {
            tokio::time::sleep(DRIVERS_PERIOD).await;
            if let Ok(listed) = self.list_drivers().await {
                self.drivers.send_replace(Some(listed));
            }
        }
    }

    async fn list_drivers(&self) -> Result<Vec<DriverSpec>, Status> {
        let configs =
            self.all("ate.dev", "CSIDriverConfig", "csidriverconfigs").list(&ListParams::default()).await;
        let configs = configs.map_err(|error| unanswered("list CSIDriverConfigs", &error))?;
        let spec = |config: DynamicObject| {
            let name = config.metadata.name.unwrap_or_default();
            serde_json::from_value(config.data["spec"].clone())
                .inspect_err(|error| tracing::warn!("cannot use CSIDriverConfig {name}: {error}"))
                .ok()
        };
        Ok(configs.into_iter().filter_map(spec).collect())
    }

    fn all(&self, group: &str, kind: &str, plural: &str) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", kind), plural);
        Api::all_with(self.client.clone(), &resource)
    }
}
