//! Starting, timing and ending the benchmark's own descendants.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::process::Stdio;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hibernal_kernel::namespace::in_network;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::process::{Child, Command};
use tokio::time::sleep;

use super::machine::TICKS_PER_SECOND;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const END_TIMEOUT: Duration = Duration::from_secs(60);

/// Children that we did not start, such as a shell's `>(tee log)`.
static INHERITED: OnceLock<Vec<Pid>> = OnceLock::new();

/// It gets a process group of its own: Ctrl-C then reaches only us, and [`cpu_time`] can find it.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null());
    command
}

/// Starts `command` in a network namespace, or else in ours.
pub fn spawn(command: &mut Command, network: Option<&File>) -> Result<Child> {
    let child = match network {
        Some(network) => in_network(network.as_fd(), || command.spawn()),
        None => command.spawn(),
    };
    let program = command.as_std().get_program().display();
    child.with_context(|| format!("cannot run {program}; scripts/bench installs what is needed"))
}

/// Runs `command` to its end, and returns what it printed.
pub async fn output(command: &mut Command, network: Option<&File>) -> Result<String> {
    let child = spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()), network)?;
    let output = child.wait_with_output().await?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let program = command.as_std().get_program().display();
    ensure!(output.status.success(), "{program} failed ({}): {}", output.status, complaint.trim());
    Ok(String::from_utf8(output.stdout)?)
}

/// The CPU time used so far by the process group that `leader` leads.
pub fn cpu_time(leader: &Child) -> Result<Duration> {
    let leader = i64::from(leader.id().context("the process has ended")?);
    let ticks: i64 = list()?.iter().filter(|it| it.group == leader).map(|it| it.cpu_ticks).sum();
    Ok(Duration::from_secs_f64(ticks as f64 / TICKS_PER_SECOND))
}

/// The CPU time used so far by a process and its children, past and present.
pub fn family_cpu_time(parent: &Child) -> Result<Duration> {
    let parent = i64::from(parent.id().context("the process has ended")?);
    let family = list()?.into_iter().filter(|it| [it.pid.as_raw_pid().into(), it.parent].contains(&parent));
    let ticks: i64 = family.map(|it| it.cpu_ticks + it.reaped_ticks).sum();
    Ok(Duration::from_secs_f64(ticks as f64 / TICKS_PER_SECOND))
}

pub fn resident_bytes(process: &Child) -> Result<u64> {
    let status =
        fs::read_to_string(format!("/proc/{}/status", process.id().context("the process has ended")?))?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    Ok(kibibytes.context("the process has ended")?.trim().parse::<u64>()? << 10)
}

/// Asks a process to end, and waits until it has.
pub async fn terminate(process: &mut Child) -> Result<()> {
    let pid = process.id().and_then(|id| Pid::from_raw(id.cast_signed())).context("it had ended")?;
    process::kill_process(pid, Signal::TERM)?;
    let ended = tokio::time::timeout(END_TIMEOUT, reaping_orphans(async { Ok(process.wait().await?) }));
    let status = ended.await.context("it does not end")??;
    ensure!(status.success(), "it failed ({status})");
    Ok(())
}

/// Sandboxes outlive the `runsc` that made them, and `runsc delete` waits until they are reaped.
pub fn adopt_orphans() -> io::Result<()> {
    let _ = INHERITED.set(children()?.iter().map(|child| child.pid).collect());
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// Orphans have sessions of their own. The other children are Tokio's to reap.
pub fn reap_orphans() -> io::Result<()> {
    let session = i64::from(process::getsid(None)?.as_raw_pid());
    children()?.iter().filter(|child| child.session != session).for_each(Process::reap);
    Ok(())
}

pub async fn reaping_orphans<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut work = std::pin::pin!(work);
    loop {
        match tokio::time::timeout(POLL_INTERVAL, &mut work).await {
            Ok(done) => return done,
            Err(_) => reap_orphans()?,
        }
    }
}

/// Kills our children, and theirs as they pass to us.
pub async fn end_all() -> Result<()> {
    let deadline = Instant::now() + END_TIMEOUT;
    loop {
        let children = children()?;
        let Some(first) = children.first() else { return Ok(()) };
        ensure!(Instant::now() < deadline, "process {} does not end", first.pid);
        for child in &children {
            let _ = process::kill_process(child.pid, Signal::KILL);
            child.reap();
        }
        sleep(POLL_INTERVAL).await;
    }
}

#[derive(Debug, PartialEq)]
struct Process {
    pid: Pid,
    parent: i64,
    group: i64,
    session: i64,
    cpu_ticks: i64,
    /// Those of its children that have ended.
    reaped_ticks: i64,
}

impl Process {
    /// Fields are numbered as in proc_pid_stat(5).
    fn parse(stat: &str) -> Option<Self> {
        let pid = Pid::from_raw(stat.split_once(' ')?.0.parse().ok()?)?;
        let after_name: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let field = |number: usize| after_name.get(number - 3)?.parse::<i64>().ok();
        Some(Self {
            pid,
            parent: field(4)?,
            group: field(5)?,
            session: field(6)?,
            cpu_ticks: field(14)? + field(15)?,
            reaped_ticks: field(16)? + field(17)?,
        })
    }

    fn reap(&self) {
        let _ = process::waitpid(Some(self.pid), WaitOptions::NOHANG);
    }
}

fn list() -> io::Result<Vec<Process>> {
    let entries = fs::read_dir("/proc")?.flatten();
    let numbered = entries.filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit());
    Ok(numbered
        .filter_map(|entry| Process::parse(&fs::read_to_string(entry.path().join("stat")).ok()?))
        .collect())
}

fn children() -> io::Result<Vec<Process>> {
    let inherited = |it: &Process| INHERITED.get().is_some_and(|pids| pids.contains(&it.pid));
    Ok(list()?
        .into_iter()
        .filter(|it| it.parent == i64::from(std::process::id()) && !inherited(it))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_spaces_and_brackets() {
        let parsed = Process::parse("42 (a) b (c) S 7 8 9 0 -1 4194560 100 0 0 0 30 12 5 5 20 0 1");
        let pid = Pid::from_raw(42).unwrap();
        assert_eq!(
            parsed,
            Some(Process { pid, parent: 7, group: 8, session: 9, cpu_ticks: 42, reaped_ticks: 10 })
        );
    }
}
