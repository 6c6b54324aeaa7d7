//! Rewrites the head of a request for the server, and of a reply for the client.

use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, Version, request, response};

use crate::link::Protocol;
use crate::refusal::Refusal;

/// Stands in for the `Host` that an HTTP/1.0 client may leave out.
const DEFAULT_HOST: &str = "localhost";

/// Whether a header is meant for one connection only.
fn ends_here(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "expect"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

pub fn protocol(headers: &HeaderMap) -> Protocol {
    let content_type = headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
    let starts_with = |prefix: &[u8]| {
        content_type.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    if starts_with(b"application/grpc") && !starts_with(b"application/grpc-web") {
        Protocol::Http2
    } else {
        Protocol::Http1
    }
}

/// An upgrade to h2c is ignored: the requests after it would pass unchecked.
pub fn wants_upgrade(request: &request::Parts) -> bool {
    request.version == Version::HTTP_11
        && request.headers.contains_key(UPGRADE)
        && lists(&request.headers, CONNECTION, "upgrade")
        && !lists(&request.headers, UPGRADE, "h2c")
}

pub fn rewrite_request(
    request: &mut request::Parts,
    protocol: Protocol,
    upgrade: bool,
    is_gateways: impl Fn(&HeaderName) -> bool,
) -> Result<(), Refusal> {
    let headers = &mut request.headers;
    let wants_trailers = lists(headers, TE, "trailers");
    strip(headers, upgrade, |name| ends_here(name) || is_gateways(name)).map_err(|UnknownCoding| {
        Refusal::new(StatusCode::NOT_IMPLEMENTED, "the only transfer coding served is chunked")
    })?;
    if wants_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    request.extensions.clear();
    let addressed = match protocol {
        Protocol::Http1 => address_http1(request),
        Protocol::Http2 => address_http2(request),
    };
    addressed.map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, format!("bad host or path: {error}")))
}

fn address_http1(request: &mut request::Parts) -> http::Result<()> {
    let headers = &mut request.headers;
    if let Some(authority) = request.uri.authority() {
        headers.insert(HOST, HeaderValue::from_str(authority.as_str())?);
        request.uri = path(&request.uri).into();
    } else if !headers.contains_key(HOST) {
        headers.insert(HOST, HeaderValue::from_static(DEFAULT_HOST));
    }
    // HTTP/2 lets a client split its cookies, and HTTP/1 does not.
    if request.version == Version::HTTP_2 && headers.get_all(COOKIE).iter().nth(1).is_some() {
        let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        headers.insert(COOKIE, HeaderValue::from_bytes(&cookies.join(&b"; "[..]))?);
    }
    Ok(())
}

fn address_http2(request: &mut request::Parts) -> http::Result<()> {
    let authority = match (request.uri.authority(), request.headers.remove(HOST)) {
        (Some(authority), _) => authority.clone(),
        (None, Some(host)) => host.as_bytes().try_into()?,
        (None, None) => Authority::from_static(DEFAULT_HOST),
    };
    let uri = Uri::builder().scheme(Scheme::HTTP).authority(authority).path_and_query(path(&request.uri));
    request.uri = uri.build()?;
    request.version = Version::HTTP_2;
    Ok(())
}

fn path(uri: &Uri) -> PathAndQuery {
    uri.path_and_query().cloned().unwrap_or_else(|| PathAndQuery::from_static("/"))
}

pub fn rewrite_response(response: &mut response::Parts) -> Result<(), Refusal> {
    strip(&mut response.headers, response.status == StatusCode::SWITCHING_PROTOCOLS, ends_here).map_err(
        |UnknownCoding| {
            Refusal::new(StatusCode::BAD_GATEWAY, "the reply has a transfer coding other than chunked")
        },
    )
}

/// The body is in a transfer coding that would be lost with its header.
struct UnknownCoding;

fn strip(
    headers: &mut HeaderMap,
    upgrade: bool,
    ends_here: impl Fn(&HeaderName) -> bool,
) -> Result<(), UnknownCoding> {
    let kept = |name: &HeaderName| upgrade && name == UPGRADE;
    while let Some(name) = headers.keys().find(|name| ends_here(name) && !kept(name)).cloned() {
        if name == CONNECTION {
            let nominated: Vec<HeaderName> = items(headers, CONNECTION)
                .filter(|item| !item.eq_ignore_ascii_case(b"keep-alive"))
                .filter_map(|item| HeaderName::from_bytes(item).ok())
                .filter(|name| !ends_here(name) && name != HOST)
                .collect();
            for name in nominated {
                headers.remove(name);
            }
        } else if name == TRANSFER_ENCODING {
            if !items(headers, TRANSFER_ENCODING).all(|coding| coding.eq_ignore_ascii_case(b"chunked")) {
                return Err(UnknownCoding);
            }
            headers.remove(CONTENT_LENGTH);
        }
        headers.remove(name);
    }
    if upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    }
    Ok(())
}

/// The items of a header that is a comma-separated list.
pub fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

pub fn lists(headers: &HeaderMap, name: HeaderName, wanted: &str) -> bool {
    items(headers, name).any(|item| item.eq_ignore_ascii_case(wanted.as_bytes()))
}

/// A header's value if it is there. One that is repeated, or is not text, reads as empty.
pub fn only_value<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    let mut values = headers.get_all(name).into_iter();
    let first = values.next()?.to_str().unwrap_or_default();
    Some(if values.next().is_none() { first } else { "" })
}

/// The host, and port if any, that the server will take the request to be for.
pub fn authority(request: &request::Parts) -> Option<&str> {
    request.uri.authority().map(Authority::as_str).or_else(|| only_value(&request.headers, &HOST))
}
