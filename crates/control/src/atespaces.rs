//! Atespaces. The store's constraints keep one alive while anything is in it.

use hibernal_api::ate::{Atespace, DeleteOptions, ObjectRef};
use hibernal_store::Error;
use tonic::Status;

use crate::Control;
use crate::errors::{OnRecord, Result, check_guards};

impl Control {
    pub(crate) async fn delete_atespace(&self, name: ObjectRef, guards: DeleteOptions) -> Result<Atespace> {
        let atespace: Atespace = self.addressed(&name).await?;
        check_guards(&atespace, &guards.uid, guards.version)?;
        match self.store.delete(&atespace).await {
            Err(Error::Dangling) => Err(Status::failed_precondition(format!(
                "atespace {} is not empty; delete its actors, tags and templates first",
                name.name
            ))),
            deleted => deleted.on::<Atespace>(&name).map(|()| atespace),
        }
    }
}
