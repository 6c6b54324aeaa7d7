//! The runtime interface: what runs the containers inside the mounts, network and cgroup of a sandbox.

use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;

use crate::guest::Guest;
use crate::gvisor::Gvisor;
use crate::microvm::MicroVm;
use crate::mounts::Mounts;
use crate::place::Place;
use crate::{End, Sandbox, Spec};

/// It keeps no state but in the sandbox's directory, so that another server can take over at any point.
#[async_trait]
pub(crate) trait Driver: Sync {
    /// Joins the guests' FIFOs to a process whose end is the sandbox's, and writes its id to [`PID`].
    async fn create(&self, place: &Place, spec: &Spec, mounts: &Mounts, guests: &[Guest]) -> Result<()>;

    /// Starts the guests, which then wait for their workloads.
    async fn start(&self, sandbox: &Sandbox) -> Result<()>;

    /// Returns once the guests have answered.
    async fn restore(&self, sandbox: &Sandbox, image: &Path, lazily: bool) -> Result<()>;

    /// Afterwards the trees on the disk are whole, and do not change. It may be repeated.
    async fn pause(&self, sandbox: &Sandbox) -> Result<()>;

    /// Saves a paused sandbox in the directory `image`. It stays paused.
    async fn checkpoint(&self, sandbox: &Sandbox, image: &Path) -> Result<()>;

    /// Undoes `pause`, however far that got.
    async fn resume(&self, sandbox: &Sandbox) -> Result<()>;

    /// Unlike a pause, it asks nothing of the guests and takes no time.
    fn set_frozen(&self, sandbox: &Sandbox, is_frozen: bool) -> Result<()>;

    /// Why the sandbox has died, if the runtime knows.
    fn cause_of_death(&self, _: &Sandbox) -> Option<End> {
        None
    }
}

/// In the sandbox's directory.
pub(crate) const PID: &str = "pid";

pub(crate) fn of(spec: &Spec) -> &'static dyn Driver {
    if spec.runtime.monitor.is_some() { &MicroVm } else { &Gvisor }
}
