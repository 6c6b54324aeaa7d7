//! The client verbs. They use only the public API and nothing that needs Linux.

mod access;
mod actor;
mod batch;
pub mod calls;
mod change;
mod chunks;
pub mod config;
pub mod connection;
mod console;
pub mod container;
pub mod cp;
mod details;
mod e2b;
mod events;
mod exec;
pub mod exit;
mod forward;
mod grammar;
pub mod import;
mod input;
mod kubernetes;
mod launch;
mod listen;
mod login;
mod logs;
mod mcp;
mod members;
pub mod output;
mod policies;
mod policy;
mod process;
mod progress;
mod proxy;
mod quota;
mod run;
mod secret;
mod signing;
mod snapshot;
mod tables;
mod tag;
pub mod template;
mod tier;
mod tls;
mod upkeep;
mod usage;
mod wait;
mod watch;
mod worker;

use anyhow::Result;
use calls::Write;
pub use config::Options;
pub use connection::Connection;
pub use grammar::Command;
use grammar::{Create, Delete, Drain, Get, Import, OnActor, Rotate, Update};
use hibernal_api::ate::Tier;
use hibernal_api::hibernal::KeyPool;
pub use output::Output;

pub fn run(command: Command, options: &Options, output: Output) -> Result<()> {
    output.prepare();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(dispatch(command, options, output));
    // A thread may still be reading standard input, or an archive that the server has refused.
    runtime.shutdown_background();
    result
}

