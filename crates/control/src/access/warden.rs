//! Who gets through the ingress: an editor, a listed certificate, a link's holder, or anyone at a public port.

use std::sync::Arc;

use async_trait::async_trait;
use hibernal_api::access::{Admission, Proof, Role, Warden};
use hibernal_api::cached::{BRIEFLY, Valid};
use hibernal_api::names::ActorKey;
use hibernal_store::{ActorRecord, Record};

use super::unknown;
use crate::errors::Result;
use crate::{Api, Control};

/// What a stranger's request is checked against.
pub struct Door {
    uid: String,
    public_ports: Vec<i32>,
}

#[async_trait]
impl Warden for Api {
    async fn admit(&self, proof: Proof<'_>, target: Option<(&ActorKey, u16)>) -> Result<Admission> {
        let refusal = match self.0.admit_caller(proof, target.map(|(actor, _)| actor)).await {
            Err(refusal) => refusal,
            admitted => return admitted,
        };
        let Some((actor, port)) = target else { return Err(refusal) };
        let (door, validity) = self.0.door(actor).await?;
        let by_link = async {
            let Proof::Link(link) = proof else { return Err(refusal) };
            let verified = self.0.verify_link(link, door.as_ref().map_or("", |door| &door.uid), port).await;
            let (maker, expiry) =
                verified.ok_or_else(|| unknown("is a link that is wrong or has expired"))?;
            self.0.require(&maker, Role::Editor, actor.atespace.as_str()).await.map(|()| expiry)
        };
        match by_link.await {
            Ok(expiry) => Ok(Admission {
                validity: validity.not_past(expiry),
                link_expiry: Some(expiry),
                is_public: false,
            }),
            Err(_) if door.is_some_and(|door| door.public_ports.contains(&port.into())) => {
                Ok(Admission { validity, link_expiry: None, is_public: true })
            }
            Err(refusal) => Err(refusal),
        }
    }
}

impl Control {
    async fn admit_caller(&self, proof: Proof<'_>, actor: Option<&ActorKey>) -> Result<Admission> {
        let (caller, validity) = self.authenticate(proof).await?;
        let is_listed = self.config.access.ingress_spiffe_ids.iter().any(|id| caller.spiffe_id() == Some(id));
        if let Some(actor) = actor.filter(|_| !is_listed) {
            self.require(caller.user(), Role::Editor, actor.atespace.as_str()).await?;
        }
        Ok(Admission { validity, link_expiry: None, is_public: false })
    }

    async fn door(&self, actor: &ActorKey) -> Result<Valid<Option<Arc<Door>>>> {
        let door = |it: ActorRecord| {
            Arc::new(Door { uid: it.metadata().uid.clone(), public_ports: it.actor.public_ports })
        };
        let fetch = async || {
            let validity = self.access.actors_epoch.validity(BRIEFLY);
            Ok((self.find(&actor.to_ref()).await?.map(door), validity))
        };
        self.access.doors.get_or(actor, fetch).await
    }
}
