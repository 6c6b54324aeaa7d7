//! Verbs on tags.

use anyhow::Result;
use clap::{Args, ValueEnum};
use futures::future::try_join_all;
use hibernal_api::ate::{Tag, TagScope};
use hibernal_api::names::Label;

use super::grammar::{Named, Within};
use super::{Connection, Output};

#[derive(Args)]
pub struct CreateArgs {
    #[command(flatten)]
    tag: Named,
    /// The actor, in the same atespace, whose newest snapshot it names
    #[arg(long)]
    actor: Label,
    /// Where actors may start from it
    #[arg(long, value_enum, default_value_t)]
    scope: Scope,
    /// Let the actor be running: it is checkpointed, and goes on
    #[arg(long)]
    live: bool,
}

#[derive(Args)]
pub struct UpdateArgs {
    #[command(flatten)]
    tag: Named,
    /// Where actors may start from it
    #[arg(long, value_enum)]
    scope: Scope,
}

#[derive(Args)]
pub struct Query {
    /// Leave out to list them all
    #[arg(value_name = "NAME", conflicts_with = "all_atespaces")]
    names: Vec<Label>,
    #[command(flatten)]
    within: Within,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Scope {
    /// In its own atespace
    #[default]
    Atespace,
    /// In any atespace
    Published,
}

impl From<Scope> for TagScope {
    fn from(scope: Scope) -> Self {
        match scope {
            Scope::Atespace => Self::Atespace,
            Scope::Published => Self::Published,
        }
    }
}

pub async fn create(api: &Connection, args: CreateArgs) -> Result<Tag> {
    api.create_tag(&args.tag.to_ref(), args.tag.resolve(args.actor.as_str()), args.scope.into(), args.live)
        .await
}

pub async fn get(api: &Connection, query: Query, output: Output) -> Result<()> {
    let one = async |name| api.tag(&query.within.named(name)).await;
    match &query.names[..] {
        [] => output.list(api.tags(query.within.atespace()).await?),
        [name] => output.one(one(name).await?),
        names => output.list(try_join_all(names.iter().map(&one)).await?),
    }
}

pub async fn update(api: &Connection, args: UpdateArgs) -> Result<Tag> {
    api.set_tag_scope(&args.tag.to_ref(), args.scope.into()).await
}
