//! From a sandbox's spec to what its steward serves and its init sets up.

use std::path::{Path, PathBuf};

use hibernal_vm::{Container, Household, Mount, Plan, Share, root_share};

use crate::bundle::{ACTOR_FILES, GUEST_DIR, HOSTNAME, OPEN_FILES, guest_capabilities};
use crate::guest::Guest;
use crate::mounts::{root_path, volume_path};
use crate::network::{ACTOR_ADDRESS, GATEWAY_ADDRESS, PREFIX_LENGTH};
use crate::{ContainerSpec, Spec, Tree, VolumeSource};

const GUEST: &str = "guest";

pub fn of(dir: &Path, spec: &Spec, guests: &[Guest]) -> Household {
    let published =
        |name: &str, source| Share { name: name.into(), source, is_writable: false, is_volatile: true };
    let roots = spec.containers.iter().enumerate().map(|(index, container)| Share {
        name: root_share(index),
        source: root_path(dir, &container.name),
        is_writable: true,
        is_volatile: false,
    });
    let volumes = spec.volumes.iter().map(|(name, source)| Share {
        name: Tree::Volume(name).name(),
        source: volume_path(dir, name, source),
        is_writable: source.is_writable(),
        is_volatile: matches!(source, VolumeSource::Published | VolumeSource::External(_)),
    });
    let ours =
        [published(GUEST, spec.runtime.guest_dir.clone()), published(ACTOR_FILES, dir.join(ACTOR_FILES))];
    Household {
        shares: roots.chain(volumes).chain(ours).collect(),
        streams: guests.iter().map(Guest::fifos).collect(),
        plan: Plan {
            containers: spec.containers.iter().map(|it| container(spec, it)).collect(),
            address: ACTOR_ADDRESS,
            prefix_length: PREFIX_LENGTH,
            gateway: GATEWAY_ADDRESS,
            processes: spec.limits.processes,
        },
    }
}

fn container(spec: &Spec, container: &ContainerSpec) -> Container {
    let guest_dir = PathBuf::from(GUEST_DIR);
    let ours = [(GUEST, guest_dir.clone()), (ACTOR_FILES, guest_dir.join(ACTOR_FILES))];
    let ours = ours.map(|(share, path)| Mount { share: share.into(), path, is_writable: false });
    let volumes = container.mounts.iter().filter_map(|mount| {
        let is_writable = spec.volumes.get(&mount.volume)?.is_writable();
        Some(Mount {
            share: Tree::Volume(&mount.volume).name(),
            path: mount.path.clone().into(),
            is_writable,
        })
    });
    Container {
        hostname: HOSTNAME.into(),
        mounts: ours.into_iter().chain(volumes).collect(),
        program: guest_dir.join(GUEST),
        capabilities: guest_capabilities(spec, container).map(String::from).collect(),
        open_files: OPEN_FILES,
        cpu_millicores: container.limits.cpu_millicores,
        memory_bytes: container.limits.memory_bytes,
    }
}
