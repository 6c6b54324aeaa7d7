//! Our own store of secrets. A value goes in through the API, and comes out only to the egress gateway.

use hibernal_api::ate::{DeleteOptions, ObjectRef};
use hibernal_api::hibernal::Secret;
use hibernal_store::{Record, SecretRecord};
use tonic::Status;

use crate::Control;
use crate::errors::{Result, check_guards};

impl Control {
    pub(crate) async fn create_secret(&self, secret: Secret, value: &[u8]) -> Result<Secret> {
        let (ring, mut record) = (self.keys.ring.read().await, SecretRecord { secret, ..Default::default() });
        ring.seal(&mut record, value);
        Ok(self.create(record).await?.secret)
    }

    /// An empty value keeps the stored one.
    pub(crate) async fn update_secret(&self, secret: Secret, value: &[u8]) -> Result<Secret> {
        let (ring, given) = (self.keys.ring.read().await, SecretRecord { secret, ..Default::default() });
        let stored: SecretRecord = self.addressed(&given.reference()).await?;
        check_guards(&stored, &given.metadata().uid, given.metadata().version)?;
        let updated = self.update(&stored, |record| {
            record.secret.granted_atespaces = given.secret.granted_atespaces;
            if !value.is_empty() {
                ring.seal(record, value);
            }
        });
        Ok(updated.await.inspect(|_| self.epochs.credentials.end())?.secret)
    }

    pub(crate) async fn delete_secret(&self, name: &ObjectRef, guards: DeleteOptions) -> Result<Secret> {
        let stored: SecretRecord = self.addressed(name).await?;
        check_guards(&stored, &guards.uid, guards.version)?;
        self.delete(&stored).await?;
        self.epochs.credentials.end();
        Ok(stored.secret)
    }

    /// `path` is that of its URI.
    pub(super) async fn reveal_secret(&self, path: &[String], to_atespace: &str) -> Result<Vec<u8>> {
        let [atespace, name] = path else {
            return Err(Status::invalid_argument(
                "write its URI as ate-secret://hibernal.local/ATESPACE/NAME",
            ));
        };
        let ring = self.keys.ring.read().await;
        let found =
            self.find::<SecretRecord>(&ObjectRef { atespace: atespace.clone(), name: name.clone() }).await?;
        let is_granted = |it: &SecretRecord| {
            it.secret.granted_atespaces.iter().chain([atespace]).any(|it| it == to_atespace)
        };
        let refusal = || {
            format!("secret {atespace}/{name} does not exist, or is not granted to atespace {to_atespace}")
        };
        ring.open(&found.filter(is_granted).ok_or_else(|| Status::permission_denied(refusal()))?)
    }
}
