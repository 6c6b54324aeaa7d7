//! Resource names, parsed once where they enter.

use std::{fmt, str::FromStr, sync::Arc};

use crate::ate;

pub const MAX_LABEL_LENGTH: usize = 63;
pub const MAX_SUBDOMAIN_LENGTH: usize = 253;
/// The name of every egress policy and access policy.
pub const ONLY_NAME: &str = "default";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error("a name is required")]
    Empty,
    #[error("the name is {0} bytes long; use at most {MAX_LABEL_LENGTH}")]
    TooLong(usize),
    #[error("{0:?} is not a valid name; use a-z, 0-9 and '-', with a letter or digit at each end")]
    Malformed(String),
    #[error("an actor is named as ATESPACE/NAME")]
    NotAKey,
}

/// A DNS-1123 label: the name of any resource or atespace. Cheap to clone.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Label(Arc<str>);

impl Label {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn check(text: &str) -> Result<(), NameError> {
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        if text.is_empty() {
            Err(NameError::Empty)
        } else if text.len() > MAX_LABEL_LENGTH {
            Err(NameError::TooLong(text.len()))
        } else if !text.bytes().all(allowed) || text.starts_with('-') || text.ends_with('-') {
            Err(NameError::Malformed(text.to_owned()))
        } else {
            Ok(())
        }
    }
}

impl FromStr for Label {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        Self::check(text).map(|()| Self(text.into()))
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Labels with dots between them.
pub fn is_subdomain(text: &str) -> bool {
    text.len() <= MAX_SUBDOMAIN_LENGTH && text.split('.').all(|part| part.parse::<Label>().is_ok())
}

/// The key of a Kubernetes label or annotation.
pub fn is_label_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_label_word(name),
        None => is_label_word(text),
    }
}

/// A Kubernetes label's value, or its key after the prefix.
pub fn is_label_word(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.len() <= MAX_LABEL_LENGTH
        && text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}

/// Names one actor; written `atespace/name`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ActorKey {
    pub atespace: Label,
    pub name: Label,
}

impl ActorKey {
    pub fn spiffe_id(&self) -> String {
        format!("spiffe://substrate-actor.local/actor/{self}")
    }

    pub fn to_ref(&self) -> ate::ObjectRef {
        ate::ObjectRef { atespace: self.atespace.as_str().into(), name: self.name.as_str().into() }
    }
}

impl FromStr for ActorKey {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let (atespace, name) = text.split_once('/').ok_or(NameError::NotAKey)?;
        Ok(Self { atespace: atespace.parse()?, name: name.parse()? })
    }
}

impl TryFrom<&ate::ObjectRef> for ActorKey {
    type Error = NameError;

    fn try_from(reference: &ate::ObjectRef) -> Result<Self, NameError> {
        Ok(Self { atespace: reference.atespace.parse()?, name: reference.name.parse()? })
    }
}

impl fmt::Display for ActorKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.atespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_follow_dns_1123() {
        for good in ["a", "0", "a-0", &"a".repeat(63)] {
            assert_eq!(good.parse::<Label>().unwrap().as_str(), good);
        }
        for bad in ["", "-a", "a-", "A", "a.b", "a_b", "a/b", "é", " a", &"a".repeat(64)] {
            assert!(bad.parse::<Label>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn actor_keys_round_trip() {
        let key: ActorKey = "demo/counter".parse().unwrap();
        assert_eq!(key.to_string(), "demo/counter");
        assert_eq!(ActorKey::try_from(&key.to_ref()), Ok(key));
        for bad in ["demo", "demo/", "/counter", "a/b/c", "../a"] {
            assert!(bad.parse::<ActorKey>().is_err(), "{bad:?}");
        }
    }
}
