//! Golden builds. A build that is cut short by a restart begins again; one that fails is over for good.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use hibernal_api::ate::{self, Progress, SnapshotFidelity};
use hibernal_api::node::{ActorId, Instance, Node, Origin, Stop, Template};
use hibernal_store::{ActorRecord, Record, TemplateRecord, TemplateState};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use crate::errors::{self, Result};
use crate::lifecycle::{self, with_last_lines};
use crate::locks::{Lock, Taker};
use crate::replicas::News;
use crate::{Control, actors, clones, templates};

/// For workloads that have no probe to say when they are ready.
const WARM_UP: Duration = Duration::from_secs(20);
/// How often a build looks again for a worker with room, and for a workload that has ended.
const PATIENCE: Duration = Duration::from_millis(250);
const UPLOAD_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_ERROR: usize = 4096;

pub struct Build {
    progress: Mutex<Progress>,
    cancel: CancellationToken,
}

impl Build {
    pub fn progress(&self) -> Progress {
        self.progress.lock().clone()
    }

    pub fn cancel(&self) {
        self.cancel.cancel();
    }

    fn enter(&self, phase: &str) {
        *self.progress.lock() = Progress { phase: phase.into(), ..Default::default() };
    }

    async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.cancel.run_until_cancelled(work).await.ok_or_else(errors::stopping)
    }

    /// Whether it was a node or the database that failed, and not the template.
    fn may_pass(&self, failure: &Status) -> bool {
        let is_passing = matches!(failure.code(), Code::Unavailable | Code::Aborted);
        is_passing && !self.cancel.is_cancelled() && self.progress().phase != "pulling"
    }

    /// `Reason: detail`, where the reason is the phase that it failed in.
    fn explain(&self, failure: &Status) -> String {
        let reason = match self.progress().phase.as_str() {
            "pulling" => "ImagePullFailed",
            "snapshotting" => "SnapshotFailed",
            "verifying" => "RestoreFailed",
            phase if phase.starts_with("uploading") => "UploadFailed",
            _ => "StartFailed",
        };
        let mut message = format!("{reason}: {}", failure.message());
        message.truncate(message.floor_char_boundary(LONGEST_ERROR));
        message
    }
}

impl Control {
    /// Does nothing if the build is under way or over.
    pub(crate) fn start_build(self: &Arc<Self>, uid: &str) {
        let build = Arc::new(Build { progress: Mutex::default(), cancel: self.stopping.child_token() });
        build.enter("pulling");
        if !Arc::ptr_eq(self.builds.lock().entry(uid.to_owned()).or_insert_with(|| build.clone()), &build) {
            return;
        }
        let (control, uid) = (self.clone(), uid.to_owned());
        self.operations.spawn(async move {
            if let Err(error) = control.build(&uid, &build).boxed().await {
                tracing::warn!("the golden build of template {uid} will be tried again: {}", error.message());
            }
            control.builds.lock().remove(&uid);
            control.spread(News::BuildEnded(uid));
            control.collector.hurry();
        });
    }

    /// On whichever replica it runs. None starts again while the lock is held.
    pub(crate) async fn stop_build(&self, template: &TemplateRecord) -> Result<Lock> {
        let key = lifecycle::key(&templates::golden_name(template))?;
        let mut lock = self.locks.take(&key, Taker::Housekeeping).boxed();
        loop {
            self.spread(News::StopBuild(template.metadata().uid.clone()));
            if let Ok(lock) = tokio::time::timeout(PATIENCE, &mut lock).await {
                return lock;
            }
        }
    }

    async fn build(self: &Arc<Self>, uid: &str, build: &Build) -> Result<()> {
        let name = templates::golden_name(&self.template(uid).await?);
        let lock = match self.locks.take(&lifecycle::key(&name)?, Taker::Sweep).await {
            // Another replica is at it.
            Err(busy) if busy.code() == Code::Aborted => return Ok(()),
            lock => lock?,
        };
        let template = self.template(uid).await?;
        if template.state() != TemplateState::Building {
            return Ok(());
        }
        self.remove_golden_actor(&name).await?;
        self.remove_golden_tag(&template).await?;
        let built = self.make_golden(&template, build).await;
        if !lock.is_held() || self.template(uid).await?.state() != TemplateState::Building {
            return Err(Status::aborted("another replica may have taken it over"));
        }
        if built.is_err() {
            self.cool(uid).await;
        }
        self.remove_golden_actor(&name).await?;
        self.collector.images_changed.notify_one();
        if let Err(failure) = &built
            && build.may_pass(failure)
        {
            return Err(failure.clone());
        }

        let template = self.template(uid).await?;
        let finished = self.update(&template, |template| {
            template.candidate = None;
            match built {
                Ok((golden, time)) => {
                    template.golden = Some(golden);
                    let status = template.golden_status_mut();
                    (status.golden_tag, status.snapshot_time) = (Some(name), Some(time.into()));
                }
                Err(_) if build.cancel.is_cancelled() => {}
                Err(failure) => template.golden_status_mut().error_message = build.explain(&failure),
            }
        });
        let finished = finished.await?;
        if finished.golden.is_some() {
            self.warm_in_background(&finished);
        }
        Ok(())
    }

