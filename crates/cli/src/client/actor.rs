//! Verbs on actors that take more than one plain call.

use anyhow::Result;
use clap::{ArgGroup, Args, ValueEnum};
use hibernal_api::ate::{Actor, ActorState, DurabilityMode, ObjectRef, Selector};

use super::grammar::{self, Labels, Named, Query};
use super::output::note;
use super::{Connection, Output};

#[derive(Args)]
pub struct CreateArgs {
    #[command(flatten)]
    actor: Named,
    /// The template, as NAME or ATESPACE/NAME
    #[arg(long)]
    template: String,
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct UpdateArgs {
    #[command(flatten)]
    actor: Named,
    /// Move a suspended actor to this template, keeping only its durable directories
    #[arg(long, group = "change")]
    template: Option<String>,
    /// Labels that its worker must have; empty to clear them
    #[arg(long, group = "change", value_name = "KEY=VALUE,...", value_parser = grammar::labels)]
    worker_selector: Option<Labels>,
}

#[derive(Args)]
pub struct SuspendArgs {
    #[command(flatten)]
    pub actor: Named,
    /// When to return
    #[arg(long, value_enum, default_value_t)]
    pub mode: Mode,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Mode {
    /// Once the snapshot is on the node's disk
    #[default]
    Async,
    /// Once the snapshot is in storage
    Sync,
}

impl From<Mode> for DurabilityMode {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Async => Self::Asynchronous,
            Mode::Sync => Self::Synchronous,
        }
    }
}

pub async fn create(api: &Connection, args: CreateArgs) -> Result<Actor> {
    api.create_actor(&args.actor.to_ref(), template_ref(&args.template, &args.actor)).await
}

pub async fn get(api: &Connection, query: Query, output: Output) -> Result<()> {
    let Some(name) = query.named() else { return output.list(api.actors(query.atespace()).await?) };
    let actor = api.actor(&name).await?;
    let crash = actor.status.as_ref().and_then(|status| status.crash.clone());
    output.one(actor)?;
    if let (Output::Table, Some(crash)) = (output, crash) {
        note(format_args!("crashed: {}", crash.message));
    }
    Ok(())
}

pub async fn update(api: &Connection, args: UpdateArgs) -> Result<Actor> {
    let change = |actor: &mut Actor| {
        if let Some(template) = &args.template {
            actor.actor_template = Some(template_ref(template, &args.actor));
        }
        if let Some(labels) = &args.worker_selector {
            actor.worker_selector = (!labels.is_empty()).then(|| Selector { match_labels: labels.clone() });
        }
    };
    api.update_actor(&args.actor.to_ref(), change).await
}

pub fn state(actor: &Actor) -> ActorState {
    actor.status.as_ref().map_or(ActorState::Unspecified, |status| status.state())
}

fn template_ref(template: &str, actor: &Named) -> ObjectRef {
    let (atespace, name) = template.split_once('/').unwrap_or((actor.atespace.as_str(), template));
    ObjectRef { atespace: atespace.into(), name: name.into() }
}
