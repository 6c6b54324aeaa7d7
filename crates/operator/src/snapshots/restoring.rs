//! Which snapshot a Pod starts from, and its condition `PodRestored`.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hibernal_api::names::is_subdomain;
use hibernal_sandbox::blocking;
use hibernal_snapshot::StagedTree;
use hibernal_snapshot::tree::Target;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;
use tokio::sync::OwnedMutexGuard;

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
use crate::machinery::conditions::condition_of;
use crate::machinery::objects::{POD, is_deleting};
use crate::pods::resources::NAME_HASH;

const RESTORED: &str = "PodRestored";
const RESTORING: &str = "Restoring";
const RESTORE_FAILED: &str = "RestoreFailed";
const STARTED_COLD: &str = "StartedCold";

/// A Pod's lock in `starts`. Work on its emptyDirs holds it, since that goes on after its call is dropped.
type Starting = Arc<OwnedMutexGuard<()>>;

enum Choice {
    Snapshot(String),
    /// With why the newest was passed over, if there is one.
    Cold(Option<anyhow::Error>),
}

impl Agent {
    pub(super) async fn answer(&self, call: Call) -> Result<Option<Restore>> {
        match call {
            Call::Begin { pod, runsc } => {
                let starting = self.starts.get_or(pod.uid.clone(), Default::default).lock_owned().await;
                let pod = self.read_pod(&pod).await?;
                let plan = self.plan(&pod, &runsc, &Arc::new(starting)).await;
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

    pub(super) async fn keep_condition(&self, pod: &DynamicObject) -> Result<()> {
        if self.finding(pod)?.is_some_and(|it| it.is_news(pod, RESTORED)) {
            let Key { namespace, name } = Key::of(pod);
            self.publish(&PodId { namespace, name, uid: uid_of(pod).into() }).await?;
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
            None if pod.data["status"]["phase"] == "Running" && !is_held_back(pod) => ignored(NOT_WRAPPED),
            None => None,
            Some(Start::Cold) => ignored("it was running before that was named; suspend and resume it"),
            Some(Start::Restoring(Restore { snapshot, trouble: None, .. })) => Some(restoring(&snapshot)),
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
    async fn plan(&self, pod: &DynamicObject, runsc: &Runsc, starting: &Starting) -> Result<Option<Restore>> {
        let policies = self.policies_of(pod).await?;
        let name = match self.choose(pod, &policies).await? {
            Choice::Snapshot(name) => name,
            Choice::Cold(why) => return self.start_cold(pod, why, starting).await.map(|()| None),
        };
        let prepare = async {
            ensure!(is_subdomain(&name), "that is no name of a resource");
            let (cache, key) = (&self.snapshots.cache, Key::beside(pod, &name));
            let snapshot = cache.read(&key).await?;
            let snapshot =
                snapshot.with_context(|| format!("namespace {} has none so named", namespace_of(pod)))?;
            check_fit(&snapshot, pod, &policies)?;
            // First, so that a cold start after this try knows to undo it.
            if !is_held_back(pod) {
                self.tell(pod, restoring(&name)).await?;
            }
            let fetched = self.fetch(&snapshot, pod, runsc, starting).await;
            // What came after the deletion was not dropped with it.
            if cache.find(&key).await?.is_none() {
                self.store.forget_later(&snapshot);
                bail!("it was deleted meanwhile");
            }
            fetched
        };
        prepare.await.map(Some).with_context(|| format!("cannot restore PodSnapshot {name}"))
    }

    async fn start_cold(
        &self,
        pod: &DynamicObject,
        mut why: Option<anyhow::Error>,
        starting: &Starting,
    ) -> Result<()> {
        if is_held_back(pod) {
            for (_, dir) in self.empty_dirs(pod) {
                refill(dir, None, starting.clone()).await?;
            }
            why.get_or_insert_with(|| anyhow!("it was held back, and now has no snapshot to start from"));
        }
        match why {
            Some(why) => self.tell(pod, Finding::fault(STARTED_COLD, why)).await,
            None => Ok(()),
        }
    }

    /// The one that the Pod names, or else the newest that it may have.
    async fn choose(&self, pod: &DynamicObject, policies: &[DynamicObject]) -> Result<Choice> {
        if let Some(name) = wanted_by(pod) {
            return Ok(Choice::Snapshot(name.into()));
        }
        let mut selectors = vec![format!("{OWNER}={}", owner_of(pod))];
        let groups = policies.iter().filter_map(|it| policy::group_labels(it, pod).ok());
        selectors.extend(groups.filter(|it| !it.is_empty()).map(|it| policy::as_selector(&it)));
        let mut candidates = Vec::new();
        for selector in selectors {
            candidates.extend(SNAPSHOT.within(&self.client, namespace_of(pod)).list(&selector).await?);
        }
        candidates.retain(|it| !is_deleting(it));
        candidates.sort_by(newest_first);

        let check = |it| check_inheritance(it, pod).and_then(|()| check_fit(it, pod, policies));
        if let Some(fitting) = candidates.iter().find(|it| check(it).is_ok()) {
            return Ok(Choice::Snapshot(fitting.name_any()));
        }
        Ok(Choice::Cold(candidates.first().and_then(|it| {
            check(it).with_context(|| format!("not restored from PodSnapshot {}", it.name_any())).err()
        })))
    }

    /// Fills the Pod's emptyDirs, and puts the checkpoint where `runsc` can read it.
    async fn fetch(
        &self,
        snapshot: &Object,
        pod: &DynamicObject,
        runsc: &Runsc,
        starting: &Starting,
    ) -> Result<Restore> {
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
            refill(dir, Some(staged), starting.clone()).await?;
        }
        let image = stored.memory().await?.context("it has no memory")?;

        let mut status = snapshot.data["status"].clone();
        status["lastAccessTime"] = json!(Time(Timestamp::now()));
        // It is overtaken only by another restore, or by the snapshot's deletion.
        let _ = self.snapshots.cache.set_status(snapshot, &status).await;
        let images = saved.images.iter().filter_map(|it| it.split_once('='));
        let awaited = images.map(|(container, image)| (container.into(), image.into())).collect();
        let path = image.path().into();
        // Nothing would unpin it for a Pod that has gone.
        if self.pods.cache.find(&Key::of(pod)).await?.is_some_and(|it| it.uid() == pod.uid()) {
            self.images.borrow_mut().insert(uid_of(pod).into(), image);
        }
        Ok(Restore { snapshot: name, image: path, awaited, finished: fit::finished(pod), trouble: None })
    }
}

fn restoring(snapshot: &str) -> Finding {
    Finding::unmet(RESTORING, format!("from PodSnapshot {snapshot}"))
}

fn is_held_back(pod: &DynamicObject) -> bool {
    matches!(condition_of(pod, RESTORED)["reason"].as_str(), Some(RESTORING | RESTORE_FAILED))
}

fn wanted_by(pod: &DynamicObject) -> Option<&str> {
    pod.annotations().get(WANTED_SNAPSHOT).map(String::as_str).filter(|it| !it.is_empty())
}

/// Unasked, a Pod gets another owner's memory only from a group that the policy made to be shared.
fn check_inheritance(snapshot: &DynamicObject, pod: &DynamicObject) -> Result<()> {
    let is_own = snapshot.labels().get(OWNER).is_some_and(|it| *it == owner_of(pod));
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
async fn refill(dir: PathBuf, contents: Option<StagedTree>, starting: Starting) -> Result<()> {
    blocking(move || {
        let _starting = starting;
        let fill = || {
            let root = emptied(&dir)?;
            anyhow::Ok(contents.map_or(Ok(()), |it| it.unpack(root.as_fd(), Target::Empty, None))?)
        };
        fill().with_context(|| format!("cannot fill {}", dir.display()))
    })
    .await
}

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
