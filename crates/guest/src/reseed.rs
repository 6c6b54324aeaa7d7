//! Gives a clone random state of its own, through the files of `../preload`.
//!
//! Node's preload keeps no state that outlasts a wake, so it needs nothing from here. Each Python process
//! enrols with a datagram, and sends the same again once SIGURG has made it reseed. The datagram is its
//! pid, a space and its `/proc/self/auxv`, whose random addresses tell it from any later program with
//! that pid.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};

/// Each variable, what goes in front of the user's value, and what parts them.
const PRELOADS: [(&str, &str, &str); 2] = [
    ("PYTHONPATH", "/.hibernal/preload", ":"),
    ("NODE_OPTIONS", "--require /.hibernal/preload/node.cjs", " "),
];
const OPT_OUT: &str = "HIBERNAL_RESEED";
const SOCKET_VARIABLE: &str = "HIBERNAL_RESEED_SOCKET";

/// Spent only on a process whose main thread does not come back to the interpreter.
const PATIENCE: Duration = Duration::from_secs(3);
/// A lone thread runs its handler before any more of its program, whether or not anyone waits.
const PATIENCE_WITH_ONE_THREAD: Duration = Duration::from_millis(50);
/// A signal is lost on a thread that is about to block, as each is just after a restore: Python only notes
/// it, and sleeps. So it is sent again after this much silence.
const REPEAT: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
/// More than the socket can hold, yet an end to reading under a flood.
const BATCH: usize = 4096;

static SOCKET_NAME: OnceLock<String> = OnceLock::new();

pub struct Reseeder(Arc<Shared>);

struct Shared {
    socket: UnixDatagram,
    /// Held while reading the socket, so that a wake sees every datagram.
    roll: Mutex<Roll>,
}

#[derive(Default)]
struct Roll {
    /// With the hash of each one's `auxv`.
    members: HashMap<Pid, u64>,
    size_when_pruned: usize,
}

/// Containers share a network namespace, so each listens under its own `index`.
pub fn start(index: usize) -> io::Result<Reseeder> {
    let name = SOCKET_NAME.get_or_init(|| format!("hibernal-reseed-{index}"));
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    socket.set_nonblocking(true)?;
    let shared = Arc::new(Shared { socket, roll: Mutex::default() });
    let reseeder = Reseeder(shared.clone());
    thread::Builder::new().spawn(move || {
        loop {
            shared.wait_for_datagram(None);
            shared.roll().receive(&shared.socket, |_| {});
        }
    })?;
    Ok(reseeder)
}

pub fn add_preloads(env: &mut BTreeMap<OsString, OsString>) {
    if env.get(&OsString::from(OPT_OUT)).is_some_and(|it| it == "0") {
        return;
    }
    for (variable, ours, separator) in PRELOADS {
        let value = env.entry(variable.into()).or_default();
        let users = std::mem::replace(value, ours.into());
        // An empty entry in PYTHONPATH would mean the working directory.
        if !users.is_empty() {
            value.push(separator);
            value.push(users);
        }
    }
    env.extend(SOCKET_NAME.get().map(|name| (SOCKET_VARIABLE.into(), name.into())));
}

impl Reseeder {
    /// Returns once no enrolled process can draw from its old state, or after [`PATIENCE`].
    pub fn reseed_all(&self) {
        let began = Instant::now();
        let mut roll = self.0.roll();
        roll.receive(&self.0.socket, |_| {});
        roll.prune();
        let signal = |pid| kill_process(pid, Signal::URG).is_ok();
        let mut awaited = roll.members.clone();
        awaited.retain(|&pid, _| signal(pid));
        while !awaited.is_empty() && began.elapsed() < PATIENCE {
            if self.0.wait_for_datagram(Some(&REPEAT)) {
                roll.receive(&self.0.socket, |pid| _ = awaited.remove(&pid));
            } else {
                let is_early = began.elapsed() < PATIENCE_WITH_ONE_THREAD;
                awaited.retain(|&pid, &mut program| {
                    runs(pid, program) && (is_early || has_other_threads(pid)) && signal(pid)
                });
            }
        }
    }
}

impl Shared {
    fn roll(&self) -> MutexGuard<'_, Roll> {
        self.roll.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_for_datagram(&self, limit: Option<&Timespec>) -> bool {
        poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], limit) == Ok(1)
    }
}

impl Roll {
    fn receive(&mut self, socket: &UnixDatagram, mut heard: impl FnMut(Pid)) {
        let mut datagram = [0; 1024];
        for _ in 0..BATCH {
            let Ok(length) = socket.recv(&mut datagram) else { return };
            if let Some((pid, program)) = parse(&datagram[..length]) {
                self.enrol(pid, program);
                heard(pid);
            }
        }
    }

    /// Only live processes get in, so the roll stays within about twice the most that ever ran at once.
    fn enrol(&mut self, pid: Pid, program: u64) {
        if self.members.get(&pid) != Some(&program) && runs(pid, program) {
            self.members.insert(pid, program);
            if self.members.len() > 2 * self.size_when_pruned + 8 {
                self.prune();
            }
        }
    }

    fn prune(&mut self) {
        self.members.retain(|&pid, &mut program| runs(pid, program));
        self.size_when_pruned = self.members.len();
    }
}

fn parse(datagram: &[u8]) -> Option<(Pid, u64)> {
    let (pid, auxv) = datagram.split_at(datagram.iter().position(|&it| it == b' ')?);
    let pid = str::from_utf8(pid).ok()?.parse().ok().filter(|&it| it > 1)?;
    Some((Pid::from_raw(pid)?, hash(&auxv[1..])))
}

fn hash(auxv: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(auxv);
    hasher.finish()
}

fn runs(pid: Pid, program: u64) -> bool {
    match fs::read(format!("/proc/{}/auxv", pid.as_raw_pid())) {
        Ok(auxv) => hash(&auxv) == program,
        Err(error) => error.kind() == ErrorKind::PermissionDenied,
    }
}

fn has_other_threads(pid: Pid) -> bool {
    let status = fs::read(format!("/proc/{}/status", pid.as_raw_pid()));
    status.is_ok_and(|it| !String::from_utf8_lossy(&it).contains("\nThreads:\t1\n"))
}
