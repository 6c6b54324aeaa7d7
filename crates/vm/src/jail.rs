//! Building a root file system that holds only what a process needs, and giving up the rest.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, StatVfsMountFlags, makedev, mknodat};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// A path, and the major and minor numbers of a character device.
pub type Device = (&'static str, u32, u32);

pub const NULL: Device = ("dev/null", 1, 3);
pub const URANDOM: Device = ("dev/urandom", 1, 9);
pub const TUN: Device = ("dev/net/tun", 10, 200);
pub const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

pub struct Jail(PathBuf);

impl Jail {
    /// Call it before starting any thread.
    pub fn new() -> Result<Self> {
        let root = PathBuf::from(hibernal_vm::JAIL);
        rustix::process::umask(Mode::empty());
        isolate()?;
        mount::mount("jail", &root, "tmpfs", MountFlags::NOSUID, c"mode=0755").context("mounting a tmpfs")?;
        Ok(Self(root))
    }

    pub fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        self.0.join(inside.as_ref().strip_prefix("/").unwrap_or(inside.as_ref()))
    }

    /// It is `nosuid` and `nodev` beside `flags`, and read-only if its source is.
    pub fn bind(&self, source: &Path, inside: impl AsRef<Path>, flags: MountFlags) -> Result<()> {
        let at = self.path(inside);
        let bind = || {
            if source.is_dir() {
                fs::create_dir_all(&at)?;
            } else if !at.exists() {
                at.parent().map_or(Ok(()), fs::create_dir_all)?;
                File::create(&at)?;
            }
            mount::mount_bind(source, &at)?;
            let is_read_only = rustix::fs::statvfs(&at)?.f_flag.contains(StatVfsMountFlags::RDONLY);
            let kept = if is_read_only { MountFlags::RDONLY } else { MountFlags::empty() };
            let flags = flags | kept | MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
            anyhow::Ok(mount::mount_remount(&at, flags, "")?)
        };
        bind().with_context(|| format!("binding {}", source.display()))
    }

    pub fn enter(self) -> Result<()> {
        mount::mount_remount(&self.0, MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID, "")?;
        change_root(&self.0)?;
        Ok(thread::set_no_new_privs(true)?)
    }
}

pub fn isolate() -> Result<()> {
    hibernal_kernel::namespace::isolate().context("making namespaces")?;
    Ok(mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

/// The mount at `root` covers the old root, so that no `..` leads back. An initramfs allows no `pivot_root`.
pub fn change_root(root: &Path) -> Result<()> {
    rustix::process::chdir(root)?;
    mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    Ok(rustix::process::chdir("/")?)
}

/// For anybody to use.
pub fn make_device(path: &Path, kind: FileType, major: u32, minor: u32) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    mknodat(CWD, path, kind, Mode::empty(), makedev(major, minor))
        .with_context(|| format!("making {}", path.display()))?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o666))?)
}

/// No program that this process runs can have more.
pub fn bound_capabilities(kept: CapabilitySet) -> Result<()> {
    for (_, capability) in CapabilitySet::all().difference(kept).iter_names() {
        match thread::remove_capability_from_bounding_set(capability) {
            // This kernel has no such capability.
            Ok(()) | Err(rustix::io::Errno::INVAL) => {}
            Err(error) => return Err(error).context("dropping capabilities"),
        }
    }
    Ok(())
}

pub fn keep_capabilities(kept: CapabilitySet) -> Result<()> {
    bound_capabilities(kept)?;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).context("dropping capabilities")
}
