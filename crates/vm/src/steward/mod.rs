//! A microVM's companion on the host. It joins the guests' FIFOs to the link, serves the machine its files
//! and watches it. Like the monitor it outlives the node, and its exit is the end of the sandbox.
//!
//! All that comes over the link is hostile. The steward's root holds the shares and nothing else, so no
//! path leads out. It keeps only the capabilities and system calls that it takes to act for any user on
//! files: without the filter, uid 0 could signal the host's processes and trace other stewards.

mod console;
mod orders;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use hibernal_vm::{ENDING, Ending, HOUSEHOLD, Household, Order, Plan, SILENT_SECONDS};
use rustix::fs::{Mode, OFlags};
use rustix::mount::MountFlags;
use rustix::thread::CapabilitySet;

use self::console::Console;
use self::orders::{Caller, Orders};
use crate::files::Files;
use crate::jail::{self, Jail};
use crate::link::{self, Frame, Link, Note};
use crate::pipes::Pipes;

const TICK_SECONDS: u32 = 2;
const TICK: Duration = Duration::from_secs(TICK_SECONDS as u64);
const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// There is no machine yet, or it may be paused.
    Parked,
    Starting,
    Running,
    Parking,
    /// `Stop` has been sent.
    Stopping,
}

struct Steward {
    state: State,
    link: Link,
    pipes: Pipes,
    files: Files,
    console: Console,
    orders: Orders,
    /// Waits for the state to settle.
    caller: Option<Caller>,
    /// Until it has been sent.
    plan: Option<Plan>,
    has_run: bool,
    random: File,
    next_tick: Instant,
    /// Counted, not timed, so that time spent frozen is not held against the guest.
    silent_ticks: u32,
}

/// The current directory is the sandbox's, and standard input listens for orders.
pub fn run() -> Result<()> {
    let mut record = File::create(ENDING)?;
    let ending = Steward::set_up().and_then(Steward::serve);
    let ending = ending.unwrap_or_else(|error| Ending::Failed(format!("{error:#}")));
    Ok(record.write_all(&serde_json::to_vec(&ending)?)?)
}

impl Steward {
    fn set_up() -> Result<Self> {
        let Household { shares, streams, plan } = serde_json::from_slice(&fs::read(HOUSEHOLD)?)?;
        let mut pipes = Pipes::default();
        for [requests, output, statuses] in &streams {
            let open = |fifo| rustix::fs::open(fifo, OFlags::RDWR | OFlags::NONBLOCK, Mode::empty());
            pipes.add_source(open(requests)?);
            pipes.add_sink(open(output)?);
            pipes.add_sink(open(statuses)?);
        }
        let (console, orders, random) = (Console::open()?, Orders::open()?, File::open("/dev/urandom")?);

        let jail = Jail::new()?;
        for share in &shares {
            // Only the guest follows links. Others who share a volume could put one where it knows of a
            // directory, and so lead its requests into its other shares.
            let mut flags = MountFlags::NOSYMFOLLOW | MountFlags::NOEXEC;
            flags.set(MountFlags::RDONLY, !share.is_writable);
            jail.bind(&share.source, &share.name, flags)?;
        }
        jail.enter()?;
        jail::keep_capabilities(CAPABILITIES)?;
        hibernal_kernel::seccomp::keep_to_files().context("filtering system calls")?;
        let volatile = shares.into_iter().filter(|share| share.is_volatile).map(|share| share.name);
        Ok(Self {
            state: State::Parked,
            link: Link::default(),
            pipes,
            files: Files::new("/".into(), volatile.collect()),
            console,
            orders,
            caller: None,
            plan: Some(plan),
            has_run: false,
            random,
            next_tick: Instant::now(),
            silent_ticks: 0,
        })
    }

