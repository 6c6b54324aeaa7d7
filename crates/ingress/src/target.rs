//! Reads from a request which actor and port it is for. Names only: nothing here is an address.

use std::borrow::Cow;
use std::num::NonZeroU16;

use hibernal_api::names::ActorKey;
use http::header::HOST;
use http::request::Parts;
use http::{HeaderMap, HeaderName, StatusCode};

use crate::refusal::Refusal;

pub static TOKEN: HeaderName = HeaderName::from_static("hibernal-token");
static ACTOR: HeaderName = HeaderName::from_static("ate-target-actor");
static PORT: HeaderName = HeaderName::from_static("hibernal-port");

const DEFAULT_PORT: u16 = 80;
const LOCAL_DOMAIN: &str = ".localhost";
const SUBSTRATE_DOMAIN: &str = ".actors.resources.substrate.ate.dev";

/// The names are borrowed, and not checked until they differ from the connection's previous ones.
#[derive(Debug, PartialEq)]
pub struct Target<'a> {
    atespace: Cow<'a, str>,
    name: Cow<'a, str>,
    pub port: u16,
}

impl<'a> Target<'a> {
    pub fn new(actor: &'a ActorKey, port: u16) -> Self {
        Self { atespace: actor.atespace.as_str().into(), name: actor.name.as_str().into(), port }
    }

    pub fn of(request: &'a Parts) -> Result<Self, Refusal> {
        let mut target = match only_value(&request.headers, &ACTOR) {
            Some(value) => value.split_once('/').map(|(atespace, name)| Self {
                atespace: atespace.into(),
                name: name.into(),
                port: DEFAULT_PORT,
            }),
            None => request.uri.host().or_else(|| only_value(&request.headers, &HOST)).and_then(Self::of_host),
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

    fn of_host(host: &'a str) -> Option<Self> {
        let host = host.split_once(':').map_or(host, |(host, _gateway_port)| host);
        let host = host.strip_suffix('.').unwrap_or(host);
        let local = strip_domain(host, LOCAL_DOMAIN);
        let mut labels = local.or_else(|| strip_domain(host, SUBSTRATE_DOMAIN))?.rsplitn(3, '.');
        let (atespace, name) = (lowercase(labels.next()?), lowercase(labels.next()?));
        let port = match labels.next() {
            None => DEFAULT_PORT,
            Some(port) => local.and(parse_port(port))?,
        };
        Some(Self { atespace, name, port })
    }

    pub fn is(&self, actor: &ActorKey) -> bool {
        self.name == actor.name.as_str() && self.atespace == actor.atespace.as_str()
    }

    pub fn actor(&self) -> Result<ActorKey, Refusal> {
        let malformed = |error| Refusal::new(StatusCode::NOT_FOUND, format!("no such actor: {error}"));
        Ok(ActorKey {
            atespace: self.atespace.parse().map_err(malformed)?,
            name: self.name.parse().map_err(malformed)?,
        })
    }
}

/// The actor port that a CONNECT asks for.
pub fn tunnel_port(request: &Parts) -> Result<u16, Refusal> {
    let port = request.uri.port_u16().filter(|&port| port != 0);
    port.ok_or_else(|| {
        Refusal::new(StatusCode::BAD_REQUEST, "CONNECT needs the actor's port, as in actor:8080")
    })
}

/// A header's value if it is there. One that is repeated, or is not text, reads as empty.
fn only_value<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    let mut values = headers.get_all(name).into_iter();
    let first = values.next()?.to_str().unwrap_or_default();
    Some(if values.next().is_none() { first } else { "" })
}

fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|_| !text.starts_with('+')).map(NonZeroU16::get)
}

fn strip_domain<'a>(host: &'a str, domain: &str) -> Option<&'a str> {
    let (labels, suffix) = host.split_at_checked(host.len().checked_sub(domain.len())?)?;
    suffix.eq_ignore_ascii_case(domain).then_some(labels)
}

fn lowercase(label: &str) -> Cow<'_, str> {
    if label.bytes().any(|byte| byte.is_ascii_uppercase()) {
        label.to_ascii_lowercase().into()
    } else {
        label.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(headers: &[(&str, &str)]) -> String {
        let request =
            headers.iter().fold(http::Request::builder(), |request, (k, v)| request.header(*k, v.as_bytes()));
        let (request, ()) = request.body(()).unwrap().into_parts();
        let resolved =
            Target::of(&request).and_then(|target| Ok(format!("{}:{}", target.actor()?, target.port)));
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
