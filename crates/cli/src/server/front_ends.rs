//! What the gateway serves besides actors' ports. Each is a client of the API.

use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use hibernal_api::client::Channel;
use hibernal_api::hibernal::StreamEventsRequest;
use hibernal_api::hibernal::hibernal_client::HibernalClient;
use hibernal_api::names::ActorKey;
use hibernal_console::Console;
use hibernal_control::Endpoint;
use hibernal_e2b::{E2b, Outcome};
use hibernal_ingress::{Claim, Config, EventSource, Events, FrontEnd, Upload};
use http::request::Parts;
use http_body_util::BodyExt;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tracing::Instrument;

pub struct FrontEnds {
    pub console: Arc<Console>,
    pub e2b: Arc<E2b>,
    /// With the gateway's own rights.
    channel: Channel,
}

impl FrontEnds {
    /// `channel` adds no credential, and `own` adds the gateway's.
    pub fn new(
        channel: Channel,
        own: Channel,
        e2b: hibernal_e2b::Config,
        console: hibernal_console::Config,
    ) -> Arc<Self> {
        let e2b = E2b::new(e2b, channel.clone(), own.clone());
        Arc::new(Self { console: Console::start(console, channel), e2b, channel: own })
    }

    pub fn added_to(self: &Arc<Self>, config: Config) -> Config {
        Config { front_end: Some(self.clone()), events: Some(self.clone()), ..config }
    }
}

/// To the API in this process. Calls run on the current runtime, whichever thread makes them.
pub fn channel_to(endpoint: Endpoint) -> Channel {
    let runtime = tokio::runtime::Handle::current();
    Channel::new(tower::service_fn(move |request| {
        let call = endpoint.clone().answer(request, None, Arc::default()).in_current_span();
        let call = AbortOnDropHandle::new(runtime.spawn(call));
        async { Ok(call.await?) }
    }))
}

#[async_trait(?Send)]
impl FrontEnd for FrontEnds {
    async fn claim(&self, head: &mut Parts, body: &mut Upload, welcome: &dyn Fn()) -> Option<Claim> {
        let cut = |error| Status::invalid_argument(format!("cannot read the request's body: {error}"));
        let body = body.into_data_stream().map_err(cut).boxed_local();
        // First, since E2B's routes take any host, and serve actors' files.
        if self.console.claims(head) {
            return Some(Claim::Answer(self.console.answer(head, body, welcome).await.into()));
        }
        Some(match self.e2b.handle(head, body, welcome).await? {
            Outcome::Answer(response) => Claim::Answer(response),
            Outcome::Forward(actor, port) => Claim::Forward(actor, port),
        })
    }
}

#[async_trait(?Send)]
impl EventSource for FrontEnds {
    async fn follow(&self, actor: &ActorKey, after_id: i64) -> Result<Events, Status> {
        let request = StreamEventsRequest { actor: Some(actor.to_ref()), after_id, follow: true };
        Ok(HibernalClient::new(self.channel.clone()).stream_events(request).await?.into_inner().boxed())
    }
}
