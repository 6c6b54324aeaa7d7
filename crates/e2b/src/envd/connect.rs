//! The Connect protocol, with its JSON codec alone.

use std::future::ready;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::stream::{self, LocalBoxStream};
use futures::{StreamExt, TryStreamExt};
use http::StatusCode;
use http::request::Parts;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::for_sdk;
use crate::wire::{self, MAX_MESSAGE_BYTES, Response, Upload, header};
use hibernal_api::client::Result;

const STREAM_TYPE: &str = "application/connect+json";
const FRAME_HEAD: usize = 5;
const MESSAGE: u8 = 0;
const END: u8 = 2;
const DEFAULT_KEEPALIVE_SECONDS: u64 = 90;

pub type Requests<'a, T> = LocalBoxStream<'a, Result<T>>;

pub struct Replies {
    pub messages: LocalBoxStream<'static, Result<Value>>,
    /// Sent when they are quiet.
    pub keepalive: Value,
}

pub async fn unary<Q: DeserializeOwned, R: Serialize, F: Future<Output = Result<R>>>(
    body: Upload<'_>,
    call: impl FnOnce(Q) -> F,
) -> Response {
    match async { call(wire::parse(&wire::read_message(body).await?)?).await }.await.map_err(for_sdk) {
        Ok(reply) => wire::json(StatusCode::OK, &reply),
        Err(status) => wire::json(wire::http_status(&status), &error(&status)),
    }
}

pub async fn client_stream<'a, Q: DeserializeOwned + 'a, F: Future<Output = Result<Value>>>(
    body: Upload<'a>,
    call: impl FnOnce(Requests<'a, Q>) -> F,
) -> Response {
    whole(call(requests(body)).await.map(Some))
}

pub async fn server_stream<Q: DeserializeOwned, F: Future<Output = Result<Replies>>>(
    head: &Parts,
    body: Upload<'_>,
    call: impl FnOnce(Q) -> F,
) -> Response {
    let replies = async {
        let request = requests(body).try_next().await?;
        call(request.ok_or_else(|| Status::invalid_argument("the request has no message"))?).await
    };
    let replies = match replies.await {
        Ok(replies) => replies,
        Err(status) => return whole(Err(status)),
    };
    let seconds = header(head, "keepalive-ping-interval").and_then(|it| it.parse().ok());
    let period = Duration::from_secs(seconds.unwrap_or(DEFAULT_KEEPALIVE_SECONDS).max(1));
    let frames = stream::unfold(Some(replies), move |replies| async move {
        let mut replies = replies?;
        Some(match timeout(period, replies.messages.try_next()).await {
            Ok(Ok(Some(message))) => (frame(MESSAGE, &message), Some(replies)),
            Ok(last) => (end(last.err()), None),
            Err(_) => (frame(MESSAGE, &replies.keepalive), Some(replies)),
        })
    });
    wire::streamed(STREAM_TYPE, frames.map(Ok))
}

/// A stream whose replies are known at once.
fn whole(reply: Result<Option<Value>>) -> Response {
    let message = reply.iter().flatten().map(|message| frame(MESSAGE, message)).next();
    wire::streamed(STREAM_TYPE, stream::iter(message).chain(stream::once(ready(end(reply.err())))).map(Ok))
}

fn requests<'a, T: DeserializeOwned + 'a>(body: Upload<'a>) -> Requests<'a, T> {
    let messages = stream::try_unfold((body, BytesMut::new()), |(mut body, mut buffer)| async move {
        loop {
            if let Some(message) = take_frame(&mut buffer)? {
                return Ok(Some((wire::parse(&message)?, (body, buffer))));
            }
            match body.try_next().await? {
                Some(piece) => buffer.extend_from_slice(&piece),
                None if buffer.is_empty() => return Ok(None),
                None => return Err(Status::invalid_argument("the request ends inside a message")),
            }
        }
    });
    messages.boxed_local()
}

fn take_frame(buffer: &mut BytesMut) -> Result<Option<BytesMut>> {
    let Some(mut head) = buffer.get(..FRAME_HEAD) else { return Ok(None) };
    let (flags, length) = (head.get_u8(), head.get_u32() as usize);
    if flags != MESSAGE {
        return Err(Status::invalid_argument("send framed JSON, with no compression"));
    } else if length > MAX_MESSAGE_BYTES {
        return Err(wire::too_large());
    }
    Ok((buffer.len() >= FRAME_HEAD + length)
        .then(|| buffer.split_to(FRAME_HEAD + length).split_off(FRAME_HEAD)))
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let message = wire::encode(message);
    let mut frame = BytesMut::with_capacity(FRAME_HEAD + message.len());
    frame.put_u8(flags);
    frame.put_u32(message.len() as u32);
    frame.put_slice(&message);
    frame.freeze()
}

fn end(failure: Option<Status>) -> Bytes {
    frame(END, &failure.map_or(json!({}), |status| json!({"error": error(&for_sdk(status))})))
}

fn error(status: &Status) -> Value {
    let code = match status.code() {
        Code::Cancelled => "canceled",
        Code::InvalidArgument => "invalid_argument",
        Code::DeadlineExceeded => "deadline_exceeded",
        Code::NotFound => "not_found",
        Code::AlreadyExists => "already_exists",
        Code::PermissionDenied => "permission_denied",
        Code::ResourceExhausted => "resource_exhausted",
        Code::FailedPrecondition => "failed_precondition",
        Code::Aborted => "aborted",
        Code::OutOfRange => "out_of_range",
        Code::Unimplemented => "unimplemented",
        Code::Unavailable => "unavailable",
        Code::Unauthenticated => "unauthenticated",
        Code::Ok | Code::Unknown | Code::Internal | Code::DataLoss => "internal",
    };
    json!({"code": code, "message": status.message()})
}
