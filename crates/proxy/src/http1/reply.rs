//! Parses a reply from the bytes read so far. They are hostile. What is parsed is framed anew for the
//! client, and a link is reused only after a reply whose end was beyond doubt.

use std::mem::MaybeUninit;

use bytes::{Buf, Bytes};
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode};
use httparse::Status;
use hyper::body::Frame;
use hyper::ext::ReasonPhrase;

use crate::MAX_HEAD_SIZE;
use crate::headers::{items, lists};
use crate::link::Failure;

const MAX_FIELDS: usize = 100;

/// What is left of a body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rest {
    Bytes(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    Trailers,
}

pub struct Head {
    pub parts: Parts,
    pub body: Rest,
    pub keep_alive: bool,
}

/// Takes the head off `unread`, skipping interim replies. `None` until all of it is there.
pub fn head(unread: &mut Bytes, method: &Method) -> Result<Option<Head>, Failure> {
    while !unread.is_empty() {
        let mut fields = [const { MaybeUninit::uninit() }; MAX_FIELDS];
        let mut parsed = httparse::Response::new(&mut []);
        let status = httparse::ParserConfig::default()
            .parse_response_with_uninit_headers(&mut parsed, unread, &mut fields)
            .map_err(Failure::bad_reply)?;
        let Some(length) = bounded(status, unread, |length| *length)? else { break };

        let (mut parts, ()) = Response::new(()).into_parts();
        parts.status = StatusCode::from_u16(parsed.code.unwrap_or_default()).map_err(Failure::bad_reply)?;
        parts.headers = field_map(parsed.headers, unread)?;
        if let Some(reason) = parsed.reason.filter(|reason| Some(*reason) != parts.status.canonical_reason())
        {
            parts.extensions.insert(ReasonPhrase::try_from(reason.as_bytes()).map_err(Failure::bad_reply)?);
        }
        let is_http11 = parsed.version == Some(1);
        unread.advance(length);
        if !parts.status.is_informational() || parts.status == StatusCode::SWITCHING_PROTOCOLS {
            return frame(parts, is_http11, method).map(Some);
        }
    }
    Ok(None)
}

/// RFC 9112, sections 6.3 and 9.3.
fn frame(mut parts: Parts, is_http11: bool, method: &Method) -> Result<Head, Failure> {
    let headers = &mut parts.headers;
    let (length, chunked) = (content_length(headers)?, headers.contains_key(TRANSFER_ENCODING));
    let body = match (parts.status.as_u16(), length) {
        (101 | 204 | 304, _) => Rest::Bytes(0),
        _ if method == Method::HEAD => Rest::Bytes(0),
        // Any other coding is refused when the head is rewritten.
        _ if chunked => Rest::ChunkSize,
        (_, Some(length)) => Rest::Bytes(length),
        (_, None) => Rest::UntilClose,
    };
    let offered = if is_http11 {
        !lists(headers, CONNECTION, "close")
    } else {
        lists(headers, CONNECTION, "keep-alive")
    };
    let ambiguous = chunked && (length.is_some() || !is_http11);
    let keep_alive = offered && !ambiguous && body != Rest::UntilClose && !parts.status.is_informational();
    Ok(Head { parts, body, keep_alive })
}

/// A length that is given several times must agree, and is passed on once.
fn content_length(headers: &mut HeaderMap) -> Result<Option<u64>, Failure> {
    let number =
        |item: &[u8]| str::from_utf8(item).ok().filter(|item| !item.starts_with('+'))?.parse::<u64>().ok();
    let (mut length, mut count) = (None, 0);
    for item in items(headers, CONTENT_LENGTH) {
        let agreed = number(item).filter(|number| length.is_none_or(|length| length == *number));
        length = Some(agreed.ok_or_else(|| Failure::bad_reply("invalid content-length"))?);
        count += 1;
    }
    if let (Some(length), 2..) = (length, count) {
        headers.insert(CONTENT_LENGTH, length.into());
    }
    Ok(length)
}

