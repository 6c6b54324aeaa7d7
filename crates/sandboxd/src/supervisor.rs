//! What a container's first process owes: reaping, passing signals on, and ending when asked.

use std::ffi::OsString;
use std::fs::File;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hibernal_guest::container::{Launch, MEANT_FOR_WORKLOAD};
use hibernal_guest::proto::ProcessRef;
use hibernal_kernel::child::next_signal;
use rustix::process::{Pid, Signal, kill_process};
use rustix::stdio::{stderr, stdin, stdout};

use crate::guest::Guest;

/// What commands are sent at the end, and how long each signal is given. A shell on a terminal ignores the
/// first.
const ENDING: [(Signal, Duration); 3] = [
    (Signal::TERM, Duration::from_secs(1)),
    (Signal::HUP, Duration::from_millis(500)),
    (Signal::KILL, Duration::from_millis(500)),
];
/// For the exits of those commands to reach their callers.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// Returns the exit code once it is time to end, and no command is left.
pub fn supervise(guest: &Guest, mut signals: File, command: &[OsString]) -> Result<u8> {
    let workload =
        command.first().map(|name| start(guest, command).with_context(|| format!("cannot run {name:?}")));
    let (workload, commands) = (workload.transpose()?, &guest.service.commands);
    let code = 'running: loop {
        let number = next_signal(&mut signals)?;
        match (MEANT_FOR_WORKLOAD.into_iter().find(|it| it.as_raw() == number), workload) {
            (Some(signal), Some(pid)) => _ = kill_process(pid, signal),
            (Some(Signal::TERM | Signal::INT), None) => break 0,
            _ => {}
        }
        while let Some((pid, exit)) = commands.reap() {
            if Some(pid) == workload {
                break 'running exit.code as u8;
            }
        }
    };
    end_commands(guest);
    Ok(code)
}

fn start(guest: &Guest, command: &[OsString]) -> std::io::Result<Pid> {
    let container = &guest.service.container;
    container.spawn(Launch {
        argv: &Vec::from_iter(command.iter().map(OsString::as_os_str)),
        user: &container.user,
        own_env: Vec::new(),
        directory: None,
        streams: [stdin(), stdout(), stderr()],
        has_terminal: false,
    })
}

fn end_commands(guest: &Guest) {
    let commands = &guest.service.commands;
    if commands.running().is_empty() {
        return;
    }
    for (signal, patience) in ENDING {
        for pid in commands.running() {
            // It may have ended by itself.
            let _ = guest.signal(ProcessRef { pid, ..Default::default() }, signal.as_raw());
        }
        let began = Instant::now();
        while !commands.running().is_empty() && began.elapsed() < patience {
            if commands.reap().is_none() {
                thread::sleep(Duration::from_millis(2));
            }
        }
    }
    thread::sleep(LAST_WORDS);
}
