//! PID 1 of every container: starts the workload, reaps orphans and reports the workload's end.
//!
//! It needs nothing from the image, and outlives the workload so that the node can ask again.

mod user;
mod workload;

use std::io::{self, BufRead, BufReader, Read, Write};

use hibernal_guest::{Request, Status};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions};

fn main() -> io::Result<()> {
    // Keeps a root workload away from our descriptors and memory under /proc/1.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Unlike Linux, gVisor does not shield PID 1 from signals.
    let mut signals = hibernal_kernel::child::signals()?;
    let mut requests = BufReader::new(io::stdin());
    let mut status = Status::Idle;
    let mut main_process = None;
    loop {
        if requests.buffer().is_empty() {
            let mut ready =
                [PollFd::new(requests.get_ref(), PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
            retry_on_intr(|| poll(&mut ready, None))?;
            if !ready[1].revents().is_empty() {
                let mut info = [0; 128];
                signals.read_exact(&mut info)?;
                forward(i32::from_ne_bytes(info.as_chunks().0[0]), main_process);
                if let Some(code) = reap(main_process) {
                    main_process = None;
                    status = Status::Exited { code };
                    report(&status);
                }
                continue;
            }
        }
        let mut line = String::new();
        if requests.read_line(&mut line)? == 0 {
            return Ok(());
        }
        if let (Ok(Request::Start(workload)), Status::Idle) = (serde_json::from_str(&line), &status) {
            (status, main_process) = match workload::start(workload) {
                Ok(pid) => (Status::Running, Some(pid)),
                Err(why) => (Status::NotStarted { why }, None),
            };
        }
        report(&status);
    }
}

/// `kill 1` is the usual way to end a container from inside.
fn forward(number: i32, main_process: Option<Pid>) {
    let meant_for_it = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];
    if let Some((signal, pid)) = meant_for_it.into_iter().find(|it| it.as_raw() == number).zip(main_process) {
        let _ = process::kill_process(pid, signal);
    }
}

/// Reaps every ended child, and returns the exit code of `main_process` if it was among them.
fn reap(main_process: Option<Pid>) -> Option<i32> {
    let mut code = None;
    while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
        if Some(pid) == main_process {
            code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
        }
    }
    code
}

fn report(status: &Status) {
    if let Ok(line) = serde_json::to_string(status) {
        // This fails while the node is down. It asks again when it is back.
        let _ = io::stderr().write_all((line + "\n").as_bytes());
    }
}
