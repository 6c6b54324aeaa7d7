//! What gateways and nodes in other processes ask, beyond what `up`'s do.

use async_trait::async_trait;
use hibernal_api::access::{Certified, Proof, Role};
use hibernal_api::cached::Validity;
use hibernal_api::cluster::{Epochs, MEMBER_ID_PREFIX, Oracle};

use crate::Api;
use crate::errors::Result;

/// What a gateway calls for a request that it has let in itself: one for an actor's events, or one with an
/// E2B sandbox's token. The last stands for a whole service.
const GATEWAYS_CALLS: [&str; 4] = [
    "/hibernal.v1.Hibernal/StreamEvents",
    "/substrate.ateapi.v1.Control/ListActors",
    "/substrate.ateapi.v1.Control/UpdateActor",
    "/hibernal.v1.Workspace/",
];

/// Whether a gateway may make this call by its certificate alone.
pub fn is_gateways_own(proof: Proof<'_>, path: &str) -> bool {
    let Proof::Certificate(Certified(id)) = proof else { return false };
    id.strip_prefix(MEMBER_ID_PREFIX).is_some_and(|member| member.starts_with("gateway/"))
        && GATEWAYS_CALLS.iter().any(|it| if it.ends_with('/') { path.starts_with(it) } else { path == *it })
}

#[async_trait]
impl Oracle for Api {
    fn epochs(&self) -> Epochs {
        Epochs {
            access: self.0.access.epoch.clone(),
            links: self.0.access.links_epoch.clone(),
            ports: self.0.access.ports_epoch.clone(),
            rules: self.0.epochs.rules.clone(),
            credentials: self.0.epochs.credentials.clone(),
        }
    }

    async fn admit_viewer(&self, proof: Proof<'_>) -> Result<Validity> {
        let (caller, validity) = self.0.authenticate(proof).await?;
        self.0.require(caller.user(), Role::Viewer, "").await.map(|()| validity)
    }

    fn e2b_key(&self) -> [u8; 32] {
        blake3::derive_key("hibernal e2b sandbox tokens v1", self.0.config.access.token.as_bytes())
    }
}
