//! PID 1 of every container: starts the workload, reaps orphans, reports the workload's end, and serves
//! the calls that run commands and move files.
//!
//! It needs nothing from the image, and outlives the workload so that the node can ask again.

mod dispatch;
mod node;
mod workload;

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::AsFd;

use hibernal_guest::container::MEANT_FOR_WORKLOAD;
use hibernal_guest::reseed::{self, Reseeder};
use hibernal_guest::{Incarnation, Kind, Request, Status, Workload};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{self, DumpableBehavior, Pid};

use crate::dispatch::Dispatcher;
use crate::node::{Heard, Mouth};

struct Guest {
    mouth: &'static Mouth,
    /// These two are there once the container has been set up.
    dispatcher: Option<&'static Dispatcher>,
    reseeder: Option<Reseeder>,
    main_process: Option<(Pid, Kind)>,
    incarnation: Option<Incarnation>,
}

fn main() -> io::Result<()> {
    // Keeps a root workload away from our descriptors and memory under /proc/1.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Mapping and unmapping each frame's buffer would cost more than moving it.
    hibernal_kernel::heap::keep_little();
    // Unlike Linux, gVisor does not shield PID 1 from signals.
    let mut signals = hibernal_kernel::child::signals()?;
    let mut input = BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned()?));
    let mouth = Box::leak(Box::default());
    let mut guest = Guest { mouth, dispatcher: None, reseeder: None, main_process: None, incarnation: None };
    loop {
        if input.buffer().is_empty() {
            let mut ready =
                [PollFd::new(input.get_ref(), PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
            retry_on_intr(|| poll(&mut ready, None))?;
            if !ready[1].revents().is_empty() {
                guest.forward(hibernal_kernel::child::next_signal(&mut signals)?);
                guest.reap();
                continue;
            }
        }
        match (node::hear(&mut input)?, guest.dispatcher) {
            (Heard::Request(request), _) => guest.answer(request),
            (Heard::Frame(header, payload), Some(dispatcher)) => dispatcher.hear(header, payload),
            (Heard::Frame(..) | Heard::Nonsense, _) => {}
        }
    }
}

impl Guest {
    fn answer(&mut self, request: Request) {
        match request {
            Request::Start(workload) if self.dispatcher.is_none() => {
                let status = match (self.start(&workload), workload.kind) {
                    (Err(why), _) => Status::NotStarted { why },
                    (Ok(()), Kind::Completed { code }) => Status::Completed { code },
                    (Ok(()), _) => Status::Running,
                };
                self.mouth.report(|speech| speech.report.status = status);
            }
            Request::Start(_) | Request::Report => self.mouth.report(|speech| speech.is_hushed = false),
            Request::Hush { token } => {
                self.mouth.report(|it| (it.is_hushed, it.report.token) = (true, token))
            }
            Request::Greet { token, incarnation } => self.greet(token, incarnation),
        }
    }

    fn start(&mut self, workload: &Workload) -> Result<(), String> {
        let dispatcher = &*Box::leak(Box::new(Dispatcher::new(workload::prepare(workload)?, self.mouth)));
        let reseeder =
            reseed::start(workload.index).map_err(|error| format!("cannot set up reseeding: {error}"))?;
        (self.dispatcher, self.reseeder) = (Some(dispatcher), Some(reseeder));
        self.main_process =
            workload::start(workload, &dispatcher.service.container)?.map(|pid| (pid, workload.kind));
        Ok(())
    }

    fn greet(&mut self, token: u64, incarnation: Option<Incarnation>) {
        let last = incarnation.clone().and_then(|new| self.incarnation.replace(new));
        // A spare was reseeded when it was made, so that no request waits for it.
        let was_spare = last == Some(Incarnation::default());
        let is_clone = incarnation.zip(last).is_some_and(|(new, last)| !new.continues(&last));
        self.reseeder.iter().filter(|_| is_clone && !was_spare).for_each(Reseeder::reseed_all);
        self.dispatcher.into_iter().for_each(Dispatcher::cancel_all);
        self.mouth.report(|speech| {
            (speech.is_hushed, speech.session) = (false, speech.session + 1);
            (speech.report.token, speech.report.is_clone) = (token, is_clone);
            speech.report.had_completed = matches!(speech.report.status, Status::Completed { .. });
        });
    }

    /// `kill 1` is the usual way to end a container from inside.
    fn forward(&self, number: i32) {
        let signal = MEANT_FOR_WORKLOAD.into_iter().find(|it| it.as_raw() == number);
        if let Some((signal, (pid, _))) = signal.zip(self.main_process) {
            let _ = process::kill_process(pid, signal);
        }
    }

    fn reap(&mut self) {
        while let Some((pid, exit)) = self.dispatcher.and_then(|it| it.service.commands.reap()) {
            let status = match self.main_process.take_if(|(main, _)| *main == pid) {
                Some((_, Kind::Job)) => Status::Completed { code: exit.code },
                Some(_) => Status::Exited { code: exit.code },
                None => continue,
            };
            self.mouth.report(|speech| speech.report.status = status);
        }
    }
}
