//! Which snapshot a Pod starts from, and its condition `PodRestored`.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hibernal_sandbox::blocking;
use hibernal_snapshot::tree::Target;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::calls::{Call, PodId};
use super::checkpoint::NOT_WRAPPED;
use super::record::{Restore, Start};
use super::reporting::Finding;
use super::resources::{
    OWNER, Origin, SNAPSHOT, WANTED_SNAPSHOT, group_of, is_usable, namespace_of, newest_first, owner_of,
    policy_of, uid_of,
};
use super::runsc::Runsc;
use super::{Agent, fit, policy};
use crate::machinery::cache::{Key, Object};
use crate::machinery::objects::POD;
use crate::pods::resources::NAME_HASH;

const RESTORED: &str = "PodRestored";
const RESTORE_FAILED: &str = "RestoreFailed";
const STARTED_COLD: &str = "StartedCold";

impl Agent {
    pub(super) async fn answer(&self, call: Call) -> Result<Option<Restore>> {
        match call {
            Call::Begin { pod, runsc } => {
                let pod = self.read_pod(&pod).await?;
                let plan = self.plan(&pod, &runsc).await;
                if let Err(error) = &plan {
                    self.tell(&pod, Finding::fault(RESTORE_FAILED, error)).await?;
                }
                return plan;
            }
            Call::CheckImage { sandbox, container, image } => {
                let found = self.containerd.image_of(&sandbox, &container).await?;
                ensure!(found == image, "its image is now {found}, and was {image}");
            }
            Call::Publish { pod } => {
                self.images.borrow_mut().remove(&pod.uid);
                self.publish(&pod).await?;
            }
        }
        Ok(None)
    }

    pub(super) async fn keep_pod(&self, pod: Object) -> Result<()> {
        if self.finding(&pod)?.is_some_and(|it| it.is_news(&pod, RESTORED)) {
            let Key { namespace, name } = Key::of(&pod);
            self.publish(&PodId { namespace, name, uid: uid_of(&pod).into() }).await?;
        }
        Ok(())
    }

    async fn read_pod(&self, id: &PodId) -> Result<DynamicObject> {
        let found = POD.within(&self.client, &id.namespace).get(&id.name).await?;
        found.filter(|it| uid_of(it) == id.uid).context("the API server does not have this Pod")
    }

    async fn publish(&self, pod: &PodId) -> Result<()> {
        let _publishing = self.publishing.lock().await;
        let pod = self.read_pod(pod).await?;
        match self.finding(&pod)? {
            Some(finding) => self.tell(&pod, finding).await,
            None => Ok(()),
        }
    }

    async fn tell(&self, pod: &DynamicObject, finding: Finding) -> Result<()> {
        if finding.is_news(pod, RESTORED) {
            let pods = POD.within(&self.client, namespace_of(pod));
            pods.set_condition(pod, finding.condition(pod, RESTORED)).await?;
            self.announce(POD, pod, &finding).await;
        }
        Ok(())
    }

    /// What the wrapper's record says.
    fn finding(&self, pod: &DynamicObject) -> Result<Option<Finding>> {
        let ignored = |why: &str| {
            let name = wanted_by(pod)?;
            Some(Finding::fault(STARTED_COLD, format!("not restored from PodSnapshot {name}: {why}")))
        };
        Ok(match self.records.read(uid_of(pod))?.map(|it| it.start) {
            None if pod.data["status"]["phase"] == "Running" => ignored(NOT_WRAPPED),
            None => None,
            Some(Start::Cold) => ignored("it was running before that was named; suspend and resume it"),
            Some(Start::Restoring(Restore { snapshot, trouble: None, .. })) => {
                Some(Finding::unmet("Restoring", format!("from PodSnapshot {snapshot}")))
            }
            Some(Start::Restoring(Restore { snapshot, trouble: Some(cause), .. })) => Some(Finding::fault(
                RESTORE_FAILED,
                format!("cannot restore PodSnapshot {snapshot}: {cause}"),
            )),
            Some(Start::Restored { snapshot }) => {
                Some(Finding::met("Restored", format!("restored from PodSnapshot {snapshot}")).announced())
            }
            Some(Start::Restarted { snapshot }) => Some(Finding::fault(
                STARTED_COLD,
                format!("its sandbox ended after it was restored from PodSnapshot {snapshot}"),
            )),
        })
    }

    /// `None` for a cold start. An error keeps the Pod from starting.
    async fn plan(&self, pod: &DynamicObject, runsc: &Runsc) -> Result<Option<Restore>> {
        let policies = self.policies_of(pod).await?;
        let name = match wanted_by(pod) {
            Some(name) => name.to_owned(),
            None => match self.newest_for(pod, &policies).await? {
                Some(name) => name,
                None => return Ok(None),
            },
        };
        let prepare = async {
            let snapshot = self.snapshots.cache.read(&Key::beside(pod, &name)).await?;
            let snapshot =
                snapshot.with_context(|| format!("namespace {} has none so named", namespace_of(pod)))?;
            check_fit(&snapshot, pod, &policies)?;
            self.fetch(&snapshot, pod, runsc).await
        };
        prepare.await.map(Some).with_context(|| format!("cannot restore PodSnapshot {name}"))
    }

