//! Reading requests and making responses, for the HTTP APIs that are translations to the guest's calls.

pub mod multipart;

use std::collections::HashMap;
use std::future::ready;
use std::io;
use std::str::FromStr;
use std::time::SystemTime;

use bytes::Bytes;
use futures::stream::{self, LocalBoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use http::header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::{Code, Status};

/// The largest JSON message that a client may send.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;

pub type Result<T> = std::result::Result<T, Status>;
pub type Upload<'a> = LocalBoxStream<'a, Result<Bytes>>;
pub type Response = http::Response<LocalBoxStream<'static, io::Result<Bytes>>>;

pub fn header<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

pub struct Query(HashMap<String, String>);

impl Query {
    pub fn of(head: &Parts) -> Self {
        Self(form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    /// An empty value counts as none.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn parse<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let malformed = |text| Status::invalid_argument(format!("{name} cannot be {text:?}"));
        self.get(name).map(|text| text.parse().map_err(|_| malformed(text))).transpose()
    }
}

pub fn too_large() -> Status {
    Status::invalid_argument(format!("a message may have at most {} MiB", MAX_MESSAGE_BYTES >> 20))
}

pub async fn read_message(mut body: Upload<'_>) -> Result<Vec<u8>> {
    let mut message = Vec::new();
    while let Some(piece) = body.try_next().await? {
        if message.len() + piece.len() > MAX_MESSAGE_BYTES {
            return Err(too_large());
        }
        message.extend_from_slice(&piece);
    }
    Ok(message)
}

/// No body at all reads as `{}`.
pub fn parse<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    serde_json::from_slice(if message.is_empty() { b"{}" } else { message })
        .map_err(|error| Status::invalid_argument(format!("cannot read the request: {error}")))
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn rfc3339(time: SystemTime) -> String {
    prost_types::Timestamp::from(time).to_string()
}

pub fn streamed(
    content_type: &'static str,
    body: impl Stream<Item = io::Result<Bytes>> + 'static,
) -> Response {
    let mut response = Response::new(body.boxed_local());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// A browser must not run a sandbox's file as a page of the gateway's own host.
pub fn attachment(body: impl Stream<Item = io::Result<Bytes>> + 'static) -> Response {
    let mut response = streamed("application/octet-stream", body);
    response.headers_mut().insert(CONTENT_DISPOSITION, HeaderValue::from_static("attachment"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("every map has text for keys")
}

pub fn json(status: StatusCode, message: &impl Serialize) -> Response {
    let body = encode(message);
    let length = body.len().into();
    let mut response = streamed("application/json", stream::once(ready(Ok(body.into()))));
    response.headers_mut().insert(CONTENT_LENGTH, length);
    *response.status_mut() = status;
    response
}

pub fn no_content() -> Response {
    let mut response = Response::new(stream::empty().boxed_local());
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

pub fn http_status(status: &Status) -> StatusCode {
    match status.code() {
        Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::AlreadyExists => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Aborted | Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
