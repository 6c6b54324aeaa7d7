//! Copying a command's output into its transcript until it ends, and keeping it to its time limit.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use super::{Started, review};
use crate::failure::{Result, out_of_processes};
use crate::proto::Exit;
use crate::service::Service;
use crate::sync::Bell;

const READ_BYTES: usize = 64 << 10;
/// The most that a pipe holds, so all that the command wrote before it ended.
const LEFT_BYTES: usize = 1 << 20;
/// How often the clock is read. One long wait would not count the time spent suspended.
const CLOCK_PERIOD: Duration = Duration::from_millis(500);
const HEAD_START: Duration = Duration::from_millis(10);

pub struct Pump {
    command: Arc<Started>,
    /// Standard output, and then standard error. Each is `None` after its end.
    outputs: Vec<Option<Arc<File>>>,
    ended: Arc<Bell>,
    deadline: Option<Instant>,
    timed_out: bool,
}

impl Pump {
    pub fn new(
        command: Arc<Started>,
        outputs: Vec<Arc<File>>,
        ended: Arc<Bell>,
        deadline: Option<Instant>,
    ) -> Self {
        Self { command, outputs: outputs.into_iter().map(Some).collect(), ended, deadline, timed_out: false }
    }

    /// On a thread of its own. If there is none to be had, the command is killed.
    pub fn start(self, service: &'static Service) -> Result {
        let command = self.command.clone();
        service.threads.run(move || self.run(service)).map_err(|_| {
            service.commands.signal(&command, Signal::KILL);
            command.transcript.close(Exit {
                code: 128 + Signal::KILL.as_raw(),
                signal: Signal::KILL.as_raw(),
                timed_out: false,
            });
            out_of_processes()
        })
    }

    /// The same, but first a moment on this thread. Most commands end in that, and so wake no other.
    pub fn start_here(mut self, service: &'static Service) -> Result {
        let (buffer, until) = (&mut [0; READ_BYTES], Instant::now() + HEAD_START);
        // This thread is the reader's too, so the transcript must not fill.
        while Instant::now() < until && self.command.transcript.bytes() < READ_BYTES {
            if let Some(exit) = self.command.end.get().filter(|_| self.outputs.iter().all(Option::is_none)) {
                self.close(*exit);
                return Ok(());
            }
            self.step(service, Some(until), buffer);
        }
        self.start(service)
    }

    fn run(mut self, service: &Service) {
        // On the stack, whose pages stay with the thread.
        let buffer = &mut [0; READ_BYTES];
        let exit = loop {
            match self.command.end.get() {
                Some(exit) => break *exit,
                None => self.step(service, None, buffer),
            }
        };
        for stream in 0..self.outputs.len() {
            let mut left = LEFT_BYTES;
            while let length @ 1.. = self.copy(service, stream, &mut buffer[..left.min(READ_BYTES)]) {
                left -= length;
            }
        }
        self.close(exit);
        review(service);

        // Children that it left running would die of SIGPIPE, or wait on a full pipe.
        while self.outputs.iter().any(Option::is_some) {
            self.wait(false, None);
            (0..self.outputs.len()).for_each(|stream| _ = self.read(stream, buffer));
        }
    }

    fn step(&mut self, service: &Service, until: Option<Instant>, buffer: &mut [u8]) {
        // Outputs that are still open after the end are waited for only until a set time.
        let for_end_too =
            until.is_none() || self.command.end.get().is_none() || self.outputs.iter().all(Option::is_none);
        self.wait(for_end_too, self.deadline.into_iter().chain(until).min());
        self.keep_time(service);
        (0..self.outputs.len()).for_each(|stream| _ = self.copy(service, stream, buffer));
    }

    fn close(&self, exit: Exit) {
        *self.command.input.lock() = None;
        self.command.transcript.close(Exit { timed_out: self.timed_out, ..exit });
    }

    fn wait(&self, for_end_too: bool, until: Option<Instant>) {
        let mut sources: Vec<_> =
            self.outputs.iter().flatten().map(|it| PollFd::new(it, PollFlags::IN)).collect();
        sources.extend(for_end_too.then(|| PollFd::new(&self.ended, PollFlags::IN)));
        let left = until.map(|until| until.saturating_duration_since(Instant::now()).min(CLOCK_PERIOD));
        // After a failure, the caller comes round again.
        let _ = poll(&mut sources, left.and_then(|left| Timespec::try_from(left).ok()).as_ref());
    }

    fn keep_time(&mut self, service: &Service) {
        if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            self.timed_out = service.commands.signal(&self.command, Signal::KILL);
        }
    }

    fn copy(&mut self, service: &Service, stream: usize, buffer: &mut [u8]) -> usize {
        let length = self.read(stream, buffer);
        if length > 0 {
            self.command.transcript.add(stream == 1, &buffer[..length]);
            while !self.command.transcript.make_room(CLOCK_PERIOD) {
                self.keep_time(service);
            }
        }
        length
    }

    fn read(&mut self, stream: usize, buffer: &mut [u8]) -> usize {
        let Some(output) = self.outputs[stream].as_deref().filter(|_| !buffer.is_empty()) else { return 0 };
        match (&*output).read(buffer) {
            Ok(length @ 1..) => return length,
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            // A terminal tells its end by an error.
            Ok(0) | Err(_) => self.outputs[stream] = None,
        }
        0
    }
}
