//! Running commands, and following them.

use std::collections::BTreeMap;
use std::time::Duration;

use hibernal_api::ate::ObjectRef;
use hibernal_api::client::Result;
use hibernal_api::hibernal::process_event::Event;
use hibernal_api::hibernal::{
    AttachRequest, Command, ExecRequest, Exit, Output, Process, ProcessEvent, ProcessRef, SignalRequest,
};
use rmcp::model::ContentBlock;
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Response, Status, Streaming};

use super::{Tool, refuse};
use crate::caller::Caller;
use crate::text::{Excerpt, PAGE_BYTES};

const DEFAULT_TIMEOUT_SECONDS: u32 = 60;
const MAX_WAIT_SECONDS: u32 = 3600;
const DEFAULT_WAIT_SECONDS: u32 = 10;
/// For the output that is already there to arrive.
const MIN_WAIT: Duration = Duration::from_millis(250);
/// For an exit that is due. A guest that never tells it must not hold the call.
const EXIT_WAIT: Duration = Duration::from_secs(30);
/// Between SIGTERM and SIGKILL.
const TERM_WAIT: Duration = Duration::from_secs(3);
const MAX_STDIN_BYTES: usize = 64 << 10;
const SIGKILL: i32 = 9;
const SIGTERM: i32 = 15;

/// Run a shell command in an actor, and return its exit code and output. Each call is a new /bin/sh, so
/// files last but `cd` and variables do not. Long output keeps its start and its end, and says what was cut.
/// For a server or a long job, set background and then use read_output.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// NAME or ATESPACE/NAME.
    actor: String,
    /// A script for /bin/sh -c.
    command: String,
    /// Where it starts. The default is the image's working directory.
    cwd: Option<String>,
    /// Variables to add.
    env: Option<BTreeMap<String, String>>,
    /// Its standard input, up to 64 KiB. There is no terminal, so it cannot prompt.
    stdin: Option<String>,
    /// Who runs it, such as root. The default is the image's user.
    user: Option<String>,
    /// It is killed after this long. The default is 60 and the most 3600; in the background there is no
    /// default and no most.
    #[schemars(range(min = 1))]
    timeout_seconds: Option<u32>,
    /// Return its pid at once, and leave it running.
    background: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct Outcome {
    pid: u32,
    /// running, exited or timed_out.
    status: &'static str,
    /// Once it has ended. 128 plus the number of a signal that ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    stdout: String,
    stderr: String,
    /// Whether output was left out.
    truncated: bool,
    /// The offset at which read_output goes on. Absent once all has been read.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<i64>,
    /// Output from before this reply's, which the actor no longer keeps.
    #[serde(skip_serializing_if = "Option::is_none")]
    lost_bytes: Option<i64>,
}

impl Tool for Run {
    type Output = Outcome;

    async fn call(self, caller: &Caller, cancelled: &CancellationToken) -> Result<Outcome> {
        let detach = self.background.unwrap_or_default();
        let seconds = self.timeout_seconds.or((!detach).then_some(DEFAULT_TIMEOUT_SECONDS));
        if seconds.is_some_and(|seconds| seconds == 0 || (seconds > MAX_WAIT_SECONDS && !detach)) {
            return refuse(format!("timeout_seconds is 1 to {MAX_WAIT_SECONDS}; for longer, set background"));
        }
        let input = self.stdin.unwrap_or_default().into_bytes();
        if input.len() > MAX_STDIN_BYTES {
            return refuse("stdin holds up to 64 KiB; put more in a file with write_file, and redirect it");
        }
        let command = Some(Command {
            argv: vec!["/bin/sh".into(), "-c".into(), self.command.into()],
            env: self.env.into_iter().flatten().map(|(name, value)| (name, value.into())).collect(),
            user: self.user.unwrap_or_default(),
            directory: self.cwd.unwrap_or_default().into(),
            time_limit: seconds.map(|seconds| prost_types::Duration { seconds: seconds.into(), nanos: 0 }),
            ..Default::default()
        });
        let actor = caller.resolve(&self.actor).await?;
        let request =
            ExecRequest { actor: Some(actor.clone()), command, input, detach, ..Default::default() };
        let mut follower = Follower::start(caller.workspace().exec(request).await?, None).await?;
        if !detach {
            let limit = Duration::from_secs(seconds.unwrap_or_default().into());
            follower.follow(limit + EXIT_WAIT, cancelled).await?;
        }
        if !detach && cancelled.is_cancelled() && follower.process.exit.is_none() {
            signal(caller, actor, follower.process.pid, SIGKILL).await?;
            return Err(Status::cancelled("the call was cancelled, and the command killed"));
        }
        Ok(follower.outcome())
    }

