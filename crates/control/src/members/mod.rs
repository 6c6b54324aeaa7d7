//! The nodes and gateways that have joined, and the key that each one's name belongs to.

mod tokens;

use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use hibernal_api::ate::{ListOptions, ObjectRef};
use hibernal_api::cached::{Cached, Epoch};
use hibernal_api::cluster::{Application, Roll};
use hibernal_api::hibernal::{ListMembersResponse, Member, MemberRole};
use hibernal_api::names::Label;
use hibernal_store::{MemberRecord, Record, Scope};
use prost::Message;
use tonic::Status;

use crate::clones::named;
use crate::errors::{OnRecord, Result};
use crate::{Api, Control};

pub const LONGEST_CERTIFICATE: Duration = Duration::from_hours(7 * 24);
/// Bounds how long an expelled member is served, if the news of it is lost.
const REMEMBERED_FOR: Duration = Duration::from_secs(60);
const MOST_REMEMBERED: usize = 1 << 16;

pub struct Members {
    /// Ends when one is expelled or replaced.
    pub epoch: Epoch,
    /// By uid.
    standing: Cached<String, Member>,
}

impl Default for Members {
    fn default() -> Self {
        Self { epoch: Epoch::default(), standing: Cached::new(MOST_REMEMBERED) }
    }
}

#[derive(Clone, PartialEq, Message)]
struct Membership {
    /// Without its metadata, which is the record's.
    #[prost(message, required, tag = "1")]
    member: Member,
    #[prost(bytes = "vec", tag = "2")]
    key: Vec<u8>,
}

#[async_trait]
impl Roll for Api {
    async fn enrol(&self, application: Application) -> Result<Member> {
        self.0.detached(|control| async move { control.enrol(application).await }).await
    }

    async fn member(&self, role: MemberRole, name: &str, uid: &str) -> Result<Member> {
        let fetch = async || {
            let validity = self.0.members.epoch.validity(REMEMBERED_FOR);
            match self.0.find::<MemberRecord>(&place(role, name)).await? {
                Some(record) if record.metadata().uid == uid => Ok((shown(record)?, validity)),
                _ => Err(Status::permission_denied(format!(
                    "{} {name} was expelled or replaced; start it again with a new join token",
                    noun(role)
                ))),
            }
        };
        Ok(self.0.members.standing.get_or(uid, fetch).await?.0)
    }
}

impl Control {
    async fn enrol(&self, application: Application) -> Result<Member> {
        let Application { role, name, key, endorsement: (message, signature), join_token, pod } = application;
        name.parse::<Label>().map_err(|error| Status::invalid_argument(format!("--name: {error}")))?;
        let (place, noun) = (place(role, &name), noun(role));
        let holder = self.find::<MemberRecord>(&place).await?;
        if let Some(record) = &holder {
            let held: Membership = body(record)?;
            if held.key == key {
                return shown(record.clone());
            }
            let is_same_pod = pod.as_ref().is_some_and(|pod| pod.pod_uid == held.member.pod_uid);
            let present_key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, &held.key);
            if is_same_pod || present_key.verify(&message, &signature).is_ok() {
                let body = Membership { key, ..held }.encode_to_vec();
                return shown(self.update(record, |record| record.body = body).await?);
            }
        }
        let mut member = Member { role: role.into(), ..Default::default() };
        match pod {
            Some(_) if holder.is_some() => return Err(taken(role, &name)),
            Some(pod) => {
                (member.pod_namespace, member.pod, member.pod_uid) = (pod.namespace, pod.pod, pod.pod_uid)
            }
            None => self.spend_join_token(&join_token, role, &name, &key, holder.is_some()).await?,
        }
        // The machine that had the name may still be running its actors.
        let is_replacement = role == MemberRole::Node && member.pod_uid.is_empty();
        if is_replacement && self.member(&name).await?.is_some() {
            return Err(Status::failed_precondition(format!(
                "worker {name} still exists; once its machine is off, run `hibernal delete worker {name}`"
            )));
        }
        if let Some(replaced) = &holder {
            self.delete(replaced).await?;
            self.members.epoch.end();
        }
        let body = Membership { member, key }.encode_to_vec();
        let record = self.create(MemberRecord { metadata: Some(named(&place)), body }).await?;
        self.forget_join_token(&join_token).await;
        tracing::info!("{noun} {name} has joined");
        shown(record)
    }

    pub(crate) async fn list_members(&self, options: Option<ListOptions>) -> Result<ListMembersResponse> {
        let (mut records, next_page_token) = self.page::<MemberRecord>(Scope::All, options).await?;
        records.retain(is_member);
        Ok(ListMembersResponse {
            members: records.into_iter().map(shown).collect::<Result<_>>()?,
            next_page_token,
        })
    }

    pub(crate) async fn delete_member(&self, role: MemberRole, name: &str) -> Result<Member> {
        let found = self.find::<MemberRecord>(&place(role, name)).await?;
        let record = found.ok_or_else(|| Status::not_found(format!("{} {name} is no member", noun(role))))?;
        self.delete(&record).await?;
        self.members.epoch.end();
        tracing::info!("{} {name} is expelled", noun(role));
        shown(record)
    }

    /// Expired join tokens, and Pods that have long stopped renewing. One that is still there joins again.
    pub(crate) async fn forget_lapsed_members(&self) -> Result<()> {
        for record in self.store.all::<MemberRecord>().await.or_internal()? {
            let renewed = record.metadata().update_time.and_then(|time| SystemTime::try_from(time).ok());
            let is_silent = renewed.is_some_and(|time| time + LONGEST_CERTIFICATE < SystemTime::now());
            if tokens::has_expired(&record)
                || (is_member(&record) && is_silent && !body::<Membership>(&record)?.member.pod.is_empty())
            {
                self.delete(&record).await?;
            }
        }
        Ok(())
    }
}

fn noun(role: MemberRole) -> &'static str {
    if role == MemberRole::Gateway { "gateway" } else { "node" }
}

/// The table holds several kinds of record, each under an atespace of its own.
fn place(role: MemberRole, name: &str) -> ObjectRef {
    ObjectRef { atespace: noun(role).into(), name: name.into() }
}

fn is_member(record: &MemberRecord) -> bool {
    [MemberRole::Node, MemberRole::Gateway].map(noun).contains(&record.metadata().atespace.as_str())
}

pub fn body<M: Message + Default>(record: &MemberRecord) -> Result<M> {
    M::decode(&record.body[..]).map_err(|_| hibernal_store::Error::Damaged(MemberRecord::NOUN)).or_internal()
}

fn shown(mut record: MemberRecord) -> Result<Member> {
    record.metadata_mut().atespace.clear();
    let member = body::<Membership>(&record)?.member;
    Ok(Member { metadata: record.metadata, ..member })
}

fn taken(role: MemberRole, name: &str) -> Status {
    let role = noun(role);
    Status::already_exists(format!(
        "another {role} has the name {name}; choose another --name, or take its place with a token from \
         `hibernal create join-token --role {role} --name {name}`"
    ))
}
