//! Brings one actor to run one template, whatever it ran before.

use anyhow::{Context, Result, ensure};
use hibernal_api::ate::{Actor, ActorState, ActorTemplate, ObjectRef};
use hibernal_api::names::ActorKey;
use tonic::Code;

use super::plan;
use crate::client::calls::{self, unless};
use crate::client::output::{explain, note};
use crate::client::policy::PolicyArgs;
use crate::client::{Connection, actor, change, template};

/// A request may wake the actor between its suspend and its update.
const SWITCH_ATTEMPTS: usize = 20;

/// What `run` sets outside the template, so that changing it is no redeploy.
pub struct Wanted {
    pub policy: PolicyArgs,
    pub public_port: Option<u16>,
    /// Each with its value.
    pub secrets: Vec<(ObjectRef, Vec<u8>)>,
}

pub async fn deploy(
    api: &Connection,
    key: &ActorKey,
    template: ActorTemplate,
    wanted: Wanted,
) -> Result<Actor> {
    let existing = unless(Code::NotFound, api.actor(&key.to_ref()).await)?;
    let previous = existing.and_then(|actor| actor.actor_template);
    ensure!(
        previous.as_ref().is_none_or(|previous| plan::is_ours(previous, key)),
        "actor {key} exists and was not made by `run`; choose another --name, or delete it"
    );
    let mut deployment = Deployment {
        api,
        key,
        template: calls::reference(&template.metadata),
        wanted,
        made_atespace: false,
        made_secrets: Vec::new(),
        made_actor: false,
    };
    let result = deployment.roll_out(template, previous.as_ref()).await;
    let tidied = match (&result, previous) {
        (Ok(_), Some(previous)) if previous != deployment.template => delete_if_unused(api, &previous).await,
        (Ok(_), _) => Ok(()),
        (Err(_), _) => deployment.undo().await,
    };
    if let Err(error) = tidied {
        note(format_args!("warning: {}", explain(&error)));
    }
    result
}

struct Deployment<'a> {
    api: &'a Connection,
    key: &'a ActorKey,
    template: ObjectRef,
    wanted: Wanted,
    made_atespace: bool,
    made_secrets: Vec<ObjectRef>,
    made_actor: bool,
}

impl Deployment<'_> {
    async fn roll_out(&mut self, template: ActorTemplate, previous: Option<&ObjectRef>) -> Result<Actor> {
        let (api, key, actor) = (self.api, self.key, self.key.to_ref());
        self.made_atespace = api.ensure_atespace(&key.atespace).await?;
        for (name, value) in &self.wanted.secrets {
            if unless(Code::NotFound, api.update_secret(name, None, value).await)?.is_none() {
                api.create_secret(name, Vec::new(), value).await?;
                self.made_secrets.push(name.clone());
            }
        }
        if previous == Some(&self.template) {
            let old = api.actor(&actor).await?;
            let mut new = old.clone();
            self.configure(&mut new);
            if new != old {
                api.update_actor(&actor, |actor| self.configure(actor)).await?;
            }
            self.revert_if_crashed().await?;
            return api.resume(&actor).await;
        }
        unless(Code::AlreadyExists, api.create_template(template).await)
            .context("cannot create the template")?;
        let ready = template::wait_for_golden(api, &self.template).await?;
        if previous.is_some() {
            let preview = api.preview_template_change(&actor, &self.template).await?;
            note(format_args!("Redeploying {key}: {}.", change::cost(&preview, "/data")));
            change::note_way_back(&self.switch_template().await?, &ready);
        } else {
            let mut settings = Actor::default();
            self.configure(&mut settings);
            api.create_actor_with(&actor, settings).await?;
            self.made_actor = true;
        }
        api.resume(&actor).await
    }

    fn configure(&self, actor: &mut Actor) {
        actor.actor_template = Some(self.template.clone());
        self.wanted.policy.apply(actor);
        let port = self.wanted.public_port.map(i32::from).filter(|port| !actor.public_ports.contains(port));
        actor.public_ports.extend(port);
    }

    async fn switch_template(&self) -> Result<Actor> {
        let actor = self.key.to_ref();
        let attempt = async || {
            self.revert_if_crashed().await?;
            self.api.suspend(&actor, Default::default()).await?;
            self.api.update_actor(&actor, |actor| self.configure(actor)).await
        };
        for _ in 1..SWITCH_ATTEMPTS {
            if let Some(moved) = unless(Code::FailedPrecondition, attempt().await)? {
                return Ok(moved);
            }
        }
        attempt().await
    }

    async fn revert_if_crashed(&self) -> Result<()> {
        let name = self.key.to_ref();
        if actor::state(&self.api.actor(&name).await?) == ActorState::Crashed {
            note(format_args!("Actor {} had crashed; going back to its last snapshot.", self.key));
            self.api.revert(&name).await?;
        }
        Ok(())
    }

    async fn undo(&self) -> Result<()> {
        if self.made_actor {
            self.api.delete_actor(&self.key.to_ref()).await?;
        }
        delete_if_unused(self.api, &self.template).await?;
        for secret in &self.made_secrets {
            self.api.delete_secret(secret).await?;
        }
        if self.made_atespace {
            self.api.delete_atespace(&self.key.atespace).await?;
        }
        Ok(())
    }
}

async fn delete_if_unused(api: &Connection, template: &ObjectRef) -> Result<()> {
    let Some(stored) = unless(Code::NotFound, api.template(template).await)? else { return Ok(()) };
    // The actor that builds the golden snapshot is named after the template's uid, and goes with it.
    let golden_actor = stored.metadata.unwrap_or_default().uid;
    let uses = |actor: &Actor| {
        actor.actor_template.as_ref() == Some(template)
            && calls::reference(&actor.metadata).name != golden_actor
    };
    let actors = match unless(Code::PermissionDenied, api.actors("").await)? {
        Some(everywhere) => everywhere,
        None => api.actors(&template.atespace).await?,
    };
    if !actors.iter().any(uses) {
        api.delete_template(template).await?;
    }
    Ok(())
}
