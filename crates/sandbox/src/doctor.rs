//! What sandboxes need of a host. Each error says how to mend it.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::cgroup::Cgroup;
use crate::disk::MKFS;

pub type Check = fn() -> Result<()>;

pub const CHECKS: [(&str, Check); 7] = [
    ("root", root),
    ("kernel", kernel),
    ("cgroups", || Cgroup::top("").map(drop)),
    ("file systems", file_systems),
    ("loop devices", loop_devices),
    ("egress", egress),
    (MKFS, mkfs),
];

/// Image layers hold overlay whiteouts and attributes, which these file systems cannot.
pub fn check_holds_layers(dir: &Path) -> Result<()> {
    const UNFIT: [(rustix::fs::FsWord, &str); 2] = [(0x794c_7630, "an overlay"), (0x6969, "NFS")];
    let kind = rustix::fs::statfs(dir)?.f_type;
    match UNFIT.iter().find(|(magic, _)| *magic == kind) {
        Some((_, name)) => bail!(
            "{} is on {name}, which cannot hold image layers; choose a --data-dir on a local disk or a volume",
            dir.display()
        ),
        None => Ok(()),
    }
}

/// What microVMs need, emulated or not.
pub fn check_runs_machines() -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "microVMs run only on x86-64; use --sandbox-class gvisor");
    ensure!(
        Path::new("/dev/net/tun").exists(),
        "/dev/net/tun is missing; run `modprobe tun`, and in a container mount the host's /dev"
    );
    Ok(())
}

pub fn check_kvm() -> Result<()> {
    // Some hosts have a /dev/kvm that runs only guests built for it, so the CPU is asked first.
    ensure!(
        cpu_flags().iter().any(|flag| flag == "vmx" || flag == "svm"),
        "there is no KVM, as the CPU offers no virtualization; use a bare-metal machine, turn on nested \
         virtualization or the firmware's setting for it, or use --sandbox-class gvisor"
    );
    ensure!(
        Path::new("/dev/kvm").exists(),
        "there is no KVM; run `modprobe kvm_intel` or `modprobe kvm_amd`, and in a container mount the host's /dev"
    );
    Ok(())
}

pub(crate) fn cpu_flags() -> Vec<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let flags = info.lines().find_map(|line| line.strip_prefix("flags")?.split_once(':'));
    flags.unwrap_or_default().1.split_whitespace().map(String::from).collect()
}

fn root() -> Result<()> {
    let root = rustix::process::geteuid().is_root();
    ensure!(root, "gVisor can checkpoint and restore only as root; run this with sudo");
    Ok(())
}

fn kernel() -> Result<()> {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    ensure!(version >= vec![5, 14], "Linux {release} has no cgroup.kill; upgrade to 5.14 or later");
    Ok(())
}

fn file_systems() -> Result<()> {
    for name in ["overlay", "ext4"] {
        // Asking for one loads its module. Without the right to ask, `root` has said so already.
        let opened = rustix::mount::fsopen(name, rustix::mount::FsOpenFlags::FSOPEN_CLOEXEC);
        let missing = matches!(opened, Err(rustix::io::Errno::NODEV));
        ensure!(!missing, "the kernel has no {name} file system; run `modprobe {name}`");
        let forbidden = opened.is_err() && root().is_ok();
        ensure!(!forbidden, "mounting is forbidden here; in a container, run it with --privileged");
    }
    Ok(())
}

fn loop_devices() -> Result<()> {
    ensure!(
        Path::new("/dev/loop-control").exists(),
        "/dev/loop-control is missing; run `modprobe loop`, and in a container mount the host's /dev"
    );
    Ok(())
}

fn egress() -> Result<()> {
    // Without the right to try, `root` has said so already.
    let steering = if root().is_ok() { crate::network::check_steering() } else { Ok(()) };
    steering.context("it needs BPF sk_lookup programs; use a kernel with CONFIG_BPF_SYSCALL, and in a container --privileged")
}

fn mkfs() -> Result<()> {
    Command::new(MKFS).arg("-V").output().map(drop).context("it is not on the PATH; install e2fsprogs")
}
