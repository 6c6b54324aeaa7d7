//! Telling whether an instance is idle, and freezing it.

use std::time::{Duration, Instant};

use hibernal_sandbox::CpuTime;
use tonic::Status;

use crate::errors::failed;
use crate::instance::Running;

/// Event loops and gVisor itself tick over at less than a core divided by this.
const IDLE_SHARE: u32 = 20;
/// CPU time above that share that is put down to a timer or a garbage collection.
const SLACK: Duration = Duration::from_millis(50);

/// A workload that waits this much of the time for a core is busy, however little it gets.
const STARVED_SHARE: f64 = 0.9;
/// After a longer gap between samples, nothing is known of when it was last active.
const LONGEST_PERIOD: Duration = Duration::from_secs(3);

pub struct Activity {
    pub idle_for: Duration,
    pub is_frozen: bool,
    /// The time since it woke or was last captured, if it has been active in that time.
    pub unsaved_for: Option<Duration>,
}

pub struct Meter {
    sampled: Instant,
    cpu: Option<CpuTime>,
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

    pub fn note_activity(&mut self, now: Instant) {
        self.active = now;
    }

    fn sample(&mut self, now: Instant, cpu: CpuTime, is_wanted: bool) -> Activity {
        let (before, period) = (self.cpu.replace(cpu).unwrap_or(cpu), now - self.sampled);
        self.excess =
            (self.excess + cpu.used.saturating_sub(before.used)).saturating_sub(period / IDLE_SHARE);
        self.sampled = now;
        let is_starved = cpu.waited.saturating_sub(before.waited) > period.mul_f64(STARVED_SHARE);
        if is_wanted || is_starved || self.excess > SLACK || period > LONGEST_PERIOD {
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
        let is_used = self.entrance.was_used() | self.exit.was_used() | self.lasting_calls.was_used();
        let is_wanted = is_used || self.sandbox.is_busy() || !self.notebook.holds().is_empty();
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
        let drained = async {
            self.entrance.drained().await;
            self.lasting_calls.drained().await;
        };
        let frozen = match tokio::time::timeout(patience, drained).await {
            Ok(()) => self.sandbox.freeze().await.map_err(failed),
            Err(_) => Err(Status::failed_precondition("it has open requests; try again, or suspend it")),
        };
        frozen.inspect_err(|_| self.entrance.open())?;
        if patience.is_zero() && self.exit.was_used() {
            self.meter.lock().active = Instant::now();
            self.entrance.open();
            self.sandbox.thaw().map_err(failed)?;
            return Err(Status::failed_precondition("it has just called out"));
        }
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
            (meter.frozen_since, meter.cpu) = (None, None);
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
        let (start, mut cpu) = (Instant::now(), CpuTime::default());
        let mut meter = Meter::new(start);
        let samples = (1..=240).map(|tick| {
            cpu.used += Duration::from_millis(millis(tick));
            meter.sample(start + Duration::from_millis(250) * tick, cpu, false).idle_for
        });
        samples.fold(Duration::ZERO, |_, idle| idle)
    }

    #[test]
    fn a_starved_workload_and_an_unwatched_one_are_not_idle() {
        let (start, tick) = (Instant::now(), Duration::from_millis(250));
        let mut meter = Meter::new(start);
        let waited = |ticks| CpuTime { used: Duration::ZERO, waited: tick * ticks };
        assert_eq!(meter.sample(start + tick * 100, waited(0), false).idle_for, Duration::ZERO);
        assert_eq!(meter.sample(start + tick * 101, waited(0), false).idle_for, tick);
        assert_eq!(meter.sample(start + tick * 102, waited(1), false).idle_for, Duration::ZERO);
    }

    #[test]
    fn steady_work_is_activity_and_ticking_over_is_not() {
        assert_eq!(idle_after(|tick| if tick % 40 == 0 { 45 } else { 5 }), Duration::from_secs(60));
        assert_eq!(idle_after(|_| 25), Duration::ZERO);
        assert_eq!(idle_after(|tick| if tick <= 200 { 250 } else { 0 }), Duration::from_secs(10));
    }
}