    fn serve(mut self) -> Result<Ending> {
        loop {
            let pipes = self.pipes.interests().filter(|_| self.may_send());
            let interests = pipes.chain(self.link.interest()).chain([self.console.interest()]);
            let patience = self.next_tick.saturating_duration_since(Instant::now());
            link::wait(interests.chain([self.orders.interest()]), self.is_watched().then_some(patience))?;

            self.link.fill();
            while self.link.has_room()
                && let Some(frame) = self.link.next()?
            {
                if let Some(ending) = self.hear(frame)? {
                    self.pipes.pump(&mut self.link);
                    return Ok(ending);
                }
            }
            if self.may_send() {
                self.pipes.pump(&mut self.link);
            }
            if !self.console.read()? {
                return Ok(Ending::Stopped);
            }
            while let Some((order, descriptor, caller)) = self.orders.next() {
                match self.obey(order, descriptor.map(File::from)) {
                    Ok(true) => caller.answer(Ok(())),
                    Ok(false) => self.caller = Some(caller),
                    Err(error) => caller.answer(Err(error)),
                }
            }
            if let Some(ending) = self.tick() {
                return Ok(ending);
            }
            self.link.flush();
        }
    }

    fn may_send(&self) -> bool {
        matches!(self.state, State::Running | State::Parking) && self.link.has_room()
    }

    /// The node bounds the wait for a boot or a restore.
    fn is_watched(&self) -> bool {
        self.has_run && self.state != State::Parked
    }

    fn hear(&mut self, frame: Frame) -> Result<Option<Ending>> {
        self.silent_ticks = 0;
        match (frame, self.state) {
            (_, State::Parked) => bail!("the guest spoke while it was parked"),
            (Frame::Files(request), _) => {
                if let Some(reply) = self.files.serve(&request) {
                    self.link.send_files(&reply);
                }
            }
            (Frame::Data(pipe, chunk), _) => self.pipes.receive(pipe, chunk)?,
            (Frame::Taken(pipe), _) => self.pipes.taken(pipe),
            (Frame::Note(Note::Ended(ending)), _) => return Ok(Some(ending)),
            (Frame::Note(Note::Running), State::Starting) => {
                // The time that came with `Run` may have waited for the machine to start.
                (self.next_tick, self.has_run) = (Instant::now(), true);
                self.settle(State::Running);
            }
            (Frame::Note(Note::Quiet), State::Parking) => {
                self.pipes.pump(&mut self.link);
                self.link.tell(&Note::Stop);
                self.state = State::Stopping;
            }
            (Frame::Note(Note::Parked), State::Stopping) => self.settle(State::Parked),
            (Frame::Note(_), _) => {}
        }
        Ok(None)
    }

    fn settle(&mut self, state: State) {
        self.state = state;
        self.caller.take().into_iter().for_each(|caller| caller.answer(Ok(())));
    }

    /// Says whether it is done already. A node that was killed may repeat any order.
    fn obey(&mut self, order: Order, file: Option<File>) -> Result<bool> {
        let given = |file: Option<File>| file.context("the order came without its file");
        match (order, self.state) {
            (Order::Check, _) | (Order::Run, State::Running) | (Order::Park, State::Parked) => Ok(true),
            (Order::Save, State::Parked) => self.files.save(&given(file)?).map(|()| true),
            (Order::Load, State::Parked) => self.files.load(&given(file)?).map(|()| true),
            (Order::Run, _) => {
                if let Some(stream) = file {
                    self.link = Link::over(stream.into())?;
                }
                let mut seed = [0; 32];
                self.random.read_exact(&mut seed)?;
                self.link.tell(&Note::Run { now: now(), seed, plan: self.plan.take() });
                self.state = State::Starting;
                Ok(false)
            }
            (Order::Park, State::Running) => {
                self.link.tell(&Note::Park);
                self.state = State::Parking;
                Ok(false)
            }
            (Order::Park, State::Parking | State::Stopping) => Ok(false),
            (order, _) => Err(anyhow!("the guest is not ready for {order:?}")),
        }
    }

    fn tick(&mut self) -> Option<Ending> {
        if !self.is_watched() || Instant::now() < self.next_tick {
            return None;
        }
        self.next_tick = Instant::now() + TICK;
        self.silent_ticks += 1;
        if self.may_send() {
            self.link.tell(&Note::Ping { now: now() });
        }
        // Cloud Hypervisor does not exit at a panic, but boots again.
        match self.link.is_open() {
            true => (self.silent_ticks * TICK_SECONDS > SILENT_SECONDS).then_some(Ending::Hung),
            false => Some(Ending::Stopped),
        }
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
