//! What an actor has posted, as server-sent events. The gateway answers in its place, and wakes nothing.

use std::future::ready;
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use hibernal_api::hibernal::Event;
use hibernal_api::names::ActorKey;
use hibernal_proxy::headers::only_value;
use hibernal_proxy::{Busy, Refusal, Reply};
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, Response, StatusCode};
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::admission::Public;
use crate::session::{Answer, Session};
use crate::target;

pub const PATH: &str = "/.hibernal/events";
/// Under the time after which proxies drop a quiet stream.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(15);
const KEEPALIVE: Bytes = Bytes::from_static(b": keep-alive\n\n");

static LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");

pub type Events = BoxStream<'static, Result<Event, Status>>;

#[async_trait(?Send)]
pub trait EventSource: Send + Sync {
    /// Until the actor is deleted. The caller has been let in.
    async fn follow(&self, actor: &ActorKey, after_id: i64) -> Result<Events, Status>;
}

impl Session {
    pub async fn send_events(&self, busy: Busy, head: &Parts) -> Answer {
        let actor = target::actor(&self.admit(head, self.target(head), Public::Refused).await?)?;
        busy.welcome();
        if head.method != Method::GET {
            let mut response = Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "events are read by GET").reply();
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET"));
            return Ok(response);
        }
        let source = self.worker.events.as_ref();
        let source = source.ok_or(Refusal::new(StatusCode::NOT_FOUND, "this gateway serves no events"))?;
        let events = source.follow(&actor, last_event_id(head)?).await.map_err(refusal)?;

        let draining = self.worker.thread.draining.clone();
        let pieces = stream::unfold((events, draining), async |(mut events, draining)| {
            let piece = match draining.unless_set(timeout(KEEPALIVE_PERIOD, events.next())).await? {
                Ok(event) => event?.map(|event| frame(&event)).map_err(io::Error::other),
                Err(_) => Ok(KEEPALIVE),
            };
            Some((piece, (events, draining)))
        });
        // Some proxies hold the head back until the body has begun.
        let pieces = stream::once(ready(Ok(KEEPALIVE))).chain(pieces).boxed_local();
        let mut response = Response::new(Reply::Streamed { pieces, _busy: busy });
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Ok(response)
    }
}

fn last_event_id(head: &Parts) -> Result<i64, Refusal> {
    let Some(id) = only_value(&head.headers, &LAST_EVENT_ID).filter(|id| !id.is_empty()) else {
        return Ok(0);
    };
    let refusal = Refusal::new(StatusCode::BAD_REQUEST, "Last-Event-ID must be the id of an event");
    id.parse().ok().filter(|id| *id >= 0).ok_or(refusal)
}

fn refusal(status: Status) -> Refusal {
    let code = match status.code() {
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::InvalidArgument | Code::OutOfRange => StatusCode::BAD_REQUEST,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    Refusal::new(code, status.message().to_owned())
}

/// A reader ends a line at CR, LF or both, so each of them starts another `data` field.
fn frame(event: &Event) -> Bytes {
    let kind = if event.r#type.is_empty() { String::new() } else { format!("event: {}\n", event.r#type) };
    let data = event.data.replace("\r\n", "\n").replace(['\r', '\n'], "\ndata: ");
    format!("id: {}\n{kind}data: {data}\n\n", event.id).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_cannot_forge_a_field() {
        let event = Event { id: 7, r#type: "step".into(), data: "a\rid: 9\r\n\nevent: b".into(), time: None };
        assert_eq!(frame(&event), "id: 7\nevent: step\ndata: a\ndata: id: 9\ndata: \ndata: event: b\n\n");
        assert_eq!(frame(&Event { id: 1, ..Default::default() }), "id: 1\ndata: \n\n");
    }
}
