//! Keeping sandboxes inside a privileged container's own cgroup.
//!
//! Such a container sees the host's whole tree. Sandboxes at its top would escape the container's limits,
//! outlast it as empty cgroups, and be taken by another worker on that host for its own leftovers.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};

const ROOT: &str = "/sys/fs/cgroup";

/// The process must have only one thread yet.
pub fn confine() -> Result<()> {
    remount()
        .context("cannot use --in-container, which needs a privileged container with a cgroup of its own")
}

fn remount() -> Result<()> {
    let root = Path::new(ROOT);
    let is_unified = root.join("cgroup.controllers").exists();
    hibernal_kernel::namespace::take_own_cgroups_and_mounts()?;
    // Volumes that a driver mounts still arrive.
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;

    // Of version 1, the container was given only its own part.
    let tree = if is_unified { root.into() } else { root.join("unified") };
    fs::create_dir_all(&tree)?;
    let _ = unmount(&tree, UnmountFlags::DETACH);
    mount("cgroup2", &tree, "cgroup2", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None)?;
    // Only the host's own root lacks this file.
    ensure!(tree.join("cgroup.type").exists(), "this process is at the top of the host's cgroup v2 tree");
    // Controllers are passed down only from a cgroup that holds no process.
    fs::create_dir_all(tree.join("node"))?;
    for process in fs::read_to_string(tree.join("cgroup.procs"))?.lines() {
        fs::write(tree.join("node/cgroup.procs"), process)?;
    }
    Ok(())
}
