//! The life of one sandbox.

mod guests;
mod pause;
mod start;

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::FutureExt;
use futures::future::select_all;
use hibernal_guest::Status;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

pub use self::guests::Greeted;
use crate::bundle::ACTOR_FILES;
use crate::cgroup::Cgroup;
use crate::cgroup::CpuTime;
use crate::driver::{self, Driver, PID};
use crate::guest::Guest;
use crate::mounts::{self, Mounts};
use crate::place::{NOTE, Place};
use crate::{Disk, Network, Spec, Tree, VolumeSource, blocking, microvm, network};

const RECORD: &str = "sandbox.json";
pub(crate) const GUEST_TIMEOUT: Duration = Duration::from_secs(120);

/// Why a sandbox is of no more use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Exited {
        container: String,
        code: i32,
    },
    NotStarted {
        container: String,
        why: String,
    },
    /// A job has completed with no actor to complete.
    CompletedEarly,
    /// With the container whose own limit it was, if it was not the sandbox's.
    OutOfMemory {
        container: Option<String>,
    },
    /// A microVM has panicked or hung. [`Sandbox::console`] may tell more.
    MachineFailed {
        why: String,
    },
    Lost,
}

pub struct Usage {
    pub cpu: Duration,
    pub memory_bytes: u64,
    pub cache_bytes: u64,
    pub disk_bytes: u64,
}

/// What adoption needs.
#[derive(Serialize, Deserialize)]
struct Record {
    spec: Spec,
    device: PathBuf,
    kernel_pid: i32,
}

/// Dropping it leaves the sandbox as it is; [`Sandbox::destroy`] ends it.
pub struct Sandbox {
    pub(crate) place: Place,
    pub(crate) spec: Spec,
    network: Arc<Network>,
    pub(crate) guests: Vec<Guest>,
    /// A pidfd of gVisor's kernel or a microVM's steward, unless that died before adoption.
    kernel: Option<AsyncFd<OwnedFd>>,
    /// Taken by `destroy`, because closing these can block.
    mounts: Mutex<Option<Arc<Mounts>>>,
    /// Why its disk failed to sync, if it ever has.
    lost_writes: Mutex<Option<String>>,
    /// A `runsc restore` that is still tidying up after the workload has gone on.
    pub(crate) restoring: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl Sandbox {
    pub(crate) async fn prepare(place: Place, spec: Spec, disk: Arc<Disk>, background: bool) -> Result<Self> {
        let (place, spec, guests, (mounts, inner, outer)) = blocking(move || -> Result<_> {
            fs::create_dir(&place.dir)?;
            fs::create_dir(place.dir.join(ACTOR_FILES))?;
            create_cgroup(&place.cgroup, &spec, background)?;
            let mut guests = Vec::new();
            for index in 0..spec.containers.len() {
                fs::create_dir(place.bundle(index))?;
                guests.push(Guest::create(&place.bundle(index), spec.runtime.takes_calls)?);
            }
            let mounts = Mounts::create(&place.dir, &spec, disk)?;
            Ok((place, spec, guests, mounts))
        })
        .await?;

        let (network, created) = tokio::join!(
            network::wire(inner, outer, spec.runtime.monitor.is_some()),
            driver::of(&spec).create(&place, &spec, &mounts, &guests),
        );
        let network = created.and(network.context("wiring the sandbox's network"))?;
        place.cgroup.limit_memory(Some(spec.most_host_memory()))?;

        let kernel_pid = fs::read_to_string(place.dir.join(PID))?.trim().parse()?;
        let record = Record { spec, device: mounts.disk.device().to_owned(), kernel_pid };
        fs::write(place.dir.join(RECORD), serde_json::to_vec(&record)?)?;
        Self::assemble(place, record, mounts, network, guests)
    }

    /// Blocks. `None` if the sandbox has no note.
    pub(crate) fn reopen(place: Place) -> Result<Option<(Self, Vec<u8>)>> {
        let Ok(note) = fs::read(place.dir.join(NOTE)) else { return Ok(None) };
        let record: Record = serde_json::from_slice(&fs::read(place.dir.join(RECORD))?)?;
        let (mounts, network) = Mounts::reopen(&place.dir, record.device.clone())?;
        let takes_calls = record.spec.runtime.takes_calls;
        let guests =
            (0..record.spec.containers.len()).map(|index| Guest::adopt(&place.bundle(index), takes_calls));
        let guests = guests.collect::<io::Result<_>>()?;
        Ok(Some((Self::assemble(place, record, mounts, network, guests)?, note)))
    }

    fn assemble(
        place: Place,
        record: Record,
        mounts: Mounts,
        network: Network,
        guests: Vec<Guest>,
    ) -> Result<Self> {
        let pid = Pid::from_raw(record.kernel_pid).context("the runtime gave no process id")?;
        // Checked after opening, so that the pid cannot have passed to a stranger.
        let kernel = hibernal_kernel::process::watch(pid)?.filter(|_| place.cgroup.holds(record.kernel_pid));
        Ok(Self {
            place,
            spec: record.spec,
            network: Arc::new(network),
            guests,
            kernel,
            mounts: Mutex::new(Some(Arc::new(mounts))),
            lost_writes: Mutex::default(),
            restoring: Mutex::default(),
        })
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn network(&self) -> &Arc<Network> {
        &self.network
    }

    pub fn disk(&self) -> Result<Arc<Disk>> {
        Ok(self.mounts()?.disk.clone())
    }

    /// A tree as the workload will see it, for filling a prepared sandbox.
    pub fn merged(&self, tree: Tree<'_>) -> Result<OwnedFd> {
        let mounts = self.mounts()?;
        Ok(match tree {
            Tree::Rootfs(name) => mounts.roots.get(name).context("no such container")?.try_clone()?,
            Tree::Volume(_) => mounts.disk.tree(tree)?,
        })
    }

    /// Replaces a file in a [`VolumeSource::Published`] volume at a stroke. `path` must be a plain relative one.
    pub fn publish(&self, volume: &str, path: &str, contents: &str) -> io::Result<()> {
        let volume = mounts::volume_path(&self.place.dir, volume, &VolumeSource::Published);
        let file = volume.join(path);
        for parent in file.ancestors().skip(1).take_while(|parent| *parent != volume) {
            fs::create_dir_all(parent)?;
            fs::set_permissions(parent, Permissions::from_mode(0o755))?;
        }
        self.replace(&file, contents)
    }

    /// The same for a file that every container has, in `/.hibernal/actor`.
    pub fn publish_to_all(&self, name: &str, contents: &str) -> io::Result<()> {
        match self.spec.runtime.takes_calls {
            true => self.replace(&self.place.dir.join(ACTOR_FILES).join(name), contents),
            false => Ok(()),
        }
    }

    fn replace(&self, file: &Path, contents: &str) -> io::Result<()> {
        let mut staged = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o444))
            .tempfile_in(&self.place.dir)?;
        staged.write_all(contents.as_bytes())?;
        Ok(staged.persist(file).map(drop)?)
    }

