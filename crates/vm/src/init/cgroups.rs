//! The limits of each container, and of all together.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hibernal_vm::{Ending, Plan};

use super::machine::mount_new;
use crate::jail::INERT;

pub const ROOT: &str = "/sys/fs/cgroup";
const ALL: &str = "/sys/fs/cgroup/containers";
const CONTROLLERS: &str = "+cpu +memory +pids";
const CPU_PERIOD_MICROS: u64 = 100_000;
/// For the init's buffers and the kernel's, so that the link works when the containers are full.
const RESERVE_BYTES: u64 = 8 << 20;

pub fn set_up(plan: &Plan) -> Result<()> {
    // Root in a container can mount its cgroup anew, and with this still cannot lift its own limits.
    mount_new("cgroup2", ROOT, INERT, "nsdelegate")?;
    write(ROOT, "cgroup.subtree_control", CONTROLLERS)?;
    fs::create_dir(ALL)?;
    write(ALL, "cgroup.subtree_control", CONTROLLERS)?;
    write(ALL, "pids.max", plan.processes)?;
    let available = field("/proc/meminfo", "MemAvailable:").context("the kernel tells no free memory")?;
    write(ALL, "memory.max", (available << 10).saturating_sub(RESERVE_BYTES))?;
    for (index, container) in plan.containers.iter().enumerate() {
        let own = of(index);
        fs::create_dir(&own)?;
        write(&own, "memory.oom.group", 1)?;
        if let Some(bytes) = container.memory_bytes {
            write(&own, "memory.max", bytes)?;
        }
        if let Some(millicores) = container.cpu_millicores {
            // The kernel's smallest quota is a millisecond.
            let quota = (millicores * CPU_PERIOD_MICROS / 1000).max(1000);
            write(&own, "cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"))?;
        }
    }
    Ok(())
}

pub fn join(index: usize) -> Result<()> {
    write(of(index), "cgroup.procs", 0)
}

/// Once it returns, no frozen thread leaves the kernel.
pub fn freeze(is_frozen: bool) -> Result<()> {
    write(ALL, "cgroup.freeze", u8::from(is_frozen))
}

/// Whether the kernel has killed for want of memory.
pub fn shortage(containers: usize) -> Option<Ending> {
    let has = |file: PathBuf, event| field(file, event).is_some_and(|count| count > 0);
    let by_own_limit = (0..containers).find(|index| has(of(*index).join("memory.events.local"), "oom "));
    has(Path::new(ALL).join("memory.events"), "oom_kill ").then_some(Ending::OutOfMemory(by_own_limit))
}

fn of(index: usize) -> PathBuf {
    Path::new(ALL).join(index.to_string())
}

fn field(file: impl AsRef<Path>, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}

fn write(cgroup: impl AsRef<Path>, file: &str, value: impl ToString) -> Result<()> {
    fs::write(cgroup.as_ref().join(file), value.to_string()).with_context(|| format!("writing {file}"))
}
