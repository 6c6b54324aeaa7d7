//! Telling a user who they are, and giving them an atespace of their own if the server does so.

use hibernal_api::access::{MEMBER_PREFIX, Role};
use hibernal_api::ate::{AccessPolicy, Atespace, Binding, ObjectRef};
use hibernal_api::hibernal::SignInResponse;
use tonic::Code;

use super::Caller;
use crate::Control;
use crate::clones::named;
use crate::errors::Result;

const READABLE_LENGTH: usize = 24;

impl Control {
    pub(crate) async fn sign_in(&self, caller: &Caller) -> Result<SignInResponse> {
        let (user, access) = (caller.user(), &self.config.access);
        let has_own = access.user_atespaces && !matches!(caller, Caller::Installation);
        Ok(SignInResponse {
            user: user.into(),
            global_role: self.role(user, "").await?.map(Role::name).unwrap_or_default().into(),
            atespace: if has_own { self.own_atespace(user).await? } else { String::new() },
            gateway: format!("{}://{}", access.gateway.0, access.gateway.1),
        })
    }

    /// Empty if somebody has taken the name. Each step may have been done before.
    async fn own_atespace(&self, user: &str) -> Result<String> {
        let name = ObjectRef { atespace: String::new(), name: atespace_name(user) };
        let unless_there = |created: Result<()>| match created {
            Err(error) if error.code() != Code::AlreadyExists => Err(error),
            _ => Ok(()),
        };
        let atespace = Atespace { metadata: Some(named(&name)), made_for: user.into(), quota: None };
        unless_there(self.create_atespace(atespace).await.map(drop))?;
        if self.addressed::<Atespace>(&name).await?.made_for != user {
            return Ok(String::new());
        }
        let owner =
            Binding { role: Role::Owner.name().into(), members: vec![format!("{MEMBER_PREFIX}{user}")] };
        let policy = AccessPolicy { metadata: None, bindings: vec![owner] };
        unless_there(self.create_attached(name.clone(), policy, &self.access.epoch).await.map(drop))?;
        Ok(name.name)
    }
}

fn atespace_name(user: &str) -> String {
    let words = user.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let readable = ["u"].into_iter().chain(words).collect::<Vec<_>>().join("-").to_ascii_lowercase();
    let readable = readable[..readable.len().min(READABLE_LENGTH)].trim_end_matches('-');
    format!("{readable}-{:.10}", blake3::hash(user.as_bytes()).to_hex().as_str())
}
