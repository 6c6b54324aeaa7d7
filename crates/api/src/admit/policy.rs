//! Rules for a policy, on an actor or a template.

use std::ops::RangeInclusive;
use std::time::Duration;

use humantime::format_duration;

use crate::ate::Policy;
use crate::field::{Checked, Field};

const MAX_KEPT_SNAPSHOTS: i64 = 14;
const SECOND: Duration = Duration::from_secs(1);
const SHORTEST_IDLE: Duration = Duration::from_millis(100);
const TEN_YEARS: Duration = Duration::from_secs(10 * 31_557_600);

/// For a client that has a policy before it has a request. The error is led by `policy.FIELD`.
pub fn check_policy(policy: Option<Policy>) -> Result<(), String> {
    validate(&Field::default(), &policy).map_err(|violation| violation.to_string())
}

pub fn validate(resource: &Field, policy: &Option<Policy>) -> Checked {
    let Some(policy) = policy else { return Ok(()) };
    let at = resource.child("policy");
    for (name, value, shortest) in [
        ("freeze_after", policy.freeze_after, SHORTEST_IDLE),
        ("suspend_after", policy.suspend_after, SHORTEST_IDLE),
        ("delete_after", policy.delete_after, SECOND),
        ("checkpoint_every", policy.checkpoint_every, SECOND),
    ] {
        duration(&at.child(name), value.unwrap_or_default(), shortest..=TEN_YEARS)?;
    }
    at.child("keep_snapshots").within(policy.keep_snapshots, 0..=MAX_KEPT_SNAPSHOTS)
}

/// Zero, or within `range`.
pub fn duration(at: &Field, given: prost_types::Duration, range: RangeInclusive<Duration>) -> Checked {
    let fix = format!("use 0s, or {} to {}", format_duration(*range.start()), format_duration(*range.end()));
    let (Ok(seconds), Ok(nanos @ ..1_000_000_000)) =
        (u64::try_from(given.seconds), u32::try_from(given.nanos))
    else {
        return Err(at.violation(format_args!("is negative or malformed; {fix}")));
    };
    let length = Duration::new(seconds, nanos);
    at.ensure(
        length.is_zero() || range.contains(&length),
        format_args!("is {}; {fix}", format_duration(length)),
    )
}