impl Rest {
    /// Takes the next frame off `unread`. `None` until more is there, and at the body's end.
    pub fn next_frame(&mut self, unread: &mut Bytes) -> Result<Option<Frame<Bytes>>, Failure> {
        while !unread.is_empty() {
            match self {
                Self::Bytes(0) => break,
                Self::Chunk(0) if unread == &b"\r"[..] => break,
                Self::Chunk(0) if unread.starts_with(b"\r\n") => {
                    unread.advance(2);
                    *self = Self::ChunkSize;
                }
                Self::Chunk(0) => return Err(Failure::bad_reply("a chunk is longer than its size")),
                Self::Bytes(left) | Self::Chunk(left) => {
                    let taken = (unread.len() as u64).min(*left);
                    *left -= taken;
                    return Ok(Some(Frame::data(unread.split_to(taken as usize))));
                }
                Self::UntilClose => return Ok(Some(Frame::data(std::mem::take(unread)))),
                Self::ChunkSize => {
                    // httparse reads a missing size as 0.
                    let status =
                        httparse::parse_chunk_size(unread).ok().filter(|_| unread[0].is_ascii_hexdigit());
                    let status = status.ok_or_else(|| Failure::bad_reply("invalid chunk size"))?;
                    let Some((length, size)) = bounded(status, unread, |line| line.0)? else { break };
                    unread.advance(length);
                    *self = if size == 0 { Self::Trailers } else { Self::Chunk(size) };
                }
                Self::Trailers => {
                    let mut fields = [httparse::EMPTY_HEADER; MAX_FIELDS];
                    let status = httparse::parse_headers(unread, &mut fields).map_err(Failure::bad_reply)?;
                    let Some((length, fields)) = bounded(status, unread, |section| section.0)? else { break };
                    let trailers = field_map(fields, unread)?;
                    unread.advance(length);
                    *self = Self::Bytes(0);
                    return Ok((!trailers.is_empty()).then(|| Frame::trailers(trailers)));
                }
            }
        }
        Ok(None)
    }
}

/// What was parsed, if it is complete. Complete or not, it may not pass the limit.
fn bounded<T>(status: Status<T>, unread: &[u8], length: impl Fn(&T) -> usize) -> Result<Option<T>, Failure> {
    let parsed = status.is_complete().then(|| status.unwrap());
    if parsed.as_ref().map_or(unread.len(), length) > MAX_HEAD_SIZE as usize {
        return Err(Failure::bad_reply("its head is too large"));
    }
    Ok(parsed)
}

