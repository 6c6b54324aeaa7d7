//! Serving a trigger.
//!
//! The Pod's agent claims it by writing its node and the snapshot's name in the status. It makes the
//! PodSnapshot before it uploads anything, so nothing in storage is ever without one. A claim that a pass
//! finds at its start was cut short, and is never taken up again: a name, and so a key, seals one snapshot.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;
use tokio::sync::OwnedMutexGuard;

use super::reporting::Finding;
use super::resources::{FINALIZER, ORIGIN_POD, OWNER, Origin, is_usable, namespace_of, owner_of};
use super::{Agent, fit, policy, store, upkeep};
use crate::machinery::cache::{Key, Object};
use crate::machinery::conditions::condition_of;
use crate::machinery::objects::is_deleting;
use crate::pods::resources::{NAME_HASH, age, text};

const TRIGGERED: &str = "Triggered";
const QUEUED: &str = "Queued";
const IN_PROGRESS: &str = "InProgress";
pub const FAILED: &str = "Failed";
pub const STORED: &str = "Stored";
/// Less than the SDK waits.
const LONGEST_UNCLAIMED: Duration = Duration::from_mins(2);
const LONGEST_TAKING: Duration = Duration::from_mins(30);
/// After this, the agent that was taking a snapshot has stopped or is lost.
pub const ABANDONED: Duration = Duration::from_mins(35);
const RECHECK: Duration = Duration::from_secs(5);

impl Agent {
    pub(super) async fn keep_trigger(&self, trigger: Object) -> Result<()> {
        let target = Key::beside(&trigger, text(&trigger.data["spec"]["targetPod"]));
        let (status, here) = (&trigger.data["status"], self.settings.node.as_str());
        let reason = condition_of(&trigger, TRIGGERED)["reason"].as_str();
        let longest_wait = if reason == Some(QUEUED) { ABANDONED } else { LONGEST_UNCLAIMED };
        let outcome = match reason {
            None | Some(QUEUED) if self.leads.get() || self.pods.cache.get(&target).is_some() => {
                let Some(turn) = self.try_turn(&target, &self.triggers.queue, Key::of(&trigger)) else {
                    // Or a leader on another node would take it that this one has no agent.
                    if reason.is_none() && self.pods.cache.get(&target).is_some() {
                        let queued = Finding::unmet(QUEUED, "its Pod has another snapshot under way");
                        self.report(&self.triggers.cache, &trigger, TRIGGERED, queued, json!({})).await?;
                    }
                    return Ok(());
                };
                let pod = self.pods.cache.read(&target).await?;
                match pod.as_ref().map(|pod| (pod, text(&pod.data["spec"]["nodeName"]))) {
                    Some((pod, node)) if node == here => self.claim_and_take(&trigger, pod, turn).await?,
                    None => Err(anyhow!("there is no such Pod")),
                    Some((_, "")) => Err(anyhow!("it is not on a node yet")),
                    Some((_, node)) if age(&trigger) > longest_wait => {
                        Err(anyhow!("no agent for Pod snapshots answers on its node, {node}"))
                    }
                    Some(_) => return self.look_again(&trigger),
                }
            }
            Some(IN_PROGRESS)
                if status["nodeName"] == here || (self.leads.get() && age(&trigger) > ABANDONED) =>
            {
                let name = text(&status["snapshotCreated"]["name"]);
                match self.snapshots.cache.read(&Key::beside(&trigger, name)).await? {
                    Some(snapshot) if is_usable(&snapshot) => Ok(name.into()),
                    // All of it may have reached storage.
                    Some(snapshot) if upkeep::reason(&snapshot).is_none() => {
                        return self.look_again(&trigger);
                    }
                    left => {
                        if let Some(snapshot) = left {
                            self.discard(&snapshot).await?;
                        }
                        Err(anyhow!("its node's agent was stopped meanwhile; trigger another"))
                    }
                }
            }
            None | Some(QUEUED | IN_PROGRESS) => return self.look_again(&trigger),
            Some(_) => return Ok(()),
        };
        self.finish_trigger(&trigger, &target.name, outcome).await
    }

    fn look_again(&self, trigger: &DynamicObject) -> Result<()> {
        self.triggers.queue.add_after(Key::of(trigger), RECHECK);
        Ok(())
    }

