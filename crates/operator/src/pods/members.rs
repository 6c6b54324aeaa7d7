//! Which of a pool's members go, and which a claim gets.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::DynamicObject;

use super::reporting::INVALID_CONFIGURATION;
use super::resources::{BLUEPRINT_HASH, age, text};
use crate::machinery::cache::Object;
use crate::machinery::conditions::{Unmet, condition_of, is_true};

/// How old a member may be and not ready.
const PATIENCE: Duration = Duration::from_mins(5);

/// What a pool makes of a change to its template.
pub struct Freshness {
    version: String,
    recreates: bool,
}

impl Freshness {
    /// `version` is the blueprint's.
    pub fn new(pool: &DynamicObject, version: String) -> Self {
        Self { version, recreates: pool.data["spec"]["updateStrategy"]["type"] == "Recreate" }
    }

    /// Under either strategy, a member that was invalid need not outlast the correction.
    pub fn rules_out(&self, member: &DynamicObject) -> bool {
        member.labels().get(BLUEPRINT_HASH) != Some(&self.version)
            && (self.recreates || condition_of(member, "Ready")["reason"] == INVALID_CONFIGURATION)
    }
}

/// Those to delete, so that at most `replicas` stay. `freshness` is unknown without a template.
pub fn unwanted(members: &[Object], replicas: usize, freshness: Option<&Freshness>) -> Vec<Object> {
    // A new member would be no easier to schedule.
    let is_stuck = |it: &Object| time_left(it) == Some(Duration::ZERO) && !is_unschedulable(it);
    let is_replaced =
        |it: &Object| freshness.is_some_and(|freshness| freshness.rules_out(it) || is_stuck(it));
    let (mut unwanted, mut others): (Vec<_>, Vec<_>) = members.iter().cloned().partition(is_replaced);
    if others.len() > replicas {
        others.sort_by_cached_key(|it| (!is_true(it, "Ready"), it.creation_timestamp()));
        unwanted.extend(others.split_off(replicas));
    }
    unwanted
}

/// How long it may yet take to be ready, if it is not.
pub fn time_left(member: &DynamicObject) -> Option<Duration> {
    (!is_true(member, "Ready")).then(|| PATIENCE.saturating_sub(age(member)))
}

/// Why a member will not be ready unless someone acts.
pub fn obstacle(member: &DynamicObject) -> Option<Unmet> {
    let (reason, cause) = match condition_of(member, "Ready") {
        ready if ready["reason"] == INVALID_CONFIGURATION => (INVALID_CONFIGURATION, ready),
        ready if ready["reason"] == "ReconcilerError" => ("WarmPoolNotProgressing", ready),
        _ if time_left(member)?.is_zero() && is_unschedulable(member) => {
            ("WarmPoolNotProgressing", condition_of(member, "PodScheduled"))
        }
        _ => return None,
    };
    Some(Unmet::new(reason, format!("Sandbox {}: {}", member.name_any(), text(&cause["message"]))))
}

/// Of those that have an address: a ready one, on the Node with the most, and then the oldest.
pub fn best(members: &[Object]) -> Option<&Object> {
    fn node(member: &DynamicObject) -> &str {
        text(&member.data["status"]["nodeName"])
    }
    let has_address = |it: &&Object| !it.data["status"]["podIPs"].is_null() && !is_true(it, "Finished");
    let candidates: Vec<_> = members.iter().filter(has_address).collect();
    let mut on_node = HashMap::<_, usize>::new();
    candidates.iter().for_each(|it| *on_node.entry(node(it)).or_default() += 1);
    let rank = |it: &&Object| (!is_true(it, "Ready"), Reverse(on_node[node(it)]), it.creation_timestamp());
    candidates.iter().copied().min_by_key(rank)
}

fn is_unschedulable(member: &DynamicObject) -> bool {
    condition_of(member, "PodScheduled")["reason"] == "Unschedulable"
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;
    use serde_json::json;

    use super::*;

    fn member(name: &str, minutes: u64, ready: &str, scheduled: &str) -> Object {
        let created = Timestamp::now() - Duration::from_mins(minutes);
        let conditions = json!([
            {"type": "Ready", "status": ready},
            {"type": "PodScheduled", "reason": scheduled, "message": "no room"},
        ]);
        let metadata = json!({"name": name, "creationTimestamp": created.to_string()});
        Object::new(
            serde_json::from_value(json!({"metadata": metadata, "status": {"conditions": conditions}}))
                .unwrap(),
        )
    }

    fn unwanted_of(members: &[Object], replicas: usize) -> Vec<String> {
        let freshness = Freshness { version: String::new(), recreates: false };
        unwanted(members, replicas, Some(&freshness)).iter().map(|it| it.name_any()).collect()
    }

    #[test]
    fn scaling_down_takes_the_unready_and_then_the_newest() {
        let members =
            [member("new", 1, "True", ""), member("unready", 3, "False", ""), member("old", 9, "True", "")];
        assert_eq!(unwanted_of(&members, 2), ["unready"]);
        assert_eq!(unwanted_of(&members, 1), ["new", "unready"]);
    }

    #[test]
    fn a_member_that_is_late_is_replaced_unless_it_cannot_be_scheduled() {
        let members = [
            member("late", 6, "False", "PodScheduled"),
            member("young", 4, "False", "Unschedulable"),
            member("homeless", 6, "False", "Unschedulable"),
        ];
        assert_eq!(unwanted_of(&members, 3), ["late"]);
        let obstacles: Vec<_> =
            members.iter().filter_map(|it| obstacle(it)).map(|it| (it.reason, it.message)).collect();
        assert_eq!(obstacles, [("WarmPoolNotProgressing", "Sandbox homeless: no room".to_string())]);
    }
}
