//! Clients of the public API, for the front ends that translate to it.

use std::time::Duration;

use crate::ate::control_client::ControlClient;
use crate::hibernal::hibernal_client::HibernalClient;
use crate::hibernal::workspace_client::WorkspaceClient;
use futures::{Stream, TryStreamExt};
use http::HeaderValue;
use http::header::AUTHORIZATION;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::ReceiverStream;
use tonic::body::Body;
use tonic::{Code, Status};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

/// Long enough for another call's checkpoint to end.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(25);

pub type Result<T> = std::result::Result<T, Status>;
pub type Channel = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, BoxError>;

pub fn with_bearer(channel: &Channel, bearer: &[u8]) -> Result<Channel> {
    let value = HeaderValue::from_bytes(&[b"Bearer ", bearer].concat())
        .map_err(|_| Status::unauthenticated("the token does not fit in a header"))?;
    Ok(Channel::new(channel.clone().map_request(move |mut request: http::Request<Body>| {
        request.headers_mut().insert(AUTHORIZATION, value.clone());
        request
    })))
}

pub struct Api(Channel);

impl Api {
    pub fn new(channel: &Channel, bearer: &[u8]) -> Result<Self> {
        with_bearer(channel, bearer).map(Self)
    }

    /// For a channel that adds its own credential.
    pub fn over(channel: Channel) -> Self {
        Self(channel)
    }

    /// A page of actors with large annotations is over tonic's default limit.
    pub fn control(&self) -> ControlClient<Channel> {
        ControlClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn hibernal(&self) -> HibernalClient<Channel> {
        HibernalClient::new(self.0.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn workspace(&self) -> WorkspaceClient<Channel> {
        WorkspaceClient::new(self.0.clone())
    }
}

/// Tries again while the actor is busy with another operation.
pub async fn patiently<T>(call: impl AsyncFn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match call().await {
            Err(status) if status.code() == Code::Aborted && Instant::now() < deadline => {
                sleep(RETRY_PAUSE).await
            }
            outcome => return outcome,
        }
    }
}

/// `None` in place of NOT_FOUND.
pub fn optional<T>(reply: Result<tonic::Response<T>>) -> Result<Option<T>> {
    match reply {
        Err(status) if status.code() == Code::NotFound => Ok(None),
        reply => Ok(Some(reply?.into_inner())),
    }
}

/// Makes a call with a stream of requests that may itself fail, which cancels the call.
pub async fn feed<Q, R>(
    requests: impl Stream<Item = Result<Q>>,
    call: impl AsyncFnOnce(ReceiverStream<Q>) -> Result<tonic::Response<R>>,
) -> Result<R> {
    let (sender, receiver) = mpsc::channel(2);
    let send = async move {
        let mut requests = std::pin::pin!(requests);
        // If the call has stopped reading, it will say why.
        while let Some(request) = requests.try_next().await?
            && sender.send(request).await.is_ok()
        {}
        Ok(())
    };
    Ok(tokio::try_join!(send, call(ReceiverStream::new(receiver)))?.1.into_inner())
}
