//! What the two HTTP APIs share.

pub mod legacy;
pub mod rest;
mod words;

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use futures::future::LocalBoxFuture;
use futures::{Stream, StreamExt, TryStreamExt};
use hibernal_rest::multipart::Multipart;
use hibernal_rest::{Response, Result, Upload, header, http_status, json};
use http::header::{CONTENT_LENGTH, EXPECT, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use percent_encoding::percent_decode_str;
use serde_json::json;
use tonic::{Code, Status};

use crate::Workspace;
use crate::beneath::Place;
use crate::token::Token;

/// Many clients read no reply until they have sent all, so what is left of a body is read for this long.
const DRAIN_TIME: Duration = Duration::from_secs(5);

pub trait Api {
    /// It needs no token, since a kubelet's probe has none.
    fn health_path(&self) -> &'static str;

    fn serve<'a>(&'a self, head: &'a Parts, body: Upload<'a>) -> LocalBoxFuture<'a, Result<Response>>;
}

pub async fn answer(
    api: &dyn Api,
    request: http::Request<Incoming>,
    token: Token,
) -> http::Response<impl Body<Data = Bytes, Error = io::Error> + use<>> {
    let (head, body) = request.into_parts();
    let cut = |error| Status::invalid_argument(format!("cannot read the request's body: {error}"));
    let mut body = body.into_data_stream().map_err(cut).fuse();
    let is_probe = head.uri.path() == api.health_path() && is_reading(&head);
    let served = match token.check(&head.headers) {
        Err(refusal) if !is_probe => Err(refusal),
        _ => api.serve(&head, body.by_ref().boxed_local()).await,
    };
    if served.is_ok() || !head.headers.contains_key(EXPECT) {
        let drain = async { while let Some(Ok(_)) = body.next().await {} };
        let _ = tokio::time::timeout(DRAIN_TIME, drain).await;
    }
    served.unwrap_or_else(failure).map(|body| StreamBody::new(body.map_ok(Frame::data)))
}

fn failure(status: Status) -> Response {
    let (code, name) = match status.code() {
        Code::InvalidArgument => (http_status(&status), "INVALID_ARGUMENT"),
        Code::Unauthenticated => (http_status(&status), "UNAUTHENTICATED"),
        Code::PermissionDenied => (http_status(&status), "PERMISSION_DENIED"),
        Code::NotFound => (http_status(&status), "NOT_FOUND"),
        Code::AlreadyExists | Code::FailedPrecondition => (StatusCode::CONFLICT, "CONFLICT"),
        Code::ResourceExhausted => (StatusCode::INSUFFICIENT_STORAGE, "RESOURCE_EXHAUSTED"),
        Code::Unimplemented => (StatusCode::METHOD_NOT_ALLOWED, "METHOD_NOT_ALLOWED"),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL"),
    };
    let mut response = error(code, name, status.message());
    if code == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

fn error(code: StatusCode, name: &str, message: &str) -> Response {
    json(code, &json!({"code": name, "message": message}))
}

fn is_reading(head: &Parts) -> bool {
    matches!(head.method, Method::GET | Method::HEAD)
}

fn wrong_method(head: &Parts) -> Status {
    Status::unimplemented(format!("{} does not take {}", head.uri.path(), head.method))
}

fn no_route(head: &Parts) -> Status {
    Status::not_found(format!("this API has no {}", head.uri.path()))
}

fn decode(path: &str) -> PathBuf {
    OsString::from_vec(percent_decode_str(path).collect()).into()
}

/// A form at the start of its part named `file`, and that part's file name.
async fn form<'a>(head: &Parts, body: Upload<'a>) -> Result<(Multipart<'a>, String)> {
    let mut form = Multipart::new(header(head, "content-type").unwrap_or_default(), body)?;
    let name = form.next_file().await?;
    Ok((form, name.ok_or_else(|| Status::invalid_argument("the form has no part named `file`"))?))
}

async fn download(workspace: &Workspace, place: Place) -> Result<Response> {
    let (length, contents) = workspace.read(place).await?;
    Ok(attachment(Some(length).filter(|it| *it > 0), contents))
}

fn attachment(length: Option<u64>, contents: impl Stream<Item = Result<Bytes>> + 'static) -> Response {
    let mut response = hibernal_rest::attachment(contents.map_err(io::Error::other));
    response.headers_mut().extend(length.map(|length| (CONTENT_LENGTH, length.into())));
    response
}
