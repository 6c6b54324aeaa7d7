//! `get worker`, `top worker` and `drain worker`.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use hibernal_api::ate::Worker;
use hibernal_api::names::Label;
use tonic::{Code, Status};

use super::grammar::{self, Labels};
use super::output::{emit, note};
use super::{Connection, Output, calls, tables};

const DRAIN_POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Query {
    /// Leave out to list them all
    #[arg(conflicts_with_all = ["namespace", "atespace", "selector"])]
    name: Option<Label>,
    /// Only workers in this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// Only workers that host an actor of this atespace
    #[arg(short, long)]
    atespace: Option<Label>,
    /// Only workers with these labels
    #[arg(short = 'l', long, value_name = "KEY=VALUE,...", value_parser = grammar::labels)]
    selector: Option<Labels>,
}

#[derive(clap::Args)]
pub struct DrainArgs {
    name: Label,
    /// Return once it has no actor; one that has nowhere to go stays until there is room
    #[arg(long)]
    wait: bool,
}

pub async fn drain(api: &Connection, DrainArgs { name, wait }: DrainArgs, output: Output) -> Result<()> {
    let (mut worker, mut noted) = (api.drain_worker(&name).await?, 0);
    while let left @ 1.. = worker.status.as_ref().and_then(|it| it.allocated).unwrap_or_default().actors
        && wait
    {
        if std::mem::replace(&mut noted, left) != left {
            note(format_args!("Actors still on it: {left}."));
        }
        tokio::time::sleep(DRAIN_POLL).await;
        match api.worker(&name).await {
            Ok(now) => worker = now,
            Err(error) => match error.downcast_ref().map(Status::code) {
                // Its node has left.
                Some(Code::NotFound) => worker.status.get_or_insert_default().allocated = None,
                _ => return Err(error),
            },
        }
    }
    output.one(worker)
}

pub async fn get(api: &Connection, query: Query, output: Output) -> Result<()> {
    let mut workers = find(api, &query).await?;
    if query.name.is_some() { output.one(workers.remove(0)) } else { output.list(workers) }
}

pub async fn top(api: &Connection, query: Query, output: Output) -> Result<()> {
    if output != Output::Table {
        return get(api, query, output).await;
    }
    let row = |worker: Worker| {
        let status = worker.status.unwrap_or_default();
        let (taken, capacity) = (status.allocated.unwrap_or_default(), status.capacity.unwrap_or_default());
        vec![
            calls::reference(&worker.metadata).name,
            worker.worker_pool,
            format!("{}/{}", taken.actors, capacity.actors),
            format!("{}m/{}m", taken.cpu_millicores, capacity.cpu_millicores),
            format!("{}Mi/{}Mi", taken.memory_bytes >> 20, capacity.memory_bytes >> 20),
        ]
    };
    let columns = ["NAME", "POOL", "ACTORS", "CPU ALLOCATED", "MEMORY ALLOCATED"];
    emit(tables::render(&columns, find(api, &query).await?.into_iter().map(row)))
}

async fn find(api: &Connection, query: &Query) -> Result<Vec<Worker>> {
    if let Some(name) = &query.name {
        return Ok(vec![api.worker(name).await?]);
    }
    let mut workers = api.workers().await?;
    workers.retain(|worker| {
        query.namespace.as_ref().is_none_or(|namespace| *namespace == worker.worker_namespace)
            && query.selector.iter().flatten().all(|(key, value)| worker.labels.get(key) == Some(value))
    });
    if let Some(atespace) = &query.atespace {
        let actors = api.actors(atespace.as_str()).await?;
        let hosts: HashSet<_> =
            actors.into_iter().filter_map(|actor| actor.status?.worker_assignment?.worker).collect();
        workers.retain(|worker| hosts.contains(&calls::reference(&worker.metadata)));
    }
    Ok(workers)
}
