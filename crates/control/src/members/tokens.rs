//! Join tokens: `hibjoin_NAME_SECRET`. Spending one binds it to a key and a name, by version, so of two
//! uses at once one loses, and a use that was cut short can be repeated.

use std::time::{Duration, SystemTime};

use hibernal_api::ate::ObjectRef;
use hibernal_api::hibernal::{CreateJoinTokenRequest, CreateJoinTokenResponse, MemberRole};
use hibernal_api::node::Secret;
use hibernal_store::{MemberRecord, Record};
use prost::Message;
use prost_types::Timestamp;
use tonic::Status;

use super::{body, noun, taken};
use crate::Control;
use crate::clones::named;
use crate::errors::Result;

const PREFIX: &str = "hibjoin_";
const KIND: &str = "join-token";

#[derive(Clone, PartialEq, Message)]
struct JoinToken {
    /// BLAKE3 of the token.
    #[prost(bytes = "vec", tag = "1")]
    hash: Vec<u8>,
    #[prost(enumeration = "MemberRole", tag = "2")]
    role: i32,
    /// If it was made for one.
    #[prost(string, tag = "3")]
    name: String,
    #[prost(message, required, tag = "4")]
    expire_time: Timestamp,
    /// The key, and then the name.
    #[prost(bytes = "vec", tag = "5")]
    spent_on: Vec<u8>,
}

impl JoinToken {
    fn has_expired(&self) -> bool {
        !SystemTime::try_from(self.expire_time).is_ok_and(|expiry| expiry > SystemTime::now())
    }
}

impl Control {
    pub(crate) async fn create_join_token(
        &self,
        request: CreateJoinTokenRequest,
    ) -> Result<CreateJoinTokenResponse> {
        if !self.keys.is_shared {
            return Err(Status::failed_precondition(
                "nothing can join `hibernal up`; make it a cluster with `hibernal migrate`",
            ));
        }
        let name = hex::encode(&Secret::random().0[..8]);
        let token = format!("{PREFIX}{name}_{}", hex::encode(Secret::random().0));
        let lifetime = Duration::try_from(request.lifetime.unwrap_or_default()).unwrap_or_default();
        let stored = JoinToken {
            hash: blake3::hash(token.as_bytes()).as_bytes().into(),
            role: request.role,
            name: request.name,
            expire_time: (SystemTime::now() + lifetime).into(),
            spent_on: Vec::new(),
        };
        let metadata = Some(named(&ObjectRef { atespace: KIND.into(), name }));
        self.create(MemberRecord { metadata, body: stored.encode_to_vec() }).await?;
        Ok(CreateJoinTokenResponse { token, expire_time: Some(stored.expire_time) })
    }

    /// A refusal leaves the token as it was.
    pub(super) async fn spend_join_token(
        &self,
        token: &str,
        role: MemberRole,
        name: &str,
        key: &[u8],
        is_taken: bool,
    ) -> Result<()> {
        let (wanted, spent_on) = (noun(role), [key, name.as_bytes()].concat());
        let new_one = format!("make one with `hibernal create join-token --role {wanted}`");
        if token.is_empty() {
            return Err(Status::unauthenticated(format!(
                "this is not the key of a {wanted} named {name}, so it needs a --join-token-file; {new_one}"
            )));
        }
        let found = self.find_join_token(token).await?;
        let usable =
            found.filter(|(_, it)| !it.has_expired() && (it.spent_on.is_empty() || it.spent_on == spent_on));
        let (record, stored) = usable.ok_or_else(|| {
            Status::unauthenticated(format!(
                "the join token is wrong, has expired or has been used; {new_one}"
            ))
        })?;
        if stored.role() != role {
            let made_for = noun(stored.role());
            return Err(Status::permission_denied(format!("the join token is for a {made_for}; {new_one}")));
        } else if stored.name.is_empty() && is_taken {
            return Err(taken(role, name));
        } else if !stored.name.is_empty() && stored.name != name {
            return Err(Status::permission_denied(format!("the join token is for --name {}", stored.name)));
        }
        self.update(&record, |record| record.body = JoinToken { spent_on, ..stored }.encode_to_vec())
            .await
            .map(drop)
    }

    /// So that it cannot bring an expelled member back. If this fails, it goes when it expires.
    pub(super) async fn forget_join_token(&self, token: &str) {
        if let Ok(Some((record, _))) = self.find_join_token(token).await {
            let _ = self.delete(&record).await;
        }
    }

    async fn find_join_token(&self, token: &str) -> Result<Option<(MemberRecord, JoinToken)>> {
        let Some((name, _)) = token.strip_prefix(PREFIX).and_then(|rest| rest.split_once('_')) else {
            return Ok(None);
        };
        let Some(record) = self.find(&ObjectRef { atespace: KIND.into(), name: name.into() }).await? else {
            return Ok(None);
        };
        let stored: JoinToken = body(&record)?;
        // Hashes compare in constant time.
        Ok((blake3::hash(token.as_bytes()) == stored.hash[..]).then_some((record, stored)))
    }
}

pub fn has_expired(record: &MemberRecord) -> bool {
    record.metadata().atespace == KIND && body(record).is_ok_and(|token: JoinToken| token.has_expired())
}
