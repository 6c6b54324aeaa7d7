//! Reads from a request which actor and port it is for. Names only: nothing here is an address.

use hibernal_api::hosts::{DEFAULT_PORT, Target, parse_port, target_of};
use hibernal_api::names::ActorKey;
use hibernal_proxy::Refusal;
use hibernal_proxy::headers::{authority, only_value};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

pub static TOKEN: HeaderName = HeaderName::from_static("hibernal-token");
static ACTOR: HeaderName = HeaderName::from_static("ate-target-actor");
static PORT: HeaderName = HeaderName::from_static("hibernal-port");
static HOPS: HeaderName = HeaderName::from_static("hibernal-hops");

pub fn is_gateways(name: &HeaderName) -> bool {
    [&TOKEN, &ACTOR, &PORT, &HOPS].iter().any(|ours| ours.as_str() == name.as_str())
}

pub fn new(actor: &ActorKey, port: u16) -> Target<'_> {
    Target { atespace: actor.atespace.as_str().into(), name: actor.name.as_str().into(), port }
}

/// The names are borrowed, and not checked until they differ from the connection's previous ones.
pub fn of<'a>(request: &'a Parts, domain: Option<&str>) -> Result<Target<'a>, Refusal> {
    let mut target = match only_value(&request.headers, &ACTOR) {
        Some(value) => (value.split_once('/'))
            .map(|(atespace, name)| Target { atespace: atespace.into(), name: name.into(), port: DEFAULT_PORT }),
        None => authority(request).and_then(|host| target_of(host, domain)),
    }
    .ok_or_else(|| {
        let hint = "no actor is named; send `ate-target-actor: ATESPACE/NAME` or use the host NAME.ATESPACE.localhost";
        Refusal::new(StatusCode::NOT_FOUND, hint)
    })?;
    if let Some(port) = only_value(&request.headers, &PORT) {
        target.port = parse_port(port).ok_or_else(|| {
            Refusal::new(StatusCode::BAD_REQUEST, "hibernal-port must be one number from 1 to 65535")
        })?;
    }
    Ok(target)
}

/// For a relay to read.
pub fn label(headers: &mut HeaderMap, actor: &ActorKey, port: u16, hops: u8) {
    headers.insert(&ACTOR, HeaderValue::try_from(actor.to_string()).expect("names are ASCII"));
    headers.insert(&PORT, port.into());
    headers.insert(&HOPS, u16::from(hops).into());
}

pub fn hops(request: &Parts) -> Option<u8> {
    only_value(&request.headers, &HOPS)?.parse().ok()
}

/// Even if it does so badly.
pub fn is_named(request: &Parts, domain: Option<&str>) -> bool {
    request.headers.contains_key(&ACTOR)
        || authority(request).and_then(|host| target_of(host, domain)).is_some()
}

pub fn is(target: &Target<'_>, actor: &ActorKey) -> bool {
    target.name == actor.name.as_str() && target.atespace == actor.atespace.as_str()
}

pub fn actor(target: &Target<'_>) -> Result<ActorKey, Refusal> {
    let malformed = |error| Refusal::new(StatusCode::NOT_FOUND, format!("no such actor: {error}"));
    Ok(ActorKey {
        atespace: target.atespace.parse().map_err(malformed)?,
        name: target.name.parse().map_err(malformed)?,
    })
}

/// The actor port that a CONNECT asks for.
pub fn tunnel_port(request: &Parts) -> Result<u16, Refusal> {
    let port = request.uri.port_u16().filter(|&port| port != 0);
    port.ok_or_else(|| {
        Refusal::new(StatusCode::BAD_REQUEST, "CONNECT needs the actor's port, as in actor:8080")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(headers: &[(&str, &str)]) -> String {
        let request =
            headers.iter().fold(http::Request::builder(), |request, (k, v)| request.header(*k, v.as_bytes()));
        let (request, ()) = request.body(()).unwrap().into_parts();
        let resolved =
            of(&request, None).and_then(|target| Ok(format!("{}:{}", actor(&target)?, target.port)));
        resolved.unwrap_or_else(|refusal| refusal.status.as_str().into())
    }

    #[test]
    fn host_names() {
        for (host, expected) in [
            ("a.demo.localhost", "demo/a:80"),
            ("A.Demo.LOCALHOST.:8000", "demo/a:80"),
            ("3000.a.demo.localhost:8000", "demo/a:3000"),
            ("a.demo.actors.resources.substrate.ate.dev", "demo/a:80"),
            ("3000.a.demo.actors.resources.substrate.ate.dev", "404"),
            ("0.a.demo.localhost", "404"),
            ("1.2.a.demo.localhost", "404"),
            ("x.a.demo.localhost", "404"),
            ("demo.localhost", "404"),
            ("..localhost", "404"),
            ("a.demo.localhost.example", "404"),
            ("127.0.0.1:80", "404"),
            ("[::1]:80", "404"),
            ("é.demo.localhost", "404"),
            ("", "404"),
        ] {
            assert_eq!(resolve(&[("host", host)]), expected, "{host}");
        }
    }

    #[test]
    fn headers_win_over_the_host() {
        let (host, actor) = (("host", "3000.a.demo.localhost"), ("ate-target-actor", "other/b"));
        assert_eq!(resolve(&[host, actor]), "other/b:80");
        assert_eq!(resolve(&[host, ("hibernal-port", "65535")]), "demo/a:65535");
        assert_eq!(resolve(&[host, actor, actor]), "404");
        for bad in ["", "b", "a/b/c", "A/b", "/b", "127.0.0.1:80", "../b"] {
            assert_eq!(resolve(&[host, ("ate-target-actor", bad)]), "404", "{bad}");
        }
        for bad in ["", "0", "65536", "-1", "+80", "http", "80, 81"] {
            assert_eq!(resolve(&[actor, ("hibernal-port", bad)]), "400", "{bad}");
        }
    }
}
