//! Between the messages of the older package `ateapi` and those of v1.

use crate::{ate, pre_v1};

impl From<pre_v1::Actor> for ate::Actor {
    fn from(
        pre_v1::Actor { metadata, actor_template, worker_selector, source_tag, .. }: pre_v1::Actor,
    ) -> Self {
        Self { metadata, actor_template, worker_selector, source_tag, ..Default::default() }
    }
}

impl From<ate::Actor> for pre_v1::Actor {
    fn from(
        ate::Actor { metadata, actor_template, worker_selector, source_tag, status, .. }: ate::Actor,
    ) -> Self {
        let metadata = metadata.map(|metadata| ate::ResourceMetadata { delete_time: None, ..metadata });
        Self { metadata, actor_template, worker_selector, source_tag, status: status.map(Into::into) }
    }
}

impl From<ate::ActorStatus> for pre_v1::ActorStatus {
    fn from(status: ate::ActorStatus) -> Self {
        use {ate::ActorState as New, pre_v1::ActorState as Old};
        let state = match status.state() {
            New::Unspecified => Old::Unspecified,
            New::Resuming => Old::Resuming,
            New::Running => Old::Running,
            New::Suspending | New::Reverting => Old::Suspending,
            New::Suspended => Old::Suspended,
            New::Crashed => Old::Crashed,
            New::Deleting => Old::Deleting,
        };
        let worker_assignment = status.worker_assignment.map(|it| pre_v1::WorkerAssignment {
            worker_namespace: it.worker_namespace,
            worker_pool: it.worker_pool,
            worker_pod: it.worker_pod,
            worker_pod_uid: it.worker_pod_uid,
            worker_pod_ip: it.worker_pod_ips.into_iter().next().unwrap_or_default(),
            worker: it.worker,
        });
        Self { state: state.into(), worker_assignment }
    }
}

impl From<pre_v1::EgressPolicy> for ate::EgressPolicy {
    fn from(pre_v1::EgressPolicy { metadata, rules }: pre_v1::EgressPolicy) -> Self {
        let rule = |rule: pre_v1::EgressRule| ate::EgressRule {
            all: rule.all.map(|()| ate::AllDestinations {}),
            ..Default::default()
        };
        Self { metadata, rules: rules.into_iter().map(rule).collect() }
    }
}

impl From<ate::EgressPolicy> for pre_v1::EgressPolicy {
    fn from(ate::EgressPolicy { metadata, rules }: ate::EgressPolicy) -> Self {
        let rules = rules.into_iter().map(|rule| pre_v1::EgressRule { all: rule.all.map(drop) });
        Self { metadata, rules: rules.collect() }
    }
}
