//! Image references, in Docker's grammar: `[registry/]repository[:tag][@digest]`.

use std::{fmt, str::FromStr};

use crate::{Error, digest::Digest};

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug)]
pub struct Reference {
    name: String,
    pub registry: String,
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<Digest>,
}

impl Reference {
    /// The registry and repository, as they were written.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What to ask the registry for.
    pub fn version(&self) -> String {
        match (&self.digest, &self.tag) {
            (Some(digest), _) => digest.to_string(),
            (None, Some(tag)) => tag.clone(),
            (None, None) => "latest".into(),
        }
    }
}

/// The one spelling of a reference, with nothing left to defaults.
impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let separator = if self.digest.is_some() { '@' } else { ':' };
        write!(f, "{}/{}{separator}{}", self.registry, self.repository, self.version())
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |why| Error::Invalid(format!("\"{text:.512}\" is not an image reference: {why}"));
        if text.contains("://") {
            return Err(invalid("leave out the scheme, as in registry.example.com/team/app:v1"));
        }
        let (tagged, digest) = match text.split_once('@') {
            Some((tagged, digest)) => (tagged, Some(digest.parse()?)),
            None => (text, None),
        };
        let (name, tag) = match tagged.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (tagged, None),
        };
        let (registry, path) = match name.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
            _ => (DOCKER_HUB, name),
        };
        if !is_host(registry) {
            return Err(invalid("its registry must be a host with an optional port"));
        }
        if name.len() > 255 || !path.split('/').all(is_path_component) {
            return Err(invalid(
                "its name takes up to 255 lower-case letters, digits and separators (. _ - /)",
            ));
        }
        if !tag.is_none_or(is_tag) {
            return Err(invalid("its tag takes 1 to 128 letters, digits and separators (. _ -)"));
        }
        let registry = canonical_registry(registry);
        let library = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        let repository = format!("{library}{path}");
        Ok(Self { name: name.into(), registry, repository, tag: tag.map(Into::into), digest })
    }
}

pub fn canonical_registry(host: &str) -> String {
    match host.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
        other => other.into(),
    }
}

pub fn is_tag(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn is_host(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
        && !text.starts_with('.')
        && reqwest::Url::parse(&format!("https://{text}")).is_ok()
}

fn is_path_component(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || "._-".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_dockers() {
        let digest = Digest::of("");
        for (written, full) in [
            ("python", "docker.io/library/python:latest"),
            ("index.docker.io/python:3.11", "docker.io/library/python:3.11"),
            ("team/app", "docker.io/team/app:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("localhost:5000/a/b:v1", "localhost:5000/a/b:v1"),
            ("[::1]:5000/app", "[::1]:5000/app:latest"),
            (&format!("example.com/app:v1@{digest}"), &format!("example.com/app@{digest}")),
        ] {
            assert_eq!(written.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn nothing_else_reaches_a_url() {
        for text in [
            "",
            "App",
            "a//b",
            "a/../b",
            "./app",
            "app:",
            "app:a?b",
            "app@sha256:12",
            "app@md5:00",
            "a b",
            "https://example.com/app",
            "example.com:port/app",
            "example.com#/app",
            &"a".repeat(256),
        ] {
            assert!(matches!(text.parse::<Reference>(), Err(Error::Invalid(_))), "{text}");
        }
    }
}
