//! One replica at a time runs the controllers: the one that holds a Lease.
//!
//! No clocks are compared. A candidate takes a Lease that it has itself seen unchanged for a whole term,
//! and a leader stops two thirds of a term after it asked for the last renewal that it got.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};

use super::objects::Objects;

const NAME: &str = "hibernal-operator";
const TRIES_PER_TERM: u32 = 8;

pub struct Election {
    leases: Objects,
    candidate: String,
    term: Duration,
    /// The Lease's version, and since when it has been that.
    seen: Option<(Option<String>, Instant)>,
}

impl Election {
    pub fn new(leases: Objects, candidate: String, term: Duration) -> Self {
        Self { leases, candidate, term, seen: None }
    }

    /// Waits to be elected, and gives the time until which that holds.
    pub async fn win(&mut self) -> Instant {
        loop {
            if let Some(until) = self.stand().await {
                return until;
            }
            sleep(self.term / TRIES_PER_TERM).await;
        }
    }

    /// Returns when it can no longer be sure that it leads.
    pub async fn hold(&mut self, mut until: Instant) {
        let pause = self.term / TRIES_PER_TERM;
        while let Ok(renewed) = timeout_at(until, async {
            sleep(pause).await;
            self.win().await
        })
        .await
        {
            until = renewed;
        }
    }

    /// Saves the next leader the wait. The controllers must have stopped.
    pub async fn resign(&self) -> Result<()> {
        if let Some(lease) = self.leases.get(NAME).await?
            && lease.data["spec"]["holderIdentity"] == self.candidate
        {
            self.leases.change(&lease, json!({"spec": {"holderIdentity": null}})).await?;
        }
        Ok(())
    }

    async fn stand(&mut self) -> Option<Instant> {
        let until = Instant::now() + self.term * 2 / 3;
        let taken = self.take().await.inspect_err(|error| tracing::warn!("{error:#}"));
        (taken.unwrap_or_default() && Instant::now() < until).then_some(until)
    }

    async fn take(&mut self) -> Result<bool> {
        let now = json!(MicroTime(Timestamp::now()));
        let mut spec = json!({
            "holderIdentity": self.candidate,
            "leaseDurationSeconds": self.term.as_secs_f64().ceil() as u64,
            "renewTime": now,
        });
        let Some(lease) = self.leases.get(NAME).await? else {
            spec["acquireTime"] = now;
            return Ok(self.leases.create(NAME, json!({"spec": spec})).await?.is_some());
        };
        let (held, version) = (&lease.data["spec"], &lease.metadata.resource_version);
        let unchanged = self.seen.take().filter(|(seen, _)| seen == version);
        let (_, since) = self.seen.insert(unchanged.unwrap_or_else(|| (version.clone(), Instant::now())));
        let holder = held["holderIdentity"].as_str().unwrap_or_default();
        if holder != self.candidate {
            let its_term = held["leaseDurationSeconds"].as_u64().map_or(self.term, Duration::from_secs);
            if !holder.is_empty() && since.elapsed() < its_term {
                return Ok(false);
            }
            spec["acquireTime"] = now;
            spec["leaseTransitions"] = (held["leaseTransitions"].as_u64().unwrap_or_default() + 1).into();
        }
        Ok(self.leases.change(&lease, json!({"spec": spec})).await?.is_some())
    }
}
