//! Who makes a call: their way to the API, and what their short names stand for.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures::TryFutureExt;
use futures::future::BoxFuture;
use hibernal_api::ate::ObjectRef;
use hibernal_api::ate::control_client::ControlClient;
use hibernal_api::client::{Channel, Result};
use hibernal_api::hibernal::hibernal_client::HibernalClient;
use hibernal_api::hibernal::workspace_client::WorkspaceClient;
use hibernal_api::hibernal::{SignInRequest, SignInResponse};
use tokio::sync::OnceCell;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;

use crate::Settings;

const FALLBACK_ATESPACE: &str = "default";
/// A page of actors with large annotations is over tonic's default limit.
const MAX_PAGE_BYTES: usize = 128 << 20;

#[derive(Clone)]
pub struct Caller {
    /// It adds their credential.
    channel: Transport,
    pub settings: Arc<Settings>,
    identity: Arc<OnceCell<SignInResponse>>,
}

impl Caller {
    pub fn new(channel: Channel, settings: Arc<Settings>) -> Self {
        Self { channel: Transport(channel), settings, identity: Arc::default() }
    }

    pub fn control(&self) -> ControlClient<Transport> {
        ControlClient::new(self.channel.clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }

    pub fn hibernal(&self) -> HibernalClient<Transport> {
        HibernalClient::new(self.channel.clone()).max_decoding_message_size(MAX_PAGE_BYTES)
    }

    pub fn workspace(&self) -> WorkspaceClient<Transport> {
        WorkspaceClient::new(self.channel.clone())
    }

    pub async fn sign_in(&self) -> Result<&SignInResponse> {
        let mut client = self.hibernal();
        let ask = async move { Ok(client.sign_in(SignInRequest {}).await?.into_inner()) };
        self.identity.get_or_try_init(move || ask).await
    }

    /// The one that is given, or else the default.
    pub async fn atespace(&self, given: Option<String>) -> Result<String> {
        let given = given.filter(|name| !name.is_empty());
        if let Some(name) = given.or_else(|| Some(self.settings.atespace.as_ref()?.to_string())) {
            return Ok(name);
        }
        let SignInResponse { atespace: own, atespace_roles: roles, .. } = self.sign_in().await?;
        Ok(match roles.keys().next() {
            _ if !own.is_empty() => own.clone(),
            Some(only) if roles.len() == 1 => only.clone(),
            _ => FALLBACK_ATESPACE.into(),
        })
    }

    /// Reads `ATESPACE/NAME`, or a `NAME` in the default atespace.
    pub async fn resolve(&self, text: &str) -> Result<ObjectRef> {
        let (atespace, name) = text.split_once('/').unwrap_or(("", text));
        if name.is_empty() {
            return Err(Status::invalid_argument(format!("{text:?} is not NAME or ATESPACE/NAME")));
        }
        Ok(ObjectRef { atespace: self.atespace(Some(atespace.into())).await?, name: name.into() })
    }
}

/// A channel whose error is no trait object. With one, the compiler cannot tell that a call is `Send`.
#[derive(Clone)]
pub struct Transport(Channel);

impl Service<http::Request<Body>> for Transport {
    type Response = http::Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Self::Response>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll_ready(context).map_err(Status::from_error)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(self.0.call(request).map_err(Status::from_error))
    }
}
