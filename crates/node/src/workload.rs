//! From a template and its images to what a sandbox and its guests are given.

use std::collections::HashMap;
use std::sync::Arc;

use hibernal_api::ate::{ActorTemplate, Container};
use hibernal_api::capabilities;
use hibernal_image::{Image, RunConfig};
use hibernal_sandbox::bundle::HOSTNAME;
use hibernal_sandbox::network::{ACTOR_ADDRESS, GATEWAY_ADDRESS};
use hibernal_sandbox::{
    ContainerLimits, ContainerSpec, Limits, Mount, Runtime, Spec, VolumeSource, Workload, WorkloadKind,
};

use crate::trust;

const DEFAULT_PROCESSES: u64 = 1024;

/// By the references that a template gives.
pub type Images = HashMap<String, Arc<Image>>;

pub fn spec(template: &ActorTemplate, images: &Images, runtime: Runtime) -> Spec {
    let containers = template.containers.iter().map(|container| ContainerSpec {
        name: container.name.clone(),
        layers: images[&container.image].layers.clone(),
        capabilities: capabilities_of(container),
        mounts: (container.volume_mounts.iter())
            .map(|mount| Mount { volume: mount.name.clone(), path: mount.mount_path.clone() })
            .collect(),
        limits: limits_of(container),
    });
    let volumes = template.volumes.iter().map(|volume| {
        let source = match &volume.image {
            Some(image) => VolumeSource::Layers(images[&image.reference].layers.clone()),
            None if volume.system_info.is_some() => VolumeSource::Published,
            None => VolumeSource::Durable,
        };
        (volume.name.clone(), source)
    });
    Spec { runtime, containers: containers.collect(), volumes: volumes.collect(), limits: limits(template) }
}

pub fn limits(template: &ActorTemplate) -> Limits {
    let limits = template.resources.and_then(|resources| resources.limits).unwrap_or_default();
    Limits {
        cpu_millicores: limits.cpu_millicores.unsigned_abs(),
        memory_bytes: limits.memory_bytes.unsigned_abs(),
        disk_bytes: limits.disk_or_default().unsigned_abs(),
        processes: if limits.processes > 0 {
            limits.processes.unsigned_abs().into()
        } else {
            DEFAULT_PROCESSES
        },
    }
}

pub fn workload(index: usize, container: &Container, image: &RunConfig) -> Workload {
    let argv = match (&container.command[..], &container.args[..]) {
        ([], []) => [&image.entrypoint[..], &image.cmd],
        ([], args) => [&image.entrypoint[..], args],
        (command, args) => [command, args],
    };
    let env = [("HOSTNAME", HOSTNAME)]
        .into_iter()
        .chain(image.env.iter().filter_map(|variable| variable.split_once('=')))
        .chain(container.env.iter().map(|variable| (variable.name.as_str(), variable.value.as_str())));
    let files = [
        ("/etc/hostname", format!("{HOSTNAME}\n")),
        ("/etc/hosts", format!("127.0.0.1 localhost\n::1 localhost\n{ACTOR_ADDRESS} {HOSTNAME}\n")),
        ("/etc/resolv.conf", format!("nameserver {GATEWAY_ADDRESS}\n")),
    ];
    Workload {
        argv: argv.concat(),
        kind: match container {
            Container { guest_only: true, .. } => WorkloadKind::GuestOnly,
            Container { runs_to_completion: true, .. } => WorkloadKind::Job,
            _ => WorkloadKind::Service,
        },
        index,
        env: trust::environment().chain(env.map(|(name, value)| (name.into(), value.into()))).collect(),
        additions: trust::additions(),
        user: image.user.clone(),
        working_dir: image.working_dir.clone(),
        capabilities: capabilities_of(container),
        files: files.map(|(path, contents)| (path.into(), contents)).into(),
    }
}

fn limits_of(container: &Container) -> ContainerLimits {
    let limits = container.resources.and_then(|resources| resources.limits).unwrap_or_default();
    let given = |limit: i64| (limit > 0).then_some(limit.unsigned_abs());
    ContainerLimits { cpu_millicores: given(limits.cpu_millicores), memory_bytes: given(limits.memory_bytes) }
}

fn capabilities_of(container: &Container) -> Vec<String> {
    capabilities::effective(container.security_context.as_ref()).into_iter().map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_is_chosen_as_under_kubernetes() {
        let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        let image = RunConfig { entrypoint: words("entry"), cmd: words("cmd"), ..Default::default() };
        for (command, args, argv) in
            [("", "", "entry cmd"), ("", "a", "entry a"), ("c", "", "c"), ("c", "a b", "c a b")]
        {
            let container = Container { command: words(command), args: words(args), ..Default::default() };
            assert_eq!(workload(0, &container, &image).argv, words(argv));
        }
    }
}
