//! Pausing a sandbox, and saving its memory meanwhile.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::FutureExt;
use futures::future::try_join_all;

use super::{Sandbox, boot_millicores};
use crate::blocking;
use crate::guest::Guest;

const PING_TIMEOUT: Duration = Duration::from_secs(20);

impl Sandbox {
    /// Holds up calls until [`Sandbox::unhush`], so that no frame is cut by a pause. It fails if a guest
    /// has been killed or stopped, since such memory would restore to nothing of use.
    pub async fn hush(&self) -> Result<()> {
        let answered = try_join_all(self.guests.iter().map(Guest::hush)).map(|answers| answers.map(drop));
        self.while_alive(answered, PING_TIMEOUT).await.context("its PID 1 may have been killed or stopped")
    }

    pub fn unhush(&self) {
        self.guests.iter().for_each(Guest::unhush);
    }

    /// Fails, from then on, once a write has not reached the host's disk, as when that filled up.
    pub fn check_writes(&self) -> Result<()> {
        // The kernel tells of it only once.
        let marker = self.place.dir.join("lost-writes");
        let mut lost = self.lost_writes.lock();
        if let Err(error) = rustix::fs::syncfs(self.disk()?.root()?) {
            // For the next server too, if the host's disk has room.
            let _ = fs::write(&marker, lost.insert(error.to_string()));
        }
        let Some(cause) = lost.clone().or_else(|| fs::read_to_string(marker).ok()) else { return Ok(()) };
        bail!("the host's disk lost some of its files' contents ({cause}); make room, and revert it")
    }

    /// Stops the workload, so that its memory and files can be captured at one instant.
    pub async fn pause(&self) -> Result<()> {
        self.restored().await?;
        // A server that was killed during a suspend may have paused it already.
        self.driver().pause(self).await
    }

    /// Saves a paused sandbox's memory in the directory `image`. It stays paused.
    pub async fn checkpoint(&self, image: &Path) -> Result<()> {
        // The image's page cache is charged to the sandbox, and must not push it over its limit.
        self.place.cgroup.limit_memory(None)?;
        self.place.cgroup.limit_cpu(boot_millicores(&self.spec))?;
        self.driver().checkpoint(self, image).await
    }

    /// Undoes `pause` and `checkpoint`, however far they got.
    pub async fn unpause(&self) -> Result<()> {
        let (cgroup, memory) = (self.place.cgroup.clone(), self.spec.most_host_memory());
        let limited = blocking(move || cgroup.limit_memory(Some(memory))).await.and(self.limit_cpu());
        self.driver().resume(self).await.and(limited)
    }
}