fn field_map(fields: &[httparse::Header<'_>], source: &Bytes) -> Result<HeaderMap, Failure> {
    let mut map = HeaderMap::with_capacity(fields.len());
    for field in fields {
        let name = HeaderName::from_bytes(field.name.as_bytes()).map_err(Failure::bad_reply)?;
        map.append(
            name,
            HeaderValue::from_maybe_shared(source.slice_ref(field.value)).map_err(Failure::bad_reply)?,
        );
    }
    Ok(map)
}

#[cfg(test)]
mod fuzz;

#[cfg(test)]
mod tests {
    use super::*;

    /// Describes what is parsed when `reply` arrives `step` bytes at a time.
    pub fn parse(method: &Method, reply: &[u8], step: usize) -> String {
        let (mut unread, mut parsed, mut body) = (Bytes::new(), None, String::new());
        let mut feed = |piece: &[u8]| -> Result<(), Failure> {
            unread = [&unread, piece].concat().into();
            if parsed.is_none() {
                parsed = head(&mut unread, method)?;
            }
            let Some(head) = &mut parsed else { return Ok(()) };
            while let Some(frame) = head.body.next_frame(&mut unread)? {
                match frame.into_data() {
                    Ok(data) => body.extend(data.iter().map(|&byte| char::from(byte))),
                    Err(frame) => body += &format!("{:?}", frame.trailers_ref().unwrap()),
                }
            }
            Ok(())
        };
        if reply.chunks(step).try_for_each(&mut feed).is_err() {
            return "bad".into();
        }
        let Some(head) = parsed else { return "partial".into() };
        let end = match head.body {
            Rest::Bytes(0) if head.keep_alive && unread.is_empty() => "reuse",
            Rest::Bytes(0) | Rest::UntilClose => "close",
            _ => "partial",
        };
        format!("{} {body} {end}", head.parts.status.as_u16())
    }

    const CASES: &[(&str, &str)] = &[
        ("HTTP/1.1 200 OK|content-length: 2||hi", "200 hi reuse"),
        ("HTTP/1.1 200 OK|content-length: 2, 2|content-length: 2||hi", "200 hi reuse"),
        ("HTTP/1.1 200 OK|content-length: 3||hi", "200 hi partial"),
        ("HTTP/1.1 200 OK|content-length: 2||hiHTTP/1.1 200 OK||", "200 hi close"),
        ("HTTP/1.1 200 OK|content-length: 2|connection: x, Close||hi", "200 hi close"),
        ("HTTP/1.1 200 OK||hi", "200 hi close"),
        ("HTTP/1.0 200 OK|content-length: 2||hi", "200 hi close"),
        ("HTTP/1.0 200 OK|content-length: 2|connection: keep-alive||hi", "200 hi reuse"),
        ("HTTP/1.1 100 Continue||HTTP/1.1 103 Hints|link: x||HTTP/1.1 204||", "204  reuse"),
        ("HTTP/1.1 304 Not Modified|content-length: 9||", "304  reuse"),
        ("HTTP/1.1 101 Switching Protocols|upgrade: x||", "101  close"),
        ("HTTP/1.1 200 OK|transfer-encoding: chunked||2;x=y|hi|A|0123456789|0||", "200 hi0123456789 reuse"),
        ("HTTP/1.1 200 OK|transfer-encoding: chunked||2|hi|0|a: b||", r#"200 hi{"a": "b"} reuse"#),
        ("HTTP/1.1 200 OK|transfer-encoding: chunked||2|hi|0|", "200 hi partial"),
        ("HTTP/1.1 200 OK|transfer-encoding: chunked|content-length: 1||2|hi|0||", "200 hi close"),
        ("HTTP/1.1 200 OK|transfer-encoding: chunked||1|hi|0||", "bad"),
        ("HTTP/1.1 200 OK|transfer-encoding: chunked||||", "bad"),
        ("HTTP/1.1 200 OK|transfer-encoding: chunked||10000000000000000|", "bad"),
        ("HTTP/1.1 200 OK|content-length: 2|content-length: 3||hi", "bad"),
        ("HTTP/1.1 200 OK|content-length: +2||hi", "bad"),
        ("HTTP/1.1 200 OK|content-length:||", "bad"),
        ("HTTP/1.1 200 OK|a b: c||", "bad"),
        ("HTTP/1.1 099 Low||", "bad"),
        ("SSH-2.0-OpenSSH|", "bad"),
        ("HTTP/1.1 200 OK|a: b|", "partial"),
    ];

    #[test]
    fn a_reply_means_the_same_however_it_is_split() {
        for (reply, expected) in CASES {
            let wire = reply.replace('|', "\r\n");
            for step in 1..=wire.len() {
                assert_eq!(parse(&Method::GET, wire.as_bytes(), step), *expected, "{reply} by {step}");
            }
        }
        assert_eq!(parse(&Method::HEAD, b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n", 1), "200  reuse");
    }

    #[test]
    fn heads_chunk_sizes_and_trailers_are_bounded() {
        let chunked = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";
        for start in ["HTTP/1.1 200 OK\r\na: ".into(), format!("{chunked}1;"), format!("{chunked}0\r\na: ")] {
            let long = start + &"x".repeat(MAX_HEAD_SIZE as usize);
            assert_eq!(parse(&Method::GET, long.as_bytes(), 4096), "bad");
            assert_eq!(parse(&Method::GET, (long + "\r\n\r\n").as_bytes(), usize::MAX), "bad");
        }
    }
}
