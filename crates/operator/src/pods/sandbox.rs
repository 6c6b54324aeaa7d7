//! Keeping a Sandbox's volume claims, Service and Pod as its mode and its expiry say.

use anyhow::{Result, ensure};
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject};
use serde_json::json;

use super::children::{Parent, children_of, delete_children, in_the_way};
use super::reporting::{INVALID_CONFIGURATION, expired, fault_in};
use super::resources::{NAME_HASH, controls, time, time_until};
use super::sandbox_status::{self, Observed};
use super::{Leader, idle, pod, service};
use crate::machinery::cache::{Key, Object};
use crate::machinery::conditions::Unmet;
use crate::machinery::objects::{is_deleting, items};

pub const MULTIPLE_PODS: &str = "MultiplePods";

impl Leader<'_> {
    pub(super) async fn keep_sandbox(&self, sandbox: Object) -> Result<()> {
        if let Some(left) = time(&sandbox.data["spec"]["shutdownTime"]).map(time_until) {
            if left.is_zero() {
                return self.expire_sandbox(&sandbox).await;
            }
            self.queues.sandboxes.add_after(Key::of(&sandbox), left);
        }

        self.yield_to_claims().await;
        let (mut volumes, mut service, mut pod) = (Ok(()), Ok(()), Ok(None));
        if !is_deleting(&sandbox) {
            (volumes, service) = (self.keep_volume_claims(&sandbox).await, self.keep_service(&sandbox).await);
            if sandbox_status::is_to_be_suspended(&sandbox) {
                pod = self.remove_pod(&sandbox).await;
            } else {
                // Without its own volume claims, a new Pod could mount another's.
                pod = self.keep_pod(&sandbox, volumes.is_ok()).await.map(|()| None);
            }
        }
        let faults =
            [fault_in(&pod)?, fault_in(&volumes)?, fault_in(&service)?, fault_in(&idle::timeout(&sandbox))?];
        let precedence = |it: &Unmet| (it.reason != MULTIPLE_PODS, it.reason != INVALID_CONFIGURATION);
        let observed = Observed {
            pod: children_of(&sandbox, &self.pods).into_iter().min_by_key(|it| is_deleting(it)),
            service: children_of(&sandbox, &self.services).into_iter().find(|it| !is_deleting(it)),
            stranger: &pod,
            fault: faults.into_iter().flatten().min_by_key(precedence),
        };
        let status = observed.status(&sandbox, &self.model.cluster_domain);
        let sandbox = self.report(&self.sandboxes, &sandbox, status).await?;
        pod.and(volumes).and(service)?;
        self.suspend_if_idle(&sandbox).await
    }

    fn as_parent<'a>(&'a self, sandbox: &'a DynamicObject) -> Parent<'a> {
        Parent { cache: &self.sandboxes, object: sandbox, label: NAME_HASH }
    }

    async fn keep_volume_claims(&self, sandbox: &DynamicObject) -> Result<()> {
        for entry in items(&sandbox.data["spec"]["volumeClaimTemplates"]) {
            let name = pod::volume_claim_name(sandbox, entry);
            self.as_parent(sandbox).child(&self.volume_claims, &name, &|| entry.clone()).await?;
        }
        Ok(())
    }

    async fn keep_service(&self, sandbox: &DynamicObject) -> Result<()> {
        match sandbox.data["spec"]["service"].as_bool() {
            Some(true) => {
                let manifest = || service::manifest(sandbox);
                let service =
                    self.as_parent(sandbox).child(&self.services, &sandbox.name_any(), &manifest).await?;
                if let Some(patch) = service::spec_patch(sandbox, &service) {
                    self.services.change(&service, patch).await?;
                }
                Ok(())
            }
            Some(false) => delete_children(sandbox, &self.services).await,
            None => Ok(()),
        }
    }

    async fn keep_pod(&self, sandbox: &DynamicObject, may_create: bool) -> Result<()> {
        let pods = children_of(sandbox, &self.pods);
        let live: Vec<_> = pods.iter().filter(|it| !is_deleting(it)).map(|it| it.name_any()).collect();
        ensure!(
            live.len() <= 1,
            Unmet::new(MULTIPLE_PODS, format!("it owns the Pods {}; delete all but one", live.join(", ")))
        );
        let name = match live.into_iter().next() {
            Some(name) => name,
            None if pods.is_empty() && may_create => sandbox.name_any(),
            None => return Ok(()),
        };
        let pod = self.as_parent(sandbox).child(&self.pods, &name, &|| pod::manifest(sandbox)).await?;
        if let Some(patch) = pod::metadata_patch(sandbox, &pod) {
            self.pods.change(&pod, patch).await?;
        }
        Ok(())
    }

    /// Describes a Pod that has the Sandbox's name and is not its to delete.
    async fn remove_pod(&self, sandbox: &DynamicObject) -> Result<Option<String>> {
        if !children_of(sandbox, &self.pods).is_empty() {
            return delete_children(sandbox, &self.pods).await.map(|()| None);
        }
        let Some(pod) = self.pods.find(&Key::of(sandbox)).await? else { return Ok(None) };
        if !controls(sandbox, &pod) {
            return Ok(Some(in_the_way(&self.pods, &pod)));
        }
        // The watch does not show it. With its label it will, until the Pod has gone.
        let patch = pod::metadata_patch(sandbox, &pod).unwrap_or_else(|| json!({}));
        self.pods
            .delete(&self.pods.change(&pod, patch).await?, DeleteParams::background())
            .await
            .map(|()| None)
    }

    async fn expire_sandbox(&self, sandbox: &Object) -> Result<()> {
        let status = expired(sandbox, "SandboxExpired", "its shutdownTime has passed");
        let sandbox = self.report(&self.sandboxes, sandbox, status).await?;
        self.remove_pod(&sandbox).await?;
        delete_children(&sandbox, &self.services).await?;
        if sandbox.data["spec"]["shutdownPolicy"] == "Delete" {
            self.sandboxes.delete(&sandbox, DeleteParams::background()).await?;
        }
        Ok(())
    }
}
