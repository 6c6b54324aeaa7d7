//! The keys that vouch for actors, and for the egress gateway to them. Each pool has one active key.

mod certificates;
mod jwt;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use hibernal_api::ate::ObjectRef;
use hibernal_api::hibernal::{KeyPool, SigningKey};
use hibernal_store::KeyPoolRecord;
use parking_lot::RwLock;
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PKCS_RSA_SHA256, PublicKeyData};
use tonic::Status;

use self::certificates::Authority;
use self::jwt::JwtSigner;
use crate::Control;
use crate::clones::named;
use crate::errors::Result;
use crate::replicas::News;

const POOLS: [KeyPool; 3] = [KeyPool::Jwt, KeyPool::ActorCa, KeyPool::EgressCa];
/// Each of a CA's adds a certificate to every chain.
const MOST_KEYS: usize = 8;

struct Key {
    public: SigningKey,
    private: KeyPair,
}

/// The stored pools, ready to sign.
#[derive(Default)]
pub struct Signers {
    public: RwLock<HashMap<KeyPool, Vec<SigningKey>>>,
    jwt: RwLock<Option<Arc<JwtSigner>>>,
    authorities: RwLock<HashMap<KeyPool, Arc<Authority>>>,
}

impl Signers {
    pub fn list(&self, wanted: KeyPool) -> Vec<SigningKey> {
        let pools = POOLS.into_iter().filter(|pool| [*pool, KeyPool::Unspecified].contains(&wanted));
        pools.flat_map(|pool| self.public.read().get(&pool).cloned().unwrap_or_default()).collect()
    }
}

impl Control {
    /// Makes the pools that are not there yet, and takes up what another replica has changed.
    pub(crate) async fn load_signers(&self) -> Result<()> {
        for pool in POOLS {
            let fill = |keys: &mut Vec<Key>| {
                if keys.is_empty() {
                    keys.push(Key::generate(pool, "ES256", "")?);
                    keys[0].public.active = true;
                }
                Ok(())
            };
            self.change_pool(pool, fill).await?;
        }
        Ok(())
    }

    pub(crate) async fn add_signing_key(
        &self,
        pool: KeyPool,
        algorithm: &str,
        id: &str,
    ) -> Result<SigningKey> {
        let key = Key::generate(pool, algorithm, id)?;
        let add = |keys: &mut Vec<Key>| {
            if place(keys, &key.public.id).is_ok() {
                return Err(Status::already_exists(format!("key {id} already exists")));
            } else if keys.len() >= MOST_KEYS {
                return Err(Status::resource_exhausted(format!(
                    "a pool holds {MOST_KEYS} keys; remove an old one"
                )));
            }
            let public = key.public.clone();
            keys.push(key);
            Ok(public)
        };
        self.change_pool(pool, add).await
    }

    pub(crate) async fn activate_signing_key(&self, pool: KeyPool, id: &str) -> Result<SigningKey> {
        let activate = |keys: &mut Vec<Key>| {
            let chosen = place(keys, id)?;
            keys.iter_mut().for_each(|key| key.public.active = key.public.id == id);
            Ok(keys[chosen].public.clone())
        };
        self.change_pool(pool, activate).await
    }

    pub(crate) async fn remove_signing_key(&self, pool: KeyPool, id: &str) -> Result<SigningKey> {
        let remove = |keys: &mut Vec<Key>| match keys.remove(place(keys, id)?).public {
            key if key.active => {
                Err(Status::failed_precondition(format!("key {id} is active; activate another first")))
            }
            key => Ok(key),
        };
        self.change_pool(pool, remove).await
    }

    async fn change_pool<T>(
        &self,
        pool: KeyPool,
        change: impl FnOnce(&mut Vec<Key>) -> Result<T>,
    ) -> Result<T> {
        let (_changing, ring) = (self.locks.turn("key pools".into()).await?, self.keys.ring.read().await);
        let name = ObjectRef { atespace: String::new(), name: pool.as_str_name().into() };
        let (stored, mut keys) = (self.find::<KeyPoolRecord>(&name).await?, Vec::new());
        if let Some(stored) = &stored {
            let pems: Vec<String> = serde_json::from_slice(&ring.open(stored)?).map_err(unusable)?;
            for (public, pem) in stored.keys.iter().cloned().zip(pems) {
                keys.push(Key { public, private: KeyPair::from_pem(&pem).map_err(unusable)? });
            }
        }
        let outcome = change(&mut keys)?;
        let public: Vec<_> = keys.iter().map(|key| key.public.clone()).collect();
        let pems: Vec<_> = keys.iter().map(|key| key.private.serialize_pem()).collect();
        let fill = |record: &mut KeyPoolRecord| {
            record.keys.clone_from(&public);
            ring.seal(record, serde_json::Value::from(pems).to_string().as_bytes());
        };
        match stored {
            Some(stored) if stored.keys == public => {}
            Some(stored) => self.update(&stored, fill).await.map(|_| self.replicas.tell(News::Keys))?,
            None => {
                let mut record = KeyPoolRecord { metadata: Some(named(&name)), ..Default::default() };
                fill(&mut record);
                self.create(record).await?;
            }
        }
        if self.signers.list(pool) == public {
            return Ok(outcome);
        }
        self.put_to_use(pool, keys, public)?;
        if pool == KeyPool::EgressCa {
            let told = self.fleet.each(|node| async move { node.trust(self.gateway_cas()).await }).await;
            // A cluster's nodes hear of it again with each lease.
            told.into_iter().filter(|_| self.fleet.own().is_some()).collect::<Result<()>>()?;
        }
        Ok(outcome)
    }

    fn put_to_use(&self, pool: KeyPool, mut keys: Vec<Key>, public: Vec<SigningKey>) -> Result<()> {
        // The active one first, and then the newest.
        keys.reverse();
        keys.sort_by_key(|key| !key.public.active);
        if pool == KeyPool::Jwt {
            *self.signers.jwt.write() = Some(Arc::new(JwtSigner::new(&keys).map_err(unusable)?));
        } else {
            self.signers.authorities.write().insert(pool, Arc::new(Authority::new(keys).map_err(unusable)?));
        }
        self.signers.public.write().insert(pool, public);
        self.epochs.credentials.end();
        Ok(())
    }
}

impl Key {
    fn generate(pool: KeyPool, algorithm: &str, id: &str) -> Result<Self> {
        let kind = if algorithm == "RS256" { &PKCS_RSA_SHA256 } else { &PKCS_ECDSA_P256_SHA256 };
        let private = KeyPair::generate_for(kind).map_err(unusable)?;
        let digest =
            aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &private.subject_public_key_info());
        let public = SigningKey {
            pool: pool.into(),
            id: if id.is_empty() { BASE64.encode(digest) } else { id.into() },
            algorithm: algorithm.into(),
            create_time: Some(SystemTime::now().into()),
            ..Default::default()
        };
        let mut key = Self { public, private };
        if pool != KeyPool::Jwt {
            key.public.certificate =
                certificates::of_authority(&key).self_signed(&key.private).map_err(unusable)?.pem();
        }
        Ok(key)
    }
}

fn place(keys: &[Key], id: &str) -> Result<usize> {
    let found = keys.iter().position(|key| key.public.id == id);
    found.ok_or_else(|| Status::not_found(format!("key {id} does not exist in this pool")))
}

fn unusable(error: impl std::fmt::Display) -> Status {
    Status::internal(format!("cannot use a signing key: {error}"))
}
