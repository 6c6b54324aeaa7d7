//! Verbs and nouns, and the arguments that several of them share.
//!
//! `defer` builds a verb's arguments only if it is the one given. Under it, a doc comment on an `Args` type
//! would replace the verb's own.

use std::collections::BTreeMap;

use anyhow::bail;
use clap::{Args, Subcommand};
use hibernal_api::ate::ObjectRef;
use hibernal_api::names::Label;

use super::policies::{self, Scope};
use super::{
    access, actor, console, cp, e2b, events, exec, forward, import, launch, login, logs, mcp, members,
    process, proxy, quota, run, secret, signing, snapshot, tag, template, tier, usage, wait, worker,
};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run an image as an actor and print its URL; run it again to redeploy
    Run(run::RunArgs),
    /// Create and start actors, from a template, a tag or an image
    Launch(Box<launch::LaunchArgs>),
    /// Create an atespace, a template, an actor, a tag, a policy, a secret, a token or a link
    #[command(subcommand)]
    Create(Create),
    /// Show one resource, or list them
    #[command(subcommand)]
    Get(Get),
    /// Change an actor, a tag, a policy, a secret or a quota
    #[command(subcommand)]
    Update(Update),
    /// Wake an actor
    #[command(subcommand)]
    Resume(OnActor<Named>),
    /// Snapshot an actor and free its CPU and memory
    #[command(subcommand)]
    Suspend(OnActor<actor::SuspendArgs>),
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
    /// Delete a resource, a signing key or an old runtime
    #[command(subcommand)]
    Delete(Delete),
    /// Run a command in an actor
    Exec(exec::ExecArgs),
    /// Follow a command that `exec` started
    Attach(exec::AttachArgs),
    /// Send a signal to a command that `exec` started
    Kill(process::KillArgs),
    /// Copy files into or out of an actor
    Cp(cp::CopyArgs),
    /// Forward TCP connections to an actor's loopback
    PortForward(forward::ForwardArgs),
    /// Wait until an actor's job ends, or it reaches a state
    Wait(wait::WaitArgs),
    /// Print the events that an actor has posted
    Events(events::EventsArgs),
    /// Print an actor's logs
    Logs(logs::LogsArgs),
    /// Forward local ports to an actor's HTTP, through the gateway
    #[command(subcommand)]
    Proxy(OnActor<proxy::ProxyArgs>),
    /// Show what running actors use, or how much of each worker is allocated
    Top(usage::TopArgs),
    /// Move a worker's actors to others, and give it no more
    #[command(subcommand)]
    Drain(Drain),
    /// Load an image without a registry
    #[command(subcommand)]
    Import(Import),
    /// Replace the master key or a signing key
    #[command(subcommand)]
    Rotate(Rotate),
    /// Read back all stored data, and name what is missing or damaged
    Check,
    /// Manage the keys that sign actors' JWTs, one step at a time
    Admin(signing::AdminArgs),
    /// Print a link that signs a browser in to the web console, and open it
    Console(console::ConsoleArgs),
    /// Serve the Model Context Protocol, so that an agent can work in actors
    Mcp(mcp::McpArgs),
    /// Sign in to a server, with a browser or --token-file, and use it from now on
    Login {
        /// The API, as https://HOST:PORT or HOST:PORT
        #[arg(value_name = "URL", value_parser = login::address)]
        address: String,
    },
    /// Revoke the token that `login` made, and forget the server
    Logout,
    /// Show who the server takes you for
    Whoami,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Create {
    /// A namespace for actors and templates
    #[command(alias = "atespaces")]
    Atespace { name: Label },
    /// Templates, from a manifest
    #[command(alias = "actor-templates")]
    ActorTemplate(template::CreateArgs),
    /// A template for E2B's SDKs, from an image
    #[command(alias = "e2b-templates")]
    E2bTemplate(e2b::TemplateArgs),
    /// An actor, which starts out suspended
    #[command(alias = "actors")]
    Actor(Box<actor::CreateArgs>),
    /// A name for a snapshot, which new actors can start from
    #[command(alias = "tags")]
    Tag(tag::CreateArgs),
    /// What the named actor may reach, in place of its template's default
    #[command(alias = "egress-policies")]
    EgressPolicy(policies::WriteArgs<Named>),
    /// Who holds which role
    #[command(alias = "access-policies")]
    AccessPolicy(policies::WriteArgs<Scope>),
    /// A value for egress rules to inject, read from standard input
    #[command(alias = "secrets")]
    Secret(secret::CreateArgs),
    /// A bearer token, which is printed once
    #[command(alias = "tokens")]
    Token(access::TokenArgs),
    /// A URL that lets a browser into one port of the named actor
    #[command(alias = "links")]
    Link(access::LinkArgs),
    /// A token with which one node or gateway joins the cluster
    #[command(alias = "join-tokens")]
    JoinToken(members::TokenArgs),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Get {
    /// Atespaces
    #[command(alias = "atespaces")]
    Atespace { name: Option<Label> },
    /// Templates, and the state of their golden snapshots
    #[command(alias = "actor-templates")]
    ActorTemplate(Query),
    /// Actors
    #[command(alias = "actors")]
    Actor(actor::GetArgs),
    /// The commands that `exec` has started in one actor
    #[command(alias = "processes")]
    Process(process::ListArgs),
    /// The snapshots that one actor keeps
    #[command(alias = "snapshots")]
    Snapshot(Named),
    /// Tags
    #[command(alias = "tags")]
    Tag(tag::Query),
    /// Workers
    #[command(alias = "workers")]
    Worker(worker::Query),
    /// The nodes and gateways that have joined the cluster
    #[command(alias = "members")]
    Member,
    /// The versions of runsc and of the guest that the server keeps
    #[command(alias = "runtimes")]
    Runtime,
    /// The named actor's own egress policy
    #[command(alias = "egress-policies")]
    EgressPolicy(Named),
    /// Who holds which role
    #[command(alias = "access-policies")]
    AccessPolicy(Scope),
    /// Secrets, without their values
    #[command(alias = "secrets")]
    Secret(Query),
    /// Your tokens, or everyone's for a global owner
    #[command(alias = "tokens")]
    Token,
    /// An atespace's limits, and its use of them
    #[command(alias = "quotas")]
    Quota {
        /// The atespace that it limits
        #[arg(short, long)]
        atespace: Label,
    },
    /// The keys that sign JWTs and certificates
    #[command(alias = "signing-keys")]
    SigningKey {
        /// Only this pool
        #[arg(long, value_enum)]
        pool: Option<signing::Pool>,
    },
    /// The certificates of actor-ca or egress-ca, as PEM
    #[command(alias = "trust-bundles")]
    TrustBundle {
        #[arg(value_enum, hide_possible_values = true)]
        pool: signing::Pool,
    },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Update {
    /// An actor's template or settings, or the template of all with some labels
    #[command(alias = "actors")]
    Actor(Box<actor::UpdateArgs>),
    /// A tag's scope
    #[command(alias = "tags")]
    Tag(tag::UpdateArgs),
    /// The named actor's egress policy, from an edited `get -o yaml`
    #[command(alias = "egress-policies")]
    EgressPolicy(policies::WriteArgs<Named>),
    /// Who holds which role, from an edited `get -o yaml`
    #[command(alias = "access-policies")]
    AccessPolicy(policies::WriteArgs<Scope>),
    /// A secret's value, from standard input, or its grants
    #[command(alias = "secrets")]
    Secret(secret::UpdateArgs),
    /// An atespace's limits; 0 means none, and those left out stay
    #[command(alias = "quotas")]
    Quota(quota::UpdateArgs),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Delete {
    /// An empty atespace
    #[command(alias = "atespaces")]
    Atespace { name: Label },
    /// A template
    #[command(alias = "actor-templates")]
    ActorTemplate(Named),
    /// An actor, or all with some labels, in any state, with their snapshots
    #[command(alias = "actors")]
    Actor(Selected),
    /// A tag; actors that started from it keep working
    #[command(alias = "tags")]
    Tag(Named),
    /// An old runsc or guest; snapshots that were taken with it lose their memory
    #[command(alias = "runtimes")]
    Runtime {
        /// As `get runtimes` lists it
        name: String,
    },
    /// The named actor's egress policy; its template's default then applies
    #[command(alias = "egress-policies")]
    EgressPolicy(policies::DeleteArgs<Named>),
    /// An atespace's access policy
    #[command(alias = "access-policies")]
    AccessPolicy(policies::DeleteArgs<Scope>),
    /// A secret; requests that need it are then refused
    #[command(alias = "secrets")]
    Secret(Named),
    /// A token, which stops working at once
    #[command(alias = "tokens")]
    Token {
        /// As `get tokens` lists it
        name: Label,
    },
    /// A key that is not active; what it signed is no longer trusted
    #[command(alias = "signing-keys")]
    SigningKey(signing::DeleteArgs),
    /// A worker whose machine is dead; the actors that were left on it crash
    #[command(alias = "workers")]
    Worker { name: Label },
    /// A node or a gateway, which then needs a new join token
    #[command(alias = "members")]
    Member(members::DeleteArgs),
}

#[derive(Subcommand)]
pub enum OnActor<A: Args> {
    /// One actor
    #[command(alias = "actors")]
    Actor(A),
}

#[derive(Subcommand)]
pub enum Top {
    /// Running actors, busiest first; this is the default
    #[command(alias = "actors")]
    Actor(usage::Query),
    /// Workers
    #[command(alias = "workers")]
    Worker(worker::Query),
}

#[derive(Subcommand)]
pub enum Drain {
    /// One worker
    #[command(alias = "workers")]
    Worker(worker::DrainArgs),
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
    /// The key that signs actors' JWTs
    #[command(alias = "jwt-keys")]
    JwtKey,
    /// The CA of actors' SPIFFE certificates
    ActorCa,
    /// The CA of the certificates that the egress gateway shows to actors
    EgressCa,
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

    pub fn resolve(&self, other: &str) -> ObjectRef {
        resolve(&self.atespace, other)
    }
}

/// Reads `ATESPACE/NAME`, or a `NAME` in `atespace`.
pub fn resolve(atespace: &Label, text: &str) -> ObjectRef {
    let (atespace, name) = text.split_once('/').unwrap_or((atespace.as_str(), text));
    ObjectRef { atespace: atespace.into(), name: name.into() }
}

#[derive(Args)]
pub struct Selected {
    #[arg(required_unless_present = "selector")]
    name: Option<Label>,
    /// The atespace that it is in
    #[arg(short, long)]
    pub atespace: Label,
    /// In place of a name: every actor with these labels
    #[arg(short = 'l', long, conflicts_with = "name", value_name = "KEY=VALUE,...", value_parser = some_labels)]
    pub selector: Option<Labels>,
}

impl Selected {
    /// For when there is no selector.
    pub fn to_ref(&self) -> ObjectRef {
        let name = self.name.as_ref().map(Label::to_string).unwrap_or_default();
        ObjectRef { atespace: self.atespace.to_string(), name }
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
        [noun, names @ ..] if !names.is_empty() && is_actor_noun(noun.as_str()) => names,
        _ => words,
    }
}

pub fn is_actor_noun(word: &str) -> bool {
    matches!(word, "actor" | "actors")
}

pub fn one_actor<'a>(words: &'a [Label], verb: &str) -> anyhow::Result<&'a Label> {
    match after_noun(words) {
        [name] => Ok(name),
        _ => bail!("{verb} takes one actor: `{verb} actor NAME -a ATESPACE`"),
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

/// An empty variable in a script must not select everything.
fn some_labels(text: &str) -> Result<Labels, String> {
    Some(labels(text)?).filter(|labels| !labels.is_empty()).ok_or_else(|| "give at least one label".into())
}
