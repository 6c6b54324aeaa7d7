//! The records of policies, secrets, tokens, signing keys and members.

use std::time::SystemTime;

use hibernal_api::ate::{self, ResourceMetadata};
use hibernal_api::hibernal;
use prost::Message;

use crate::Record;
use crate::actor::sortable;
use crate::records::metadata_at;

/// Stored under its actor's name.
impl Record for ate::EgressPolicy {
    const TABLE: &'static str = "egress_policies";
    const NOUN: &'static str = "the egress policy of actor";
    metadata_at!(metadata);
}

/// Stored under its atespace's name, which for the global one is empty.
impl Record for ate::AccessPolicy {
    const TABLE: &'static str = "access_policies";
    const NOUN: &'static str = "access policy";
    const COLUMNS: &'static [&'static str] = &["governs"];
    metadata_at!(metadata);

    fn columns(&self) -> Vec<Option<String>> {
        vec![Some(self.metadata().name.clone()).filter(|name| !name.is_empty())]
    }
}

/// Bytes that only a master key opens.
#[derive(Clone, PartialEq, Message)]
pub struct Sealed {
    #[prost(string, tag = "1")]
    pub key_id: String,
    #[prost(bytes = "vec", tag = "2")]
    pub bytes: Vec<u8>,
}

pub trait Sealing: Record {
    fn sealed(&self) -> &Sealed;

    fn sealed_mut(&mut self) -> &mut Sealed;
}

#[derive(Clone, PartialEq, Message)]
pub struct SecretRecord {
    #[prost(message, required, tag = "1")]
    pub secret: hibernal::Secret,
    #[prost(message, required, tag = "2")]
    pub sealed: Sealed,
}

#[derive(Clone, PartialEq, Message)]
pub struct KeyPoolRecord {
    #[prost(message, optional, tag = "1")]
    pub metadata: Option<ResourceMetadata>,
    /// Oldest first.
    #[prost(message, repeated, tag = "2")]
    pub keys: Vec<hibernal::SigningKey>,
    /// Their private halves in the same order, as a JSON list of PEM.
    #[prost(message, required, tag = "3")]
    pub sealed: Sealed,
}

macro_rules! sealing {
    ($record:ty, $table:literal, $noun:literal, $($metadata:ident).+) => {
        impl Record for $record {
            const TABLE: &'static str = $table;
            const NOUN: &'static str = $noun;
            const COLUMNS: &'static [&'static str] = &["key_id"];
            metadata_at!($($metadata).+);

            fn columns(&self) -> Vec<Option<String>> {
                vec![Some(self.sealed.key_id.clone())]
            }
        }

        impl Sealing for $record {
            fn sealed(&self) -> &Sealed {
                &self.sealed
            }

            fn sealed_mut(&mut self) -> &mut Sealed {
                &mut self.sealed
            }
        }
    };
}

sealing!(SecretRecord, "secrets", "secret", secret.metadata);
sealing!(KeyPoolRecord, "key_pools", "key pool", metadata);

#[derive(Clone, PartialEq, Message)]
pub struct TokenRecord {
    #[prost(message, required, tag = "1")]
    pub token: hibernal::Token,
    /// BLAKE3 of the bearer.
    #[prost(bytes = "vec", tag = "2")]
    pub hash: Vec<u8>,
}

impl TokenRecord {
    pub fn expiry(&self) -> Option<SystemTime> {
        self.token.expire_time?.try_into().ok()
    }
}

impl Record for TokenRecord {
    const TABLE: &'static str = "tokens";
    const NOUN: &'static str = "token";
    const COLUMNS: &'static [&'static str] = &["user_id", "expiry"];
    metadata_at!(token.metadata);

    fn columns(&self) -> Vec<Option<String>> {
        vec![Some(self.token.user.clone()), self.expiry().map(sortable)]
    }
}

/// A cluster's member, or a token to join with. It is global, and the control plane gives `body` its form.
#[derive(Clone, PartialEq, Message)]
pub struct MemberRecord {
    #[prost(message, optional, tag = "1")]
    pub metadata: Option<ResourceMetadata>,
    #[prost(bytes = "vec", tag = "2")]
    pub body: Vec<u8>,
}

impl Record for MemberRecord {
    const TABLE: &'static str = "members";
    const NOUN: &'static str = "member";
    metadata_at!(metadata);
}