    /// Marks the sandbox as worth adopting, with whatever its next owner must know.
    pub fn note(&self, note: &[u8]) -> io::Result<()> {
        let staged = self.place.dir.join("staged-note");
        fs::write(&staged, note)?;
        fs::rename(staged, self.place.dir.join(NOTE))
    }

    /// Takes the note back, so that the sandbox is never adopted.
    pub fn disown(&self) {
        self.place.disown();
    }

    /// What each container prints, in the order of the spec.
    pub fn outputs(&self) -> io::Result<Vec<pipe::Receiver>> {
        self.guests.iter().map(Guest::output).collect()
    }

    /// Drops what a frozen sandbox has printed so far.
    pub fn discard_output(&self) -> io::Result<()> {
        // One read empties a pipe. It fails if there was nothing in it.
        let mut buffer = vec![0; crate::OUTPUT_BUFFER];
        self.outputs()?.iter().for_each(|output| _ = rustix::io::read(output, &mut buffer[..]));
        Ok(())
    }

    /// Gives a background sandbox its fair share of the CPU, and thaws it.
    pub fn claim(&self) -> Result<()> {
        self.place.cgroup.set_background(false)?;
        self.place.cgroup.limit_cpu(boot_millicores(&self.spec))?;
        self.driver().set_frozen(self, false)
    }

    pub fn thaw(&self) -> Result<()> {
        self.limit_cpu()?;
        self.driver().set_frozen(self, false)
    }

    pub fn cpu_time(&self) -> CpuTime {
        self.place.cgroup.cpu_time()
    }

    /// Blocks.
    pub fn usage(&self) -> Result<Usage> {
        let (memory_bytes, cache_bytes) = self.place.cgroup.memory_used();
        Ok(Usage {
            cpu: self.cpu_time().used,
            memory_bytes,
            cache_bytes,
            disk_bytes: self.disk()?.used_bytes()?,
        })
    }