    async fn finish_trigger(&self, trigger: &Object, pod: &str, outcome: Result<String>) -> Result<()> {
        let cache = &self.triggers.cache;
        let Some(latest) = cache.get(&Key::of(trigger)).filter(|it| it.uid() == trigger.uid()) else {
            return Ok(());
        };
        let node = &latest.data["status"]["nodeName"];
        // Another node's claim may have come since this pass began.
        if *node != trigger.data["status"]["nodeName"] && *node != self.settings.node {
            return self.look_again(trigger);
        }
        let (finding, status) = match outcome {
            Ok(name) => (
                Finding::met("Complete", format!("made PodSnapshot {name}")).announced(),
                json!({"nodeName": node, "snapshotCreated": {"name": name}}),
            ),
            Err(error) => {
                let error = error.context(format!("cannot take a snapshot of Pod {pod}"));
                (Finding::fault(FAILED, error), json!({"nodeName": node}))
            }
        };
        self.report(cache, &latest, TRIGGERED, finding, status).await.map(drop)
    }

    /// The outer error is the claim's, and the inner one is for the trigger to report.
    async fn claim_and_take(
        &self,
        trigger: &Object,
        pod: &DynamicObject,
        turn: OwnedMutexGuard<()>,
    ) -> Result<Result<String>> {
        let key = Key::beside(pod, &uuid::Uuid::new_v4().to_string());
        let claim = json!({"nodeName": self.settings.node, "snapshotCreated": {"name": key.name}});
        self.report(&self.triggers.cache, trigger, TRIGGERED, Finding::unmet(IN_PROGRESS, ""), claim).await?;
        self.unfinished.borrow_mut().insert(key.name.clone());
        let taken = self.take(pod, &key).await;
        self.unfinished.borrow_mut().remove(&key.name);
        self.snapshots.queue.add(key.clone());
        if taken.is_ok() {
            // Clients order snapshots by their creation, in whole seconds.
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_secs(1)).await;
                drop(turn);
            });
        }
        Ok(taken.map(|()| key.name))
    }

    async fn take(&self, pod: &DynamicObject, key: &Key) -> Result<()> {
        let policies = self.policies_of(pod).await?;
        let policy = match &policies[..] {
            [] => bail!("no PodSnapshotPolicy selects it"),
            [only] => only,
            [one, other, ..] => bail!("two policies select it, {} and {}", one.name_any(), other.name_any()),
        };
        let location = self.location_under(policy).await;
        let location = location.with_context(|| format!("PodSnapshotPolicy {}", policy.name_any()))?;
        let mut labels = policy::group_labels(policy, pod)?;
        let group = policy::as_selector(&labels);
        labels.extend(pod.labels().get(NAME_HASH).map(|hash| (NAME_HASH.into(), hash.clone())));
        labels.insert(OWNER.into(), owner_of(pod));
        fit::check_restorable(pod)?;

        let room = self.checkpoints.acquire().await;
        let reference = self.store.reference(&location, namespace_of(pod), &key.name);
        let objects = self.checkpoint(pod, &reference).await?.objects;
        // One policy's slow storage must not hold up another's Pods.
        drop(room);
        let origin = Origin {
            node: self.settings.node.clone(),
            pod_spec_hash: fit::spec_hash(pod),
            objects: objects.iter().filter_map(|uri| uri.rsplit('/').next()).map(String::from).collect(),
            group,
            location,
            taken_at: Time(Timestamp::now()),
        };
        let snapshot = json!({
            "metadata": {"labels": labels, "annotations": {ORIGIN_POD: pod.name_any()}, "finalizers": [FINALIZER]},
            "spec": {"policyName": policy.name_any(), "origin": origin},
        });
        let publish = async {
            let cache = &self.snapshots.cache;
            cache.create(key, snapshot).await?.context("the snapshot's name is taken")?;
            let upload = tokio::time::timeout(LONGEST_TAKING, self.store.vault.upload(&reference)).await;
            upload.context("the upload did not finish")??;
            let snapshot = cache.find(key).await?.filter(|it| !is_deleting(it));
            let snapshot = snapshot.context("the snapshot was deleted meanwhile")?;
            self.state(&snapshot, Finding::met(STORED, "")).await
        };
        let published = publish.await;
        if published.is_err() {
            store::forget(self.store.vault.clone(), objects).await;
            if let Some(snapshot) = self.snapshots.cache.get(key) {
                // If this fails too, its condition tells.
                let _ = self.discard(&snapshot).await;
            }
        }
        published
    }
}
