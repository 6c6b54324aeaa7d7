//! Secrets, as credentials for the egress gateway.

use async_trait::async_trait;
use hibernal_api::egress::KubernetesSecrets;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use tonic::Status;

use super::{Lookups, unanswered};

#[async_trait]
impl KubernetesSecrets for Lookups {
    async fn read(&self, namespace: &str, name: &str, key: &str) -> Result<Option<Vec<u8>>, Status> {
        match Api::<Secret>::namespaced(self.client.clone(), namespace).get_opt(name).await {
            Ok(secret) => Ok(secret.and_then(|secret| Some(secret.data?.remove(key)?.0))),
            Err(kube::Error::Api(refusal)) if refusal.is_forbidden() => Err(Status::permission_denied(
                format!("Kubernetes does not let the server read {namespace}/{name}"),
            )),
            Err(error) => Err(unanswered("get a Secret", &error)),
        }
    }
}
