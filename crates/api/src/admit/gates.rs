//! Preview gates.

use std::str::FromStr;

use super::Preview;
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
    pub(super) fn require(self, gate: Gate, at: &Field) -> Checked {
        at.ensure(
            self.gates.0.contains(&gate) && self.caller_agrees,
            format_args!(
                "is in preview; remove it, or start the server with --preview={gate:?} and send \
                 \"{PREVIEW_HEADER}: true\" (the CLI's --preview)"
            ),
        )
    }
}