    /// For a Pod that names none. If it passes one over, it tells the Pod why.
    async fn newest_for(&self, pod: &DynamicObject, policies: &[DynamicObject]) -> Result<Option<String>> {
        let mut selectors = vec![format!("{OWNER}={}", owner_of(pod))];
        let groups = policies.iter().filter_map(|it| policy::group_labels(it, pod).ok());
        selectors.extend(groups.filter(|it| !it.is_empty()).map(|it| policy::as_selector(&it)));
        let mut candidates = Vec::new();
        for selector in selectors {
            candidates.extend(SNAPSHOT.within(&self.client, namespace_of(pod)).list(&selector).await?);
        }
        candidates.retain(is_usable);
        candidates.sort_by(newest_first);

        let check = |it| check_inheritance(it, pod).and_then(|()| check_fit(it, pod, policies));
        if let Some(fitting) = candidates.iter().find(|it| check(it).is_ok()) {
            return Ok(Some(fitting.name_any()));
        }
        if let Some((name, Err(why))) = candidates.first().map(|it| (it.name_any(), check(it))) {
            let why = why.context(format!("not restored from PodSnapshot {name}"));
            self.tell(pod, Finding::fault(STARTED_COLD, why)).await?;
        }
        Ok(None)
    }

    /// Fills the Pod's emptyDirs, and puts the checkpoint where `runsc` can read it.
    async fn fetch(&self, snapshot: &Object, pod: &DynamicObject, runsc: &Runsc) -> Result<Restore> {
        let (name, location) = (snapshot.name_any(), Origin::of(snapshot)?.location);
        let stored =
            self.store.vault.open(&self.store.reference(&location, namespace_of(pod), &name)).await?;
        let (saved, build) = (&stored.manifest().provenance, self.builds.examine(runsc).await?);
        ensure!(
            saved.runsc_digest == build.digest,
            "it was taken with another runsc: its BLAKE3 digest is {:.16}, and that of {} is {:.16}",
            saved.runsc_digest,
            runsc.binary.display(),
            build.digest
        );
        if let Some(feature) = saved.cpu_features.iter().find(|it| !build.cpu_features.contains(it)) {
            bail!("it needs the CPU feature {feature}, which this node lacks");
        }
        for (tree, dir) in self.empty_dirs(pod) {
            let staged = stored.stage(&tree).await?.with_context(|| format!("it has no {tree}"))?;
            blocking(move || {
                let fill = || anyhow::Ok(staged.unpack(emptied(&dir)?.as_fd(), Target::Empty, None)?);
                fill().with_context(|| format!("cannot fill {}", dir.display()))
            })
            .await?;
        }
        let image = stored.memory().await?.context("it has no memory")?;

        let mut status = snapshot.data["status"].clone();
        status["lastAccessTime"] = json!(Time(Timestamp::now()));
        // It is overtaken only by another restore, or by the snapshot's deletion.
        let _ = self.snapshots.cache.set_status(snapshot, &status).await;
        let images = saved.images.iter().filter_map(|it| it.split_once('='));
        let awaited = images.map(|(container, image)| (container.into(), image.into())).collect();
        let path = image.path().into();
        self.images.borrow_mut().insert(uid_of(pod).into(), image);
        Ok(Restore { snapshot: name, image: path, awaited, finished: fit::finished(pod), trouble: None })
    }
}

fn wanted_by(pod: &DynamicObject) -> Option<&str> {
    pod.annotations().get(WANTED_SNAPSHOT).map(String::as_str).filter(|it| !it.is_empty())
}

/// Unasked, a Pod gets another owner's memory only from a group that the policy made to be shared.
fn check_inheritance(snapshot: &DynamicObject, pod: &DynamicObject) -> Result<()> {
    let is_own = snapshot.labels().get(OWNER).is_some_and(|it| it == owner_of(pod));
    let group = group_of(snapshot);
    ensure!(
        is_own || !(group.is_empty() || group.contains(NAME_HASH)),
        "it belongs to an earlier or another Sandbox; name it in the annotation {WANTED_SNAPSHOT} to use it"
    );
    Ok(())
}

fn check_fit(snapshot: &DynamicObject, pod: &DynamicObject, policies: &[DynamicObject]) -> Result<()> {
    ensure!(is_usable(snapshot), "it is not Ready, or is being deleted");
    let (origin, policy) = (Origin::of(snapshot)?, policy_of(snapshot));
    ensure!(
        policies.iter().any(|it| it.name_any() == policy),
        "its policy, {policy}, does not select this Pod"
    );
    let mut group = origin.group.split(',').filter_map(|it| it.split_once('='));
    if let Some((key, value)) = group.find(|(key, value)| pod.labels().get(*key).is_none_or(|it| it != value))
    {
        bail!("it is of another group: the Pod lacks the label {key}={value}");
    }
    ensure!(origin.pod_spec_hash == fit::spec_hash(pod), "it was taken of a Pod with another spec");
    fit::check_restorable(pod)
}

/// An earlier try may have filled it.
fn emptied(dir: &Path) -> std::io::Result<File> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())
        } else {
            fs::remove_file(entry.path())
        }?;
    }
    File::open(dir)
}
