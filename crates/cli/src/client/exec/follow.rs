//! Joins this program's streams, signals and window to a command that has started.

use std::io::{self, Write};

use anyhow::{Context, Result, anyhow, bail};
use hibernal_api::hibernal::process_event::Event;
use hibernal_api::hibernal::{Exit, Output, ProcessEvent, ProcessRef, ResizeRequest, SendInputRequest};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_blocking;
use tonic::{Code, Streaming};

use super::terminal::{self, RawMode};
use crate::client::container::Container;
use crate::client::exit::{self, ExitWith};
use crate::client::output::{ClosedStdout, emit, explain, note};
use crate::client::process::{Process, signal_number};
use crate::client::{Connection, calls, chunks};

pub struct Follower<'a> {
    pub api: &'a Connection,
    pub container: Container,
    pub pid: u32,
    pub on_terminal: bool,
    pub sends_input: bool,
    pub sends_signals: bool,
}

/// How far the output has been copied.
struct Position {
    /// `None` if it may begin anywhere.
    next: Option<i64>,
    skipped: i64,
}

impl Follower<'_> {
    /// Ends as the command does. `offset` is where its output must begin.
    pub async fn follow(&self, mut events: Streaming<ProcessEvent>, offset: Option<i64>) -> Result<()> {
        let mut position = Position { next: offset, skipped: 0 };
        let ended = {
            let _raw = if self.on_terminal && self.sends_input { RawMode::enter()? } else { None };
            tokio::select! {
                // So that the signal handlers are in place before any output is seen.
                biased;
                Err(error) = self.send_signals(), if self.sends_signals => Err(error),
                Err(error) = self.send_sizes(), if self.on_terminal && self.sends_signals => Err(error),
                ended = copy_output(&mut events, &mut position) => ended,
                Err(error) = self.send_input(), if self.sends_input => Err(error),
            }
        };
        match ended {
            Err(error) if error.is::<ClosedStdout>() && self.sends_signals => self.break_pipe().await,
            Err(error) if error.is::<ClosedStdout>() => Err(error),
            Err(error) => bail!("{}\n{}", explain(&error), self.way_back(position.next)),
            Ok(exit) if position.skipped > 0 => bail!(
                "{} bytes of output were skipped, as they were no longer kept; the command's status was {}",
                position.skipped,
                exit.code
            ),
            Ok(exit) if exit.timed_out => {
                Err(anyhow!("the command was killed at its time limit").context(ExitWith(exit::TIMED_OUT)))
            }
            Ok(exit) => exit::with(exit.code),
        }
    }

    /// Does to the command what a closed pipe would do to one here.
    async fn break_pipe(&self) -> Result<()> {
        let number = signal_number("PIPE")?;
        self.signal(number).await;
        exit::with(128 + number)
    }

    fn way_back(&self, offset: Option<i64>) -> String {
        let input = if self.sends_input { " -i" } else { "" };
        let offset = offset.map(|offset| format!(" --offset {offset}")).unwrap_or_default();
        let (name, pid, flags) = (&self.container.actor.name, self.pid, self.container.flags());
        format!(
            "The command may still be running. To reattach: hibernal attach {name} {pid} {flags}{input}{offset}"
        )
    }

    async fn send_signals(&self) -> Result<()> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        loop {
            let name = tokio::select! {
                _ = interrupt.recv() => "INT",
                _ = terminate.recv() => "TERM",
            };
            self.signal(signal_number(name)?).await;
        }
    }

    async fn signal(&self, number: i32) {
        let process = Process { container: self.container.clone(), reference: self.reference() };
        if let Err(error) = unless_ended(process.signal(self.api, number).await) {
            note(format_args!("warning: {}", explain(&error)));
        }
    }

    async fn send_sizes(&self) -> Result<()> {
        let mut changes = signal(SignalKind::window_change())?;
        loop {
            if let size @ Some(_) = terminal::size() {
                let (actor, container) = self.container.fields();
                let request = ResizeRequest { actor, container, process: Some(self.reference()), size };
                // A wrong size is no reason to end the session.
                let _ = self.api.workspace().resize(request).await;
            }
            changes.recv().await;
        }
    }

    async fn send_input(&self) -> Result<()> {
        let (actor, container) = self.container.fields();
        let first =
            SendInputRequest { actor, container, process: Some(self.reference()), ..Default::default() };
        let (requests, reading) = chunks::relay(first, tokio::io::stdin(), |data| SendInputRequest {
            last: data.is_empty(),
            data: data.into(),
            ..Default::default()
        });
        let mut client = self.api.workspace();
        tokio::select! {
            Err(error) = reading => Err(error).context("cannot read standard input"),
            sent = client.send_input(requests) => unless_ended(sent.map(drop).context("cannot send input")),
        }
    }

    fn reference(&self) -> ProcessRef {
        ProcessRef { pid: self.pid, tag: String::new() }
    }
}

/// A command may end, or close its input, at any moment.
fn unless_ended(result: Result<()>) -> Result<()> {
    match result {
        Err(error) if matches!(calls::code(&error), Some(Code::NotFound | Code::FailedPrecondition)) => {
            Ok(())
        }
        other => other,
    }
}

async fn copy_output(events: &mut Streaming<ProcessEvent>, position: &mut Position) -> Result<Exit> {
    const LOST: &str = "lost the command's output";
    loop {
        match events.message().await.context(LOST)?.context(LOST)?.event {
            Some(Event::Output(output)) => {
                let gap = position.next.map_or(0, |next| output.offset.saturating_sub(next));
                if gap > 0 {
                    note(format_args!("warning: {gap} bytes of output are missing here"));
                    position.skipped = position.skipped.saturating_add(gap);
                }
                let end = output.offset.saturating_add(output.data.len() as i64);
                // A reader that stalls must not hold up input, signals or the connection's pings.
                spawn_blocking(move || write(&output)).await??;
                position.next = Some(end);
            }
            Some(Event::Exit(exit)) => return Ok(exit),
            _ => {}
        }
    }
}

fn write(output: &Output) -> Result<()> {
    if output.is_stderr {
        // There is nowhere left to report a failure.
        let _ = io::stderr().write_all(&output.data);
        return Ok(());
    }
    emit(&output.data)
}
