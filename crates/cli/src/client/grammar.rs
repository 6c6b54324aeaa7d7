//! Verbs and nouns, and the arguments that several of them share.

use std::collections::BTreeMap;

use clap::{Args, Subcommand};
use hibernal_api::ate::ObjectRef;
use hibernal_api::names::Label;

use super::{actor, import, logs, proxy, run, snapshot, tag, template, tier, worker};

#[derive(Subcommand)]
pub enum Command {
    /// Run an image as an actor and print its URL; run it again to redeploy
    Run(run::RunArgs),
    /// Create an atespace, a template, an actor or a tag
    #[command(subcommand)]
    Create(Create),
    /// Show one resource, or list them
    #[command(subcommand)]
    Get(Get),
    /// Change an actor's template, worker selector or policy, or a tag's scope
    #[command(subcommand)]
    Update(Update),
    /// Wake an actor
    #[command(subcommand)]
    Resume(OnActor<Named>),
    /// Snapshot an actor and free its CPU and memory
    #[command(subcommand)]
    Suspend(OnActor<actor::SnapshotArgs>),
    /// Discard an actor's state since its newest snapshot
    #[command(subcommand)]
    Revert(OnActor<Named>),
    /// Snapshot a running actor, which goes on running
    #[command(subcommand)]
    Checkpoint(OnActor<actor::SnapshotArgs>),
    /// Take an actor back to one of its kept snapshots
    #[command(subcommand)]
    Rollback(OnActor<snapshot::RollbackArgs>),
    /// Make clones of an actor as it is now
    Fork(snapshot::ForkArgs),
    /// Stop a running actor's processes until its next request
    #[command(subcommand)]
    Freeze(OnActor<Named>),
    /// Drop the node's quicker copies of a suspended actor
    #[command(subcommand)]
    Evict(OnActor<tier::EvictArgs>),
    /// Wake an actor and keep it awake for a while
    #[command(subcommand)]
    Hold(OnActor<tier::HoldArgs>),
    /// Delete an atespace, a template, an actor, a tag or an old runtime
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
    /// Replace the key that protects snapshots
    #[command(subcommand)]
    Rotate(Rotate),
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
    /// A name for a snapshot, which new actors can start from
    #[command(alias = "tags")]
    Tag(tag::CreateArgs),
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
    /// The snapshots that one actor keeps
    #[command(alias = "snapshots")]
    Snapshot(Named),
    /// Tags
    #[command(alias = "tags")]
    Tag(tag::Query),
    /// Workers
    #[command(alias = "workers")]
    Worker(worker::Query),
    /// The versions of runsc and of the guest that the server keeps
    #[command(alias = "runtimes")]
    Runtime,
}

#[derive(Subcommand)]
pub enum Update {
    /// An actor's template, worker selector or policy
    #[command(alias = "actors")]
    Actor(actor::UpdateArgs),
    /// A tag's scope
    #[command(alias = "tags")]
    Tag(tag::UpdateArgs),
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
    /// A tag; actors that started from it keep working
    #[command(alias = "tags")]
    Tag(Named),
    /// An old runsc or guest; snapshots that were taken with it lose their memory
    #[command(alias = "runtimes")]
    Runtime {
        /// As `get runtimes` lists it
        name: String,
    },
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

#[derive(Subcommand)]
pub enum Rotate {
    /// The master key; back up its file again afterwards
    #[command(alias = "keys")]
    Key,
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

    /// Reads `ATESPACE/NAME`, or a `NAME` in the same atespace as this.
    pub fn resolve(&self, other: &str) -> ObjectRef {
        let (atespace, name) = other.split_once('/').unwrap_or((self.atespace.as_str(), other));
        ObjectRef { atespace: atespace.into(), name: name.into() }
    }
}

#[derive(Args)]
pub struct Query {
    /// Leave out to list them all
    #[arg(conflicts_with = "all_atespaces")]
    name: Option<Label>,
    #[command(flatten)]
    pub within: Within,
}

impl Query {
    pub fn named(&self) -> Option<ObjectRef> {
        self.name.as_ref().map(|name| self.within.named(name))
    }
}

#[derive(Args)]
pub struct Within {
    /// The atespace to look in
    #[arg(short, long, required_unless_present = "all_atespaces")]
    atespace: Option<Label>,
    /// List every atespace
    #[arg(short = 'A', long, conflicts_with = "atespace")]
    all_atespaces: bool,
}

impl Within {
    /// Empty for every atespace.
    pub fn atespace(&self) -> &str {
        self.atespace.as_ref().map_or("", Label::as_str)
    }

    pub fn named(&self, name: &Label) -> ObjectRef {
        ObjectRef { atespace: self.atespace().into(), name: name.to_string() }
    }
}

/// For verbs whose noun `actor` may be left out. Alone, that word is a name.
pub fn after_noun(words: &[Label]) -> &[Label] {
    match words {
        [noun, names @ ..] if !names.is_empty() && matches!(noun.as_str(), "actor" | "actors") => names,
        _ => words,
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
