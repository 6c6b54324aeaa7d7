//! Verbs on actors that take more than one plain call.

use std::num::NonZeroU16;

use anyhow::Result;
use clap::{ArgGroup, Args, ValueEnum};
use hibernal_api::ate::{
    Actor, ActorState, DurabilityMode, Selector, Snapshot, SnapshotFidelity, SuspendOptions,
};
use hibernal_api::hibernal::WatchActorsRequest;
use prost_types::Timestamp;

use super::details::{self, DetailArgs, RemovalArgs};
use super::grammar::{self, Labels, Named, Query, Selected};
use super::output::note;
use super::policy::PolicyArgs;
use super::{Connection, Output, batch, calls, change, watch};

#[derive(Args)]
pub struct CreateArgs {
    #[command(flatten)]
    actor: Named,
    /// The template, as NAME or ATESPACE/NAME
    #[arg(long)]
    template: String,
    /// Start from this tag's snapshot, as NAME or ATESPACE/NAME [default: the template's golden one]
    #[arg(long)]
    tag: Option<String>,
    #[command(flatten)]
    settings: Settings,
}

// Of a new actor.
#[derive(Args)]
pub struct Settings {
    /// A port that anyone may reach through the gateway, with no credential; repeat it for more
    #[arg(long, value_name = "PORT")]
    public_port: Vec<NonZeroU16>,
    #[command(flatten)]
    details: DetailArgs,
    #[command(flatten)]
    policy: PolicyArgs,
}

impl Settings {
    pub fn actor(&self) -> Result<Actor> {
        self.policy.check()?;
        let mut actor = Actor { public_ports: port_numbers(&self.public_port), ..Default::default() };
        self.details.apply(&mut actor);
        self.policy.apply(&mut actor);
        Ok(actor)
    }
}

#[derive(Args)]
pub struct GetArgs {
    #[command(flatten)]
    query: Query,
    /// Only actors with these labels
    #[arg(short = 'l', long, conflicts_with = "name", value_name = "KEY=VALUE,...", value_parser = grammar::labels)]
    selector: Option<Labels>,
    /// Then print each change, without end
    #[arg(short, long)]
    watch: bool,
}

/// The changes that are made to one actor at a time.
fn own_changes() -> impl Iterator<Item = &'static str> {
    let here = ["worker_selector", "public_port", "no_public_ports"];
    here.into_iter().chain(DetailArgs::FLAGS).chain(RemovalArgs::FLAGS).chain(PolicyArgs::FLAGS)
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true).arg("template").args(own_changes()))]
#[command(mut_arg("selector", |flag| flag.conflicts_with("dry_run").conflicts_with_all(own_changes())))]
pub struct UpdateArgs {
    #[command(flatten)]
    actor: Selected,
    /// Move a suspended actor to this template, after saying what it will lose; with -l, running ones too
    #[arg(long)]
    template: Option<String>,
    /// Labels that its worker must have; empty to clear them
    #[arg(long, value_name = "KEY=VALUE,...", value_parser = grammar::labels)]
    worker_selector: Option<Labels>,
    /// The ports that anyone may reach, in place of those before; repeat it for more
    #[arg(long, value_name = "PORT")]
    public_port: Vec<NonZeroU16>,
    /// Make every port need a credential again
    #[arg(long, conflicts_with = "public_port")]
    no_public_ports: bool,
    /// Only say what the move to --template would lose
    #[arg(long, requires = "template")]
    dry_run: bool,
    #[command(flatten)]
    details: DetailArgs,
    #[command(flatten)]
    removals: RemovalArgs,
    #[command(flatten)]
    policy: PolicyArgs,
}

#[derive(Args)]
pub struct SnapshotArgs {
    #[command(flatten)]
    pub actor: Named,
    /// When to return
    #[arg(long, value_enum, default_value_t)]
    pub mode: Mode,
}

