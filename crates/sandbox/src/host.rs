//! The place where one installation's sandboxes live.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{Resource, Rlimit};

use crate::cgroup::Cgroup;
use crate::disk::Formatter;
use crate::place::Place;
use crate::{Disk, Sandbox, Spec, blocking};

pub struct Host {
    /// A tmpfs, so that like the sandboxes it outlives the server and not the machine.
    dir: PathBuf,
    cgroup: Cgroup,
    formatter: Formatter,
}

impl Host {
    /// `data_dir` must be canonical, and held by this process alone.
    pub fn open(data_dir: &Path) -> Result<Self> {
        let name =
            format!("hibernal-{:.12}", blake3::hash(data_dir.as_os_str().as_bytes()).to_hex().as_str());
        let cgroup = Cgroup::top(&name)?;
        cgroup.create()?;

        let dir = data_dir.join("sandboxes");
        fs::create_dir_all(&dir)?;
        if fs::metadata(&dir)?.dev() == fs::metadata(data_dir)?.dev() {
            mount::mount("hibernal", &dir, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=0700")
                .with_context(|| format!("mounting a tmpfs on {}", dir.display()))?;
        }
        // A mount namespace cannot be pinned on a shared mount.
        mount::mount_change(&dir, MountPropagationFlags::PRIVATE)?;

        // Each sandbox takes about ten descriptors.
        let most = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
        Ok(Self { dir, cgroup, formatter: Formatter::new(data_dir.to_owned()) })
    }

    /// Blocks.
    pub fn empty_disk(&self, bytes: u64) -> Result<Arc<Disk>> {
        self.formatter.empty_disk(bytes).map(Arc::new)
    }

    /// Does all that can be done before the sandbox's actor is known. A `background` sandbox yields the
    /// CPU to the others until it is [claimed](Sandbox::claim).
    pub async fn prepare(&self, spec: Spec, disk: Arc<Disk>, background: bool) -> Result<Sandbox> {
        let place = self.place(&uuid::Uuid::new_v4().simple().to_string()[..16]);
        let prepared = Sandbox::prepare(place.clone(), spec, disk, background).await;
        if prepared.is_err() {
            place.clear().await;
        }
        prepared
    }

    /// The live sandboxes that an earlier server [noted](Sandbox::note), with their notes. It destroys
    /// the rest. Those that have died are returned too, so that their end is told.
    pub async fn adopt(&self) -> Result<Vec<(Sandbox, Vec<u8>)>> {
        let mut ids: BTreeSet<String> = self.cgroup.children()?.into_iter().collect();
        for entry in fs::read_dir(&self.dir)? {
            ids.insert(entry?.file_name().to_string_lossy().into_owned());
        }
        let mut adopted = Vec::new();
        for id in ids {
            let place = self.place(&id);
            let reopening = place.clone();
            match blocking(move || Sandbox::reopen(reopening)).await {
                Ok(Some(found)) => adopted.push(found),
                Ok(None) => place.clear().await,
                Err(error) => {
                    tracing::warn!("cannot adopt sandbox {id}: {error:#}");
                    place.clear().await;
                }
            }
        }
        Ok(adopted)
    }

    /// By all its sandboxes, without the cache of their files.
    pub fn memory_used(&self) -> u64 {
        self.cgroup.memory_used().0
    }

    /// Removes the tmpfs and the cgroup, unless a sandbox is left in them.
    pub fn close(&self) {
        if fs::read_dir(&self.dir).is_ok_and(|mut left| left.next().is_none()) {
            let unmounted = mount::unmount(&self.dir, UnmountFlags::DETACH).map_err(std::io::Error::from);
            if let Err(error) = unmounted.and(self.cgroup.remove()) {
                tracing::warn!("cannot clean up {}: {error}", self.dir.display());
            }
        }
    }

    fn place(&self, id: &str) -> Place {
        Place { dir: self.dir.join(id), cgroup: self.cgroup.child(id) }
    }
}