async fn dispatch(command: Command, options: &Options, output: Output) -> Result<()> {
    let connect = async || options.connect().await;
    match command {
        Command::Run(args) => run::run(&connect().await?, args, output).await,
        Command::Launch(args) => launch::launch(&connect().await?, *args, output).await,

        Command::Create(Create::Atespace { name }) => {
            output.one(connect().await?.create_atespace(&name).await?)
        }
        Command::Create(Create::ActorTemplate(args)) => template::create(options, args, output).await,
        Command::Create(Create::E2bTemplate(args)) => {
            output.one(e2b::create_template(&connect().await?, args).await?)
        }
        Command::Create(Create::Actor(args)) => output.one(actor::create(&connect().await?, *args).await?),
        Command::Create(Create::Tag(args)) => output.one(tag::create(&connect().await?, args).await?),
        Command::Create(Create::EgressPolicy(args)) => {
            policies::write_egress(&connect().await?, Write::Create, args, output).await
        }
        Command::Create(Create::AccessPolicy(args)) => {
            policies::write_access(&connect().await?, Write::Create, args, output).await
        }
        Command::Create(Create::Secret(args)) => output.one(secret::create(options, args).await?),
        Command::Create(Create::Token(args)) => access::create_token(&connect().await?, args, output).await,
        Command::Create(Create::JoinToken(args)) => {
            members::create_token(&connect().await?, args, output).await
        }
        Command::Create(Create::Link(args)) => access::create_link(&connect().await?, args, output).await,

        Command::Get(Get::Atespace { name: Some(name) }) => {
            output.one(connect().await?.atespace(&name).await?)
        }
        Command::Get(Get::Atespace { name: None }) => output.list(connect().await?.atespaces().await?),
        Command::Get(Get::ActorTemplate(query)) => template::get(&connect().await?, query, output).await,
        Command::Get(Get::Actor(query)) => actor::get(&connect().await?, query, output).await,
        Command::Get(Get::Process(args)) => process::list(&connect().await?, args, output).await,
        Command::Get(Get::Snapshot(actor)) => snapshot::list(&connect().await?, actor, output).await,
        Command::Get(Get::Tag(query)) => tag::get(&connect().await?, query, output).await,
        Command::Get(Get::Runtime) => upkeep::list_runtimes(&connect().await?, output).await,
        Command::Get(Get::Worker(query)) => worker::get(&connect().await?, query, output).await,
        Command::Get(Get::Member) => members::list(&connect().await?, output).await,
        Command::Get(Get::EgressPolicy(actor)) => {
            policies::get_egress(&connect().await?, actor, output).await
        }
        Command::Get(Get::AccessPolicy(scope)) => {
            policies::get_access(&connect().await?, scope, output).await
        }
        Command::Get(Get::Secret(query)) => secret::get(&connect().await?, query, output).await,
        Command::Get(Get::Token) => output.list(connect().await?.tokens().await?),
        Command::Get(Get::Quota { atespace }) => quota::get(&connect().await?, &atespace, output).await,
        Command::Get(Get::SigningKey { pool }) => signing::list(&connect().await?, pool, output).await,
        Command::Get(Get::TrustBundle { pool }) => {
            signing::trust_bundle(&connect().await?, pool, output).await
        }
        Command::Top(args) => usage::top(&connect().await?, args, output).await,

        Command::Update(Update::Actor(args)) => actor::update(&connect().await?, *args, output).await,
        Command::Update(Update::Tag(args)) => output.one(tag::update(&connect().await?, args).await?),
        Command::Update(Update::EgressPolicy(args)) => {
            policies::write_egress(&connect().await?, Write::Update, args, output).await
        }
        Command::Update(Update::AccessPolicy(args)) => {
            policies::write_access(&connect().await?, Write::Update, args, output).await
        }
        Command::Update(Update::Secret(args)) => output.one(secret::update(options, args).await?),
        Command::Update(Update::Quota(args)) => quota::update(&connect().await?, args, output).await,

        Command::Resume(OnActor::Actor(actor)) => output.one(connect().await?.resume(&actor.to_ref()).await?),
        Command::Revert(OnActor::Actor(actor)) => output.one(connect().await?.revert(&actor.to_ref()).await?),
        Command::Suspend(OnActor::Actor(args)) => {
            output.one(connect().await?.suspend(&args.snapshot.actor.to_ref(), args.options()).await?)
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
        Command::Delete(Delete::Actor(actors)) => actor::delete(&connect().await?, actors, output).await,
        Command::Delete(Delete::Tag(tag)) => {
            output.deleted(connect().await?.delete_tag(&tag.to_ref()).await?)
        }
        Command::Delete(Delete::Runtime { name }) => {
            upkeep::delete_runtime(&connect().await?, &name, output).await
        }
        Command::Delete(Delete::EgressPolicy(args)) => {
            policies::delete_egress(&connect().await?, args, output).await
        }
        Command::Delete(Delete::AccessPolicy(args)) => {
            policies::delete_access(&connect().await?, args, output).await
        }
        Command::Delete(Delete::Secret(secret)) => {
            output.deleted(connect().await?.delete_secret(&secret.to_ref()).await?)
        }
        Command::Delete(Delete::Token { name }) => {
            output.deleted(connect().await?.delete_token(name.as_str()).await?)
        }
        Command::Delete(Delete::Worker { name }) => {
            output.deleted(connect().await?.delete_worker(&name).await?)
        }
        Command::Delete(Delete::Member(args)) => members::delete(&connect().await?, args, output).await,
        Command::Delete(Delete::SigningKey(args)) => signing::delete(&connect().await?, args, output).await,

        Command::Exec(args) => exec::exec(options, args, output).await.map_err(exit::own_failure),
        Command::Attach(args) => exec::attach(options, args).await.map_err(exit::own_failure),
        Command::Kill(args) => process::kill(&connect().await?, args).await,
        Command::Cp(args) => cp::copy(options, args).await,
        Command::PortForward(args) => forward::forward(options, args).await,
        Command::Wait(args) => wait::wait(options, args, output).await.map_err(exit::own_failure),
        Command::Events(args) => events::print(&connect().await?, args, output).await,

        Command::Logs(args) => logs::print(&connect().await?, args).await,
        Command::Proxy(OnActor::Actor(args)) => proxy::serve(&connect().await?, args).await,
        Command::Drain(Drain::Worker(args)) => worker::drain(&connect().await?, args, output).await,
        Command::Import(Import::Image(args)) => import::command(&connect().await?, args, output).await,
        Command::Check => upkeep::check(&connect().await?, output).await,
        Command::Rotate(Rotate::Key) => upkeep::rotate_key(&connect().await?, output).await,
        Command::Rotate(Rotate::JwtKey) => signing::rotate(&connect().await?, KeyPool::Jwt, output).await,
        Command::Rotate(Rotate::ActorCa) => {
            signing::rotate(&connect().await?, KeyPool::ActorCa, output).await
        }
        Command::Rotate(Rotate::EgressCa) => {
            signing::rotate(&connect().await?, KeyPool::EgressCa, output).await
        }
        Command::Admin(args) => signing::admin(&connect().await?, args, output).await,

        Command::Console(args) => console::open(&connect().await?, args).await,
        Command::Mcp(args) => mcp::serve(options, args).await,
        Command::Login { address } => login::login(options, address, output).await,
        Command::Logout => login::logout().await,
        Command::Whoami => login::whoami(&connect().await?, output).await,
    }
}
