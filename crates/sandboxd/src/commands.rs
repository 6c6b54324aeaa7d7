//! What both APIs do with commands. One belongs to its call, and is killed if the call ends first.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hibernal_guest::commands;
use hibernal_guest::failure::{About, Code};
use hibernal_guest::frame::LARGEST_DATA;
use hibernal_guest::proto::process_event::Event;
use hibernal_guest::proto::{Command, ExecRequest, Exit, ProcessEvent, ProcessRef, SignalRequest};
use hibernal_rest::Result;
use prost::Message;
use rustix::process::Signal;
use tonic::Status;

use crate::Workspace;
use crate::beneath::Link;
use crate::files::bytes;
use crate::guest::Replies;

pub struct Outcome {
    pub exit: Exit,
    pub stdout: Kept,
    pub stderr: Kept,
}

/// The start of a stream.
pub struct Kept {
    pub data: Vec<u8>,
    pub is_truncated: bool,
    limit: usize,
}

impl Workspace {
    pub fn start(
        self: &Arc<Self>,
        mut command: Command,
        directory: PathBuf,
    ) -> Result<Replies<ProcessEvent>> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        if command.argv.is_empty() {
            return Err(Status::invalid_argument("the command is empty"));
        } else if let Some(name) = command.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            return Err(Status::invalid_argument(format!("a variable cannot be named {name:?}")));
        }
        let (this, tag) = (self.clone(), COUNT.fetch_add(1, Ordering::Relaxed).to_string());
        self.guest.call(move |service, call| {
            let directory = this.root.find(&directory, Link::Follow)?;
            if !directory.metadata()?.is_dir() {
                return Err(std::io::ErrorKind::NotADirectory).about(directory.real());
            }
            (command.directory, command.tag) = (bytes(directory.real()), tag.clone());
            drop(directory);
            // The first event repeats it.
            if command.encoded_len() > LARGEST_DATA {
                let limit = format!("a command and its variables may have {} KiB", LARGEST_DATA >> 10);
                return Err(Code::InvalidArgument.because(limit));
            }
            let exit =
                commands::exec(service, call, ExecRequest { command: Some(command), ..Default::default() });
            if exit.is_err() {
                // It may never have started.
                let _ = this.guest.signal(ProcessRef { pid: 0, tag }, Signal::KILL.as_raw());
            }
            exit.map(Some)
        })
    }

    /// Output over a limit is read and dropped, so the command runs to its end.
    pub async fn execute(
        self: &Arc<Self>,
        command: Command,
        directory: PathBuf,
        limits: [Option<u64>; 2],
    ) -> Result<Outcome> {
        let [mut stdout, mut stderr] = limits.map(|limit| Kept {
            data: Vec::new(),
            is_truncated: false,
            limit: limit.and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX).min(self.output_limit),
        });
        let mut events = self.start(command, directory)?;
        while let Some(ProcessEvent { event }) = events.next().await? {
            match event {
                Some(Event::Output(output)) if output.is_stderr => stderr.add(&output.data),
                Some(Event::Output(output)) => stdout.add(&output.data),
                Some(Event::Exit(exit)) => return Ok(Outcome { exit, stdout, stderr }),
                Some(Event::Started(_)) | None => {}
            }
        }
        Err(Status::internal("the command's events ended before its exit"))
    }
}

impl crate::guest::Guest {
    pub fn signal(&self, process: ProcessRef, signal: i32) -> Result<()> {
        self.tell(commands::signal, SignalRequest { process: Some(process), signal, ..Default::default() })
    }
}

impl Kept {
    fn add(&mut self, more: &[u8]) {
        let room = self.limit - self.data.len();
        self.is_truncated |= more.len() > room;
        self.data.extend_from_slice(&more[..more.len().min(room)]);
    }
}

impl Outcome {
    /// Standard output and error, for a reply that has no other way to say that they were cut.
    pub fn into_noted(mut self) -> [Vec<u8>; 2] {
        let notes = [("stdout", &self.stdout), ("stderr", &self.stderr)].map(|(name, kept)| {
            kept.is_truncated
                .then(|| format!("\nhibernal-sandboxd: {name} was cut at {} bytes\n", kept.limit))
        });
        self.stderr.data.extend(notes.into_iter().flatten().flat_map(String::into_bytes));
        [self.stdout.data, self.stderr.data]
    }
}
