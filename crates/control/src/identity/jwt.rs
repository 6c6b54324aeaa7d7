//! Actors' JWTs, and the OIDC discovery documents by which others verify them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hibernal_api::access::DISCOVERY_PATH;
use hibernal_api::hibernal::KeyPool;
use hibernal_api::node::ActorId;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

use super::{Key, unusable};
use crate::Control;
use crate::errors::Result;

const KEYS_PATH: &str = "/openid/v1/jwks";
const HEAD_START_SECONDS: u64 = 300;

pub struct JwtSigner {
    header: Header,
    key: EncodingKey,
    published: Vec<Jwk>,
}

impl JwtSigner {
    /// The first is the active one.
    pub(super) fn new(keys: &[Key]) -> jsonwebtoken::errors::Result<Self> {
        let mut published = Vec::new();
        for key in keys {
            let (algorithm, private) = encoding(key)?;
            let mut public = Jwk::from_encoding_key(&private, algorithm)?;
            (public.common.key_id, public.common.public_key_use) =
                (Some(key.public.id.clone()), Some(PublicKeyUse::Signature));
            published.push(public);
        }
        let (algorithm, key) = encoding(&keys[0])?;
        let mut header = Header::new(algorithm);
        header.kid = Some(keys[0].public.id.clone());
        Ok(Self { header, key, published })
    }
}

fn encoding(key: &Key) -> jsonwebtoken::errors::Result<(Algorithm, EncodingKey)> {
    Ok(match key.public.algorithm.parse()? {
        Algorithm::RS256 => {
            (Algorithm::RS256, EncodingKey::from_rsa_pem(key.private.serialize_pem().as_bytes())?)
        }
        other => (other, EncodingKey::from_ec_der(key.private.serialized_der())),
    })
}

impl Control {
    /// Also returns its expiry.
    pub(crate) fn mint_jwt(
        &self,
        actor: &ActorId,
        audiences: &[String],
        seconds: i64,
    ) -> Result<(String, SystemTime)> {
        let (signer, now) = (self.jwt_signer()?, jsonwebtoken::get_current_timestamp());
        let (ActorId { key, uid }, expiry) = (actor, now + seconds.unsigned_abs());
        let claims = json!({
            "iss": self.config.issuer,
            "sub": format!("actor/{key}"),
            "aud": audiences,
            "iat": now,
            "nbf": now - HEAD_START_SECONDS,
            "exp": expiry,
            "jti": uuid::Uuid::new_v4().to_string(),
            "actor.ate.dev": {"atespace": key.atespace.as_str(), "actorName": key.name.as_str(), "actorUID": uid},
        });
        let jwt = jsonwebtoken::encode(&signer.header, &claims, &signer.key).map_err(unusable)?;
        Ok((jwt, SystemTime::UNIX_EPOCH + Duration::from_secs(expiry)))
    }

    pub(crate) fn discovery_document(&self, path: &str) -> Option<Value> {
        match path {
            KEYS_PATH => Some(json!({"keys": self.jwt_signer().ok()?.published})),
            DISCOVERY_PATH => {
                let algorithms: BTreeSet<_> =
                    self.signers.list(KeyPool::Jwt).into_iter().map(|key| key.algorithm).collect();
                let mut document = json!({
                    "issuer": self.config.issuer,
                    "jwks_uri": format!("{}{KEYS_PATH}", self.config.issuer),
                    "response_types_supported": ["id_token"],
                    "subject_types_supported": ["public"],
                    "id_token_signing_alg_values_supported": algorithms,
                    "claims_supported": ["iss", "sub", "aud", "iat", "nbf", "exp", "jti", "actor.ate.dev"],
                });
                if let Some(login) = self.config.access.jwt_providers.login() {
                    document["hibernal_login"] = login;
                }
                Some(document)
            }
            _ => None,
        }
    }

    fn jwt_signer(&self) -> Result<Arc<JwtSigner>> {
        self.signers.jwt.read().clone().ok_or_else(|| unusable("it is not loaded"))
    }
}
