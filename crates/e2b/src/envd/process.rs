//! `process.Process`

use std::collections::BTreeMap;
use std::future::ready;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use hibernal_api::hibernal::process_event::Event;
use hibernal_api::hibernal::{
    AttachRequest, Command, ExecRequest, Exit, ListProcessesRequest, Process, ProcessEvent, ProcessRef,
    ResizeRequest, SendInputRequest, SignalRequest, TerminalSize,
};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::connect::{Replies, Requests};
use super::{Call, from_home, gather, is_missing, text};
use crate::wire::header;
use hibernal_api::client::{Result, feed};

/// Under what one request of the API may hold.
const INPUT_PIECE: usize = 1 << 20;

#[derive(Deserialize)]
pub struct Start {
    process: Program,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Program {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u32,
    rows: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Selector {
    pid: u32,
    tag: String,
}

/// Each call about one process has some of these.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct About {
    process: Selector,
    input: Input,
    pty: Pty,
    signal: Value,
}

#[derive(Default, Deserialize)]
struct Input {
    #[serde(default, alias = "pty")]
    stdin: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InputEvent {
    Start(About),
    Data(About),
    Keepalive {},
}

impl About {
    fn process(&self) -> Option<ProcessRef> {
        Some(ProcessRef { pid: self.process.pid, tag: self.process.tag.clone() })
    }
}

impl Pty {
    fn size(&self) -> TerminalSize {
        TerminalSize { columns: self.size.cols, rows: self.size.rows }
    }
}

impl Call<'_> {
    pub async fn start(&self, Start { process, pty, tag, stdin }: Start) -> Result<Replies> {
        let env = self.sandbox.options.env_vars.clone().into_iter().chain(process.envs);
        let limit =
            header(self.head, "connect-timeout-ms").and_then(|it| it.parse().ok()).filter(|it| *it > 0);
        let command = Command {
            argv: [process.cmd].into_iter().chain(process.args).map(Vec::from).collect(),
            env: env.map(|(name, value)| (name, value.into())).collect(),
            user: self.user().await?,
            directory: from_home(&process.cwd),
            time_limit: limit.and_then(|limit| Duration::from_millis(limit).try_into().ok()),
            terminal: pty.as_ref().map(Pty::size),
            open_input: stdin.unwrap_or(true),
            tag: tag.unwrap_or_default(),
            background: false,
        };
        // The SDKs leave a background command's stream unread until it is waited for.
        let request =
            ExecRequest { actor: self.actor(), command: Some(command), may_skip: true, ..Default::default() };
        // To the SDKs, NOT_FOUND is about a process, and not its program or directory.
        let unfit = |status: Status| {
            if is_missing(&status) { Status::invalid_argument(status.message()) } else { status }
        };
        Ok(replies(self.workspace().exec(request).await.map_err(unfit)?.into_inner().map_err(unfit)))
    }

    pub async fn attach(&self, about: About) -> Result<Replies> {
        let (actor, process) = (self.actor(), about.process());
        let request = AttachRequest { actor, process, offset: -1, may_skip: true, ..Default::default() };
        Ok(replies(self.workspace().attach(request).await?.into_inner()))
    }

    pub async fn list_processes(&self, _: IgnoredAny) -> Result<Value> {
        let request = ListProcessesRequest { actor: self.actor(), ..Default::default() };
        let processes = gather(self.workspace().list_processes(request).await?.into_inner()).await?;
        let running = processes.into_iter().filter(|process| process.exit.is_none());
        Ok(json!({"processes": running.map(listed).collect::<Vec<_>>()}))
    }

    pub async fn send_input(&self, about: About) -> Result<Value> {
        self.write_input(&about, stream::iter(pieces(&about.input)?).map(Ok)).await
    }

    pub async fn close_input(&self, about: About) -> Result<Value> {
        self.write_input(&about, stream::iter([Ok(SendInputRequest { last: true, ..Default::default() })]))
            .await
    }

    pub async fn stream_input(&self, mut events: Requests<'_, InputEvent>) -> Result<Value> {
        let misplaced = || Status::invalid_argument("`start` must come first, and only once");
        let Some(InputEvent::Start(about)) = events.try_next().await? else { return Err(misplaced()) };
        let pieces = events.map(|event| match event? {
            InputEvent::Data(data) => pieces(&data.input),
            InputEvent::Keepalive {} => Ok(Vec::new()),
            InputEvent::Start(_) => Err(misplaced()),
        });
        self.write_input(&about, pieces.map_ok(|it| stream::iter(it).map(Ok)).try_flatten()).await
    }

