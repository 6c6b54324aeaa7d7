//! Making, cloning, suspending and deleting actors.

use std::collections::BTreeMap;

use hibernal_api::ate::{self, Actor, ObjectRef, ResourceMetadata};
use hibernal_api::client::{Result, optional, patiently};
use hibernal_api::hibernal::{ForkActorRequest, FromImage, LaunchActorRequest};
use hibernal_api::quantity;
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use super::lists::{ActorSummary, path};
use super::{Tool, refuse};
use crate::caller::Caller;

/// An actor from an image has no template to give it an idle policy, and models forget theirs.
const SUSPEND_AFTER: prost_types::Duration = prost_types::Duration { seconds: 600, nanos: 0 };
const MAX_CLONES: usize = 100;

/// Create an actor, which is a Linux sandbox with lasting state, and start it. Give one of template, tag and
/// image. A template or a tag starts quickest and comes ready for use; list_templates shows them. The actor
/// has no network access beyond allowed_hosts, so name now the hosts that it will need.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Create {
    /// NAME or ATESPACE/NAME, of a-z, 0-9 and '-'. Leave it out to have one picked.
    name: Option<String>,
    /// A template, as NAME or ATESPACE/NAME.
    template: Option<String>,
    /// A saved snapshot of another actor, as NAME or ATESPACE/NAME.
    tag: Option<String>,
    /// A container image, such as python:3.13. Its own command is not run.
    image: Option<String>,
    /// What it may reach, in place of its template's hosts: HOST or *.DOMAIN (HTTPS and HTTP), HOST:PORT
    /// (HTTPS), or tcp://HOST:PORT. For pip, give pypi.org and files.pythonhosted.org.
    allowed_hosts: Option<Vec<String>>,
    /// For list_actors to select by.
    labels: Option<BTreeMap<String, String>>,
    /// With image: the memory limit. The default is 1Gi.
    memory: Option<String>,
    /// With image: the CPU limit, in cores. The default is 1.
    cpu: Option<f64>,
}

impl Tool for Create {
    type Output = ActorSummary;

    async fn call(self, caller: &Caller, _: &CancellationToken) -> Result<ActorSummary> {
        let image = self.image()?;
        let rules = self.allowed_hosts.as_deref().map(caller.settings.egress_rules).transpose();
        let rules = rules.map_err(|problem| Status::invalid_argument(format!("allowed_hosts: {problem}")))?;
        let home = caller.atespace(None).await?;
        let ObjectRef { atespace, name } = match &self.name {
            Some(name) => caller.resolve(name).await?,
            None => ObjectRef { atespace: home.clone(), name: String::new() },
        };
        let beside = |text: &String| {
            let (atespace, name) = text.split_once('/').unwrap_or((&atespace, text));
            ObjectRef { atespace: atespace.into(), name: name.into() }
        };
        let policy = ate::Policy { suspend_after: Some(SUSPEND_AFTER), ..Default::default() };
        let actor = Actor {
            metadata: Some(ResourceMetadata { atespace: atespace.clone(), name, ..Default::default() }),
            actor_template: self.template.as_ref().map(beside),
            source_tag: self.tag.as_ref().map(beside),
            labels: self.labels.unwrap_or_default(),
            policy: image.is_some().then_some(policy),
            ..Default::default()
        };
        let egress_policy = rules.map(|rules| ate::EgressPolicyTemplate { rules });
        let request = LaunchActorRequest { actor: Some(actor), egress_policy, image, ..Default::default() };
        if atespace == home {
            ensure_atespace(caller, home).await?;
        }
        match caller.hibernal().launch_actor(request).await {
            Err(status)
                if self.image.is_none()
                    && matches!(status.code(), Code::NotFound | Code::FailedPrecondition) =>
            {
                refuse(format!("{}\nlist_templates shows the templates and tags.", status.message()))
            }
            reply => Ok(reply?.into_inner().into()),
        }
    }
}

