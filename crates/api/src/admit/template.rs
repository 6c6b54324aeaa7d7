//! Rules for a template as a whole.

use super::common::{self, Scope};
use super::{Gate, Preview, container, egress, policy, volume};
use crate::ate::{ActorTemplate, GoldenSnapshotMode, PreV1, Resources, SnapshotConfig, SnapshotFidelity};
use crate::field::{Checked, Field};
use crate::location::Location;

/// Of probes and hooks.
const DEFAULT_TIMEOUT_SECONDS: i32 = 30;

pub fn admit(at: &Field, template: &mut ActorTemplate, preview: Preview<'_>) -> Checked {
    let config = template.snapshot_config.get_or_insert_default();
    if !config.storage_location.is_empty() {
        let at = at.child("snapshot_config.storage_location");
        if template.pre_v1.is_none() {
            preview.require(Gate::PerTemplateSnapshotLocation, &at)?;
        }
        at.at_most(&config.storage_location, 1024)?;
        common::expanded(&at, &config.storage_location)?;
        at.parsed(config.storage_location.parse::<Location>())?;
    }
    if template.golden_egress_policy.is_some() {
        let at = at.child("golden_egress_policy");
        preview.require(Gate::GoldenEgressPolicy, &at)?;
        let mode = config.golden_snapshot_config.unwrap_or_default().mode();
        at.ensure(mode != GoldenSnapshotMode::Disabled, "needs a golden build; remove it, or enable that")?;
    }
    if let Some(index) = template.volumes.iter().position(|volume| volume.external.is_some()) {
        preview.require(Gate::ExternalVolumes, &at.child("volumes").index(index).child("external"))?;
    }
    template.status = None;
    common::new_metadata(at, &mut template.metadata, Scope::Atespace)?;
    // With nothing to say when it is ready, a job would do its work in the golden build.
    let has_eager_job =
        template.containers.iter().any(|it| it.runs_to_completion && it.wakeup_probe.is_none());
    default_snapshot_config(
        config,
        if has_eager_job { GoldenSnapshotMode::Disabled } else { GoldenSnapshotMode::Enabled },
    );
    default_probes(template);
    for hook in template.containers.iter_mut().filter_map(|container| container.wake_hook.as_mut()) {
        if hook.timeout_seconds == 0 {
            hook.timeout_seconds = DEFAULT_TIMEOUT_SECONDS;
        }
    }
    for (name, policy) in [
        ("golden_egress_policy", &mut template.golden_egress_policy),
        ("default_egress_policy", &mut template.default_egress_policy),
    ] {
        policy
            .as_mut()
            .map_or(Ok(()), |policy| egress::admit_rules(&at.child(name), &mut policy.rules, 1))?;
    }
    validate(at, template)
}

fn default_snapshot_config(config: &mut SnapshotConfig, mode: GoldenSnapshotMode) {
    if config.preferred_fidelity == SnapshotFidelity::Unspecified as i32 {
        config.set_preferred_fidelity(SnapshotFidelity::Memory);
    }
    let golden = config.golden_snapshot_config.get_or_insert_default();
    if golden.mode == GoldenSnapshotMode::Unspecified as i32 {
        golden.set_mode(mode);
    }
}

fn default_probes(template: &mut ActorTemplate) {
    for probe in template.containers.iter_mut().filter_map(|container| container.wakeup_probe.as_mut()) {
        if probe.timeout_seconds == 0 {
            probe.timeout_seconds = DEFAULT_TIMEOUT_SECONDS;
        }
        if let Some(http_get) = probe.http_get.as_mut().filter(|http_get| http_get.path.is_empty()) {
            http_get.path = "/".into();
        }
    }
}

fn validate(at: &Field, template: &ActorTemplate) -> Checked {
    let ActorTemplate { containers, volumes, .. } = template;
    common::worker_selector(at, &template.worker_selector)?;
    policy::validate(at, &template.policy)?;

    let volumes_at = at.child("volumes");
    volumes_at.each(volumes, 0..=32, volume::validate)?;
    volumes_at.distinct("name", volumes.iter().map(|volume| &volume.name))?;

    let all = template.resources.and_then(|resources| resources.limits).unwrap_or_default();
    let containers_at = at.child("containers");
    containers_at.each(containers, 1..=10, |at, each| container::validate(at, each, volumes, all))?;
    containers_at.distinct("name", containers.iter().map(|container| &container.name))?;
    let jobs = containers.iter().filter(|container| container.runs_to_completion).count();
    containers_at.ensure(jobs <= 1, "only one container can run to completion")?;

    for (index, volume) in volumes.iter().enumerate() {
        let mut mounts = containers.iter().flat_map(|container| &container.volume_mounts);
        volumes_at.index(index).ensure(
            mounts.any(|mount| mount.name == volume.name),
            "no container mounts this volume; add it to a container's volume_mounts, or remove it",
        )?;
    }

    limits(&at.child("resources.limits"), all)?;
    template.pre_v1.as_ref().map_or(Ok(()), |hints| pre_v1(&at.child("pre_v1"), hints))
}

pub fn limits(at: &Field, limits: Resources) -> Checked {
    let cpu = at.child("cpu_millicores");
    cpu.ensure(limits.cpu_millicores != 0, "is required; set it, for example to 1000 for one CPU")?;
    cpu.within(limits.cpu_millicores, 1..=999_999)?;
    at.child("memory_bytes")
        .ensure(limits.memory_bytes > 0, "must be above 0; set it, for example to 1073741824 (1Gi)")?;
    if limits.disk_bytes != 0 {
        at.child("disk_bytes").within(limits.disk_bytes, 16 << 20..=1 << 40)?;
    }
    if limits.processes != 0 {
        at.child("processes").within(limits.processes, 8..=32768)?;
    }
    Ok(())
}

fn pre_v1(at: &Field, hints: &PreV1) -> Checked {
    let class = at.child("sandbox_class");
    class.ensure(
        matches!(&*hints.sandbox_class, "" | "gvisor" | "microvm"),
        "is not a sandbox class; use gvisor or microvm",
    )?;
    at.child("config_name").at_most(&hints.config_name, 253)
}
