//! Becoming a monitor: with a user of its own, no capabilities, and sight of only its own machine's files.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use hibernal_vm::Cell;
use rustix::fs::{FileType, Mode};
use rustix::mount::{self, MountFlags};
use rustix::thread::{self, CapabilitySet, LinkNameSpaceType};

use crate::jail::{self, Device, INERT, Jail, NULL, TUN, URANDOM};

const KVM: Device = ("dev/kvm", 10, 232);
const SYSTEM: [&str; 4] = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"];

pub fn run(cell: Cell) -> Result<()> {
    thread::move_into_link_name_space(File::open(&cell.network)?.as_fd(), Some(LinkNameSpaceType::Network))?;
    let jail = Jail::new()?;
    for path in SYSTEM.iter().map(Path::new).filter(|path| path.exists()).chain([&*cell.program]) {
        jail.bind(path, path, MountFlags::RDONLY)?;
    }
    for (source, inside) in &cell.read_only {
        jail.bind(source, inside, MountFlags::RDONLY)?;
    }
    jail.bind(&cell.scratch, "run", MountFlags::NOEXEC)?;
    for (path, major, minor) in [NULL, URANDOM, TUN].into_iter().chain(cell.has_kvm.then_some(KVM)) {
        jail::make_device(&jail.path(path), FileType::CharacterDevice, major, minor)?;
    }
    // Cloud Hypervisor looks for its tap device in /sys.
    for (path, kind, options) in [("proc", "proc", c"hidepid=2"), ("sys", "sysfs", c"")] {
        fs::create_dir(jail.path(path))?;
        mount::mount(kind, jail.path(path), kind, INERT | MountFlags::RDONLY, options)?;
    }
    jail.enter()?;
    jail::bound_capabilities(CapabilitySet::empty())?;
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    let failure = Command::new(&cell.program).args(&cell.arguments).uid(cell.user).gid(cell.user).exec();
    Err(failure).with_context(|| format!("running {}", cell.program.display()))
}