impl Create {
    fn image(&self) -> Result<Option<FromImage>> {
        if self.image.is_some() == (self.template.is_some() || self.tag.is_some()) {
            return refuse(
                "give one of template, tag and image; list_templates shows the templates and tags",
            );
        }
        let Some(reference) = self.image.clone() else {
            if self.memory.is_some() || self.cpu.is_some() {
                return refuse("memory and cpu go only with image; a template has its own limits");
            }
            return Ok(None);
        };
        let memory_bytes = quantity::parse_bytes(self.memory.as_deref().unwrap_or("1Gi"))
            .map_err(|error| Status::invalid_argument(format!("memory: {error}")))?;
        let cpu_millicores = (self.cpu.unwrap_or(1.0) * 1000.0).round() as i64;
        let limits = Some(ate::Resources { cpu_millicores, memory_bytes, ..Default::default() });
        Ok(Some(FromImage { reference, limits, ..Default::default() }))
    }
}

/// A new installation has none. Asked first, since a user may have an atespace and no right to create one.
async fn ensure_atespace(caller: &Caller, name: String) -> Result<()> {
    let atespace = Some(ObjectRef { atespace: String::new(), name: name.clone() });
    if optional(caller.control().get_atespace(ate::GetAtespaceRequest { atespace }).await)?.is_some() {
        return Ok(());
    }
    let metadata = Some(ResourceMetadata { name, ..Default::default() });
    let atespace = Some(ate::Atespace { metadata, ..Default::default() });
    match caller.control().create_atespace(ate::CreateAtespaceRequest { atespace }).await {
        Err(status) if status.code() != Code::AlreadyExists => Err(status),
        _ => Ok(()),
    }
}

/// Clone an actor as it is now, with its files, memory and running commands. The original goes on, and
/// from here on each is independent. Use it to try several approaches, or to keep a state to go back to.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    /// NAME or ATESPACE/NAME.
    actor: String,
    /// A name for each clone. They are made in the same atespace, and wake when they are first used.
    #[schemars(length(min = 1, max = MAX_CLONES))]
    names: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Clones {
    actors: Vec<ActorSummary>,
}

impl Tool for Fork {
    type Output = Clones;

    async fn call(self, caller: &Caller, _: &CancellationToken) -> Result<Clones> {
        if !(1..=MAX_CLONES).contains(&self.names.len()) {
            return refuse(format!("give 1 to {MAX_CLONES} names"));
        }
        let actor = Some(caller.resolve(&self.actor).await?);
        let request = ForkActorRequest { actor, names: self.names, clones: Vec::new() };
        let reply =
            retry(
                caller,
                request,
                |caller, request| async move { caller.hibernal().fork_actor(request).await },
            );
        Ok(Clones { actors: reply.await?.actors.into_iter().map(Into::into).collect() })
    }
}

/// Save an actor's whole state and free its CPU and memory. Running commands pause. The next command or file
/// call wakes it, and they go on.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Suspend {
    /// NAME or ATESPACE/NAME.
    actor: String,
}

impl Tool for Suspend {
    type Output = ActorSummary;

    async fn call(self, caller: &Caller, _: &CancellationToken) -> Result<ActorSummary> {
        let request =
            ate::SuspendActorRequest { actor: Some(caller.resolve(&self.actor).await?), options: None };
        let reply =
            retry(
                caller,
                request,
                |caller, request| async move { caller.control().suspend_actor(request).await },
            );
        Ok(reply.await?.actor.unwrap_or_default().into())
    }
}

/// Delete an actor for good, with its files, snapshots and logs. Its clones stay. To keep it for later,
/// suspend it instead.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Delete {
    /// NAME or ATESPACE/NAME.
    actor: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Deleted {
    deleted: String,
}

impl Tool for Delete {
    type Output = Deleted;

    async fn call(self, caller: &Caller, _: &CancellationToken) -> Result<Deleted> {
        let request =
            ate::DeleteActorRequest { actor: Some(caller.resolve(&self.actor).await?), options: None };
        let reply =
            retry(
                caller,
                request,
                |caller, request| async move { caller.control().delete_actor(request).await },
            );
        Ok(Deleted { deleted: path(&reply.await?.metadata) })
    }
}

/// Each try owns what it uses, or the compiler cannot tell that the future is `Send`.
async fn retry<Q: Clone, R, F>(caller: &Caller, request: Q, call: fn(Caller, Q) -> F) -> Result<R>
where
    F: Future<Output = Result<tonic::Response<R>>>,
{
    let caller = caller.clone();
    Ok(patiently(move || call(caller.clone(), request.clone())).await?.into_inner())
}