#[derive(Args)]
pub struct SuspendArgs {
    #[command(flatten)]
    pub snapshot: SnapshotArgs,
    /// Leave its memory out, so that its processes start anew
    #[arg(long, value_enum)]
    keep: Option<Keep>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Keep {
    /// Its root file system and volumes
    Rootfs,
    /// Its volumes alone
    Volumes,
}

impl SuspendArgs {
    pub fn options(&self) -> SuspendOptions {
        let fidelity = match self.keep {
            None => SnapshotFidelity::Unspecified,
            Some(Keep::Rootfs) => SnapshotFidelity::Rootfs,
            Some(Keep::Volumes) => SnapshotFidelity::Volumes,
        };
        SuspendOptions { mode: DurabilityMode::from(self.snapshot.mode).into(), fidelity: fidelity.into() }
    }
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
    let settings = Actor {
        actor_template: Some(args.actor.resolve(&args.template)),
        source_tag: args.tag.map(|tag| args.actor.resolve(&tag)),
        ..args.settings.actor()?
    };
    api.create_actor_with(&args.actor.to_ref(), settings).await
}

pub async fn get(api: &Connection, args: GetArgs, output: Output) -> Result<()> {
    let query = args.query;
    let selector = args.selector.map(|labels| Selector { match_labels: labels });
    if args.watch {
        let (atespace, name) = (query.within.atespace().into(), query.named().unwrap_or_default().name);
        return watch::print(api, WatchActorsRequest { atespace, name, selector, after_revision: 0 }, output)
            .await;
    }
    if let Some(name) = query.named() {
        return show(api.actor(&name).await?, output);
    }
    let actors = api.selected_actors(query.within.atespace(), selector).await?;
    let delayed: Vec<_> = actors.iter().filter_map(upload_delay).collect();
    output.list(actors)?;
    if let (Output::Table, [first, others @ ..]) = (output, &delayed[..]) {
        note(first);
        if !others.is_empty() {
            note(format_args!("other actors whose uploads are delayed: {}", others.len()));
        }
    }
    Ok(())
}

/// One actor, and under its table what the columns have no room for.
pub fn show(actor: Actor, output: Output) -> Result<()> {
    let status = actor.status.clone().unwrap_or_default();
    let crash = status.crash.map(|crash| format!("crashed: {}", crash.message));
    let holds = status.holds.iter().map(|hold| {
        let end = Timestamp { nanos: 0, ..hold.expire_time.unwrap_or_default() };
        format!("held awake by {} until {end}", hold.name)
    });
    let public = actor.public_ports.iter().map(|port| format!("port {port} is public"));
    let troubles = crash.into_iter().chain(upload_delay(&actor));
    let notes: Vec<_> = troubles.chain(holds).chain(public).chain(details::notes(&actor)).collect();
    output.one(actor)?;
    if output == Output::Table {
        notes.iter().for_each(note);
    }
    Ok(())
}

fn upload_delay(actor: &Actor) -> Option<String> {
    let error = Some(&actor.status.as_ref()?.upload_error).filter(|error| !error.is_empty())?;
    let path = calls::path(&calls::reference(&actor.metadata));
    Some(format!("the upload of {path} is delayed, so its snapshot is only on the node: {error}"))
}

pub async fn update(api: &Connection, args: UpdateArgs, output: Output) -> Result<()> {
    args.policy.check()?;
    let name = args.actor.to_ref();
    let template = args.template.as_ref().map(|template| grammar::resolve(&args.actor.atespace, template));
    if let (Some(labels), Some(template)) = (&args.actor.selector, &template) {
        return batch::move_to(api, name.atespace, labels.clone(), template.clone(), output).await;
    }
    let mut destination = None;
    if let Some(template) = &template {
        let preview = api.preview_template_change(&name, template).await?;
        let cost = change::cost(&preview, "its durable directories");
        let forecast =
            format!("Moving {} to template {}: {cost}.", calls::path(&name), calls::path(template));
        if args.dry_run {
            output.print(&preview, || forecast + "\n")?;
            note("Nothing was changed. After the move, `hibernal rollback` can undo it.");
            return Ok(());
        }
        let current = api.actor(&name).await?;
        if current.actor_template.as_ref() != Some(template) && state(&current) == ActorState::Suspended {
            note(forecast);
            destination = Some(api.template(template).await?);
        }
    }
    let change = |actor: &mut Actor| {
        if template.is_some() {
            actor.actor_template.clone_from(&template);
        }
        if let Some(labels) = &args.worker_selector {
            actor.worker_selector = (!labels.is_empty()).then(|| Selector { match_labels: labels.clone() });
        }
        if args.no_public_ports || !args.public_port.is_empty() {
            actor.public_ports = port_numbers(&args.public_port);
        }
        args.removals.apply(actor);
        args.details.apply(actor);
        args.policy.apply(actor);
    };
    let updated = api.update_actor(&name, change).await?;
    if let Some(template) = destination {
        change::note_way_back(&updated, &template);
    }
    output.one(updated)
}

pub async fn delete(api: &Connection, actors: Selected, output: Output) -> Result<()> {
    match actors.selector {
        Some(labels) => batch::delete(api, actors.atespace.to_string(), labels, output).await,
        None => output.deleted(api.delete_actor(&actors.to_ref()).await?),
    }
}

fn port_numbers(ports: &[NonZeroU16]) -> Vec<i32> {
    ports.iter().map(|port| port.get().into()).collect()
}

pub fn state(actor: &Actor) -> ActorState {
    actor.status.as_ref().map_or(ActorState::Unspecified, |status| status.state())
}

/// Oldest first.
pub fn snapshots(actor: &Actor) -> &[Snapshot] {
    actor.status.as_ref().map_or(&[], |status| &status.snapshots)
}
