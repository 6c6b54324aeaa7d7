//! A sandbox's own mount namespace: its disk, overlays and network namespaces.
//!
//! The host sees one mount for each sandbox, which pins that namespace. Such pins are not copied into
//! new namespaces, so making a sandbox costs the same however many there are.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use hibernal_kernel::namespace::on_scratch_thread;
use rustix::fs::{CWD, StatVfsMountFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};

use crate::disk::open_directory;
use crate::network::Side;
use crate::{Disk, Network, Spec, Tree, VolumeSource, headroom};

const PIN: &str = "mounts.ns";
pub(crate) const OUTER_NETWORK: &str = "outer.ns";
pub(crate) const INNER_NETWORK: &str = "inner.ns";

pub(crate) struct Mounts {
    pub(crate) namespace: File,
    pub(crate) disk: Arc<Disk>,
    /// The merged root of each container.
    pub(crate) roots: HashMap<String, OwnedFd>,
}

pub(crate) fn root_path(dir: &Path, container: &str) -> PathBuf {
    dir.join(Tree::Rootfs(container).name())
}

pub(crate) fn volume_path(dir: &Path, name: &str, source: &VolumeSource) -> PathBuf {
    match source {
        VolumeSource::Durable => dir.join("disk").join(Tree::Volume(name).name()),
        _ => dir.join(Tree::Volume(name).name()),
    }
}

impl Mounts {
    /// Blocks. Also returns the inner and outer network namespaces, not yet wired.
    pub(crate) fn create(dir: &Path, spec: &Spec, disk: Arc<Disk>) -> Result<(Self, Side, Side)> {
        let runtime = tokio::runtime::Handle::current();
        let made = on_scratch_thread(|thread| -> Result<_> {
            let _runtime = runtime.enter();
            let namespace = thread.new_mounts()?;
            mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            let network = |name| -> Result<Side> {
                let side = Side::create(thread).context("making a network namespace")?;
                pin(&side.namespace, &dir.join(name))?;
                Ok(side)
            };
            let (inner, outer) = (network(INNER_NETWORK)?, network(OUTER_NETWORK)?);

            fs::create_dir(dir.join("disk"))?;
            disk.mount_at(&dir.join("disk")).context("mounting the sandbox's disk")?;
            let top = open_directory(CWD, dir.join("disk"))?;
            headroom::release(top.as_fd());
            let mut roots = HashMap::new();
            for container in &spec.containers {
                let root = mount_root(dir, &container.name, &container.layers)
                    .with_context(|| format!("mounting the root of container {:?}", container.name))?;
                roots.insert(container.name.clone(), root);
            }
            for (name, source) in &spec.volumes {
                mount_volume(&volume_path(dir, name, source), source)
                    .with_context(|| format!("mounting volume {name:?}"))?;
            }
            headroom::take(top.as_fd()).context("setting headroom aside on the sandbox's disk")?;
            Ok((Self { namespace, disk, roots }, inner, outer))
        })?;
        pin(&made.0.namespace, &dir.join(PIN))?;
        Ok(made)
    }

    /// Blocks.
    pub(crate) fn reopen(dir: &Path, device: PathBuf) -> Result<(Self, Network)> {
        let namespace = File::open(dir.join(PIN))?;
        let outer = on_scratch_thread(|thread| {
            thread.enter_mounts(namespace.as_fd())?;
            File::open(dir.join(OUTER_NETWORK))
        })
        .context("entering the sandbox's mounts")?;
        let disk = Arc::new(Disk::open(device)?);
        Ok((Self { namespace, disk, roots: HashMap::new() }, Network::new(outer)))
    }
}

/// Lets go of the namespace; the kernel unmounts all in it once no descriptor or process holds it.
pub(crate) fn unpin(dir: &Path) {
    // It fails only if the sandbox never got as far as a pin.
    let _ = mount::unmount(dir.join(PIN), UnmountFlags::DETACH);
}

fn pin(namespace: &File, at: &Path) -> Result<()> {
    File::create(at)?;
    mount::mount_bind(by_descriptor(namespace), at).with_context(|| format!("pinning {}", at.display()))
}

fn mount_root(dir: &Path, container: &str, layers: &[PathBuf]) -> io::Result<OwnedFd> {
    let upper = dir.join("disk").join(Tree::Rootfs(container).name());
    let work = dir.join("disk").join(format!("work.{container}"));
    // The merged root shows the upper directory's owner and mode.
    if let (Ok(()), Some(top)) = (fs::create_dir(&upper), layers.first()) {
        let top = fs::metadata(top)?;
        std::os::unix::fs::chown(&upper, Some(top.uid()), Some(top.gid()))?;
        fs::set_permissions(&upper, top.permissions())?;
    }
    fs::create_dir_all(&work)?;
    let root = root_path(dir, container);
    fs::create_dir(&root)?;
    mount_overlay(&root, layers, &[("upperdir", upper), ("workdir", work)])?;
    open_directory(CWD, root)
}

fn mount_volume(path: &Path, source: &VolumeSource) -> io::Result<()> {
    let fresh = !path.exists();
    if fresh {
        fs::create_dir(path)?;
    }
    match source {
        VolumeSource::Durable if !fresh => Ok(()),
        VolumeSource::Durable => fs::set_permissions(path, Permissions::from_mode(0o777)),
        VolumeSource::Published => fs::set_permissions(path, Permissions::from_mode(0o755)),
        // Only this namespace has the mount, so the removal of the sandbox's directory never meets it.
        VolumeSource::External(mounted) => {
            mount::mount_bind(mounted, path)?;
            let is_read_only = rustix::fs::statvfs(path)?.f_flag.contains(StatVfsMountFlags::RDONLY);
            let kept = if is_read_only { MountFlags::RDONLY } else { MountFlags::empty() };
            Ok(mount::mount_remount(
                path,
                MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV | kept,
                "",
            )?)
        }
        // An overlay with no upper directory needs two lower ones; the empty mount point is the last.
        VolumeSource::Layers(layers) => mount_overlay(path, &[layers, &[path.to_owned()][..]].concat(), &[]),
    }
}

fn mount_overlay(at: &Path, layers: &[PathBuf], writable: &[(&str, PathBuf)]) -> io::Result<()> {
    // Named by descriptor, any path is safe in the options and 128 layers fit their one page.
    let mut open = Vec::new();
    let mut name = |path: &PathBuf| -> io::Result<String> {
        let directory = open_directory(CWD, path)?;
        let name = by_descriptor(&directory);
        open.push(directory);
        Ok(name)
    };
    let lower = layers.iter().map(&mut name).collect::<io::Result<Vec<_>>>()?.join(":");
    // With these three pinned, an upper directory means the same on every host.
    let mut options = format!("redirect_dir=on,metacopy=off,index=off,lowerdir={lower}");
    for (option, path) in writable {
        options += &format!(",{option}={}", name(path)?);
    }
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
    Ok(mount::mount("overlay", at, "overlay", flags, CString::new(options)?.as_c_str())?)
}

pub(crate) fn by_descriptor(file: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
