//! One replica of the operator.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::{Client, Config};

use crate::credentials::{self, Files};
use crate::machinery::leader::Election;
use crate::machinery::objects::{LEASE, SECRET};
use crate::pods::PodModel;
use crate::pools::Pools;
use crate::snapshots::Agent;

const RESIGNING: Duration = Duration::from_secs(3);

/// The controllers of one model. Replicas that run different ones need different namespaces.
#[derive(Clone, Copy)]
pub enum Controllers<'a> {
    Pools(&'a Pools),
    Pods(&'a PodModel),
    Snapshots(&'a Agent),
}

#[derive(Clone)]
pub struct Operator {
    pub(crate) client: Client,
    /// Its own, which is the control plane's.
    pub(crate) namespace: String,
}

impl Operator {
    /// To the API server of `$KUBECONFIG`, or else to that of this Pod.
    pub async fn connect(namespace: String) -> Result<Self> {
        let config =
            Config::infer().await.context("cannot find Kubernetes; set $KUBECONFIG, or run in a Pod")?;
        Ok(Self { client: config.try_into().context("cannot use the kubeconfig")?, namespace })
    }

    /// The files in this Secret, which is made if it is absent.
    pub async fn credentials(&self, secret: &str, make: &dyn Fn() -> Result<Files>) -> Result<Files> {
        credentials::read_or_make(&SECRET.within(&self.client, &self.namespace), secret, make).await
    }

    /// Runs the controllers whenever this replica leads, until `stop`.
    pub async fn run(
        &self,
        name: String,
        term: Duration,
        controllers: Controllers<'_>,
        stop: impl Future<Output = ()>,
    ) {
        let mut election = Election::new(LEASE.within(&self.client, &self.namespace), name, term);
        tokio::select! {
            never = take_turns(&mut election, controllers) => match never {},
            () = stop => {}
        }
        if let Ok(Err(error)) = tokio::time::timeout(RESIGNING, election.resign()).await {
            tracing::warn!("{error:#}");
        }
    }
}

impl Controllers<'_> {
    async fn control(self) -> Infallible {
        match self {
            Self::Pools(pools) => pools.control().await,
            Self::Pods(pods) => pods.control().await,
            Self::Snapshots(agent) => agent.lead().await,
        }
    }
}

async fn take_turns(election: &mut Election, controllers: Controllers<'_>) -> Infallible {
    loop {
        let until = election.win().await;
        tracing::info!("this replica leads");
        tokio::select! {
            biased;
            () = election.hold(until) => tracing::warn!("this replica no longer leads"),
            never = controllers.control() => match never {},
        }
    }
}