    fn content(outcome: &Outcome) -> Option<Vec<ContentBlock>> {
        let Outcome { pid, stdout, stderr, .. } = outcome;
        let mut notes = vec![match (outcome.status, outcome.exit_code) {
            ("timed_out", _) => {
                format!("pid {pid} was killed at its timeout; give it longer, or set background")
            }
            (_, Some(code)) => format!("pid {pid} exited with code {code}"),
            (_, None) => format!("pid {pid} is running"),
        }];
        notes.extend(outcome.lost_bytes.map(|bytes| format!("{bytes} earlier bytes are no longer kept")));
        notes.extend(outcome.next_offset.map(|offset| format!("read_output goes on at offset {offset}")));
        let line = |text: &str| {
            if text.is_empty() || text.ends_with('\n') { text.into() } else { format!("{text}\n") }
        };
        let heading = if stderr.is_empty() { "" } else { "[stderr]\n" };
        let text = format!("{}{heading}{}[{}]", line(stdout), line(stderr), notes.join("; "));
        Some(vec![ContentBlock::text(text)])
    }
}

/// Get the output and status of a command that run_command started, waiting a while for it to end. The actor
/// keeps the last 1 MiB of each command's output.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadOutput {
    /// NAME or ATESPACE/NAME.
    actor: String,
    /// From run_command.
    pid: u32,
    /// Read up to 32 KiB from here: the next_offset of the call before. Leave it out to see the start and
    /// the end of all the output.
    #[schemars(range(min = 0))]
    offset: Option<i64>,
    /// The longest to wait for it to end. The default is 10; 0 only looks.
    #[schemars(range(max = MAX_WAIT_SECONDS))]
    wait_seconds: Option<u32>,
}

impl Tool for ReadOutput {
    type Output = Outcome;

    async fn call(self, caller: &Caller, cancelled: &CancellationToken) -> Result<Outcome> {
        let seconds = self.wait_seconds.unwrap_or(DEFAULT_WAIT_SECONDS);
        if seconds > MAX_WAIT_SECONDS || self.offset.is_some_and(i64::is_negative) {
            return refuse(format!("wait_seconds is 0 to {MAX_WAIT_SECONDS}, and offset is 0 or more"));
        }
        let mut follower = attach(caller, caller.resolve(&self.actor).await?, self.pid, self.offset).await?;
        let asked = Duration::from_secs(seconds.into()).max(MIN_WAIT);
        follower.follow(if follower.process.exit.is_some() { EXIT_WAIT } else { asked }, cancelled).await?;
        Ok(follower.outcome())
    }

    fn content(outcome: &Outcome) -> Option<Vec<ContentBlock>> {
        Run::content(outcome)
    }
}

/// Stop a command that run_command started, with its children, and return its output. It gets SIGTERM, and
/// SIGKILL if it is still there after 3 seconds.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Stop {
    /// NAME or ATESPACE/NAME.
    actor: String,
    /// From run_command.
    pid: u32,
}

impl Tool for Stop {
    type Output = Outcome;

    async fn call(self, caller: &Caller, cancelled: &CancellationToken) -> Result<Outcome> {
        let actor = caller.resolve(&self.actor).await?;
        let mut follower = attach(caller, actor.clone(), self.pid, None).await?;
        for (number, wait) in [(SIGTERM, TERM_WAIT), (SIGKILL, EXIT_WAIT)] {
            if follower.process.exit.is_none() {
                signal(caller, actor.clone(), self.pid, number).await?;
            }
            follower.follow(wait, cancelled).await?;
        }
        Ok(follower.outcome())
    }

    fn content(outcome: &Outcome) -> Option<Vec<ContentBlock>> {
        Run::content(outcome)
    }
}

