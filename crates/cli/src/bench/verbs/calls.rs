//! The least that a program with an open connection does for the effect of each verb.

use std::fs::{self, File};
use std::io::Write;

use anyhow::{Context, Result, ensure};
use futures::{TryStreamExt, stream};
use hibernal_api::ate::{Actor, DurabilityMode, SuspendOptions, TagScope};
use hibernal_api::hibernal::process_event::Event;
use hibernal_api::hibernal::{self, Command, ExecRequest, WriteFileRequest};

use super::{CROWD, Stage};
use crate::bench::server::{ATESPACE, TEMPLATE, reference};
use crate::client::calls::metadata;

pub const SECRET: &str = "not-a-real-key";
const PIECE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub enum Call {
    SignIn,
    Get,
    GetJob,
    List,
    ListTemplates,
    Usage,
    Logs,
    Events,
    Wait,
    Exec(&'static [&'static str]),
    /// WriteFile, from memory.
    Write(&'static str),
    /// ReadFile, into the file `returned`.
    Read(&'static str),
    RemoveReturned,
    Create,
    /// GetActor and UpdateActor, which needs the version.
    Update,
    Launch,
    Delete,
    Suspend,
    Resume,
    Checkpoint,
    Fork,
    CreateTag,
    ListTags,
    DeleteTag,
    CreateSecret,
    ListSecrets,
    DeleteSecret,
    /// A method, and its request.
    Rpc(&'static str, &'static str),
    /// A verb, for what comes before or after.
    Line(&'static str),
    /// The same, and what it prints goes in the file `kept`.
    Keep(&'static str),
}

impl Stage<'_> {
    pub async fn call(&self, call: Call) -> Result<()> {
        let api = &self.server.api;
        let (running, job, new) = (&reference("box"), reference("job"), &reference("new"));
        match call {
            Call::SignIn => api.sign_in().await.map(drop),
            Call::Get => api.actor(running).await.map(drop),
            Call::GetJob => api.actor(&job).await.map(drop),
            Call::List => expect("actors", self.crowd, api.actors(CROWD).await?.len()),
            Call::ListTemplates => api.templates(ATESPACE).await.map(drop),
            Call::Usage => {
                let request = hibernal::ListUsageRequest { atespace: ATESPACE.into(), ..Default::default() };
                Ok(api.hibernal().list_usage(request).await.map(drop)?)
            }
            Call::Logs => {
                let request = hibernal::StreamLogsRequest { actor: Some(job), ..Default::default() };
                let batches: Vec<_> =
                    api.hibernal().stream_logs(request).await?.into_inner().try_collect().await?;
                let pieces = batches.iter().flat_map(|batch| &batch.lines);
                expect("lines", self.lines, pieces.filter(|piece| piece.text.ends_with(b"\n")).count())
            }
            Call::Events => {
                let request = hibernal::StreamEventsRequest { actor: Some(job), ..Default::default() };
                let events: Vec<_> =
                    api.hibernal().stream_events(request).await?.into_inner().try_collect().await?;
                expect("events", self.events, events.len())
            }
            Call::Wait => {
                let request = hibernal::WatchActorsRequest {
                    atespace: job.atespace,
                    name: job.name,
                    ..Default::default()
                };
                Ok(api.hibernal().watch_actors(request).await?.into_inner().message().await.map(drop)?)
            }
            Call::Exec(argv) => self.exec(argv).await,
            Call::Write(file) => self.write(file).await,
            Call::Read(file) => self.read(file).await,
            Call::RemoveReturned => Ok(fs::remove_file(self.dir.join("returned"))?),
            Call::Create => self.server.create_actor(&new.name).await,
            Call::Update => api
                .update_actor(new, |actor| actor.labels = [("run".into(), "7".into())].into())
                .await
                .map(drop),
            Call::Launch => {
                let actor_template = Some(reference(TEMPLATE));
                let actor = Some(Actor { metadata: metadata(new), actor_template, ..Default::default() });
                let request = hibernal::LaunchActorRequest { actor, ..Default::default() };
                Ok(api.hibernal().launch_actor(request).await.map(drop)?)
            }
            Call::Delete => api.delete_actor(new).await.map(drop),
            Call::Suspend => {
                let mode = DurabilityMode::Asynchronous.into();
                api.suspend(running, SuspendOptions { mode, ..Default::default() }).await.map(drop)
            }
            Call::Resume => api.resume(running).await.map(drop),
            Call::Checkpoint => api.checkpoint(running, DurabilityMode::Asynchronous).await.map(drop),
            Call::Fork => {
                let clone = hibernal::Clone { name: new.name.clone(), ..Default::default() };
                api.fork(&job, vec![clone]).await.map(drop)
            }
            Call::CreateTag => api.create_tag(new, job, TagScope::Atespace, false).await.map(drop),
            Call::ListTags => api.tags(ATESPACE).await.map(drop),
            Call::DeleteTag => api.delete_tag(new).await.map(drop),
            Call::CreateSecret => api.create_secret(new, Vec::new(), SECRET.as_bytes()).await.map(drop),
            Call::ListSecrets => expect("secrets", 1, api.secrets(ATESPACE).await?.len()),
            Call::DeleteSecret => api.delete_secret(new).await.map(drop),
            Call::Rpc(method, request) => self.rpc(method, request).await,
            Call::Line(line) => self.verb(line).await.map(drop),
            Call::Keep(line) => Ok(fs::write(self.dir.join("kept"), self.verb(line).await?)?),
        }
    }

    async fn exec(&self, argv: &[&str]) -> Result<()> {
        let command =
            Some(Command { argv: argv.iter().map(|&word| word.into()).collect(), ..Default::default() });
        let request = ExecRequest { actor: Some(reference("box")), command, ..Default::default() };
        let mut events = self.server.api.workspace().exec(request).await?.into_inner();
        loop {
            if let Some(Event::Exit(exit)) =
                events.message().await?.context("Exec gave no exit status")?.event
            {
                ensure!(exit.code == 0, "{argv:?} exited with {}", exit.code);
                return Ok(());
            }
        }
    }

    async fn write(&self, file: &str) -> Result<()> {
        let (actor, path) = (Some(reference("box")), format!("/tmp/{file}").into());
        let mut next = WriteFileRequest { actor, path, ..Default::default() };
        let (mut rest, mut requests) = (self.contents(file), Vec::new());
        while !rest.is_empty() {
            let data = rest.split_to(rest.len().min(PIECE_BYTES));
            requests.push(WriteFileRequest { data, last: rest.is_empty(), ..std::mem::take(&mut next) });
        }
        Ok(self.server.api.workspace().write_file(stream::iter(requests)).await.map(drop)?)
    }

    async fn read(&self, file: &str) -> Result<()> {
        let (actor, path) = (Some(reference("box")), format!("/tmp/{file}").into());
        let request = hibernal::ReadFileRequest { actor, path, ..Default::default() };
        let mut chunks = self.server.api.workspace().read_file(request).await?.into_inner();
        let (mut returned, mut bytes) = (File::create(self.dir.join("returned"))?, 0);
        while let Some(chunk) = chunks.message().await? {
            returned.write_all(&chunk.data)?;
            bytes += chunk.data.len();
        }
        expect("bytes", self.contents(file).len(), bytes)
    }
}

fn expect(what: &str, wanted: usize, seen: usize) -> Result<()> {
    ensure!(seen == wanted, "a call gave {seen} {what} and not {wanted}");
    Ok(())
}
