//! Who is calling, and what they may do.

mod accounts;
mod links;
mod needs;
mod oidc;
mod roles;
mod sign_in;
mod tokens;
mod warden;

use std::collections::HashMap;
use std::sync::Arc;

use hibernal_api::access::Proof;
use hibernal_api::ate::Actor;
use hibernal_api::cached::{BRIEFLY, Cached, Epoch, Valid};
use hibernal_api::cluster::MEMBER_ID_PREFIX;
use hibernal_api::names::ActorKey;
use tonic::Status;

pub use self::accounts::ServiceAccounts;
pub use self::needs::{CONTROLLER_SPIFFE_ID, Guarded};
pub use self::oidc::JwtProviders;
use crate::Control;
use crate::errors::Result;

const MOST_REMEMBERED: usize = 8192;

pub struct AccessConfig {
    /// The installation's own, which is a global owner.
    pub token: String,
    pub jwt_providers: JwtProviders,
    pub service_accounts: Option<ServiceAccounts>,
    pub bootstrap_owners: Vec<String>,
    /// The client certificates that reach every actor through the ingress.
    pub ingress_spiffe_ids: Vec<String>,
    pub user_atespaces: bool,
    /// An origin. Clients read an unspecified address as the API's host.
    pub gateway: http::Uri,
    pub domain: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Caller {
    Installation,
    /// One of our tokens.
    Token(Arc<str>),
    Oidc(Arc<str>),
    Certificate(Arc<str>),
}

impl Caller {
    /// Empty for the installation.
    pub fn user(&self) -> &str {
        match self {
            Self::Installation => "",
            Self::Token(user) | Self::Oidc(user) | Self::Certificate(user) => user,
        }
    }

    /// Only a certificate proves one: any issuer could call a user by the same name.
    fn spiffe_id(&self) -> Option<&str> {
        if let Self::Certificate(id) = self { Some(id) } else { None }
    }
}

pub struct Access {
    /// Ends with a change to a role, a token, an atespace or the master key.
    pub epoch: Epoch,
    /// Ends when an actor is made, updated or deleted.
    pub actors_epoch: Epoch,
    /// These two are for gateways. They keep no refusal, so they hear only of changes that shut someone out.
    pub links_epoch: Epoch,
    pub ports_epoch: Epoch,
    /// By their hashes.
    bearers: Cached<[u8; 32], Caller>,
    roles: Cached<String, Arc<roles::Members>>,
    /// By user. It is one entry, since it takes every policy to make.
    memberships: Cached<(), Arc<HashMap<String, roles::Memberships>>>,
    doors: Cached<ActorKey, Option<Arc<warden::Door>>>,
}

impl Access {
    pub fn new() -> Self {
        Self {
            epoch: Epoch::default(),
            actors_epoch: Epoch::default(),
            links_epoch: Epoch::default(),
            ports_epoch: Epoch::default(),
            bearers: Cached::new(MOST_REMEMBERED),
            roles: Cached::new(MOST_REMEMBERED),
            memberships: Cached::new(1),
            doors: Cached::new(MOST_REMEMBERED),
        }
    }

    /// Call it after an actor's update, or with `None` its deletion, is stored.
    pub fn note_change(&self, before: &Actor, now: Option<&Actor>) {
        self.actors_epoch.end();
        if now.is_none() {
            self.links_epoch.end();
        }
        if before.public_ports.iter().any(|port| now.is_none_or(|now| !now.public_ports.contains(port))) {
            self.ports_epoch.end();
        }
    }
}

impl Control {
    pub(crate) async fn authenticate(&self, proof: Proof<'_>) -> Result<Valid<Caller>> {
        let validity = self.access.epoch.validity(BRIEFLY);
        let bearer = match proof {
            Proof::Certificate(certified) if certified.0.starts_with(MEMBER_ID_PREFIX) => {
                return Err(unknown("is the certificate of a cluster's member, which is no user"));
            }
            Proof::Certificate(certified) => return Ok((Caller::Certificate(certified.0.clone()), validity)),
            Proof::Bearer(bearer) => bearer,
            Proof::Nothing | Proof::Link(_) => return Err(unknown("is missing")),
        };
        // Hashes compare in constant time.
        let hash = blake3::hash(bearer);
        let verify = async || {
            let bearer = str::from_utf8(bearer).map_err(|_| unknown("is wrong"))?;
            let (caller, expiry) = if hash == blake3::hash(self.config.access.token.as_bytes()) {
                (Caller::Installation, None)
            } else if bearer.starts_with(tokens::PREFIX) {
                self.verify_token(bearer).await?
            } else {
                let access = &self.config.access;
                match (access.jwt_providers.verify(bearer).await, &access.service_accounts) {
                    (Err(refusal), Some(accounts)) => accounts.verify(bearer, refusal).await?,
                    (verdict, _) => verdict?,
                }
            };
            Ok((caller, expiry.into_iter().fold(validity, |validity, expiry| validity.not_past(expiry))))
        };
        self.access.bearers.get_or(hash.as_bytes(), verify).await
    }
}

fn unknown(how: &str) -> Status {
    Status::unauthenticated(format!(
        "the credential {how}; send a token as \"authorization: Bearer TOKEN\" to the API or as hibernal-token \
         to the gateway, or run `hibernal login`"
    ))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn gateways_hear_only_of_changes_that_shut_someone_out() {
        let ended = |before: &[i32], now: Option<&[i32]>| {
            let access = Access::new();
            let actor = |ports: &[i32]| Actor { public_ports: ports.into(), ..Default::default() };
            let held = [&access.links_epoch, &access.ports_epoch]
                .map(|epoch| epoch.validity(Duration::from_hours(1)));
            access.note_change(&actor(before), now.map(actor).as_ref());
            held.map(|validity| !validity.holds())
        };
        assert_eq!(ended(&[80], Some(&[81, 80])), [false, false]);
        assert_eq!(ended(&[80, 81], Some(&[80])), [false, true]);
        assert_eq!(ended(&[], None), [true, false]);
        assert_eq!(ended(&[80], None), [true, true]);
    }
}