async fn attach(caller: &Caller, actor: ObjectRef, pid: u32, offset: Option<i64>) -> Result<Follower> {
    let request = AttachRequest {
        actor: Some(actor),
        process: Some(ProcessRef { pid, ..Default::default() }),
        offset: offset.unwrap_or(0),
        ..Default::default()
    };
    Follower::start(caller.workspace().attach(request).await?, offset).await
}

/// A command that has just ended needs none.
async fn signal(caller: &Caller, actor: ObjectRef, pid: u32, signal: i32) -> Result<()> {
    let process = Some(ProcessRef { pid, ..Default::default() });
    let request = SignalRequest { actor: Some(actor), process, signal, ..Default::default() };
    match caller.workspace().signal(request).await {
        Err(status) if !matches!(status.code(), Code::NotFound | Code::FailedPrecondition) => Err(status),
        _ => Ok(()),
    }
}

/// Gathers one page of a command's output, or else both ends of all of it.
struct Follower {
    events: Streaming<ProcessEvent>,
    process: Process,
    /// Standard output and standard error.
    streams: [Excerpt; 2],
    /// Which of them had the latest piece.
    latest: usize,
    /// What is left of the page.
    room: usize,
    next_offset: i64,
    lost_bytes: i64,
    is_drained: bool,
}

impl Follower {
    async fn start(reply: Response<Streaming<ProcessEvent>>, page_at: Option<i64>) -> Result<Self> {
        let mut events = reply.into_inner();
        let Some(Event::Started(process)) = events.message().await?.and_then(|first| first.event) else {
            return Err(Status::internal("the server did not say that the command had started"));
        };
        let (excerpt, room): (fn() -> Excerpt, _) = match page_at {
            Some(_) => (Excerpt::of_page, PAGE_BYTES),
            None => (Excerpt::of_both_ends, usize::MAX),
        };
        let (streams, next_offset) = ([excerpt(), excerpt()], page_at.unwrap_or(0));
        Ok(Self { events, process, streams, latest: 0, room, next_offset, lost_bytes: 0, is_drained: false })
    }

    /// Until the command ends, the page is full, the time is up or the call is cancelled.
    async fn follow(&mut self, limit: Duration, cancelled: &CancellationToken) -> Result<()> {
        match cancelled.run_until_cancelled(timeout(limit, self.gather())).await {
            Some(Ok(Err(status))) => Err(Status::failed_precondition(format!(
                "lost the output of pid {}: {}\nThe command may go on. Do not run it again before read_output \
                 has shown how it stands.",
                self.process.pid,
                status.message()
            ))),
            _ => Ok(()),
        }
    }

    async fn gather(&mut self) -> Result<()> {
        while !self.is_drained && self.room > 0 {
            let event = self.events.message().await?.ok_or_else(|| Status::unavailable("it ended early"))?;
            match event.event {
                Some(Event::Output(output)) => self.take(&output),
                Some(Event::Exit(exit)) => (self.process.exit, self.is_drained) = (Some(exit), true),
                _ => {}
            }
        }
        Ok(())
    }

    fn take(&mut self, Output { is_stderr, data, offset }: &Output) {
        let data = &data[..data.len().min(self.room)];
        self.latest = usize::from(*is_stderr);
        self.streams[self.latest].push(*offset, data);
        self.lost_bytes = self.lost_bytes.saturating_add(offset.saturating_sub(self.next_offset).max(0));
        self.next_offset = offset.saturating_add(data.len() as i64);
        self.room -= data.len();
    }

    fn outcome(mut self) -> Outcome {
        let held_back = if self.is_drained { 0 } else { self.streams[self.latest].hold_back() };
        let truncated = self.room == 0 || self.lost_bytes > 0 || self.streams.iter().any(Excerpt::is_cut);
        let [stdout, stderr] = self.streams.map(Excerpt::into_text);
        Outcome {
            pid: self.process.pid,
            status: match self.process.exit {
                None => "running",
                Some(Exit { timed_out: true, .. }) => "timed_out",
                Some(_) => "exited",
            },
            exit_code: self.process.exit.map(|exit| exit.code),
            stdout,
            stderr,
            truncated,
            next_offset: (!self.is_drained).then(|| self.next_offset.saturating_sub(held_back as i64)),
            lost_bytes: Some(self.lost_bytes).filter(|&bytes| bytes > 0),
        }
    }
}
