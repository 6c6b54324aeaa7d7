//! Writes a request. Its framing comes from the body itself, never from the client's headers, so no
//! client can make the server see two requests where the gateway saw one.

use std::io::Write;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use http::HeaderMap;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::io::AsyncWriteExt;

use super::wire::Wire;
use crate::body::Upload;
use crate::link::Failure;

pub fn encode_head(head: &Parts, body: &Upload, out: &mut Vec<u8>) {
    let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
    for part in [head.method.as_str(), " ", target, " HTTP/1.1\r\n"] {
        out.extend_from_slice(part.as_bytes());
    }
    match body.size_hint().exact() {
        None => out.extend_from_slice(b"transfer-encoding: chunked\r\n"),
        Some(0) if !head.headers.contains_key(CONTENT_LENGTH) => {}
        Some(length) => drop(write!(out, "content-length: {length}\r\n")),
    }
    encode_fields(&head.headers, out);
}

fn encode_fields(fields: &HeaderMap, out: &mut Vec<u8>) {
    for (name, value) in
        fields.iter().filter(|(name, _)| *name != CONTENT_LENGTH && *name != TRANSFER_ENCODING)
    {
        for part in [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"] {
            out.extend_from_slice(part);
        }
    }
    out.extend_from_slice(b"\r\n");
}

/// Sends the encoded head in `pending`, then the body. A body that is at hand goes in the same packet.
pub async fn upload(wire: &mut Wire, mut pending: Vec<u8>, mut body: Upload) -> Result<(), Failure> {
    let mut left = body.size_hint().exact();
    let mut trailers = HeaderMap::new();
    while left != Some(0) {
        let frame = match Pin::new(&mut body).poll_frame(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(frame) => frame,
            Poll::Pending => {
                send(wire, &mut pending, Bytes::new(), b"").await?;
                body.frame().await
            }
        };
        let Some(frame) = frame else { break };
        match (frame.map_err(|_| Failure::BadUpload)?.into_data(), &mut left) {
            (Ok(data), Some(left)) => {
                *left = left.checked_sub(data.len() as u64).ok_or(Failure::BadUpload)?;
                send(wire, &mut pending, data, b"").await?;
            }
            // An empty chunk would end the body.
            (Ok(data), None) if data.is_empty() => {}
            (Ok(data), None) => {
                let _ = write!(pending, "{:x}\r\n", data.len());
                send(wire, &mut pending, data, b"\r\n").await?;
            }
            (Err(frame), _) => trailers = frame.into_trailers().unwrap_or_default(),
        }
    }
    match left {
        Some(0) => {}
        Some(_) => return Err(Failure::BadUpload),
        None => {
            pending.extend_from_slice(b"0\r\n");
            encode_fields(&trailers, &mut pending);
        }
    }
    send(wire, &mut pending, Bytes::new(), b"").await
}

async fn send(wire: &mut Wire, pending: &mut Vec<u8>, data: Bytes, end: &[u8]) -> Result<(), Failure> {
    wire.write_all_buf(&mut Buf::chain(pending.as_slice(), data).chain(end)).await?;
    pending.clear();
    Ok(wire.flush().await?)
}
