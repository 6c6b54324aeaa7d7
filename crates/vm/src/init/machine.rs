//! What the init finds in a kernel that has just booted, and the file system that the host serves.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags};

use crate::files::LARGEST_REQUEST;
use crate::jail::INERT;

pub const SHARES: &str = "/shares";
/// `scripts/guest-kernel` names them in the order in which they load.
const MODULES: &str = "/modules";
const CONNECTIONS: &str = "/sys/fs/fuse/connections";

pub fn set_up() -> Result<()> {
    mount_new("devtmpfs", "/dev", MountFlags::NOSUID, "")?;
    mount_new("proc", "/proc", INERT, "")?;
    mount_new("sysfs", "/sys", INERT, "")?;
    let mut modules =
        Vec::from_iter(fs::read_dir(MODULES).into_iter().flatten().flatten().map(|it| it.path()));
    modules.sort();
    for module in modules {
        rustix::system::finit_module(File::open(&module)?, c"", 0)
            .with_context(|| format!("loading {}", module.display()))?;
        // An initramfs is memory.
        fs::remove_file(module)?;
    }
    // As under gVisor, only memory that is used counts, and not what is asked for.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
    // Low ports and pings need no capability, as under Docker.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    Ok(fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647")?)
}

pub fn mount_new(kind: &str, at: &str, flags: MountFlags, options: &str) -> Result<()> {
    fs::create_dir_all(at).with_context(|| format!("making {at}"))?;
    mount::mount(kind, at, kind, flags, CString::new(options)?.as_c_str())
        .with_context(|| format!("mounting {kind} on {at}"))
}

/// The driver learns of the port, and then of the host's being there, a moment after it has loaded.
pub fn serial_port() -> Result<OwnedFd> {
    let open = || {
        let name = fs::read_dir("/sys/class/virtio-ports").ok()?.next()?.ok()?.file_name();
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        rustix::fs::open(Path::new("/dev").join(name), flags, Mode::empty()).ok()
    };
    let mut port = None;
    loop {
        port = port.or_else(open);
        // The steward speaks first, and until the host is there a read would find the end of the file.
        let has_data = |port: &mut OwnedFd| {
            let mut ready = [rustix::event::PollFd::new(port, rustix::event::PollFlags::IN)];
            rustix::event::poll(&mut ready, Some(&Default::default())).is_ok()
                && ready[0].revents() == rustix::event::PollFlags::IN
        };
        match port.take_if(has_data) {
            Some(port) => return Ok(port),
            None => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}

pub struct Shares {
    device: OwnedFd,
    request: Vec<u8>,
    /// Counts the requests that are queued or unanswered.
    waiting: PathBuf,
}

impl Shares {
    pub fn mount() -> Result<Self> {
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let device = rustix::fs::open("/dev/fuse", flags, Mode::empty())?;
        let options = "rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions";
        mount_new("fuse", SHARES, MountFlags::NOATIME, &format!("fd={},{options}", device.as_raw_fd()))?;
        mount_new("fusectl", CONNECTIONS, INERT, "")?;
        let connection = fs::read_dir(CONNECTIONS)?.next().context("FUSE lists no connection")??;
        Ok(Self { device, request: vec![0; LARGEST_REQUEST], waiting: connection.path().join("waiting") })
    }

    pub fn device(&self) -> &OwnedFd {
        &self.device
    }

    pub fn next_request(&mut self) -> Option<&[u8]> {
        let length = rustix::io::read(&self.device, &mut self.request[..]).ok()?;
        Some(&self.request[..length])
    }

    pub fn answer(&self, reply: &[u8]) {
        match rustix::io::write(&self.device, reply) {
            // Whoever asked has been killed.
            Ok(_) | Err(Errno::NOENT) => {}
            Err(error) => eprintln!("the kernel refused a FUSE reply: {error}"),
        }
    }

    /// Blocks, until the requests that it makes have been passed on.
    pub fn write_back() {
        // A file system in a disk image has changes of its own to write. This is not done without need, as
        // it could wait on a workload's FUSE server, which is frozen.
        let mut disks = fs::read_dir("/sys/block").into_iter().flatten().flatten();
        if disks.any(|disk| disk.path().join("loop").exists()) {
            rustix::fs::sync();
        }
        if let Err(error) = File::open(SHARES).and_then(|shares| Ok(rustix::fs::syncfs(shares)?)) {
            eprintln!("cannot write mapped files back: {error}");
        }
    }

    pub fn is_idle(&self) -> Result<bool> {
        Ok(fs::read_to_string(&self.waiting)?.trim() == "0")
    }
}
