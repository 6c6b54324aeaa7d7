//! Atespaces. The store's constraints keep one alive while anything is in it.

use hibernal_api::access::Role;
use hibernal_api::ate::{Atespace, DeleteOptions, ObjectRef};
use hibernal_store::Error;
use tonic::Status;

use crate::Control;
use crate::access::Caller;
use crate::errors::{OnRecord, Result, check_guards};

impl Control {
    pub(crate) async fn create_atespace(&self, atespace: Atespace) -> Result<Atespace> {
        self.create(atespace).await.inspect(|_| self.access.epoch.end())
    }

    pub(crate) async fn delete_atespace(
        &self,
        caller: &Caller,
        name: ObjectRef,
        guards: DeleteOptions,
    ) -> Result<Atespace> {
        let atespace: Atespace = self.addressed(&name).await?;
        check_guards(&atespace, &guards.uid, guards.version)?;
        // Its user's next sign-in would make it anew, without that quota.
        if !atespace.made_for.is_empty() && atespace.quota.is_some() {
            self.require(caller.user(), Role::Owner, "").await?;
        }
        self.remove_idle_image_templates(Some(&name.name)).await?;
        match self.store.delete(&atespace).await {
            Err(Error::Dangling) => Err(Status::failed_precondition(format!(
                "atespace {} is not empty; delete its actors, tags, templates and secrets first",
                name.name
            ))),
            deleted => {
                self.access.epoch.end();
                deleted.on::<Atespace>(&name).map(|()| atespace)
            }
        }
    }
}
