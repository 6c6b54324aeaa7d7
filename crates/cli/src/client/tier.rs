//! The arguments of the verbs that move an actor between tiers, or keep it awake.

use clap::{Args, ValueEnum};
use hibernal_api::ate::Tier;
use hibernal_api::manifest::parse_duration;
use hibernal_api::names::Label;

use super::grammar::Named;

#[derive(Args)]
pub struct EvictArgs {
    #[command(flatten)]
    pub actor: Named,
    /// The quickest copy to keep
    #[arg(long, value_enum, value_name = "TIER")]
    pub to: Target,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Target {
    /// On the node's disk, ready to restore
    Local,
    /// On the node's disk, as it is stored
    Packed,
    /// Only in storage
    Remote,
}

impl From<Target> for Tier {
    fn from(target: Target) -> Self {
        match target {
            Target::Local => Self::Local,
            Target::Packed => Self::Packed,
            Target::Remote => Self::Remote,
        }
    }
}

#[derive(Args)]
pub struct HoldArgs {
    #[command(flatten)]
    pub actor: Named,
    /// How long, up to 24h; 0s ends the hold
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    pub duration: prost_types::Duration,
    /// The hold's own name; one of the same name is replaced
    #[arg(long = "name", value_name = "HOLD", default_value = "cli")]
    pub hold: Label,
}
