//! The client verbs. They use only the public API and nothing that needs Linux.

mod actor;
pub mod calls;
pub mod config;
pub mod connection;
mod grammar;
pub mod import;
mod logs;
pub mod output;
mod progress;
mod proxy;
mod run;
mod tables;
pub mod template;
mod worker;

use anyhow::Result;
pub use config::Options;
pub use connection::Connection;
pub use grammar::Command;
use grammar::{Create, Delete, Get, Import, OnActor, Top};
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

        Command::Get(Get::Atespace { name: Some(name) }) => {
            output.one(connect().await?.atespace(&name).await?)
        }
        Command::Get(Get::Atespace { name: None }) => output.list(connect().await?.atespaces().await?),
        Command::Get(Get::ActorTemplate(query)) => template::get(&connect().await?, query, output).await,
        Command::Get(Get::Actor(query)) => actor::get(&connect().await?, query, output).await,
        Command::Get(Get::Worker(query)) => worker::get(&connect().await?, query, output).await,
        Command::Top(Top::Worker(query)) => worker::top(&connect().await?, query, output).await,

        Command::Update(OnActor::Actor(args)) => output.one(actor::update(&connect().await?, args).await?),
        Command::Resume(OnActor::Actor(actor)) => output.one(connect().await?.resume(&actor.to_ref()).await?),
        Command::Revert(OnActor::Actor(actor)) => output.one(connect().await?.revert(&actor.to_ref()).await?),
        Command::Suspend(OnActor::Actor(args)) => {
            output.one(connect().await?.suspend(&args.actor.to_ref(), args.mode.into()).await?)
        }

        Command::Delete(Delete::Atespace { name }) => {
            output.deleted(connect().await?.delete_atespace(&name).await?)
        }
        Command::Delete(Delete::ActorTemplate(template)) => {
            output.deleted(connect().await?.delete_template(&template.to_ref()).await?)
        }
        Command::Delete(Delete::Actor(actor)) => {
            output.deleted(connect().await?.delete_actor(&actor.to_ref()).await?)
        }

        Command::Logs(args) => logs::print(&connect().await?, args).await,
        Command::Proxy(OnActor::Actor(args)) => proxy::serve(&connect().await?, args).await,
        Command::Import(Import::Image(args)) => import::command(&connect().await?, args, output).await,
    }
}
