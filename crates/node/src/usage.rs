//! What an instance uses now.

use std::time::SystemTime;

use hibernal_api::ate::Resources;
use hibernal_api::hibernal::Usage;

use crate::instance::Running;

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
