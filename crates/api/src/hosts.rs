//! The host name of each actor and port, so that each is an origin of its own to a browser.

use std::borrow::Cow;
use std::num::NonZeroU16;

use crate::names::{ActorKey, MAX_LABEL_LENGTH};

pub const DEFAULT_PORT: u16 = 80;
/// Where a link leads. The gateway answers it in the actor's place.
pub const ENTER_PATH: &str = "/.hibernal/enter";
/// The console is served here, whatever the domain.
pub const LOCAL_CONSOLE: &str = "console.localhost";
const LOCAL_DOMAIN: &str = "localhost";
const SUBSTRATE_DOMAIN: &str = "actors.resources.substrate.ate.dev";
/// Joins the parts into one label, which is all that a wildcard certificate covers.
const FLAT: &str = "--";

/// The names are not checked.
#[derive(Debug, PartialEq)]
pub struct Target<'a> {
    pub atespace: Cow<'a, str>,
    pub name: Cow<'a, str>,
    pub port: u16,
}

/// `domain` is the operator's.
pub fn host_of(actor: &ActorKey, port: u16, domain: Option<&str>) -> String {
    let port = (port != DEFAULT_PORT).then(|| port.to_string());
    let parts: Vec<_> =
        port.as_deref().into_iter().chain([actor.name.as_str(), actor.atespace.as_str()]).collect();
    let fits = parts.join(FLAT).len() <= MAX_LABEL_LENGTH && !parts.iter().any(|part| part.contains(FLAT));
    format!(
        "{}.{}",
        parts.join(if domain.is_some() && fits { FLAT } else { "." }),
        domain.unwrap_or(LOCAL_DOMAIN)
    )
}

/// `host` may end in a port, which is the gateway's.
pub fn target_of<'a>(host: &'a str, domain: Option<&str>) -> Option<Target<'a>> {
    let host = name_in(host);
    let operators = domain.and_then(|domain| under(host, domain));
    let ours = operators.or_else(|| under(host, LOCAL_DOMAIN));
    let labels = ours.or_else(|| under(host, SUBSTRATE_DOMAIN))?;
    let mut parts = labels.rsplitn(3, if operators.is_some() && !labels.contains('.') { FLAT } else { "." });
    let (atespace, name) = (lowercase(parts.next()?), lowercase(parts.next()?));
    let port = match parts.next() {
        None => DEFAULT_PORT,
        Some(port) => ours.and(parse_port(port))?,
    };
    Some(Target { atespace, name, port })
}

/// No actor may answer at such a host.
pub fn is_console(host: &str, domain: Option<&str>) -> bool {
    let is_under = |domain| under(name_in(host), domain).is_some_and(|it| it.eq_ignore_ascii_case("console"));
    // The first letter settles it for most requests.
    host.starts_with(['c', 'C']) && (is_under(LOCAL_DOMAIN) || domain.is_some_and(is_under))
}

/// Whether a browser that is sent to `path` stays on the same host.
pub fn is_own_path(path: &str) -> bool {
    let is_plain = path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    is_plain && path.starts_with('/') && !path.starts_with("//")
}

pub fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|_| !text.starts_with('+')).map(NonZeroU16::get)
}

pub fn lowercase(name: &str) -> Cow<'_, str> {
    if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
        name.to_ascii_lowercase().into()
    } else {
        name.into()
    }
}

fn name_in(host: &str) -> &str {
    let host = host.split_once(':').map_or(host, |(host, _)| host);
    host.strip_suffix('.').unwrap_or(host)
}

fn under<'a>(host: &'a str, domain: &str) -> Option<&'a str> {
    let (labels, suffix) = host.split_at_checked(host.len().checked_sub(domain.len())?)?;
    labels.strip_suffix('.').filter(|_| suffix.eq_ignore_ascii_case(domain))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_host_name_leads_back_to_its_actor_and_port() {
        let long = format!("demo/{}", "a".repeat(60));
        for (actor, port, domain, expected) in [
            ("demo/a", 80, None, "a.demo.localhost"),
            ("demo/a", 3000, None, "3000.a.demo.localhost"),
            ("demo/a", 80, Some("example.com"), "a--demo.example.com"),
            ("demo/1", 81, Some("example.com"), "81--1--demo.example.com"),
            ("demo/81--a", 80, Some("example.com"), "81--a.demo.example.com"),
            ("de--mo/a", 80, Some("example.com"), "a.de--mo.example.com"),
            (&long, 80, Some("example.com"), "a.demo.example.com"),
        ] {
            let host = host_of(&actor.parse().unwrap(), port, domain);
            assert!(host.ends_with(expected), "{host}");
            let target = target_of(&host, domain).unwrap();
            assert_eq!((format!("{}/{}", target.atespace, target.name), target.port), (actor.into(), port));
        }
        for other in ["a--demo.localhost", "a--demoexample.com", "demo.example.com", "x--a--demo.example.com"]
        {
            assert_eq!(target_of(other, Some("example.com")), None, "{other}");
        }
    }
}
