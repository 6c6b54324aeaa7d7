//! Making a container, whose PID 1 is the same guest as under gVisor.

use std::convert::Infallible;
use std::fs;
use std::io::{self, pipe};
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use hibernal_kernel::namespace::on_scratch_thread;
use hibernal_vm::Container;
use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags};
use rustix::process::{Resource, Rlimit};
use rustix::thread::CapabilitySet;

use super::machine::{SHARES, mount_new};
use super::{CONTAIN, PROGRAM, cgroups};
use crate::jail::{self, Device, INERT, NULL, TUN, URANDOM};
use crate::pipes::Pipes;

const DEVICES: [Device; 8] = [
    NULL,
    ("dev/zero", 1, 5),
    ("dev/full", 1, 7),
    ("dev/random", 1, 8),
    URANDOM,
    ("dev/tty", 5, 0),
    ("dev/fuse", 10, 229),
    TUN,
];
const LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
/// Through these, root could change the whole machine without any capability.
const GUARDED: [&str; 4] = ["/proc/sys", "/proc/sysrq-trigger", "/sys", cgroups::ROOT];
const LOOP_DEVICES: u32 = 8;

pub fn start(index: usize, container: &Container, pipes: &mut Pipes) -> Result<()> {
    let (requests, output, statuses) = (pipe()?, pipe()?, pipe()?);
    // Any user in the container may reopen it as /dev/stdout.
    rustix::fs::fchmod(&output.1, Mode::from(0o622))?;
    let mut command = Command::new(PROGRAM);
    command.args([CONTAIN, &index.to_string(), &serde_json::to_string(container)?]).env_clear();
    command.stdin(requests.0).stdout(output.1).stderr(statuses.1);
    on_scratch_thread(|thread| thread.new_processes().and_then(|()| command.spawn()))?;

    let unblocked = |pipe: OwnedFd| rustix::io::ioctl_fionbio(&pipe, true).map(|()| pipe);
    pipes.add_sink(unblocked(requests.1.into())?);
    // Output first, so that a workload's last words arrive before the news of its end.
    pipes.add_source(unblocked(output.0.into())?);
    pipes.add_source(unblocked(statuses.0.into())?);
    Ok(())
}

/// Runs as the first process of the container. A failure is reported as the guest would report it.
pub fn contain(index: usize, container: &Container) -> Result<()> {
    let Err(failure) = become_guest(index, container);
    eprintln!("{}", serde_json::json!({"not_started": {"why": format!("{failure:#}")}}));
    Ok(io::copy(&mut io::stdin(), &mut io::sink()).map(drop)?)
}

fn become_guest(index: usize, container: &Container) -> Result<Infallible> {
    cgroups::join(index)?;
    jail::isolate()?;
    rustix::process::setsid()?;
    rustix::system::sethostname(container.hostname.as_bytes())?;
    let most = Some(container.open_files);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let capabilities: CapabilitySet =
        container.capabilities.iter().filter_map(|name| CapabilitySet::from_name(name)).collect();

    // They are attached once the root has changed, so that an image's links mean what they say.
    let mut mounts = Vec::new();
    for it in &container.mounts {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        mounts.push((it, mount::open_tree(CWD, Path::new(SHARES).join(&it.share), flags)?));
    }
    mounts.sort_by_key(|(it, _)| it.path.components().count());
    let root = Path::new("/root");
    fs::create_dir_all(root)?;
    mount::mount_bind(Path::new(SHARES).join(hibernal_vm::root_share(index)), root)?;
    jail::change_root(root)?;

    mount_system(capabilities.contains(CapabilitySet::SYS_ADMIN))?;
    for (it, tree) in mounts {
        let attach = || {
            fs::create_dir_all(&it.path)?;
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
            mount::move_mount(&tree, "", CWD, &it.path, flags)?;
            if it.is_writable { Ok(()) } else { make_read_only(&it.path) }
        };
        attach().with_context(|| format!("cannot mount {}", it.path.display()))?;
    }
    jail::keep_capabilities(capabilities)?;
    Err(Command::new(&container.program).exec()).context("cannot run the guest")
}

fn mount_system(is_admin: bool) -> Result<()> {
    mount_new("proc", "/proc", INERT, "")?;
    mount_new("sysfs", "/sys", INERT, "")?;
    mount_new("cgroup2", cgroups::ROOT, INERT, "")?;
    mount_new("tmpfs", "/dev", MountFlags::NOSUID, "mode=755")?;
    mount_new("devpts", "/dev/pts", MountFlags::NOSUID, "newinstance,ptmxmode=666,mode=620,gid=5")?;
    mount_new("tmpfs", "/dev/shm", MountFlags::NOSUID | MountFlags::NODEV, "mode=1777,size=100%")?;
    for (path, major, minor) in DEVICES {
        jail::make_device(path.as_ref(), FileType::CharacterDevice, major, minor)?;
    }
    LINKS.iter().try_for_each(|(link, target)| symlink(target, link))?;
    if is_admin {
        jail::make_device("/dev/loop-control".as_ref(), FileType::CharacterDevice, 10, 237)?;
        return (0..LOOP_DEVICES).try_for_each(|minor| {
            jail::make_device(format!("/dev/loop{minor}").as_ref(), FileType::BlockDevice, 7, minor)
        });
    }
    for path in GUARDED.iter().map(Path::new).filter(|path| path.exists()) {
        if path.starts_with("/proc") {
            mount::mount_bind(path, path)?;
        }
        make_read_only(path)?;
    }
    Ok(())
}

fn make_read_only(mount: &Path) -> Result<()> {
    Ok(mount::mount_remount(mount, MountFlags::BIND | MountFlags::RDONLY, "")?)
}
