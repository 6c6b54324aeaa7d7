//! Copying a command's output into its transcript until it ends, and keeping it to its time limit.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;

use super::{Started, review};
use crate::proto::Exit;
use crate::service::Service;
use crate::sync::Bell;

const READ_BYTES: usize = 64 << 10;
/// The most that a pipe holds, so all that the command wrote before it ended.
const LEFT_BYTES: usize = 1 << 20;
/// How often the clock is read. One long wait would not count the time spent suspended.
const CLOCK_PERIOD: Duration = Duration::from_millis(500);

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

    pub fn run(mut self, service: &Service) {
        // On the stack, whose pages stay with the thread.
        let buffer = &mut [0; READ_BYTES];
        let exit = loop {
            if let Some(exit) = self.command.end.get() {
                break *exit;
            }
            self.wait(true);
            self.keep_time(service);
            (0..self.outputs.len()).for_each(|stream| _ = self.copy(service, stream, buffer));
        };
        for stream in 0..self.outputs.len() {
            let mut left = LEFT_BYTES;
            while let length @ 1.. = self.copy(service, stream, &mut buffer[..left.min(READ_BYTES)]) {
                left -= length;
            }
        }
        *self.command.input.lock() = None;
        self.command.transcript.close(Exit { timed_out: self.timed_out, ..exit });
        review(service);

        // Children that it left running would die of SIGPIPE, or wait on a full pipe.
        self.deadline = None;
        while self.outputs.iter().any(Option::is_some) {
            self.wait(false);
            (0..self.outputs.len()).for_each(|stream| _ = self.read(stream, buffer));
        }
    }

    fn wait(&self, for_end_too: bool) {
        let mut sources: Vec<_> =
            self.outputs.iter().flatten().map(|it| PollFd::new(it, PollFlags::IN)).collect();
        sources.extend(for_end_too.then(|| PollFd::new(&self.ended, PollFlags::IN)));
        let left = self
            .deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()).min(CLOCK_PERIOD));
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
