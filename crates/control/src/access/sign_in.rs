//! Telling a user who they are, and giving them an atespace of their own if the server does so.

use hibernal_api::access::{MEMBER_PREFIX, Role};
use hibernal_api::ate::{AccessPolicy, Atespace, Binding, ObjectRef};
use hibernal_api::hibernal::SignInResponse;
use hibernal_store::Error;

use super::Caller;
use crate::Control;
use crate::clones::named;
use crate::errors::{OnRecord, Result};

const READABLE_LENGTH: usize = 24;

impl Control {
    pub(crate) async fn sign_in(&self, caller: &Caller) -> Result<SignInResponse> {
        let (user, access) = (caller.user(), &self.config.access);
        let has_own = access.user_atespaces && !matches!(caller, Caller::Installation);
        let atespace = if has_own { self.own_atespace(user).await? } else { String::new() };
        let roles = self.atespace_roles(user).await?.into_iter();
        Ok(SignInResponse {
            user: user.into(),
            global_role: self.role(user, "").await?.map(Role::name).unwrap_or_default().into(),
            atespace,
            atespace_roles: roles.map(|(atespace, role)| (atespace, role.name().into())).collect(),
            gateway: access.gateway.to_string().trim_end_matches('/').into(),
        })
    }

    /// Empty if somebody has taken the name.
    async fn own_atespace(&self, user: &str) -> Result<String> {
        let name = ObjectRef { atespace: String::new(), name: atespace_name(user) };
        let atespace = Atespace { metadata: Some(named(&name)), made_for: user.into(), quota: None };
        let owner =
            Binding { role: Role::Owner.name().into(), members: vec![format!("{MEMBER_PREFIX}{user}")] };
        let policy = AccessPolicy { metadata: Some(named(&name)), bindings: vec![owner] };
        match self.store.create_together(&mut [atespace], &mut [policy]).await {
            Err(Error::Exists) => {}
            created => created.or_internal().map(|()| self.access.epoch.end())?,
        }
        let is_theirs = self.addressed::<Atespace>(&name).await?.made_for == user;
        Ok(if is_theirs { name.name } else { String::new() })
    }
}

fn atespace_name(user: &str) -> String {
    let words = user.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let readable = ["u"].into_iter().chain(words).collect::<Vec<_>>().join("-").to_ascii_lowercase();
    let readable = readable[..readable.len().min(READABLE_LENGTH)].trim_end_matches('-');
    format!("{readable}-{:.10}", blake3::hash(user.as_bytes()).to_hex().as_str())
}
