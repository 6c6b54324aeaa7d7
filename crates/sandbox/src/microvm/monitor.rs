//! The interface to a virtual machine monitor.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::cloud_hypervisor::CloudHypervisor;
use super::qemu::Qemu;
use super::scratch::Scratch;
use crate::Limits;

/// Where a monitor that restores sees its [`Protocol::image_files`].
pub const IMAGE: &str = "/image";
/// For a file of an image other than its memory.
pub const MOST_STATE_BYTES: u64 = 64 << 20;
const MOST_CPUS: u64 = 64;
/// A panic ends the machine at once. Time spent frozen is no lock-up.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 oops=panic reboot=t cryptomgr.notests nosoftlockup \
    rcupdate.rcu_cpu_stall_suppress=1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MonitorKind {
    CloudHypervisor,
    Qemu,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Monitor {
    pub kind: MonitorKind,
    pub program: PathBuf,
    /// Its major and minor numbers.
    pub version: (u32, u32),
    pub is_emulated: bool,
}

impl Monitor {
    /// Asks a program which monitor it is.
    pub fn identify(program: &Path, is_emulated: bool) -> Result<Self> {
        let shown = program.display();
        let program = program.canonicalize().with_context(|| format!("cannot find a monitor at {shown}"))?;
        let output = Command::new(&program).arg("--version").output();
        let output = output.with_context(|| format!("running {shown}"))?;
        let (kind, version) = parse_version(&String::from_utf8_lossy(&output.stdout))
            .with_context(|| format!("{shown} is neither cloud-hypervisor nor qemu-system-x86_64"))?;
        let monitor = Self { kind, program, version, is_emulated };
        match kind {
            MonitorKind::Qemu => ensure!(
                version >= (8, 2),
                "{shown} is {monitor}, which cannot map memory from a file that it may only read; install QEMU \
                 8.2 or later (on Debian 12, from bookworm-backports)"
            ),
            MonitorKind::CloudHypervisor => ensure!(
                version >= (52, 0),
                "{shown} is {monitor}, which leaves a restored guest's connections half open; install version \
                 52 or later"
            ),
        }
        ensure!(kind == MonitorKind::Qemu || !is_emulated, "{shown} cannot emulate; only QEMU can");
        Ok(monitor)
    }

    pub(super) fn protocol(&self) -> &'static dyn Protocol {
        match self.kind {
            MonitorKind::CloudHypervisor => &CloudHypervisor,
            MonitorKind::Qemu => &Qemu,
        }
    }
}

/// Memory restores only under a monitor that shows the same, so it is part of a stored format.
impl std::fmt::Display for Monitor {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = if self.kind == MonitorKind::Qemu { "QEMU" } else { "Cloud Hypervisor" };
        let ((major, minor), how) = (self.version, if self.is_emulated { ", emulating" } else { "" });
        write!(formatter, "{name} {major}.{minor}{how}")
    }
}

fn parse_version(printed: &str) -> Option<(MonitorKind, (u32, u32))> {
    let (kind, rest) = match printed.strip_prefix("QEMU emulator version ") {
        Some(rest) => (MonitorKind::Qemu, rest),
        // It goes by the name of its package, and older ones by that of their file.
        None => (MonitorKind::CloudHypervisor, printed.split_once("cloud-hypervisor")?.1.split_once(" v")?.1),
    };
    let mut numbers = rest.split(|it: char| !it.is_ascii_digit()).map(str::parse);
    Some((kind, (numbers.next()?.ok()?, numbers.next()?.ok()?)))
}

/// A restore needs the same, so it comes from the limits alone.
#[derive(Clone, Copy)]
pub struct Shape {
    pub cpus: u64,
    pub memory_bytes: u64,
    pub is_emulated: bool,
}

impl Shape {
    pub fn of(limits: &Limits, is_emulated: bool) -> Self {
        let cpus = limits.cpu_millicores.div_ceil(1000).clamp(1, MOST_CPUS);
        Self { cpus, memory_bytes: limits.memory_bytes >> 21 << 21, is_emulated }
    }
}

pub fn kernel_arguments(more: &str) -> String {
    format!("{KERNEL_ARGUMENTS} {more}")
}

/// Every call blocks. Paths are those of the monitor's cell, which are the same for every machine.
pub trait Protocol: Sync {
    fn arguments(&self, shape: &Shape, restores: bool) -> Vec<String>;

    /// Those that `save` writes.
    fn image_files(&self) -> &'static [&'static str];

    /// Returns the link to the init.
    fn boot(&self, scratch: &Scratch, shape: &Shape) -> Result<UnixStream>;

    /// The same. The machine runs, with its containers still frozen.
    fn restore(&self, scratch: &Scratch) -> Result<UnixStream>;

    /// It may be repeated.
    fn pause(&self, scratch: &Scratch) -> Result<()>;

    fn save(&self, scratch: &Scratch, image: &Path, memory_bytes: u64) -> Result<()>;

    /// It may be repeated. The link has lasted.
    fn resume(&self, scratch: &Scratch) -> Result<()>;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn monitors_are_told_by_their_versions() {
        let qemu = "QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2)\nCopyright";
        assert_eq!(parse_version(qemu), Some((MonitorKind::Qemu, (10, 0))));
        for printed in ["cloud-hypervisor v52.0.0\n", "./cloud-hypervisor-static v52.0-dirty\n"] {
            assert_eq!(parse_version(printed), Some((MonitorKind::CloudHypervisor, (52, 0))));
        }
        assert_eq!(parse_version("true (GNU coreutils) 9.1"), None);
    }
}
