//! How much of a snapshot can be used under another template.

use std::collections::BTreeMap;

use crate::ate::{ActorTemplate, Container, SnapshotFidelity};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ceiling {
    pub fidelity: SnapshotFidelity,
    /// Empty if nothing is lost.
    pub reason: &'static str,
}

impl Ceiling {
    pub const NONE: Self = Self { fidelity: SnapshotFidelity::Memory, reason: "" };

    /// The two have the same volumes, or the change would have been refused.
    pub fn between(old: &ActorTemplate, new: &ActorTemplate) -> Self {
        let (fidelity, reason) = if images(old) != images(new) {
            (SnapshotFidelity::Volumes, "its image has changed")
        } else if old.resources != new.resources {
            (SnapshotFidelity::Rootfs, "its limits have changed")
        } else if !processes(old).eq(processes(new)) {
            (SnapshotFidelity::Rootfs, "its containers' settings have changed")
        } else {
            return Self::NONE;
        };
        Self { fidelity, reason }
    }
}

/// Each container's digest: where an image is pulled from makes no difference.
fn images(template: &ActorTemplate) -> BTreeMap<&str, Option<&str>> {
    template.containers.iter().map(|it| (it.name.as_str(), it.image.rsplit('@').next())).collect()
}

/// All that a running process has taken from its container.
fn processes(template: &ActorTemplate) -> impl Iterator<Item = Container> {
    template.containers.iter().map(|it| Container {
        image: String::new(),
        wakeup_probe: None,
        wake_hook: None,
        ..it.clone()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ate::{EnvVar, Policy, ResourceRequirements};

    #[test]
    fn only_what_a_change_invalidates_is_lost() {
        let container = Container { name: "main".into(), image: "a@sha256:1".into(), ..Default::default() };
        let old = ActorTemplate { containers: vec![container], ..Default::default() };
        let after = |change: fn(&mut ActorTemplate)| {
            let mut new = old.clone();
            change(&mut new);
            Ceiling::between(&old, &new).fidelity
        };
        assert_eq!(after(|it| it.policy = Some(Policy::default())), SnapshotFidelity::Memory);
        assert_eq!(after(|it| it.containers[0].image = "mirror/a@sha256:1".into()), SnapshotFidelity::Memory);
        assert_eq!(after(|it| it.containers[0].env.push(EnvVar::default())), SnapshotFidelity::Rootfs);
        assert_eq!(
            after(|it| it.resources = Some(ResourceRequirements::default())),
            SnapshotFidelity::Rootfs
        );
        assert_eq!(after(|it| it.containers[0].image = "a@sha256:2".into()), SnapshotFidelity::Volumes);
        assert_eq!(after(|it| it.containers[0].name = "other".into()), SnapshotFidelity::Volumes);
    }
}
