//! Verbs and nouns, and the arguments that several of them share.

use std::collections::BTreeMap;

use clap::{Args, Subcommand};
use hibernal_api::ate::ObjectRef;
use hibernal_api::names::Label;

use super::{actor, import, logs, proxy, run, template, worker};

#[derive(Subcommand)]
pub enum Command {
    /// Run an image as an actor and print its URL; run it again to redeploy
    Run(run::RunArgs),
    /// Create an atespace, a template or an actor
    #[command(subcommand)]
    Create(Create),
    /// Show one resource, or list them
    #[command(subcommand)]
    Get(Get),
    /// Change an actor's template or worker selector
    #[command(subcommand)]
    Update(OnActor<actor::UpdateArgs>),
    /// Wake an actor
    #[command(subcommand)]
    Resume(OnActor<Named>),
    /// Snapshot an actor and free its CPU and memory
    #[command(subcommand)]
    Suspend(OnActor<actor::SuspendArgs>),
    /// Discard an actor's state since its last durable snapshot
    #[command(subcommand)]
    Revert(OnActor<Named>),
    /// Delete an atespace, a template or an actor
    #[command(subcommand)]
    Delete(Delete),
    /// Print an actor's logs
    Logs(logs::LogsArgs),
    /// Forward local ports to an actor
    #[command(subcommand)]
    Proxy(OnActor<proxy::ProxyArgs>),
    /// Show how much of each worker is allocated
    #[command(subcommand)]
    Top(Top),
    /// Load an image without a registry
    #[command(subcommand)]
    Import(Import),
}

#[derive(Subcommand)]
pub enum Create {
    /// A namespace for actors and templates
    #[command(alias = "atespaces")]
    Atespace { name: Label },
    /// Templates, from a manifest
    #[command(alias = "actor-templates")]
    ActorTemplate(template::CreateArgs),
    /// An actor, which starts out suspended
    #[command(alias = "actors")]
    Actor(actor::CreateArgs),
}

#[derive(Subcommand)]
pub enum Get {
    /// Atespaces
    #[command(alias = "atespaces")]
    Atespace { name: Option<Label> },
    /// Templates, and the state of their golden snapshots
    #[command(alias = "actor-templates")]
    ActorTemplate(Query),
    /// Actors
    #[command(alias = "actors")]
    Actor(Query),
    /// Workers
    #[command(alias = "workers")]
    Worker(worker::Query),
}

#[derive(Subcommand)]
pub enum Delete {
    /// An empty atespace
    #[command(alias = "atespaces")]
    Atespace { name: Label },
    /// A template
    #[command(alias = "actor-templates")]
    ActorTemplate(Named),
    /// An actor, in any state, with its snapshots
    #[command(alias = "actors")]
    Actor(Named),
}

#[derive(Subcommand)]
pub enum OnActor<A: Args> {
    /// One actor
    #[command(alias = "actors")]
    Actor(A),
}

#[derive(Subcommand)]
pub enum Top {
    /// Workers
    #[command(alias = "workers")]
    Worker(worker::Query),
}

#[derive(Subcommand)]
pub enum Import {
    /// An OCI layout, an OCI archive or a `docker save` file
    #[command(alias = "images")]
    Image(import::ImportArgs),
}

#[derive(Args)]
pub struct Named {
    pub name: Label,
    /// The atespace that it is in
    #[arg(short, long)]
    pub atespace: Label,
}

impl Named {
    pub fn to_ref(&self) -> ObjectRef {
        ObjectRef { atespace: self.atespace.to_string(), name: self.name.to_string() }
    }
}

#[derive(Args)]
pub struct Query {
    /// Leave out to list them all
    name: Option<Label>,
    /// The atespace to look in
    #[arg(short, long, required_unless_present = "all_atespaces")]
    atespace: Option<Label>,
    /// List every atespace
    #[arg(short = 'A', long, conflicts_with_all = ["atespace", "name"])]
    all_atespaces: bool,
}

impl Query {
    /// Empty for every atespace.
    pub fn atespace(&self) -> &str {
        self.atespace.as_ref().map_or("", Label::as_str)
    }

    pub fn named(&self) -> Option<ObjectRef> {
        Some(ObjectRef { atespace: self.atespace().into(), name: self.name.as_ref()?.to_string() })
    }
}

pub type Labels = BTreeMap<String, String>;

/// Reads `key=value,key=value`, which may be empty.
pub fn labels(text: &str) -> Result<Labels, String> {
    let pair = |pair: &str| match pair.replacen("==", "=", 1).split_once('=') {
        Some((key, value)) if !key.is_empty() && !key.ends_with('!') => {
            Ok((key.trim().into(), value.trim().into()))
        }
        _ => Err(format!("{pair:?} is not KEY=VALUE; selectors match on equality only")),
    };
    text.split(',').filter(|pair| !pair.is_empty()).map(pair).collect()
}
