//! The OCI runtime spec of each container.
//!
//! A restore compares it with the saved one, so it holds nothing particular to an actor, and a change
//! here must keep old snapshots restorable. The workload's command and environment go to the guest.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use crate::mounts::{INNER_NETWORK, root_path, volume_path};
use crate::{ContainerSpec, Spec};

pub const HOSTNAME: &str = "actor";
pub const GUEST_DIR: &str = "/.hibernal";
/// The name of the directory, under that and under the sandbox's own, that tells the workload who it is.
pub(crate) const ACTOR_FILES: &str = "actor";
/// What the guest needs to set a container up and to become its user.
const GUEST_CAPABILITIES: [&str; 7] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETPCAP", "SETUID"];
pub(crate) const OPEN_FILES: u64 = 65536;
/// When the host runs short, it should lose an actor rather than the server.
pub(crate) const OOM_SCORE: i32 = 500;

/// `runsc` takes any unique prefix of an id for the id, so none may begin another.
pub(crate) fn container_id(index: usize) -> String {
    format!("c{index:02}")
}

pub(crate) fn guest_capabilities<'a>(
    spec: &Spec,
    container: &'a ContainerSpec,
) -> impl Iterator<Item = &'a str> {
    (container.capabilities.iter().map(String::as_str))
        .chain(GUEST_CAPABILITIES)
        // To tell which of other users' processes it must reseed.
        .chain(spec.runtime.takes_calls.then_some("SYS_PTRACE"))
}

pub(crate) fn config(dir: &Path, spec: &Spec, index: usize, cgroup: &Path) -> Value {
    let container = &spec.containers[index];
    let capabilities: BTreeSet<_> =
        guest_capabilities(spec, container).map(|name| format!("CAP_{name}")).collect();
    json!({
        "ociVersion": "1.1.0",
        "hostname": HOSTNAME,
        "root": {"path": root_path(dir, &container.name)},
        "process": {
            "args": [format!("{GUEST_DIR}/guest")],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "rlimits": [
                {"type": "RLIMIT_NPROC", "soft": spec.limits.processes, "hard": spec.limits.processes},
                {"type": "RLIMIT_NOFILE", "soft": OPEN_FILES, "hard": OPEN_FILES},
            ],
            "oomScoreAdj": OOM_SCORE,
        },
        "mounts": mounts(dir, spec, container),
        "annotations": {
            "io.kubernetes.cri.container-type": if index == 0 { "sandbox" } else { "container" },
            "io.kubernetes.cri.sandbox-id": container_id(0),
            "io.kubernetes.cri.container-name": container.name,
        },
        "linux": {
            "cgroupsPath": cgroup,
            "namespaces": [
                {"type": "pid"}, {"type": "mount"}, {"type": "ipc"}, {"type": "uts"},
                {"type": "network", "path": dir.join(INNER_NETWORK)},
            ],
        },
    })
}

fn mounts(dir: &Path, spec: &Spec, container: &ContainerSpec) -> Vec<Value> {
    let bind = |source: &Path, destination: &str, access: &str| json!({"type": "bind", "source": source, "destination": destination, "options": ["bind", access]});
    let mut mounts = vec![bind(&spec.runtime.guest_dir, GUEST_DIR, "ro")];
    if spec.runtime.takes_calls {
        mounts.push(bind(&dir.join(ACTOR_FILES), &format!("{GUEST_DIR}/{ACTOR_FILES}"), "ro"));
    }
    for mount in &container.mounts {
        if let Some(source) = spec.volumes.get(&mount.volume) {
            let access = if source.is_writable() { "rw" } else { "ro" };
            mounts.push(bind(&volume_path(dir, &mount.volume, source), &mount.path, access));
        }
    }
    let is_free = |path| container.mounts.iter().all(|mount| mount.path != path);
    if is_free("/dev/shm") {
        let options = ["mode=1777", "nosuid", "nodev"];
        mounts.insert(
            0,
            json!({"type": "tmpfs", "source": "shm", "destination": "/dev/shm", "options": options}),
        );
    }
    if is_free("/tmp") {
        // gVisor hides an empty /tmp under a tmpfs unless the spec mounts something there, and it skips
        // types that it does not know. So this keeps /tmp in the root file system.
        mounts.push(json!({"type": "rootfs", "source": "none", "destination": "/tmp"}));
    }
    mounts
}