    /// Also returns when the warm-up ended.
    async fn make_golden(
        &self,
        template: &TemplateRecord,
        build: &Build,
    ) -> Result<(ate::Snapshot, SystemTime)> {
        let worker = self.pull_for(template, build).await?;
        build.enter("starting");
        let actor = self.start_golden_actor(template, worker, build).await?;
        let (id, node) = (lifecycle::id(&actor)?, self.host(&actor).await?);
        if template.template.containers.iter().any(|it| it.wakeup_probe.is_none() && !it.guest_only) {
            build.enter("warming");
            for _ in 0..WARM_UP.as_millis() / PATIENCE.as_millis() {
                build.unless_cancelled(tokio::time::sleep(PATIENCE)).await?;
                check_alive(&*node, &id).await?;
            }
        }
        let time = SystemTime::now();

        build.enter("snapshotting");
        let capture = self.capture(&actor, template, true, SnapshotFidelity::Unspecified).await;
        let capture = check_alive(&*node, &id).await.and(capture)?;
        self.record_capture(template, &capture, |it| it.candidate = Some(capture.snapshot.clone())).await?;
        node.stop(&id, Stop::Discard).await?;

        build.enter("verifying");
        let with_golden =
            Template { golden: Some(capture.reference.clone()), ..self.for_node(template).await? };
        node.verify_golden(&with_golden, &build.cancel).await?;

        build.enter("uploading");
        while let Err(failure) = build.unless_cancelled(node.upload(&capture.reference)).await? {
            if failure.code() != Code::Unavailable || node.glance(Vec::new()).await.is_err() {
                return Err(failure);
            }
            build.enter(&format!("uploading: {}", failure.message()));
            build.unless_cancelled(tokio::time::sleep(UPLOAD_PAUSE)).await?;
        }
        let mut golden = capture.snapshot;
        golden.set_durable();
        self.create_golden_tag(template, &golden).await?;
        Ok((golden, time))
    }

    /// Returns the worker that has the images.
    async fn pull_for(&self, template: &TemplateRecord, build: &Build) -> Result<String> {
        let report = |progress| *build.progress.lock() = progress;
        loop {
            if let Ok(member) = self.any_member(self.fleet.suited_to(template).collect()).await {
                build.enter("pulling");
                let node = self.fleet.node(&member, 0);
                let pull = async {
                    for reference in template.template.image_references() {
                        node.pull_image(reference, &report).await?;
                    }
                    Ok(member.name().to_owned())
                };
                let pulled = build.unless_cancelled(pull).await?;
                if pulled.is_ok() || self.fleet.answers(&member).await {
                    return pulled;
                }
            }
            build.enter("waiting: no worker answers");
            build.unless_cancelled(tokio::time::sleep(PATIENCE)).await?;
        }
    }

    async fn start_golden_actor(
        &self,
        template: &TemplateRecord,
        worker: String,
        build: &Build,
    ) -> Result<ActorRecord> {
        let name = templates::golden_name(template);
        let metadata = clones::named(&name);
        let actor = ate::Actor {
            metadata: Some(metadata),
            actor_template: Some(template.reference()),
            ..Default::default()
        };
        let mut actor = self
            .create(ActorRecord {
                is_golden: true,
                template_policy: None,
                visited: vec![worker],
                ..actors::new_actor(actor, template)
            })
            .await?;
        loop {
            match self.wake(actor, template, Origin::GoldenBuild, None, build.cancel.clone()).await {
                Err(full) if full.code() == Code::ResourceExhausted => {
                    build.enter(&format!("waiting: {}", full.message()));
                    build.unless_cancelled(tokio::time::sleep(PATIENCE)).await?;
                    actor = self.addressed(&name).await?;
                }
                woken => return woken,
            }
        }
    }

    async fn remove_golden_actor(&self, name: &ate::ObjectRef) -> Result<()> {
        match self.find::<ActorRecord>(name).await? {
            Some(actor) if actor.is_golden => self.remove_actor(&actor).await.map(drop),
            _ => Ok(()),
        }
    }
}

async fn check_alive(node: &dyn Node, actor: &ActorId) -> Result<()> {
    match node.instance(actor).await? {
        Some(Instance { crash: Some(crash), .. }) => Err(Status::internal(with_last_lines(&crash))),
        Some(_) => Ok(()),
        None => Err(Status::unavailable("its sandbox is gone")),
    }
}
