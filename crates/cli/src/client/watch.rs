//! Following the changes to actors, and `get actors --watch`.

use std::error::Error;
use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_api::ate::Actor;
use hibernal_api::hibernal::{ActorChange, ChangeKind, WatchActorsRequest};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status, Streaming};

use super::output::emit;
use super::tables::{Resource, Table, bare};
use super::{Connection, Output};

/// How long the server may be away, as when it restarts.
const RETRY_BUDGET: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const FAILED: &str = "cannot watch actors";

pub struct Watch<'a> {
    api: &'a Connection,
    request: WatchActorsRequest,
    changes: Streaming<ActorChange>,
}

impl<'a> Watch<'a> {
    /// Also returns the actors that there are now.
    pub async fn start(api: &'a Connection, mut request: WatchActorsRequest) -> Result<(Self, Vec<Actor>)> {
        let mut changes = api.hibernal().watch_actors(request.clone()).await.context(FAILED)?.into_inner();
        let mut present = Vec::new();
        loop {
            let change = changes.message().await.context(FAILED)?.context(FAILED)?;
            if change.kind() == ChangeKind::Synced {
                request.after_revision = change.revision;
                return Ok((Self { api, request, changes }, present));
            }
            present.extend(change.actor);
        }
    }

    /// The next change to an actor. None is missed if the connection breaks for a while.
    pub async fn next(&mut self) -> Result<ActorChange> {
        loop {
            match self.changes.message().await {
                Ok(Some(change)) => {
                    self.request.after_revision = change.revision;
                    if change.kind() != ChangeKind::Synced {
                        return Ok(change);
                    }
                }
                Err(status) if !is_passing(&status) => return Err(status).context(FAILED),
                _ => self.changes = self.resume().await.context(FAILED)?,
            }
        }
    }

    async fn resume(&self) -> Result<Streaming<ActorChange>, Status> {
        let deadline = Instant::now() + RETRY_BUDGET;
        loop {
            sleep(RETRY_PAUSE).await;
            match self.api.hibernal().watch_actors(self.request.clone()).await {
                Err(status) if is_passing(&status) && Instant::now() < deadline => {}
                reply => return Ok(reply?.into_inner()),
            }
        }
    }
}

/// A status has a source if the connection failed, and none if the server sent it.
fn is_passing(status: &Status) -> bool {
    status.code() == Code::Unavailable || status.source().is_some()
}

pub async fn print(api: &Connection, request: WatchActorsRequest, output: Output) -> Result<()> {
    let (mut watch, present) = Watch::start(api, request).await?;
    let kind = ChangeKind::Present.into();
    let mut changes: Vec<_> =
        present.into_iter().map(|actor| ActorChange { revision: 0, kind, actor: Some(actor) }).collect();
    let mut table = Table::new(&[&["CHANGE"], Actor::COLUMNS].concat());
    loop {
        if output == Output::Table {
            emit(table.lines(changes.iter().map(row)))?;
        } else {
            changes.iter().try_for_each(|change| output.streamed(change, String::new))?;
        }
        changes = vec![watch.next().await?];
    }
}

fn row(change: &ActorChange) -> Vec<String> {
    [vec![bare(change.kind().as_str_name())], change.actor.clone().unwrap_or_default().row()].concat()
}
