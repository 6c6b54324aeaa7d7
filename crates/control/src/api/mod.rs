//! The gRPC services, and the ingress's way to wake an actor.

/// Implements a service: each listed call is admitted and then answered by its body, and after `;` come
/// the methods that stream.
macro_rules! serve {
    ($service:path, |$control:ident, $request:ident| $($rpc:ident($input:ty) -> $reply:ty $body:block)* $(; $($more:tt)*)?) => {
        #[async_trait::async_trait]
        impl $service for super::Api {
            $(async fn $rpc(&self, request: tonic::Request<$input>) -> Result<tonic::Response<$reply>> {
                self.answer(request, |$control, #[allow(unused_variables)] $request| async move $body).await
            })*
            $($($more)*)?
        }
    };
}

mod hibernal;
mod substrate;

use std::sync::Arc;

use async_trait::async_trait;
use hibernal_api::DESCRIPTOR_SET;
use hibernal_api::admit::{Admit, admit};
use hibernal_api::ate::control_server::ControlServer;
use hibernal_api::entrance::{Token, Waker};
use hibernal_api::hibernal::hibernal_server::HibernalServer;
use hibernal_api::names::ActorKey;
use tonic::service::interceptor::InterceptedService;
use tonic::service::{Interceptor, Routes};
use tonic::{Request, Response, Status};

use crate::Control;
use crate::errors::Result;
use crate::locks::Taker;

/// Above the largest template that validation allows.
const MAX_REQUEST_BYTES: usize = 32 << 20;

/// Everything but health needs `token`.
pub async fn routes(control: Arc<Control>, token: Token) -> Routes {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<ControlServer<Api>>().await;
    health.set_serving::<HibernalServer<Api>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    const CHECKED: &str = "the build checked the descriptors";
    let (api, bearer) = (Api(control), Bearer(token));
    Routes::new(health_service)
        .add_service(
            bearer.guard(ControlServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES)),
        )
        .add_service(bearer.guard(HibernalServer::new(api)))
        .add_service(bearer.guard(reflection().build_v1().expect(CHECKED)))
        .add_service(bearer.guard(reflection().build_v1alpha().expect(CHECKED)))
}

pub fn waker(control: Arc<Control>) -> Arc<dyn Waker> {
    Arc::new(Api(control))
}

#[derive(Clone)]
struct Bearer(Token);

impl Bearer {
    fn guard<S>(&self, service: S) -> InterceptedService<S, Self> {
        InterceptedService::new(service, self.clone())
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>> {
        let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
        match header.and_then(|value| value.split_once(' ')) {
            Some((scheme, token))
                if scheme.eq_ignore_ascii_case("bearer") && self.0.matches(token.trim().as_bytes()) =>
            {
                Ok(request)
            }
            _ => {
                Err(Status::unauthenticated("send \"authorization: Bearer TOKEN\" with this server's token"))
            }
        }
    }
}

#[derive(Clone)]
struct Api(Arc<Control>);

impl Api {
    /// Admits a request, and answers it whether or not its caller stays.
    async fn answer<R, T, F>(
        &self,
        request: Request<R>,
        handle: impl FnOnce(Arc<Control>, R) -> F,
    ) -> Result<Response<T>>
    where
        R: Admit,
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let request = admit(request, &self.0.config.gates)?;
        self.0.detached(|control| handle(control, request)).await.map(Response::new)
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
