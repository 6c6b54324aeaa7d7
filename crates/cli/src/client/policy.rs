//! The flags that set an actor's own policy.

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use hibernal_api::admit;
use hibernal_api::ate::{self, Actor, Policy};
use hibernal_api::manifest::{DurationError, parse_duration};
use prost_types::Duration;

// A flag that is left out changes nothing.
#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Policy (0s means never, and `inherit` takes the template's value)")]
pub struct PolicyArgs {
    /// Stop its processes once it has been idle this long, as in 30s
    #[arg(long, value_name = "DURATION", value_parser = period)]
    freeze_after: Option<Own<Duration>>,
    /// Suspend it once it has been idle this long, as in 5m
    #[arg(long, value_name = "DURATION", value_parser = period)]
    suspend_after: Option<Own<Duration>>,
    /// Delete it, with its snapshots, once it has been suspended or crashed this long, as in 7d
    #[arg(long, value_name = "DURATION", value_parser = period)]
    delete_after: Option<Own<Duration>>,
    /// Take a snapshot this often while it is active
    #[arg(long, value_name = "DURATION", value_parser = period)]
    checkpoint_every: Option<Own<Duration>>,
    /// How many snapshots to keep for `rollback`, 1 to 14
    #[arg(long, value_name = "COUNT", value_parser = count)]
    keep_snapshots: Option<Own<i32>>,
    /// What to do when it crashes
    #[arg(long, value_name = "ACTION", value_enum)]
    on_crash: Option<OnCrash>,
    /// What to do when its node in a cluster stops answering
    #[arg(long, value_name = "ACTION", value_enum)]
    on_node_loss: Option<OnNodeLoss>,
}

/// The actor's own value, or `None` for its template's.
type Own<T> = Option<T>;

#[derive(Clone, Copy, ValueEnum)]
enum OnCrash {
    /// Stay CRASHED until it is reverted
    Stay,
    /// Come back from the newest snapshot
    Recover,
    /// Do as the template says
    Inherit,
}

#[derive(Clone, Copy, ValueEnum)]
enum OnNodeLoss {
    /// Go on there, until the worker is deleted
    Wait,
    /// Be frozen there, and come back elsewhere from the newest snapshot in storage
    FailOver,
    /// Do as the template says
    Inherit,
}

impl PolicyArgs {
    pub const FLAGS: [&str; 7] = [
        "freeze_after",
        "suspend_after",
        "delete_after",
        "checkpoint_every",
        "keep_snapshots",
        "on_crash",
        "on_node_loss",
    ];

    pub fn apply(self, actor: &mut Actor) {
        actor.policy = self.over(actor.policy);
    }

    fn over(self, old: Option<Policy>) -> Option<Policy> {
        let old = old.unwrap_or_default();
        let on_crash = match self.on_crash {
            Some(OnCrash::Stay) => ate::OnCrash::Stay,
            Some(OnCrash::Recover) => ate::OnCrash::Recover,
            Some(OnCrash::Inherit) => ate::OnCrash::Unspecified,
            None => old.on_crash(),
        };
        let on_node_loss = match self.on_node_loss {
            Some(OnNodeLoss::Wait) => ate::OnNodeLoss::Wait,
            Some(OnNodeLoss::FailOver) => ate::OnNodeLoss::FailOver,
            Some(OnNodeLoss::Inherit) => ate::OnNodeLoss::Unspecified,
            None => old.on_node_loss(),
        };
        let new = Policy {
            freeze_after: self.freeze_after.unwrap_or(old.freeze_after),
            suspend_after: self.suspend_after.unwrap_or(old.suspend_after),
            delete_after: self.delete_after.unwrap_or(old.delete_after),
            checkpoint_every: self.checkpoint_every.unwrap_or(old.checkpoint_every),
            keep_snapshots: self.keep_snapshots.map_or(old.keep_snapshots, Option::unwrap_or_default),
            on_crash: on_crash.into(),
            on_node_loss: on_node_loss.into(),
        };
        (new != Policy::default()).then_some(new)
    }

    /// Applies the server's rules here, before any slow or lasting step, and names the flag.
    pub fn check(self) -> Result<()> {
        admit::check_policy(self.over(None))
            .map_err(|problem| anyhow!("{}", problem.replacen("policy.", "--", 1).replacen('_', "-", 1)))
    }
}

fn period(text: &str) -> Result<Own<Duration>, DurationError> {
    (text != "inherit").then(|| parse_duration(text)).transpose()
}

fn count(text: &str) -> Result<Own<i32>, &'static str> {
    let number = || text.parse().ok().filter(|count| *count > 0).ok_or("give a number above 0, or `inherit`");
    (text != "inherit").then(number).transpose()
}
