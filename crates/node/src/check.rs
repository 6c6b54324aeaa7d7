//! Reading back what is stored, for `hibernal check`.

use anyhow::{Context, Result};
use hibernal_api::node::{Stored, Verdicts};
use hibernal_sandbox::{Runtimes, blocking};
use tonic::{Code, Status};

use crate::errors::failed;
use crate::machine::Machine;
use crate::shared::read_back;

impl Machine {
    pub async fn check(&self, stored: Stored) -> Result<Verdicts, Status> {
        let (outcome, name) = match stored {
            Stored::Snapshot(snapshot, wanted) => {
                return self.vault.originals.check(&snapshot, &wanted).await.map_err(failed);
            }
            Stored::Image(reference) => {
                let checked = self.all_images().await.map_err(failed)?.check(&reference).await;
                (checked.with_context(|| format!("image {reference}")), reference)
            }
            Stored::Runtime(name) => (self.check_runtime(&name).await, name),
        };
        match outcome.map_err(failed) {
            Err(doubt) if doubt.code() == Code::Unavailable => Err(doubt),
            known => Ok([(name, known.err().map(|it| it.message().into()).unwrap_or_default())].into()),
        }
    }

    /// One that was retired is not needed.
    async fn check_runtime(&self, name: &str) -> Result<()> {
        if let Some(depot) = self.depot().await? {
            return read_back(&depot, name).await;
        }
        match self.runtimes.path(name) {
            Some(path) => {
                let name = name.to_owned();
                blocking(move || Runtimes::contents(&name, &path)).await.map(drop)
            }
            None => self.require_retired(name),
        }
    }
}
