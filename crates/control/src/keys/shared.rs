//! A cluster's key file, which replicas read and never write.
//!
//! The operator adds a key to the file. The database says which key wraps, and a rotation changes that only
//! when no replica says that it lacks the new one. A replica forgets no key while it runs, and a key leaves
//! the file only when the database shows that nothing needs it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::ate::ObjectRef;
use hibernal_api::node::Secret;
use hibernal_store::{Error, MemberRecord, Store};
use prost::Message;
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::{Key, KeyFile, Ring, unusable};
use crate::Control;
use crate::clones::named;
use crate::errors::{OnRecord, Result};
use crate::members::body;
use crate::replicas::News;

/// How long the other replicas are given to hear something, and to act on it.
const HEARING: Duration = Duration::from_secs(1);

/// What every replica's files must agree with.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Installation {
    /// The public key of the CA that signs.
    #[prost(bytes = "vec", tag = "1")]
    authority: Vec<u8>,
    #[prost(string, tag = "2")]
    hash_key_id: String,
    #[prost(string, tag = "3")]
    pub wrapping_key_id: String,
}

impl Installation {
    /// A single machine has none.
    pub async fn find(store: &Store) -> Result<Option<(MemberRecord, Self)>> {
        let Some(record) = store.get(&Self::place()).await.or_internal()? else { return Ok(None) };
        body(&record).map(|installation| Some((record, installation)))
    }

    fn place() -> ObjectRef {
        ObjectRef { atespace: "installation".into(), name: "default".into() }
    }

    async fn of_cluster(store: &Store) -> Result<(MemberRecord, Self)> {
        let none = || Status::failed_precondition("no control replica has used this database");
        Self::find(store).await?.ok_or_else(none)
    }

    fn check(&self, file: &Path, ring: &Ring) -> Result<()> {
        if ring.hash_key.id != self.hash_key_id {
            return Err(unusable(file, "is not the one that this database goes with"));
        }
        ring.check_has(file, std::slice::from_ref(&self.wrapping_key_id))
    }
}

impl KeyFile {
    /// Call it before a replica starts. The first to do so binds the database to its key file and its CA.
    /// `authorities` are the public keys of the CAs that it trusts, beginning with the one that it signs with.
    pub async fn admit_replica(file: &Path, authorities: &[Vec<u8>], store: &Store) -> Result<()> {
        let ring = Ring::read_existing(file)?;
        let own = Installation {
            authority: authorities.first().cloned().unwrap_or_default(),
            hash_key_id: ring.hash_key.id.clone(),
            wrapping_key_id: ring.current().id.clone(),
        };
        if Installation::find(store).await?.is_none() {
            ring.check_has(file, &store.key_ids().await.or_internal()?)?;
            let record =
                MemberRecord { metadata: Some(named(&Installation::place())), body: own.encode_to_vec() };
            match store.create(&mut [record]).await {
                Err(Error::Exists) => {}
                created => created.or_internal()?,
            }
        }
        let (record, stored) = Installation::of_cluster(store).await?;
        if !authorities.contains(&stored.authority) {
            return Err(Status::failed_precondition(
                "ca.pem is not the CA that this database goes with; give every replica the same --credentials-dir",
            ));
        }
        stored.check(file, &ring)?;
        if stored.authority != own.authority {
            let body = Installation { authority: own.authority, ..stored }.encode_to_vec();
            match store.update(&record, None, |record| record.body = body).await {
                Err(Error::Stale) => {}
                updated => drop(updated.or_internal()?),
            }
        }
        Ok(())
    }

    /// Returns its id. In a cluster nothing is wrapped with it until the next rotation.
    pub fn add_key(file: &Path) -> Result<String> {
        let mut ring = Ring::read_existing(file)?;
        ring.masters.push(Key::of(Secret::random().0));
        ring.save(file).map(|()| ring.current().id.clone())
    }

    /// Removes those from before the last rotation that nothing is wrapped with, and says how many.
    pub async fn drop_old_keys(file: &Path, store: &Store) -> Result<usize> {
        let (mut ring, (_, installation)) =
            (Ring::read_existing(file)?, Installation::of_cluster(store).await?);
        installation.check(file, &ring)?;
        let (needed, before) = (store.key_ids().await.or_internal()?, ring.masters.len());
        let mut is_old = true;
        ring.masters.retain(|key| {
            is_old &= key.id != installation.wrapping_key_id;
            !is_old || needed.contains(&key.id)
        });
        ring.save(file).map(|()| before - ring.masters.len())
    }
}

impl Control {
    /// Takes up the keys that have been added to the file, and returns the id of its last.
    pub(crate) async fn reread_keys(&self) -> Result<String> {
        let read = Ring::read_existing(&self.keys.file)?;
        let (newest, mut keys) = (read.current().id.clone(), read.masters);
        let ring = self.keys.ring.read().await;
        if ring.hash_key.id != read.hash_key.id {
            return Err(unusable(&self.keys.file, "has been replaced by another installation's"));
        }
        keys.retain(|key| ring.master(&key.id).is_none());
        drop(ring);
        if !keys.is_empty() {
            self.keys.ring.write().await.masters.extend(keys);
        }
        Ok(newest)
    }

    /// Wraps with the key that the database names from now on.
    pub(crate) async fn follow_rotation(&self) -> Result<()> {
        let _following = self.keys.following.lock().await;
        let id = Installation::of_cluster(&self.store).await?.1.wrapping_key_id;
        if self.keys.ring.read().await.current().id != id {
            self.reread_keys().await?;
            let mut ring = self.keys.ring.write().await;
            ring.check_has(&self.keys.file, std::slice::from_ref(&id))?;
            ring.wrapping = Some(id);
            self.access.epoch.end();
        }
        Ok(())
    }

    /// Another replica means to rotate to this key.
    pub(crate) async fn answer_proposal(self: Arc<Self>, id: String) {
        let _ = self.reread_keys().await;
        if self.keys.ring.read().await.master(&id).is_none() {
            tracing::warn!("{} lacks the key {id}, so there can be no rotation", self.keys.file.display());
            self.replicas.tell(News::KeyLacking);
        }
    }

    /// Makes the file's last key the one that every replica wraps with.
    pub(super) async fn adopt_newest_key(&self) -> Result<Ring> {
        let newest = self.reread_keys().await?;
        let (record, installation) = Installation::of_cluster(&self.store).await?;
        if newest != installation.wrapping_key_id {
            // A file that has gone back to an earlier version must not take the cluster with it.
            installation.check(&self.keys.file, &Ring::read_existing(&self.keys.file)?)?;
            let objection = self.keys.objection.notified();
            self.store.announce(&News::KeyProposed(newest.clone()).to_string()).await.or_internal()?;
            if timeout(HEARING, objection).await.is_ok() {
                return Err(Status::failed_precondition(format!(
                    "another replica's key file lacks the key {newest}; give it the new file, and try again"
                )));
            }
            let body = Installation { wrapping_key_id: newest, ..installation }.encode_to_vec();
            self.update(&record, |record| record.body = body).await?;
            self.replicas.tell(News::Keys);
            sleep(HEARING).await;
        } else if self.store.key_ids().await.or_internal()? == [newest] {
            return Err(Status::failed_precondition(
                "a cluster's replicas do not write their key file; add a key with `hibernal init DIR --add-key`, \
                 give every replica the new file, and try again",
            ));
        }
        self.follow_rotation().await?;
        Ok(self.keys.ring.read().await.clone())
    }
}
