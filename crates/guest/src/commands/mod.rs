//! Commands: children of the guest, so that they survive a restore, and known by their pids.

mod output;
mod pump;
mod spawn;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use rustix::event::PollFlags;
use rustix::process::{self, Pid, Signal, WaitOptions};
use rustix::termios::{SpecialCodeIndex, tcgetattr};

use self::output::Transcript;
use crate::call::{Call, cancelled};
use crate::failure::{Code, Result};
use crate::proto::process_event::Event;
use crate::proto::{
    AttachRequest, ExecRequest, Exit, ListProcessesRequest, Process, ProcessEvent, ProcessRef, ResizeRequest,
    SendInputRequest, SignalRequest,
};
use crate::service::Service;
use crate::sync::{Bell, Monitor};

/// Of commands that have ended. The oldest lose their output first, and then their place.
const MOST_ENDED: usize = 256;
const ENDED_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Commands(Monitor<Table>);

#[derive(Default)]
struct Table {
    /// In the order in which they started, but each moves to the back when it ends.
    commands: VecDeque<Arc<Started>>,
    was_busy: bool,
}

struct Started {
    pid: Pid,
    description: Process,
    idempotency_key: String,
    /// Neither blocks.
    input: Monitor<Option<Arc<File>>>,
    has_terminal: bool,
    transcript: Transcript,
    /// Set when it is reaped, after which its pid may be another's.
    end: OnceLock<Exit>,
    /// Rung then, and dropped once heard.
    ended: Monitor<Option<Arc<Bell>>>,
}

impl Started {
    fn describe(&self) -> Process {
        Process { exit: self.transcript.exit(), ..self.description.clone() }
    }

    fn has_tag(&self, tag: &str) -> bool {
        !tag.is_empty() && self.description.command.as_ref().is_some_and(|command| command.tag == tag)
    }

    fn is_unwatched_work(&self) -> bool {
        let is_background = self.description.command.as_ref().is_some_and(|command| command.background);
        !is_background && self.end.get().is_none() && !self.transcript.is_followed()
    }

    fn input(&self) -> Result<Arc<File>> {
        let closed = || Code::FailedPrecondition.because("its input is closed; start it with open_input");
        self.input.lock().clone().ok_or_else(closed)
    }
}

impl Commands {
    /// One child that has ended. The lock keeps it from being one that is only just being listed.
    pub fn reap(&self) -> Option<(Pid, Exit)> {
        let mut table = self.0.lock();
        let (pid, status) = process::wait(WaitOptions::NOHANG).ok()??;
        let signal = status.terminating_signal().unwrap_or_default();
        let exit = Exit { code: status.exit_status().unwrap_or(128 + signal), signal, timed_out: false };
        let place = table.commands.iter().rposition(|it| it.pid == pid && it.end.get().is_none());
        if let Some(command) = place.and_then(|place| table.commands.remove(place)) {
            command.end.get_or_init(|| exit);
            command.ended.lock().take().inspect(|bell| bell.ring());
            table.commands.push_back(command);
        }
        Some((pid, exit))
    }

    /// The pids of those that have not been reaped.
    pub fn running(&self) -> Vec<u32> {
        let table = self.0.lock();
        table.commands.iter().filter(|it| it.end.get().is_none()).map(|it| it.description.pid).collect()
    }

    fn find(&self, wanted: Option<ProcessRef>) -> Result<Arc<Started>> {
        let ProcessRef { pid, tag } = wanted.unwrap_or_default();
        let table = self.0.lock();
        let found = table.commands.iter().rev().find(|it| it.description.pid == pid || it.has_tag(&tag));
        found.cloned().ok_or_else(|| match pid {
            0 => Code::NotFound.because(format!("no command has the tag {tag:?}")),
            _ => Code::NotFound.because(format!("no command has the pid {pid}")),
        })
    }

    /// Says whether it was still running.
    fn signal(&self, command: &Started, signal: Signal) -> bool {
        let _not_reaped = self.0.lock();
        command.end.get().is_none() && process::kill_process_group(command.pid, signal).is_ok()
    }
}

/// After a command has ended, or has gained or lost a reader.
fn review(service: &Service) {
    let mut table = service.commands.0.lock();
    let (mut ended, mut bytes) = (0, 0);
    for place in (0..table.commands.len()).rev() {
        let command = &table.commands[place];
        if command.transcript.exit().is_some() && !command.transcript.is_followed() {
            (ended, bytes) = (ended + 1, bytes + command.transcript.bytes());
            if ended > MOST_ENDED {
                table.commands.remove(place);
            } else if bytes > ENDED_BYTES {
                command.transcript.forget();
            }
        }
    }
    let is_busy = table.commands.iter().any(|command| command.is_unwatched_work());
    if std::mem::replace(&mut table.was_busy, is_busy) != is_busy {
        (service.on_busy)(is_busy);
    }
}

/// The server gives each attempt a span of its own, which makes it no other command.
fn untraced(command: &Option<crate::proto::Command>) -> Option<crate::proto::Command> {
    let mut command = command.clone()?;
    command.env.retain(|name, _| !matches!(name.as_str(), "TRACEPARENT" | "TRACESTATE"));
    Some(command)
}

