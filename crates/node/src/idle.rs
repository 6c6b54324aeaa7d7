//! Telling whether an instance is idle, and freezing it.

use std::time::{Duration, Instant};

use hibernal_api::node::Activity;
use tonic::Status;

use crate::errors::failed;
use crate::instance::Running;

/// Event loops and gVisor itself tick over at less than a core divided by this.
const IDLE_SHARE: u32 = 20;
/// CPU time above that share that is put down to a timer or a garbage collection.
const SLACK: Duration = Duration::from_millis(50);

pub struct Meter {
    sampled: Instant,
    cpu: Option<Duration>,
    excess: Duration,
    active: Instant,
    saved: Instant,
    pub frozen_since: Option<Instant>,
}

impl Meter {
    pub fn new(now: Instant) -> Self {
        Self { sampled: now, cpu: None, excess: Duration::ZERO, active: now, saved: now, frozen_since: None }
    }

    /// The CPU that a capture used was not the workload's.
    pub fn note_capture(&mut self, began: Instant) {
        (self.saved, self.cpu) = (began, None);
    }

    fn sample(&mut self, now: Instant, cpu: Duration, is_wanted: bool) -> Activity {
        let used = self.cpu.replace(cpu).map_or(Duration::ZERO, |before| cpu.saturating_sub(before));
        self.excess = (self.excess + used).saturating_sub((now - self.sampled) / IDLE_SHARE);
        self.sampled = now;
        if is_wanted || self.excess > SLACK {
            (self.active, self.excess) = (now, self.excess.min(SLACK));
        }
        Activity {
            idle_for: now - self.active,
            is_frozen: self.frozen_since.is_some(),
            unsaved_for: (self.active >= self.saved).then(|| now - self.saved),
        }
    }
}

impl Running {
    pub fn activity(&self) -> Activity {
        let mut meter = self.meter.lock();
        let is_wanted = self.entrance.was_used() || !self.notebook.holds().is_empty();
        let is_held = self.notebook.read(|note| note.is_held);
        let cpu = match meter.cpu {
            Some(cpu) if is_held || meter.frozen_since.is_some() => cpu,
            _ => self.sandbox.cpu_time(),
        };
        meter.sample(Instant::now(), cpu, is_wanted)
    }

    pub async fn freeze(&self, patience: Duration) -> Result<(), Status> {
        if self.meter.lock().frozen_since.is_some() {
            return Ok(());
        }
        self.entrance.close();
        let frozen = match tokio::time::timeout(patience, self.entrance.drained()).await {
            Ok(()) => self.sandbox.freeze().await.map_err(failed),
            Err(_) => Err(Status::failed_precondition("it has open requests; try again, or suspend it")),
        };
        frozen.inspect_err(|_| self.entrance.open())?;
        self.meter.lock().frozen_since = Some(Instant::now());
        self.recorder.tell("frozen");
        Ok(())
    }

    /// For somebody who wants it awake, which is activity.
    pub fn thaw(&self) -> Result<(), Status> {
        self.unfreeze().map_err(failed)?;
        self.meter.lock().active = Instant::now();
        self.entrance.open();
        Ok(())
    }

    pub fn unfreeze(&self) -> anyhow::Result<()> {
        let mut meter = self.meter.lock();
        if meter.frozen_since.is_some() {
            self.sandbox.thaw()?;
            meter.frozen_since = None;
            self.recorder.tell("thawed");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long it has been idle after a minute of samples, each with the CPU time that `millis` gives.
    fn idle_after(millis: impl Fn(u32) -> u64) -> Duration {
        let (start, mut cpu) = (Instant::now(), Duration::ZERO);
        let mut meter = Meter::new(start);
        let samples = (1..=240).map(|tick| {
            cpu += Duration::from_millis(millis(tick));
            meter.sample(start + Duration::from_millis(250) * tick, cpu, false).idle_for
        });
        samples.fold(Duration::ZERO, |_, idle| idle)
    }

    #[test]
    fn steady_work_is_activity_and_ticking_over_is_not() {
        assert_eq!(idle_after(|tick| if tick % 40 == 0 { 45 } else { 5 }), Duration::from_secs(60));
        assert_eq!(idle_after(|_| 25), Duration::ZERO);
        assert_eq!(idle_after(|tick| if tick <= 200 { 250 } else { 0 }), Duration::from_secs(10));
    }
}