    pub async fn resize(&self, about: About) -> Result<Value> {
        let (process, size) = (about.process(), Some(about.pty.size()));
        self.workspace()
            .resize(ResizeRequest { actor: self.actor(), process, size, ..Default::default() })
            .await?;
        Ok(json!({}))
    }

    pub async fn signal(&self, about: About) -> Result<Value> {
        let signal = match (about.signal.as_str(), about.signal.as_i64()) {
            (Some("SIGNAL_SIGKILL"), _) | (_, Some(9)) => 9,
            (Some("SIGNAL_SIGTERM"), _) | (_, Some(15)) => 15,
            _ => return Err(Status::invalid_argument("signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")),
        };
        let request =
            SignalRequest { actor: self.actor(), process: about.process(), signal, ..Default::default() };
        match self.workspace().signal(request).await {
            // To E2B, a process that has ended is not there.
            Err(status) if status.code() == Code::FailedPrecondition => {
                Err(Status::not_found(status.message()))
            }
            sent => sent.map(|_| json!({})),
        }
    }

    async fn write_input(
        &self,
        about: &About,
        rest: impl Stream<Item = Result<SendInputRequest>>,
    ) -> Result<Value> {
        let first = SendInputRequest { actor: self.actor(), process: about.process(), ..Default::default() };
        let requests = stream::once(ready(Ok(first))).chain(rest);
        feed(requests, async |requests| self.workspace().send_input(requests).await).await?;
        Ok(json!({}))
    }
}

fn pieces(input: &Input) -> Result<Vec<SendInputRequest>> {
    let data =
        BASE64.decode(&input.stdin).map_err(|_| Status::invalid_argument("the input is not base64"))?;
    let data = Bytes::from(data);
    let piece = |piece| SendInputRequest { data: data.slice_ref(piece), ..Default::default() };
    Ok(data.chunks(INPUT_PIECE).map(piece).collect())
}

fn listed(process: Process) -> Value {
    let command = process.command.unwrap_or_default();
    let mut argv = command.argv.iter().map(|word| text(word));
    let config = json!({
        "cmd": argv.next(),
        "args": argv.collect::<Vec<_>>(),
        "envs": command.env.iter().map(|(name, value)| (name, text(value))).collect::<BTreeMap<_, _>>(),
        "cwd": Some(text(&command.directory)).filter(|directory| directory != "~"),
    });
    json!({"pid": process.pid, "config": config, "tag": Some(command.tag).filter(|tag| !tag.is_empty())})
}

fn replies(events: impl Stream<Item = Result<ProcessEvent>> + 'static) -> Replies {
    let mut reader = Reader::default();
    let messages = events.map(move |event| Ok(json!({"event": reader.translate(event?)?})));
    Replies { messages: messages.boxed_local(), keepalive: json!({"event": {"keepalive": {}}}) }
}

/// What one stream has seen so far.
#[derive(Default)]
struct Reader {
    is_terminal: bool,
    next_offset: Option<i64>,
    skipped: i64,
}

impl Reader {
    fn translate(&mut self, event: ProcessEvent) -> Result<Value> {
        Ok(match event.event {
            Some(Event::Started(process)) => {
                self.is_terminal = process.command.is_some_and(|command| command.terminal.is_some());
                json!({"start": {"pid": process.pid}})
            }
            Some(Event::Output(output)) => {
                let gap = output.offset.saturating_sub(self.next_offset.unwrap_or(output.offset));
                self.skipped = self.skipped.saturating_add(gap);
                self.next_offset = Some(output.offset.saturating_add(output.data.len() as i64));
                let stream = match (self.is_terminal, output.is_stderr) {
                    (true, _) => "pty",
                    (_, true) => "stderr",
                    _ => "stdout",
                };
                json!({"data": {stream: BASE64.encode(output.data)}})
            }
            Some(Event::Exit(exit)) if exit.timed_out => {
                return Err(Status::deadline_exceeded("the command was killed at its time limit"));
            }
            Some(Event::Exit(exit)) => json!({"end": self.end(exit)}),
            None => json!({"keepalive": {}}),
        })
    }

    fn end(&self, exit: Exit) -> Value {
        let (code, status) = match exit.signal {
            0 => (exit.code, format!("exit status {}", exit.code)),
            signal => (-1, format!("signal: {signal}")),
        };
        let error = match self.skipped {
            0 => (code != 0).then(|| status.clone()),
            bytes => {
                Some(format!("{status}; {bytes} bytes of output were not read in time, and were skipped"))
            }
        };
        json!({"exitCode": code, "exited": exit.signal == 0, "status": status, "error": error})
    }
}
