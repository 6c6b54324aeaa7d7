//! StorageClasses and CSIDriverConfigs.

use async_trait::async_trait;
use hibernal_csi::{Catalog, DriverSpec, StorageClass};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams};
use tonic::Status;

use super::{Lookups, unanswered};

#[async_trait]
impl Catalog for Lookups {
    async fn class(&self, name: &str) -> Result<Option<StorageClass>, Status> {
        let classes = self.all("storage.k8s.io", "StorageClass", "storageclasses");
        let class = classes.get_opt(name).await.map_err(|error| unanswered("get a StorageClass", &error))?;
        (class.map(|class| serde_json::from_value(class.data)).transpose())
            .map_err(|error| Status::failed_precondition(format!("cannot use StorageClass {name}: {error}")))
    }

    async fn drivers(&self) -> Result<Vec<DriverSpec>, Status> {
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
}

impl Lookups {
    fn all(&self, group: &str, kind: &str, plural: &str) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", kind), plural);
        Api::all_with(self.0.clone(), &resource)
    }
}
