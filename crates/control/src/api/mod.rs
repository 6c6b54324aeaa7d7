//! The control plane as others see it: the gRPC services, and what the two gateways ask of it.

/// Implements a service: each listed call is let in and then answered by its body, and after `;` come
/// the methods whose requests stream.
macro_rules! serve {
    (
        $service:path, |$control:ident, $request:ident, $caller:ident|
        $($rpc:ident($input:ty) -> $reply:ty $body:block)* $(; $($more:tt)*)?
    ) => {
        #[async_trait::async_trait]
        #[allow(unused_variables)]
        impl $service for super::Api {
            $(async fn $rpc(&self, request: tonic::Request<$input>) -> Result<tonic::Response<$reply>> {
                let ($request, $caller) = self.let_in(request).await?;
                self.0.detached(|$control| async move $body).await.map(tonic::Response::new)
            })*
            $($($more)*)?
        }
    };
}

mod endpoint;
mod hibernal;
mod observe;
mod pre_v1;
mod substrate;
mod workspace;

use std::sync::Arc;

use async_trait::async_trait;
use hibernal_api::admit::{Admit, admit};
use hibernal_api::entrance::Waker;
use hibernal_api::names::ActorKey;
use tonic::{Request, Status};

pub use self::endpoint::Endpoint;
use crate::Control;
use crate::access::{Caller, Guarded};
use crate::errors::Result;
use crate::locks::Taker;

#[derive(Clone)]
pub struct Api(pub Arc<Control>);

impl Api {
    /// Checks the caller's rights, and then the request.
    async fn let_in<R: Admit + Guarded>(&self, mut request: Request<R>) -> Result<(R, Caller)> {
        let caller: Caller =
            request.extensions_mut().remove().ok_or_else(|| Status::internal("nobody is calling"))?;
        self.0.authorize(&caller, &request.get_ref().needs()).await?;
        Ok((admit(request, &self.0.config.gates)?, caller))
    }
}

#[async_trait]
impl Waker for Api {
    /// The ingress never drops a wake, so this need not be detached.
    async fn wake(&self, actor: &ActorKey) -> Result<()> {
        let _counted = self.0.operations.token();
        if self.0.stopping.is_cancelled() {
            return Err(crate::errors::stopping());
        }
        self.0.lock_awake(&actor.to_ref(), Taker::Waiter).await.map(drop)
    }
}

/// Admission has checked that the required fields are there.
fn given<T: Default>(field: Option<T>) -> T {
    field.unwrap_or_default()
}
