//! What an instance uses now, and what the whole node holds.

use std::time::SystemTime;

use hibernal_api::ate::Resources;
use hibernal_api::hibernal::Usage;
use hibernal_telemetry::metrics::METRICS;

use crate::LocalNode;
use crate::instance::Running;

impl LocalNode {
    pub(crate) fn take_census(&self, available_bytes: Option<u64>) {
        let instances = self.instances.read();
        let frozen = instances.values().filter(|it| it.meter.lock().frozen_since.is_some()).count();
        let awake = [("running", instances.len() - frozen), ("frozen", frozen)];
        drop(instances);
        for (kind, count) in awake.into_iter().chain(self.pool.census()).chain(self.pool.keeping.census()) {
            METRICS.sandboxes.of([kind]).set(count as i64);
        }
        METRICS.available_memory_bytes.set(available_bytes.unwrap_or_default().cast_signed());
    }
}

impl Running {
    /// Blocks. `None` if its sandbox has just gone.
    pub fn usage(&self) -> Option<Usage> {
        let (used, limits) = (self.sandbox.usage().ok()?, self.sandbox.spec().limits);
        Some(Usage {
            actor: Some(self.actor.key.to_ref()),
            time: Some(SystemTime::now().into()),
            cpu_time: used.cpu.try_into().ok(),
            memory_bytes: used.memory_bytes.cast_signed(),
            cache_bytes: used.cache_bytes.cast_signed(),
            disk_bytes: used.disk_bytes.cast_signed(),
            limits: Some(Resources {
                cpu_millicores: limits.cpu_millicores.cast_signed(),
                memory_bytes: limits.memory_bytes.cast_signed(),
                disk_bytes: limits.disk_bytes.cast_signed(),
                processes: limits.processes as i32,
            }),
        })
    }
}
