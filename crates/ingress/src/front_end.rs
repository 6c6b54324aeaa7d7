//! Lets another API share the gateway's address. It sees only requests that name no actor in our way.

use async_trait::async_trait;
use hibernal_api::names::ActorKey;
use hibernal_proxy::{Busy, Pieces, Refusal, Upload};
use http::Response;
use http::request::Parts;

use crate::session::Session;
use crate::target;

pub enum Claim {
    Answer(Box<Response<Pieces>>),
    /// The front end has let the request in, and taken its own headers off.
    Forward(ActorKey, u16),
}

/// It runs on the gateway's threads.
#[async_trait(?Send)]
pub trait FrontEnd: Send + Sync {
    /// `None` for a request that is not its own. It calls `welcome` once it knows the caller, since a
    /// stranger's connection is soon closed.
    async fn claim(&self, head: &mut Parts, body: &mut Upload, welcome: &dyn Fn()) -> Option<Claim>;
}

impl Session {
    /// For a request that has no target. It gets `refusal` unless the front end takes it.
    pub async fn offer(
        &self,
        busy: &Busy,
        head: &mut Parts,
        body: &mut Upload,
        refusal: Refusal,
    ) -> Result<Claim, Refusal> {
        if let Some(front_end) = &self.worker.front_end
            && !target::is_named(head, self.worker.domain.as_deref())
            && let Some(claim) = front_end.claim(head, body, &|| busy.welcome()).await
        {
            return Ok(claim);
        }
        self.authenticate(head).await.and(Err(refusal))
    }
}
