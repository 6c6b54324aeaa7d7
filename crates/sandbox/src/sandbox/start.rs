//! Booting or restoring the workloads of a prepared sandbox.

use std::path::Path;

use anyhow::Result;
use futures::FutureExt;
use futures::future::join_all;
use hibernal_guest::{Request, Status, Workload};

use super::{GUEST_TIMEOUT, Sandbox};

impl Sandbox {
    /// Boots each container's workload. [`Sandbox::ended`] tells of one that could not start.
    pub async fn start(&self, workloads: Vec<Workload>) -> Result<()> {
        self.driver().start(self).await?;
        let started = async {
            for (guest, workload) in self.guests.iter().zip(workloads) {
                guest.send(&Request::Start(workload));
                guest.until(|report| report.status != Status::Idle).await;
            }
            anyhow::Ok(())
        };
        self.while_alive(started, GUEST_TIMEOUT).await
    }

    /// Returns as soon as the workload goes on, which if `lazily` is while its pages still load.
    pub async fn restore(&self, image: &Path, lazily: bool) -> Result<()> {
        self.guests.iter().for_each(|guest| guest.send(&Request::Report));
        self.driver().restore(self, image, lazily).await
    }

    /// Waits until every guest has spoken.
    pub(crate) async fn answered(&self) {
        join_all(self.guests.iter().map(|guest| guest.until(|_| true))).await;
    }

    pub(crate) async fn answered_in_time(&self) -> Result<()> {
        self.while_alive(self.answered().map(Ok), GUEST_TIMEOUT).await
    }
}
