//! Which role a user has where.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use hibernal_api::access::{MEMBER_PREFIX, Role};
use hibernal_api::ate::{AccessPolicy, ObjectRef};
use hibernal_api::cached::BRIEFLY;
use hibernal_api::names::MAX_LABEL_LENGTH;
use hibernal_store::Record;
use tonic::Status;

use super::Caller;
use super::needs::Need;
use crate::Control;
use crate::errors::{OnRecord, Result};

/// Each user's highest role under one policy.
pub type Members = HashMap<String, Role>;
/// One user's role in each atespace.
pub type Memberships = BTreeMap<String, Role>;

impl Control {
    pub(crate) async fn authorize(&self, caller: &Caller, needs: &[Need<'_>]) -> Result<()> {
        for need in needs {
            match *need {
                Need::RoleUnless(.., id) | Need::System(id) if caller.spiffe_id() == Some(id) => {}
                Need::Role(role, atespace) | Need::RoleUnless(role, atespace, _) => {
                    self.require(caller.user(), role, atespace).await?;
                }
                Need::EditorAnywhere if self.edits_anywhere(caller.user()).await? => {}
                Need::EditorAnywhere => return Err(lacks(caller.user(), "the role editor in any atespace")),
                Need::System(id) => {
                    return Err(Status::permission_denied(format!("only {id} may call this")));
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn require(&self, user: &str, role: Role, atespace: &str) -> Result<()> {
        if self.role(user, atespace).await? >= Some(role) {
            return Ok(());
        }
        Err(match (atespace, role) {
            ("", Role::Viewer) => lacks(user, "the global role viewer"),
            ("", _) => lacks(user, "the global role owner"),
            _ => lacks(user, &format!("the role {} in atespace {atespace:.63}", role.name())),
        })
    }

    /// The higher of its global role and, unless `atespace` is empty, its role there.
    pub(super) async fn role(&self, user: &str, atespace: &str) -> Result<Option<Role>> {
        if user == Caller::Installation.user()
            || self.config.access.bootstrap_owners.iter().any(|it| it == user)
        {
            return Ok(Some(Role::Owner));
        }
        let global = self.members("").await?.get(user).copied();
        if atespace.len() > MAX_LABEL_LENGTH {
            return Ok(global);
        }
        Ok(global.max(self.members(atespace).await?.get(user).copied()))
    }

    /// Those that atespaces' own policies give.
    pub(super) async fn atespace_roles(&self, user: &str) -> Result<Memberships> {
        let fetch = async || {
            let validity = self.access.epoch.validity(BRIEFLY);
            let mut all = HashMap::<String, Memberships>::new();
            for policy in self.store.all::<AccessPolicy>().await.or_internal()? {
                let atespace = policy.reference().name;
                for (user, role) in members(&policy).into_iter().filter(|_| !atespace.is_empty()) {
                    all.entry(user).or_default().insert(atespace.clone(), role);
                }
            }
            Result::Ok((Arc::new(all), validity))
        };
        Ok(self.access.memberships.get_or(&(), fetch).await?.0.get(user).cloned().unwrap_or_default())
    }

    async fn edits_anywhere(&self, user: &str) -> Result<bool> {
        Ok(self.role(user, "").await? == Some(Role::Owner)
            || self.atespace_roles(user).await?.values().any(|role| *role >= Role::Editor))
    }

    async fn members(&self, atespace: &str) -> Result<Arc<Members>> {
        let fetch = async || {
            let validity = self.access.epoch.validity(BRIEFLY);
            let policy = self.find(&ObjectRef { atespace: String::new(), name: atespace.into() }).await?;
            Result::Ok((Arc::new(members(&policy.unwrap_or_default())), validity))
        };
        Ok(self.access.roles.get_or(atespace, fetch).await?.0)
    }
}

fn members(policy: &AccessPolicy) -> Members {
    let mut members = Members::new();
    for binding in &policy.bindings {
        let Ok(role) = binding.role.parse::<Role>() else { continue };
        for user in binding.members.iter().filter_map(|member| member.strip_prefix(MEMBER_PREFIX)) {
            members.entry(user.into()).and_modify(|held| *held = role.max(*held)).or_insert(role);
        }
    }
    members
}

fn lacks(user: &str, what: &str) -> Status {
    Status::permission_denied(format!(
        "{MEMBER_PREFIX}{user} lacks {what}; an owner can add it to the access policy"
    ))
}
