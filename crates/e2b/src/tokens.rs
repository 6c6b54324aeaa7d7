//! Each sandbox's tokens. They are derived from its id, so none is stored, and a fork has its own.

use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{Context, SHA256};
use base64::prelude::{BASE64_STANDARD_NO_PAD as BASE64, Engine};
use blake3::Hash;
use http::Method;
use http::request::Parts;
use parking_lot::RwLock;
use tonic::Status;

use crate::sandbox::Id;
use crate::wire::Query;
use hibernal_api::client::Result;

#[derive(Clone, Copy)]
pub enum Purpose {
    /// Commands and files.
    Envd = 1,
    /// The sandbox's own ports.
    Traffic = 2,
}

pub struct Tokens(RwLock<[u8; 32]>);

impl Tokens {
    pub fn new(key: [u8; 32]) -> Self {
        Self(key.into())
    }

    pub fn set_key(&self, key: [u8; 32]) {
        *self.0.write() = key;
    }

    pub fn issue(&self, id: Id, purpose: Purpose) -> String {
        self.derive(id, purpose).to_string()
    }

    pub fn is_valid(&self, id: Id, purpose: Purpose, given: Option<&str>) -> bool {
        // Hashes compare in constant time.
        given.is_some_and(|given| Hash::from_hex(given).is_ok_and(|given| given == self.derive(id, purpose)))
    }

    fn derive(&self, id: Id, purpose: Purpose) -> Hash {
        blake3::Hasher::new_keyed(&self.0.read()).update(id.as_bytes()).update(&[purpose as u8]).finalize()
    }
}

/// What a signed URL has in place of the token: a hash of it, with one path, direction and user.
pub struct Signature {
    given: Vec<u8>,
    before_token: Context,
    after_token: String,
}

impl Signature {
    pub fn is_on(head: &Parts) -> bool {
        head.uri.path() == "/files" && Query::of(head).get("signature").is_some()
    }

    pub fn of(head: &Parts) -> Result<Self> {
        let query = Query::of(head);
        let text = |name| query.get(name).unwrap_or_default();
        let given = text("signature").strip_prefix("v1_").and_then(|it| BASE64.decode(it).ok());
        let expiry: Option<i64> = query.parse("signature_expiration")?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        if expiry.is_some_and(|expiry| expiry < now as i64) {
            return Err(Status::unauthenticated("the signature has expired"));
        }
        // The parts are joined by colons, so with one here a signature could pass for another.
        let given = given.filter(|_| !text("username").contains(':')).ok_or_else(Self::wrong)?;
        let operation = if head.method == Method::GET { "read" } else { "write" };
        let mut before_token = Context::new(&SHA256);
        before_token.update(format!("{}:{operation}:{}:", text("path"), text("username")).as_bytes());
        Ok(Self { given, before_token, after_token: expiry.map(|it| format!(":{it}")).unwrap_or_default() })
    }

    pub fn is_for(&self, id: Id, tokens: &Tokens) -> bool {
        let mut hash = self.before_token.clone();
        hash.update(tokens.issue(id, Purpose::Envd).as_bytes());
        hash.update(self.after_token.as_bytes());
        verify_slices_are_equal(hash.finish().as_ref(), &self.given).is_ok()
    }

    pub fn wrong() -> Status {
        Status::unauthenticated("the signature is not one for this request and an existing sandbox")
    }
}
