//! The answers that the gateway gives in an actor's place.

use std::borrow::Cow;

use bytes::Bytes;
use http::header::{ALLOW, CONTENT_TYPE};
use http::{HeaderValue, Response, StatusCode};

use crate::body::Reply;

#[derive(Debug, Clone)]
pub struct Refusal {
    pub status: StatusCode,
    reason: Cow<'static, str>,
}

impl Refusal {
    pub fn new(status: StatusCode, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { status, reason: reason.into() }
    }

    pub fn unavailable(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    pub fn only_connect() -> Response<Reply> {
        let mut response = Self::new(StatusCode::METHOD_NOT_ALLOWED, "this port serves only CONNECT").reply();
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("CONNECT"));
        response
    }

    pub fn reply(self) -> Response<Reply> {
        let mut response = Response::new(Reply::Own(Bytes::from(format!("{}\n", self.reason)).into()));
        *response.status_mut() = self.status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        response
    }
}