    /// Until this, a sandbox may use two cores, so that a small limit does not slow gVisor's own start.
    pub fn limit_cpu(&self) -> Result<()> {
        self.place.cgroup.limit_cpu(self.spec.limits.cpu_millicores)
    }

    /// Stops the workload where it is, until it is thawed or claimed.
    pub async fn freeze(&self) -> Result<()> {
        self.restored().await?;
        self.driver().set_frozen(self, true)?;
        // The least there is, for a thread that only computes.
        self.place.cgroup.limit_cpu(0)
    }

    /// Waits until a workload or the sandbox itself ends.
    pub async fn ended(&self) -> End {
        let workloads = self.guests.iter().zip(&self.spec.containers).map(|(guest, container)| {
            Box::pin(guest.until(|report| report.status.is_over()).map(|report| {
                match report.map(|it| it.status) {
                    Some(Status::Exited { code }) => End::Exited { container: container.name.clone(), code },
                    Some(Status::NotStarted { why }) => {
                        End::NotStarted { container: container.name.clone(), why }
                    }
                    _ => End::Lost,
                }
            }))
        });
        let end = tokio::select! {
            biased;
            (end, ..) = select_all(workloads) => end,
            () = self.kernel_died() => End::Lost,
        };
        match (self.cause_of_death(), end) {
            (Some(cause @ End::OutOfMemory { .. }), _) | (Some(cause), End::Lost) => cause,
            (_, end) => end,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.guests.iter().any(|guest| guest.read(|report| report.status.is_over())) || self.has_died()
    }

    /// If more is known than that it is lost.
    pub fn cause_of_death(&self) -> Option<End> {
        match self.place.cgroup.ran_out_of_memory() {
            true => Some(End::OutOfMemory { container: None }),
            false => self.driver().cause_of_death(self),
        }
    }

    /// The last that a microVM's kernel and monitor have printed, which is the guest's to choose.
    pub fn console(&self) -> String {
        microvm::console(&self.place.dir)
    }

    /// Returns once every process is gone. It never fails, and may be repeated.
    pub async fn destroy(&self) {
        self.hang_up();
        let restoring = self.restoring.lock().take();
        if let Some(restoring) = restoring {
            restoring.abort();
            let _ = restoring.await;
        }
        self.place.clone().clear().await;
        let mounts = self.mounts.lock().take();
        blocking(move || drop(mounts)).await;
    }

    fn driver(&self) -> &'static dyn Driver {
        driver::of(&self.spec)
    }

    pub(crate) fn mounts(&self) -> Result<Arc<Mounts>> {
        self.mounts.lock().clone().context("the sandbox is gone")
    }

    async fn restored(&self) -> Result<()> {
        let restoring = self.restoring.lock().take();
        match restoring {
            Some(restoring) => restoring.await?,
            None => Ok(()),
        }
    }

    pub(crate) fn signal_kernel(&self, signal: Signal) -> Result<()> {
        let kernel = self.kernel.as_ref().context("the sandbox died")?;
        rustix::process::pidfd_send_signal(kernel, signal).context("the sandbox died")
    }

    pub(crate) fn has_died(&self) -> bool {
        self.kernel_died().now_or_never().is_some()
    }

    async fn kernel_died(&self) {
        if let Some(kernel) = &self.kernel {
            let _ = kernel.readable().await;
        }
    }

    pub(crate) async fn while_alive<T>(
        &self,
        talk: impl Future<Output = Result<T>>,
        patience: Duration,
    ) -> Result<T> {
        tokio::select! {
            talked = tokio::time::timeout(patience, talk) => talked.map_err(|_| anyhow!("the guest did not answer"))?,
            () = self.kernel_died() => bail!("the sandbox died"),
        }
    }
}

fn boot_millicores(spec: &Spec) -> u64 {
    spec.limits.cpu_millicores.max(2000)
}

fn create_cgroup(cgroup: &Cgroup, spec: &Spec, background: bool) -> Result<()> {
    cgroup.create()?;
    cgroup.forbid_swap()?;
    // What `runsc create` finds here is the memory that the workload is told it has.
    cgroup.limit_memory(Some(spec.limits.memory_bytes.max(crate::MEMORY_OVERHEAD)))?;
    cgroup.limit_cpu(boot_millicores(spec))?;
    cgroup.set_background(background)?;
    // gVisor enforces the process limit for each user. This backs it up: every process inside takes a
    // host thread for each core, and a few more.
    let cores = boot_millicores(spec).div_ceil(1000);
    cgroup.limit_threads((spec.limits.processes * (cores + 3) + 512).min(1 << 22))
}
