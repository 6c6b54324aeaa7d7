//! The cases `exec` and `files`, which share an idle actor and an idle stock sandbox.

mod exec;
mod files;

use anyhow::{Context, Result, bail};
use hibernal_api::hibernal::process_event::Event;
use hibernal_api::hibernal::{Command, ExecRequest};
use hibernal_api::names::ActorKey;

use super::processes;
use super::server::{ATESPACE, Server, reference};
use super::stock::{Slot, Stock};
use super::workload::Workload;
use super::{Bench, Case};
use crate::client::container::Container;

const ACTOR: &str = "workspace";
/// Its image has GNU tar. Its server does not run.
pub const WORKLOAD: Workload = Workload::Python;

struct Sides<'a> {
    bench: &'a Bench,
    server: Server,
    stock: Stock,
    sandbox: Slot,
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let layout = WORKLOAD.layout(&bench.args.images)?;
    let server = Server::start(&bench.scratch, None).await?;
    server.deploy_guest(&layout).await?;
    server.create_actor(ACTOR).await?;
    server.api.resume(&reference(ACTOR)).await?;
    let stock = Stock::new(server.api.config().runsc.clone(), &bench.scratch, WORKLOAD, &layout).await?;
    let sides = Sides { bench, server, sandbox: stock.idle_on_host_overlay().await?, stock };
    if bench.wants(Case::Exec) {
        exec::measure(&sides).await?;
    }
    if bench.wants(Case::Files) {
        files::measure(&sides).await?;
    }
    bench.scratch.clear().await
}

impl Sides<'_> {
    fn container(&self) -> Result<Container> {
        Ok(Container {
            actor: ActorKey { atespace: ATESPACE.parse()?, name: ACTOR.parse()? },
            name: String::new(),
        })
    }

    /// The exit status of a command in the actor, by the Exec call.
    async fn call(&self, argv: &[&str]) -> Result<i32> {
        let command = Command { argv: argv.iter().map(|&word| word.into()).collect(), ..Default::default() };
        let request =
            ExecRequest { actor: Some(reference(ACTOR)), command: Some(command), ..Default::default() };
        let mut events = self.server.api.workspace().exec(request).await?.into_inner();
        while let Some(event) = events.message().await? {
            if let Some(Event::Exit(exit)) = event.event {
                return Ok(exit.code);
            }
        }
        bail!("Exec gave no exit status")
    }

    /// The same in the stock sandbox.
    async fn runsc_exec(&self, argv: &[&str]) -> Result<i32> {
        status(self.stock.exec(&self.sandbox).args(argv)).await
    }
}

async fn status(command: &mut tokio::process::Command) -> Result<i32> {
    processes::spawn(command, None)?.wait().await?.code().context("a signal ended it")
}

async fn expect(wanted: i32, status: impl Future<Output = Result<i32>>) -> Result<()> {
    let status = status.await?;
    anyhow::ensure!(status == wanted, "a command's exit status was {status} and not {wanted}");
    Ok(())
}
