//! What the control plane asks of the API server.

mod secrets;
mod storage;
mod tokens;

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Context, Result};
use hibernal_csi::DriverSpec;
use kube::{Client, Config};
use tokio::sync::watch;
use tonic::Status;

const TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct Lookups {
    client: Client,
    /// Remembered, since wakes need them.
    drivers: watch::Sender<Option<Vec<DriverSpec>>>,
}

impl Lookups {
    /// To the API server of `$KUBECONFIG`, or else to that of this Pod. It need not be up.
    pub async fn connect() -> Result<Self> {
        let mut config =
            Config::infer().await.context("cannot find Kubernetes; set $KUBECONFIG, or run in a Pod")?;
        (config.connect_timeout, config.read_timeout) = (Some(TIMEOUT), Some(TIMEOUT));
        // Every caller is told UNAVAILABLE, and has a patience of its own.
        config.default_retry = false;
        Ok(Self {
            client: config.try_into().context("cannot use the kubeconfig")?,
            drivers: watch::Sender::new(None),
        })
    }
}

/// The API server's own words are for the operator, and not for whoever asked.
pub fn unanswered(task: &str, error: &dyn Display) -> Status {
    tracing::warn!("cannot {task}: {error:#}");
    Status::unavailable(format!("the server cannot {task} in Kubernetes; see its log"))
}
