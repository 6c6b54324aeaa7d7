//! Reading requests and making responses.

use std::io;

use bytes::Bytes;
use futures::stream::{self, LocalBoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use hibernal_api::client::Result;
use http::header::CONTENT_LENGTH;
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tonic::{Code, Status};

const MAX_REQUEST_BYTES: usize = 1 << 20;

/// Actors' pages are of the same site, so the console lets no other origin frame it, load it or keep a
/// handle on its window. Its own script cannot turn text into markup.
const GUARDS: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("origin-agent-cluster", "?1"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

pub type Upload<'a> = LocalBoxStream<'a, Result<Bytes>>;
pub type Response = http::Response<LocalBoxStream<'static, io::Result<Bytes>>>;

pub async fn read<T: DeserializeOwned>(mut body: Upload<'_>) -> Result<T> {
    let mut text = Vec::new();
    while let Some(piece) = body.try_next().await? {
        if text.len() + piece.len() > MAX_REQUEST_BYTES {
            return Err(malformed(format_args!("it is over {} MiB", MAX_REQUEST_BYTES >> 20)));
        }
        text.extend_from_slice(&piece);
    }
    serde_json::from_slice(&text).map_err(malformed)
}

pub fn malformed(problem: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("cannot read the request: {problem}"))
}

pub fn streamed(content_type: &'static str, body: impl Stream<Item = Bytes> + 'static) -> Response {
    let mut response = Response::new(body.map(Ok).boxed_local());
    for (name, value) in GUARDS.into_iter().chain([("content-type", content_type)]) {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub fn whole(content_type: &'static str, body: Bytes) -> Response {
    let length = body.len().into();
    let mut response = streamed(content_type, stream::iter([body]));
    response.headers_mut().insert(CONTENT_LENGTH, length);
    response
}

pub fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(message).map_err(|error| Status::internal(format!("cannot write the reply: {error}")))
}

pub fn encoded(text: Vec<u8>) -> Response {
    whole("application/json", text.into())
}

pub fn json(message: Value) -> Response {
    encoded(message.to_string().into())
}

pub fn failure(status: &Status) -> Value {
    json!({"code": format!("{:?}", status.code()), "message": status.message()})
}

/// The page goes by the code in the body.
pub fn refusal(status: Status) -> Response {
    let mut response = json(failure(&status));
    *response.status_mut() = match status.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Internal | Code::Unknown | Code::Unavailable => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    };
    response
}

/// For work that would hold up the gateway's other requests.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Status::internal(error.to_string()))
}
