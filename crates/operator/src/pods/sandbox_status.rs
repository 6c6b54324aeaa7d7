//! A Sandbox's status. It is made afresh from the children that exist, so none of it outlasts them.

use anyhow::Result;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::pod::{addresses, is_serving};
use super::reporting::{state, verdict};
use super::resources::{NAME_HASH, name_hash, text};
use crate::machinery::cache::Object;
use crate::machinery::conditions::{Unmet, condition_of};
use crate::machinery::objects::is_deleting;

pub struct Observed<'a> {
    pub pod: Option<Object>,
    pub service: Option<Object>,
    /// When suspending: another's Pod that has the Sandbox's name, or why that is not known.
    pub stranger: &'a Result<Option<String>>,
    pub fault: Option<Unmet>,
}

pub fn is_to_be_suspended(sandbox: &DynamicObject) -> bool {
    sandbox.data["spec"]["operatingMode"] == "Suspended"
}

impl Observed<'_> {
    pub fn status(&self, sandbox: &DynamicObject, cluster_domain: &str) -> Value {
        let conditions = [
            Some(verdict(sandbox, "Ready", "DependenciesReady", self.unready(sandbox).as_ref())),
            Some(self.suspended(sandbox)),
            self.scheduled(sandbox),
            self.end().map(|it| state(sandbox, "Finished", ["True", it.reason, &it.message])),
        ];
        let (pod, namespace) = (self.pod.as_deref(), sandbox.namespace().unwrap_or_default());
        let service = self.service.as_ref().map(|it| it.name_any());
        json!({
            "conditions": Value::from_iter(conditions.into_iter().flatten()),
            "podIPs": pod.map(addresses).filter(|it| !it.is_empty()),
            "nodeName": pod.map(|it| &it.data["spec"]["nodeName"]),
            "service": service,
            "serviceFQDN": service.as_ref().map(|name| format!("{name}.{namespace}.svc.{cluster_domain}")),
            "selector": format!("{NAME_HASH}={}", name_hash(sandbox)),
        })
    }

    fn unready(&self, sandbox: &DynamicObject) -> Option<Unmet> {
        let suspended = is_to_be_suspended(sandbox)
            .then(|| Unmet::new("SandboxSuspended", "its operatingMode is Suspended"));
        self.fault.clone().or(suspended).or_else(|| self.end()).or_else(|| {
            let lack = match &self.pod {
                _ if is_deleting(sandbox) => "it is being deleted",
                None => "it has no Pod",
                Some(pod) if is_deleting(pod) => "its Pod is being deleted",
                Some(pod) if !is_serving(pod) => "its Pod is not ready",
                _ if sandbox.data["spec"]["service"] == true && self.service.is_none() => "it has no Service",
                _ => return None,
            };
            Some(Unmet::new("DependenciesNotReady", lack))
        })
    }

    fn suspended(&self, sandbox: &DynamicObject) -> Value {
        let is = |what: [&str; 3]| state(sandbox, "Suspended", what);
        match self.stranger {
            _ if !is_to_be_suspended(sandbox) => is(["False", "NotSuspended", ""]),
            Err(error) => is(["Unknown", "PodStateUnknown", &format!("{error:#}")]),
            Ok(Some(stranger)) => is(["False", "PodNotOwned", stranger]),
            Ok(None) if self.pod.is_some() => is(["False", "PodTerminating", ""]),
            Ok(None) => is(["True", "PodTerminated", ""]),
        }
    }

    fn scheduled(&self, sandbox: &DynamicObject) -> Option<Value> {
        let own = condition_of(self.pod.as_ref()?, "PodScheduled");
        let status = own["status"].as_str()?;
        let reason = match text(&own["reason"]) {
            "" if status == "True" => "PodScheduled",
            "" => "PodSchedulingUnknown",
            reason => reason,
        };
        Some(state(sandbox, "PodScheduled", [status, reason, text(&own["message"])]))
    }

    /// A kubelet gives a terminal phase to each Pod that is deleted too. That one is replaced, and clients
    /// must not give up on it.
    fn end(&self) -> Option<Unmet> {
        let status = &self.pod.as_ref().filter(|it| !is_deleting(it))?.data["status"];
        match text(&status["phase"]) {
            "Succeeded" => Some(Unmet::new("PodSucceeded", "its Pod has succeeded")),
            "Failed" => {
                Some(Unmet::new("PodFailed", status["message"].as_str().unwrap_or("its Pod has failed")))
            }
            _ => None,
        }
    }
}
