//! What the control plane asks of the API server. None of it is watched or remembered here.

mod secrets;
mod storage;
mod tokens;

use std::time::Duration;

use anyhow::{Context, Result};
use kube::{Client, Config};
use tonic::Status;

const TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct Lookups(Client);

impl Lookups {
    /// To the API server of `$KUBECONFIG`, or else to that of this Pod. It need not be up.
    pub async fn connect() -> Result<Self> {
        let mut config =
            Config::infer().await.context("cannot find Kubernetes; set $KUBECONFIG, or run in a Pod")?;
        (config.connect_timeout, config.read_timeout) = (Some(TIMEOUT), Some(TIMEOUT));
        // Every caller is told UNAVAILABLE, and has a patience of its own.
        config.default_retry = false;
        Ok(Self(config.try_into().context("cannot use the kubeconfig")?))
    }
}

/// The API server's own words are for the operator, and not for whoever asked.
fn unanswered(task: &str, error: &kube::Error) -> Status {
    tracing::warn!("cannot {task}: {error}");
    Status::unavailable(format!("the server cannot {task} in Kubernetes; see its log"))
}
