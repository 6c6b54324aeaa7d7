//! Bringing the shelves to their plan, in the gaps between wakes.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use hibernal_sandbox::{Sandbox, blocking};
use hibernal_snapshot::Stamps;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::plan::{Wish, share};
use super::{Label, Pool, Stock, destroy};
use crate::identity::{self, Identity};
use crate::launch::Launch;
use crate::trust;

/// Lets the request that caused a take be answered first.
const COURTESY: Duration = Duration::from_millis(100);
/// What gVisor and the workload still have to tidy after a restore would otherwise run at the thaw.
const SETTLING: Duration = Duration::from_millis(150);
/// Demand fades and setbacks end with no event to say so.
const REVIEW_PERIOD: Duration = Duration::from_secs(10);
const LONGEST_SETBACK: Duration = Duration::from_hours(1);

#[derive(Default)]
struct Work {
    surplus: Vec<Stock>,
    /// Emptiest first.
    short: Vec<(usize, Label, Arc<Launch>)>,
}

impl Pool {
    pub(super) async fn keep_filled(self: Arc<Self>) {
        while !self.closing.is_cancelled() {
            let Work { surplus, short } = self.review();
            destroy(surplus).await;
            let is_full = short.is_empty();
            let making: Vec<_> = (short.into_iter().take(self.machine.idle_turns()))
                .map(|(_, label, launch)| self.add_one(label, launch))
                .collect();
            if join_all(making).await.is_empty() {
                let rest = async {
                    if is_full {
                        let _ = timeout(REVIEW_PERIOD, self.changed.notified()).await;
                    }
                    sleep(COURTESY).await;
                };
                self.closing.run_until_cancelled(rest).await;
            }
        }
    }

    fn review(&self) -> Work {
        let now = Instant::now();
        let mut shelves = self.shelves.lock();
        let mut shelves: Vec<_> = shelves.iter_mut().collect();
        shelves.sort_by_key(|(_, shelf)| Reverse(shelf.demand.last_use));
        let wishes: Vec<_> = (shelves.iter())
            .map(|(label, shelf)| Wish {
                count: shelf.demand.wanted(now),
                bytes_each: label.cost(&shelf.launch),
            })
            .collect();
        let mut work = Work::default();
        for ((label, shelf), granted) in shelves.into_iter().zip(share(self.budget(), &wishes)) {
            let held = shelf.sandboxes.len();
            if held > granted {
                work.surplus.extend(shelf.sandboxes.drain(granted..));
            } else if held < granted && shelf.setback.is_none_or(|(_, until)| until <= now) {
                work.short.push((held, label.clone(), shelf.launch.clone()));
            }
        }
        work.short.sort_by_key(|(held, ..)| *held);
        work
    }

    async fn add_one(&self, label: Label, launch: Arc<Launch>) {
        let made = match label {
            Label::Spares(_) => self.make_spare(&launch, true, &self.closing).await,
            Label::Prepared(..) => self.make_prepared(&launch).await,
        };
        match made {
            Ok(stock) => self.shelve(&label, stock).await,
            Err(_) if self.closing.is_cancelled() => {}
            Err(error) => {
                if let Some(shelf) = self.shelves.lock().get_mut(&label) {
                    let failures = shelf.setback.map_or(0, |(failures, _)| failures + 1);
                    let pause = LONGEST_SETBACK.min(Duration::from_secs(2u64.saturating_pow(failures)));
                    shelf.setback = Some((failures, Instant::now() + pause));
                    tracing::warn!(
                        "cannot make a sandbox ahead for template {}: {error:#}",
                        launch.template.uid
                    );
                }
            }
        }
    }

    async fn make_prepared(&self, launch: &Launch) -> Result<Stock> {
        let (machine, bytes) = (self.machine.clone(), launch.spec.limits.disk_bytes);
        let disk = blocking(move || machine.host.empty_disk(bytes)).await?;
        let sandbox = self.machine.host.prepare(launch.spec.clone(), disk, true).await?;
        let frozen = sandbox.freeze().await;
        keep_if(sandbox, None, frozen).await
    }

    pub(super) async fn make_spare(
        &self,
        launch: &Arc<Launch>,
        background: bool,
        cancel: &CancellationToken,
    ) -> Result<Stock> {
        let (memory, files) = tokio::try_join!(launch.memory(&self.machine), launch.files())?;
        let (sandbox, stamps) = launch.prepare(&files, &self.machine, background).await?;
        let restore = async {
            Identity::golden(&launch.template).publish(&launch.template.definition, &sandbox)?;
            identity::introduce(&Default::default(), &sandbox)?;
            self.machine.trust.publish(&trust::bundle_files(&launch.template.definition), &sandbox)?;
            sandbox.greet(&Default::default());
            // All of memory now, or it would load after the thaw, while a request waits.
            launch.start(&sandbox, memory, false, None).await.map_err(|crash| anyhow!(crash.message))?;
            launch.until_ready(&sandbox).await.map_err(|crash| anyhow!(crash.message))?;
            sandbox.greeted().await?;
            sleep(SETTLING).await;
            sandbox.freeze().await?;
            anyhow::Ok(sandbox.discard_output()?)
        };
        let restored = cancel.run_until_cancelled(restore).await.context("it was called off").flatten();
        keep_if(sandbox, stamps, restored).await
    }
}

async fn keep_if(sandbox: Sandbox, stamps: Option<Stamps>, ready: Result<()>) -> Result<Stock> {
    if ready.is_err() {
        sandbox.destroy().await;
    }
    ready.map(|()| (Arc::new(sandbox), stamps))
}
