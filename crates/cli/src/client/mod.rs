//! The client verbs. They use only the public API and nothing that needs Linux.

mod actor;
pub mod calls;
mod change;
pub mod config;
pub mod connection;
mod grammar;
pub mod import;
mod logs;
pub mod output;
mod policy;
mod progress;
mod proxy;
mod run;
mod snapshot;
mod tables;
mod tag;
pub mod template;
mod tier;
mod upkeep;
mod worker;

use anyhow::Result;
pub use config::Options;
pub use connection::Connection;
pub use grammar::Command;
use grammar::{Create, Delete, Get, Import, OnActor, Rotate, Top, Update};
use hibernal_api::ate::Tier;
pub use output::Output;

pub fn run(command: Command, options: &Options, output: Output) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(dispatch(command, options, output));
    // A thread may still be reading an archive that the server has refused.
    runtime.shutdown_background();
    result
}

async fn dispatch(command: Command, options: &Options, output: Output) -> Result<()> {
    let connect = async || options.connect().await;
    match command {
        Command::Run(args) => run::run(&connect().await?, args, output).await,

        Command::Create(Create::Atespace { name }) => {
            output.one(connect().await?.create_atespace(&name).await?)
        }
        Command::Create(Create::ActorTemplate(args)) => template::create(options, args, output).await,
        Command::Create(Create::Actor(args)) => output.one(actor::create(&connect().await?, args).await?),
        Command::Create(Create::Tag(args)) => output.one(tag::create(&connect().await?, args).await?),

        Command::Get(Get::Atespace { name: Some(name) }) => {
            output.one(connect().await?.atespace(&name).await?)
        }
        Command::Get(Get::Atespace { name: None }) => output.list(connect().await?.atespaces().await?),
        Command::Get(Get::ActorTemplate(query)) => template::get(&connect().await?, query, output).await,
        Command::Get(Get::Actor(query)) => actor::get(&connect().await?, query, output).await,
        Command::Get(Get::Snapshot(actor)) => snapshot::list(&connect().await?, actor, output).await,
        Command::Get(Get::Tag(query)) => tag::get(&connect().await?, query, output).await,
        Command::Get(Get::Runtime) => upkeep::list_runtimes(&connect().await?, output).await,
        Command::Get(Get::Worker(query)) => worker::get(&connect().await?, query, output).await,
        Command::Top(Top::Worker(query)) => worker::top(&connect().await?, query, output).await,

        Command::Update(Update::Actor(args)) => actor::update(&connect().await?, args, output).await,
        Command::Update(Update::Tag(args)) => output.one(tag::update(&connect().await?, args).await?),

        Command::Resume(OnActor::Actor(actor)) => output.one(connect().await?.resume(&actor.to_ref()).await?),
        Command::Revert(OnActor::Actor(actor)) => output.one(connect().await?.revert(&actor.to_ref()).await?),
        Command::Suspend(OnActor::Actor(args)) => {
            output.one(connect().await?.suspend(&args.actor.to_ref(), args.mode.into()).await?)
        }
        Command::Checkpoint(OnActor::Actor(args)) => {
            output.one(connect().await?.checkpoint(&args.actor.to_ref(), args.mode.into()).await?)
        }
        Command::Rollback(OnActor::Actor(args)) => {
            output.one(connect().await?.roll_back(&args.actor.to_ref(), args.generation).await?)
        }
        Command::Fork(args) => output.list(snapshot::fork(&connect().await?, args).await?),
        Command::Freeze(OnActor::Actor(actor)) => {
            output.one(connect().await?.demote(&actor.to_ref(), Tier::Frozen).await?)
        }
        Command::Evict(OnActor::Actor(args)) => {
            output.one(connect().await?.demote(&args.actor.to_ref(), args.to.into()).await?)
        }
        Command::Hold(OnActor::Actor(args)) => actor::show(
            connect().await?.hold(&args.actor.to_ref(), args.hold.as_str(), args.duration).await?,
            output,
        ),

        Command::Delete(Delete::Atespace { name }) => {
            output.deleted(connect().await?.delete_atespace(&name).await?)
        }
        Command::Delete(Delete::ActorTemplate(template)) => {
            output.deleted(connect().await?.delete_template(&template.to_ref()).await?)
        }
        Command::Delete(Delete::Actor(actor)) => {
            output.deleted(connect().await?.delete_actor(&actor.to_ref()).await?)
        }
        Command::Delete(Delete::Tag(tag)) => {
            output.deleted(connect().await?.delete_tag(&tag.to_ref()).await?)
        }
        Command::Delete(Delete::Runtime { name }) => {
            upkeep::delete_runtime(&connect().await?, &name, output).await
        }

        Command::Logs(args) => logs::print(&connect().await?, args).await,
        Command::Proxy(OnActor::Actor(args)) => proxy::serve(&connect().await?, args).await,
        Command::Import(Import::Image(args)) => import::command(&connect().await?, args, output).await,
        Command::Rotate(Rotate::Key) => upkeep::rotate_key(&connect().await?, output).await,
    }
}