pub fn exec(service: &'static Service, call: &Call, request: ExecRequest) -> Result<ProcessEvent> {
    let (detach, may_skip) = (request.detach, request.may_skip);
    let mut table = service.commands.0.lock();
    let key = &request.idempotency_key;
    let earlier = table.commands.iter().find(|it| !key.is_empty() && it.idempotency_key == *key).cloned();
    let tag = request.command.as_ref().map_or("", |command| &command.tag);
    let (command, pump) = match earlier {
        Some(earlier) if untraced(&earlier.description.command) == untraced(&request.command) => {
            (earlier, None)
        }
        Some(_) => return Err(Code::AlreadyExists.because("another command has that idempotency key")),
        None if table.commands.iter().any(|it| it.has_tag(tag) && it.end.get().is_none()) => {
            return Err(Code::AlreadyExists.because(format!("a running command has the tag {tag:?}")));
        }
        None => {
            let (command, pump) = spawn::spawn(service, request)?;
            table.commands.push_back(command.clone());
            (command, Some(pump))
        }
    };
    // Before any output is read, so that none is missed.
    let reader = (!detach).then(|| command.transcript.join(0, may_skip));
    drop(table);
    let is_awaited_quietly = !detach && command.input.lock().is_none();
    let pumped =
        pump.map_or(
            Ok(()),
            |pump| if is_awaited_quietly { pump.start_here(service) } else { pump.start(service) },
        );
    pumped.inspect_err(|_| reader.into_iter().for_each(|reader| command.transcript.abandon(reader)))?;
    match reader {
        Some(reader) => follow(service, call, &command, reader),
        None => {
            review(service);
            Ok(ProcessEvent { event: Some(Event::Started(command.describe())) })
        }
    }
}

pub fn attach(service: &Service, call: &Call, request: AttachRequest) -> Result<ProcessEvent> {
    let command = service.commands.find(request.process)?;
    let reader = command.transcript.join(request.offset, request.may_skip);
    follow(service, call, &command, reader)
}

/// Sends all but the exit, which it returns.
fn follow(service: &Service, call: &Call, command: &Arc<Started>, reader: u64) -> Result<ProcessEvent> {
    let followed = command.clone();
    call.on_cancel(move || followed.transcript.abandon(reader));
    let relay = || {
        let mut event = Event::Started(command.description.clone());
        while !matches!(event, Event::Exit(_)) {
            let (reply, is_more_at_hand) =
                (ProcessEvent { event: Some(event) }, command.transcript.exit().is_some());
            if is_more_at_hand { call.send_soon(&reply) } else { call.send(&reply) }?;
            event = command.transcript.next(reader).ok_or_else(cancelled)?;
        }
        io::Result::Ok(ProcessEvent { event: Some(event) })
    };
    let exit = relay();
    command.transcript.abandon(reader);
    review(service);
    Ok(exit?)
}

pub fn send_input(service: &Service, call: &Call, request: SendInputRequest) -> Result {
    let command = service.commands.find(request.process)?;
    let input = command.input()?;
    // The node waits for this before it lets the actor be suspended.
    call.send(&())?;
    let until_writable = call.waiter(&input, PollFlags::OUT)?;
    let write = |mut data: &[u8]| {
        while !data.is_empty() {
            match (&*input).write(data) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => until_writable()?,
                written => data = &data[written?..],
            }
        }
        io::Result::Ok(())
    };
    while let Some(data) = call.receive()? {
        write(&data)?;
    }
    match (call.is_whole(), command.has_terminal) {
        (true, true) => write(&[tcgetattr(&input)?.special_codes[SpecialCodeIndex::VEOF]])?,
        (true, false) => *command.input.lock() = None,
        (false, _) => {}
    }
    Ok(())
}

pub fn signal(service: &Service, _: &Call, request: SignalRequest) -> Result {
    let command = service.commands.find(request.process)?;
    let signal = Signal::from_named_raw(request.signal)
        .ok_or_else(|| Code::InvalidArgument.because("signal: use a number from 1 to 31"))?;
    let is_sent = service.commands.signal(&command, signal);
    is_sent.then_some(()).ok_or_else(|| Code::NotFound.because("the command has ended"))
}

pub fn resize(service: &Service, _: &Call, request: ResizeRequest) -> Result {
    let command = service.commands.find(request.process)?;
    if !command.has_terminal {
        return Err(Code::FailedPrecondition.because("the command has no terminal"));
    }
    Ok(spawn::resize(&*command.input()?, request.size.unwrap_or_default())?)
}

pub fn list(service: &Service, call: &Call, _: ListProcessesRequest) -> Result {
    let mut commands = Vec::from(service.commands.0.lock().commands.clone());
    commands.sort_by_key(|command| command.description.start_time.map(|time| (time.seconds, time.nanos)));
    Ok(commands.iter().try_for_each(|command| call.send(&command.describe()))?)
}
