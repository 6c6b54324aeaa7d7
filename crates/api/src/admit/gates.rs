//! Preview gates.

use std::str::FromStr;

use super::Preview;
use crate::ate::{Actor, ActorStatus};
use crate::field::{Checked, Field};
use crate::suggest::suggest;

/// Request metadata by which a caller agrees to use preview fields. Its value is `true`.
pub const PREVIEW_HEADER: &str = "ate-preview-allowed";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    ExternalVolumes,
    GoldenEgressPolicy,
    PerTemplateSnapshotLocation,
}

impl Gate {
    const ALL: [Self; 3] =
        [Self::ExternalVolumes, Self::GoldenEgressPolicy, Self::PerTemplateSnapshotLocation];

    fn name(self) -> String {
        format!("{self:?}")
    }
}

/// The gates that a server has opened. Parsed from names separated by commas, or `ALL`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Gates(Vec<Gate>);

impl Gates {
    pub fn all() -> Self {
        Self(Gate::ALL.into())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a preview gate; {fix}", fix = suggest(.0, Gate::ALL.map(Gate::name)))]
pub struct UnknownGate(String);

impl FromStr for Gates {
    type Err = UnknownGate;

    fn from_str(list: &str) -> Result<Self, UnknownGate> {
        let mut open = Vec::new();
        for name in list.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            match Gate::ALL.into_iter().find(|gate| gate.name() == name) {
                Some(gate) => open.push(gate),
                None if name == "ALL" => open.extend(Gate::ALL),
                None => return Err(UnknownGate(name.to_owned())),
            }
        }
        Ok(Self(open))
    }
}

impl Preview<'_> {
    /// Only the store knows whether a new actor's template has external volumes. So the handler is told
    /// that they are allowed, by an empty list of them in a status that the caller cannot set.
    pub(super) fn pass_on(self, actor: &mut Actor) {
        let allowed = || ActorStatus { external_volumes: Some(Default::default()), ..Default::default() };
        actor.status = self.allows(Gate::ExternalVolumes).then(allowed);
    }

    fn allows(self, gate: Gate) -> bool {
        self.gates.0.contains(&gate) && self.caller_agrees
    }

    pub(super) fn require(self, gate: Gate, at: &Field) -> Checked {
        at.ensure(
            self.allows(gate),
            format_args!(
                "is in preview; remove it, or start the server with --preview={gate:?} and send \
                 \"{PREVIEW_HEADER}: true\" (the CLI's --preview)"
            ),
        )
    }
}
