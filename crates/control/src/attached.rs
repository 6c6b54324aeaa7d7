//! Policies, of which a parent has at most one. Each is stored under its parent's name, and shown as `default`.

use hibernal_api::ate::{DeleteOptions, ObjectRef};
use hibernal_api::cached::Epoch;
use hibernal_api::names::ONLY_NAME;
use hibernal_store::Record;

use crate::Control;
use crate::errors::{Result, check_guards};

impl Control {
    /// `epoch` is that of whoever remembers such policies.
    pub(crate) async fn create_attached<R: Record>(
        &self,
        parent: ObjectRef,
        mut policy: R,
        epoch: &Epoch,
    ) -> Result<R> {
        policy.metadata_mut().name = parent.name;
        self.create(policy).await.inspect(|_| epoch.end()).map(shown)
    }

    pub(crate) async fn get_attached<R: Record>(&self, parent: &ObjectRef) -> Result<R> {
        self.addressed(parent).await.map(shown)
    }

    pub(crate) async fn update_attached<R: Record>(
        &self,
        parent: ObjectRef,
        mut given: R,
        epoch: &Epoch,
    ) -> Result<R> {
        let stored: R = self.addressed(&parent).await?;
        check_guards(&stored, &given.metadata().uid, given.metadata().version)?;
        given.metadata_mut().clone_from(stored.metadata());
        self.update(&stored, |policy| *policy = given).await.inspect(|_| epoch.end()).map(shown)
    }

    pub(crate) async fn delete_attached<R: Record>(
        &self,
        parent: &ObjectRef,
        guards: DeleteOptions,
        epoch: &Epoch,
    ) -> Result<R> {
        let stored: R = self.addressed(parent).await?;
        check_guards(&stored, &guards.uid, guards.version)?;
        self.delete(&stored).await?;
        epoch.end();
        Ok(shown(stored))
    }
}

fn shown<R: Record>(mut policy: R) -> R {
    policy.metadata_mut().name = ONLY_NAME.into();
    policy
}
