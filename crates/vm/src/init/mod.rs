//! PID 1 of a microVM. It starts the guest in each container, and passes their streams and the kernel's
//! FUSE requests over the link. If it fails, the kernel panics, with the reason on the console.
//!
//! It must never touch a shared file itself, since nobody would be left to pass the request on.

mod cgroups;
mod clock;
mod container;
mod machine;
mod network;

use std::os::fd::OwnedFd;
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use hibernal_kernel::clock::set_wall_clock;
use hibernal_vm::{Ending, OVER_VSOCK, Plan, VSOCK_PORT};
use rustix::event::{PollFd, PollFlags};
use rustix::process::WaitOptions;

use self::clock::Drift;
pub use self::container::contain;
use self::machine::Shares;
use crate::link::{self, Frame, Link, Note};
use crate::pipes::Pipes;

pub const PROGRAM: &str = "/init";
pub const CONTAIN: &str = "contain";
const WHILE_DRAINING: Duration = Duration::from_millis(2);

enum State {
    Running,
    /// The containers are frozen, and a thread writes their cached changes back.
    Draining(JoinHandle<()>),
    Quiet,
}

struct Init {
    state: State,
    link: Link,
    /// Where a link comes from anew after each restore. A serial port lasts.
    listener: Option<OwnedFd>,
    pipes: Pipes,
    shares: Shares,
    containers: usize,
    drift: Drift,
    /// Readable when a child has ended.
    signals: OwnedFd,
}

pub fn run() -> Result<()> {
    let signals = OwnedFd::from(hibernal_kernel::child::signals()?);
    rustix::io::ioctl_fionbio(&signals, true)?;
    machine::set_up()?;
    let (link, listener) = match std::fs::read_to_string("/proc/cmdline")?.contains(OVER_VSOCK) {
        true => (Link::default(), Some(hibernal_kernel::vsock::listen(VSOCK_PORT)?)),
        false => (Link::over(machine::serial_port()?)?, None),
    };
    let (pipes, shares) = (Pipes::default(), Shares::mount().context("mounting the shares")?);
    let (state, drift) = (State::Quiet, Drift::default());
    let mut init = Init { state, link, listener, pipes, shares, containers: 0, drift, signals };
    loop {
        init.wait()?;
        init.work()?;
    }
}

impl Init {
    fn wait(&self) -> Result<()> {
        let sources = [self.shares.device(), &self.signals].map(|it| PollFd::new(it, PollFlags::IN));
        let sources = sources.into_iter().chain(self.pipes.interests()).filter(|_| self.may_send());
        let listener = self.listener.iter().map(|it| PollFd::new(it, PollFlags::IN));
        let patience = matches!(self.state, State::Draining(_)).then_some(WHILE_DRAINING);
        link::wait(sources.chain(listener).chain(self.link.interest()), patience)
    }

    fn may_send(&self) -> bool {
        !matches!(self.state, State::Quiet) && self.link.has_room()
    }

    fn work(&mut self) -> Result<()> {
        if let Some(stream) = self.listener.as_ref().and_then(|it| rustix::net::accept(it).ok()) {
            rustix::io::fcntl_setfd(&stream, rustix::io::FdFlags::CLOEXEC)?;
            self.link = Link::over(stream)?;
        }
        self.link.fill();
        while let Some(frame) = self.link.next()? {
            self.hear(frame)?;
        }
        while self.may_send()
            && let Some(request) = self.shares.next_request()
        {
            self.link.send_files(request);
        }
        if self.may_send() {
            self.pipes.pump(&mut self.link);
            self.reap();
        }
        if matches!(&self.state, State::Draining(thread) if thread.is_finished()) && self.shares.is_idle()? {
            self.link.tell(&Note::Quiet);
            self.state = State::Quiet;
        }
        self.link.flush();
        Ok(())
    }

    fn hear(&mut self, frame: Frame) -> Result<()> {
        match frame {
            Frame::Files(reply) => self.shares.answer(&reply),
            Frame::Data(pipe, chunk) => self.pipes.receive(pipe, chunk)?,
            Frame::Taken(pipe) => self.pipes.taken(pipe),
            Frame::Note(Note::Run { now, seed, plan }) => {
                set_wall_clock(now)?;
                hibernal_kernel::random::reseed(seed)?;
                match plan {
                    Some(plan) if self.containers == 0 => self.boot(&plan)?,
                    Some(_) => self.pipes.change_peer(),
                    None => {}
                }
                cgroups::freeze(false)?;
                self.state = State::Running;
                self.link.tell(&Note::Running);
            }
            Frame::Note(Note::Ping { now }) => {
                if let Some(better) = self.drift.correct(SystemTime::UNIX_EPOCH.elapsed()?, now) {
                    set_wall_clock(better)?;
                }
                if !matches!(self.state, State::Quiet) {
                    self.link.tell(&Note::Pong);
                }
            }
            Frame::Note(Note::Park) => {
                cgroups::freeze(true)?;
                self.state = State::Draining(std::thread::spawn(Shares::write_back));
            }
            Frame::Note(Note::Stop) => self.link.tell(&Note::Parked),
            Frame::Note(_) => {}
        }
        Ok(())
    }

    fn boot(&mut self, plan: &Plan) -> Result<()> {
        network::set_up(plan).context("setting up the network")?;
        cgroups::set_up(plan).context("setting up cgroups")?;
        for (index, container) in plan.containers.iter().enumerate() {
            container::start(index, container, &mut self.pipes).context("starting a container")?;
        }
        self.containers = plan.containers.len();
        Ok(())
    }

    /// A guest outlives its workload, so the end of any is the end of the machine.
    fn reap(&mut self) {
        if rustix::io::read(&self.signals, &mut [0; 1024]).is_ok()
            && let Ok(Some((_, status))) = rustix::process::wait(WaitOptions::NOHANG)
        {
            let otherwise = || Ending::Failed(format!("a container's PID 1 ended ({status:?})"));
            self.link.tell(&Note::Ended(cgroups::shortage(self.containers).unwrap_or_else(otherwise)));
        }
    }
}
