//! Verbs on an actor's snapshots: listing them, going back to one, and cloning the newest.

use anyhow::{Result, bail};
use clap::{Args, value_parser};
use hibernal_api::ate::{Actor, ActorStatus, Snapshot};
use hibernal_api::hibernal;
use hibernal_api::names::{ActorKey, Label};

use super::details::DetailArgs;
use super::grammar::{self, Named};
use super::tables::{self, bare};
use super::{Connection, Output, actor};

#[derive(Args)]
pub struct RollbackArgs {
    #[command(flatten)]
    pub actor: Named,
    /// One of those that `get snapshots` lists
    #[arg(long, value_parser = value_parser!(i32).range(1..))]
    pub generation: i32,
}

#[derive(Args)]
pub struct ForkArgs {
    /// The actor's name, optionally after the word `actor`; then the clones' names, unless --count is given
    #[arg(required = true, value_name = "NAME")]
    words: Vec<Label>,
    /// The atespace that it is in
    #[arg(short, long)]
    atespace: Label,
    /// Make this many clones, named PREFIX-1, PREFIX-2 and so on
    #[arg(long, value_parser = value_parser!(u16).range(1..=1000))]
    count: Option<u16>,
    /// How the clones' names start [default: the actor's name]
    #[arg(long, requires = "count")]
    prefix: Option<Label>,
    #[command(flatten)]
    details: DetailArgs,
}

pub async fn list(api: &Connection, actor: Named, output: Output) -> Result<()> {
    let snapshots = actor::snapshots(&api.actor(&actor.to_ref()).await?).to_vec();
    let status = ActorStatus { snapshots, ..Default::default() };
    let columns = ["GENERATION", "FIDELITY", "STORAGE", "OWNER", "ADDED", "TEMPLATE UID", "AGE"];
    output.print(&status, || tables::render(&columns, status.snapshots.iter().map(row)))
}

fn row(snapshot: &Snapshot) -> Vec<String> {
    vec![
        snapshot.generation.to_string(),
        bare(snapshot.fidelity().as_str_name()),
        bare(snapshot.durable_snapshot.clone().unwrap_or_default().state().as_str_name()),
        bare(snapshot.owner().as_str_name()),
        indicatif::HumanBytes(snapshot.new_bytes.unsigned_abs()).to_string(),
        snapshot.actor_template_uid.clone(),
        tables::since(snapshot.create_time),
    ]
}

pub async fn fork(api: &Connection, args: ForkArgs) -> Result<Vec<Actor>> {
    let (source, names): (_, Vec<_>) = match (grammar::after_noun(&args.words), args.count) {
        ([source], Some(count)) => {
            let prefix = args.prefix.as_ref().unwrap_or(source);
            (source, (1..=count).map(|number| format!("{prefix}-{number}")).collect())
        }
        ([source, clones @ ..], None) if !clones.is_empty() => {
            (source, clones.iter().map(Label::to_string).collect())
        }
        _ => bail!("fork takes an actor, and then either --count or the clones' names"),
    };
    let mut own = Actor::default();
    args.details.apply(&mut own);
    let Actor { labels, parameters, alarms, .. } = own;
    let each = hibernal::Clone { labels, parameters, alarms, ..Default::default() };
    let clones = names.into_iter().map(|name| hibernal::Clone { name, ..each.clone() });
    api.fork(&ActorKey { atespace: args.atespace, name: source.clone() }.to_ref(), clones.collect()).await
}
