//! What the machine has, and whether it is idle.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
pub use hibernal_api::cores;
use serde::Serialize;

/// The unit of CPU time in /proc, whatever the kernel's own tick.
pub const TICKS_PER_SECOND: f64 = 100.0;
const WINDOW: Duration = Duration::from_millis(200);
/// Using less than this many cores over a window counts as idle.
const IDLE_CORES: f64 = 0.2;
/// Well below those that the kernel gives to outgoing connections.
const PORTS: Range<u16> = 10_000..20_000;

#[derive(Serialize)]
pub struct Machine {
    pub cpu: String,
    pub cores: usize,
    pub memory_bytes: u64,
    pub kernel: String,
}

impl Machine {
    pub fn describe() -> Self {
        let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Self {
            cpu: model.map_or(std::env::consts::ARCH, |(_, name)| name).to_owned(),
            cores: cores(),
            memory_bytes: memory_bytes(),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
        }
    }
}

pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

/// Ports on loopback that are free, as are those at each of `offsets` above them.
pub fn free_ports(offsets: &[u16]) -> Result<[u16; 4]> {
    let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    let free = PORTS.filter(|&port| is_free(port) && offsets.iter().all(|offset| is_free(port + offset)));
    free.take(4).collect::<Vec<_>>().try_into().ok().context("there are no free ports")
}

/// Writes out the file system that holds `dir`, then waits for an idle moment. Says whether one came.
pub async fn settle(dir: &Path, patience: Duration) -> Result<bool> {
    rustix::fs::syncfs(File::open(dir)?)?;
    let started = Instant::now();
    while started.elapsed() < patience {
        let before = busy_seconds()?;
        tokio::time::sleep(WINDOW).await;
        if busy_seconds()? - before < IDLE_CORES * WINDOW.as_secs_f64() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Waiting for a disk counts as busy.
fn busy_seconds() -> Result<f64> {
    const IDLE_COLUMN: usize = 3;
    const COLUMNS_BEFORE_STEAL: usize = 7;
    let stat = fs::read_to_string("/proc/stat")?;
    let columns = stat.split_whitespace().skip(1).take(COLUMNS_BEFORE_STEAL).enumerate();
    let busy = columns.filter(|&(column, _)| column != IDLE_COLUMN).map(|(_, ticks)| ticks.parse::<f64>());
    let ticks = busy.sum::<Result<f64, _>>().context("cannot read /proc/stat")?;
    Ok(ticks / TICKS_PER_SECOND)
}

/// What is charged to the cgroup of a process, page cache included. `None` once it has ended.
pub fn cgroup_memory(pid: &str) -> Option<u64> {
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let path = |separator| cgroups.lines().find_map(|line| Some(line.split_once(separator)?.1));
    let usage = match path(":memory:") {
        Some(path) => format!("/sys/fs/cgroup/memory{path}/memory.usage_in_bytes"),
        None => format!("/sys/fs/cgroup{}/memory.current", path("0::")?),
    };
    fs::read_to_string(usage).ok()?.trim().parse().ok()
}
