//! Everything that one wake needs, resolved, and the steps from that to a running sandbox.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use hibernal_api::ate::{ActorCrash, SnapshotFidelity};
use hibernal_api::fidelity::Ceiling;
use hibernal_api::node::{Origin, Template};
use hibernal_sandbox::{Sandbox, Spec, Tree, VolumeSource, Workload, WorkloadKind, blocking};
use hibernal_snapshot::tree::Target;
use hibernal_snapshot::view::View;
use hibernal_snapshot::{Pin, Provenance, Snapshot, StagedTree, Stamps, TreeSummary};

use crate::fit::Fit;
use crate::machine::Machine;
use crate::volumes::{self, Mounted};
use crate::{crash, images, probe, workload};

pub const NOT_RESTORED: &str = "cannot restore its memory";
/// Up to this, copying files into a prepared sandbox is quicker than preparing one round them.
const FEW_ENTRIES: u64 = 256;
const FEW_BYTES: u64 = 16 << 20;

pub struct Launch {
    pub template: Template,
    pub spec: Spec,
    /// For the snapshots of the instance.
    pub provenance: Provenance,
    pub fidelity: SnapshotFidelity,
    /// Why the fidelity is not the highest.
    pub reason: String,
    pub needs_other_worker: bool,
    workloads: Vec<Workload>,
    snapshot: Option<Snapshot>,
    /// The snapshot's root file system changes are used, and are the actor's own and not a shared base.
    owns_roots: bool,
}

/// The trees of a launch, in its order, ready to unpack.
#[derive(Clone)]
pub struct Files(Arc<Vec<StagedTree>>);

/// A directory that the runtime can restore from.
pub enum Memory {
    Image(Pin),
    View(View),
}

impl Memory {
    fn path(&self) -> PathBuf {
        match self {
            Self::Image(pin) => pin.path().into(),
            Self::View(view) => view.path(),
        }
    }
}

impl Launch {
    pub async fn plan(
        machine: &Arc<Machine>,
        template: Template,
        origin: &Origin,
        mounted: Mounted,
    ) -> Result<Arc<Self>> {
        let definition = &template.definition;
        let images = images::of_template(&machine.all_images().await?, definition).await?;
        let (reference, ceiling) = match origin {
            Origin::GoldenBuild => (None, Ceiling::NONE),
            Origin::Template => (template.golden.as_ref(), Ceiling::NONE),
            Origin::Snapshot(snapshot, ceiling) => (Some(snapshot), *ceiling),
        };
        let mut snapshot = match reference {
            Some(reference) => Some(machine.vault.open(reference).await.context("cannot open its snapshot")?),
            None => None,
        };
        let unusable = snapshot.as_ref().and_then(|snapshot| volumes::why_unusable(snapshot, &mounted));
        snapshot.take_if(|_| unusable.is_some());
        let roots: Vec<_> = definition.containers.iter().map(|it| Tree::Rootfs(&it.name).name()).collect();
        let Fit { fidelity, reason, needs_other_worker, runtime } =
            Fit::of(machine, snapshot.as_ref(), &roots[0], ceiling).await?;
        let mut spec = workload::spec(definition, &images, runtime);
        spec.volumes.extend(mounted.into_iter().map(|(name, path)| (name, VolumeSource::External(path))));
        let reason = unusable.unwrap_or(reason);

        let with_roots = snapshot.as_ref().filter(|_| fidelity >= SnapshotFidelity::Rootfs);
        let owns_roots = with_roots.is_some() && *origin != Origin::Template;
        let base = with_roots.and_then(|snapshot| match owns_roots {
            true => snapshot.manifest().provenance.base.clone(),
            false => Some(snapshot.as_base(&roots)),
        });
        if let Some(base) = &base {
            let layers = machine.bases.layers(&machine.vault, &base.snapshot(), &roots).await;
            for (container, layer) in
                spec.containers.iter_mut().zip(layers.context("cannot use its golden snapshot")?)
            {
                container.layers.insert(0, layer);
            }
        }
        if let Some(snapshot) = with_roots.filter(|_| fidelity == SnapshotFidelity::Memory) {
            let saved = &snapshot.manifest().provenance;
            (spec.limits.disk_bytes, spec.limits.processes) = (saved.disk_bytes, saved.processes);
        }
        let provenance = Provenance {
            runsc_digest: spec.runtime.id.kernel.clone(),
            guest_digest: spec.runtime.id.guest.clone(),
            images: definition.image_references().map(String::from).collect(),
            base,
            disk_bytes: spec.limits.disk_bytes,
            processes: spec.limits.processes,
            cpu_features: machine.runtimes.cpu_features(&spec.runtime.id),
        };
        let workloads = (definition.containers.iter().enumerate())
            .map(|(index, container)| workload::workload(index, container, &images[&container.image].config))
            .collect();
        Ok(Arc::new(Self {
            template,
            spec,
            provenance,
            fidelity,
            reason,
            needs_other_worker,
            workloads,
            snapshot,
            owns_roots,
        }))
    }

    /// The size of the memory that it restores. Without any, the workloads start anew.
    pub fn memory_bytes(&self) -> Option<u64> {
        self.with_memory()?.manifest().memory_bytes()
    }

    pub fn fetched_bytes(&self) -> u64 {
        self.snapshot.as_ref().map_or(0, Snapshot::fetched_bytes)
    }

    /// A golden's image is written out, since it is restored again and again. So is a microVM's, which
    /// is mapped for as long as it runs.
    pub async fn memory(&self, machine: &Machine) -> Result<Option<Memory>> {
        let Some(snapshot) = self.with_memory() else { return Ok(None) };
        if self.owns_roots
            && self.spec.runtime.monitor.is_none()
            && let Some(view) = snapshot.view_memory((machine.view_server)()).await?
        {
            return Ok(Some(Memory::View(view)));
        }
        Ok(snapshot.memory().await?.map(Memory::Image))
    }

    pub async fn expand_memory(&self) -> Result<()> {
        let Some(snapshot) = self.with_memory() else { return Ok(()) };
        Ok(snapshot.expand_memory().await?)
    }

    pub async fn files(&self) -> Result<Files> {
        let mut staged = Vec::new();
        for (tree, snapshot, _) in self.trees() {
            staged.extend(snapshot.stage(&tree.name()).await?);
        }
        Ok(Files(Arc::new(staged)))
    }

    /// Whether [`Self::fill`] is the better way to a sandbox.
    pub fn suits_prepared(&self) -> bool {
        let roots = self.trees().filter(|(tree, ..)| matches!(tree, Tree::Rootfs(_)));
        are_few(roots.map(|(.., summary)| summary))
    }

    /// Puts the files into a prepared sandbox.
    pub async fn fill(self: &Arc<Self>, files: &Files, sandbox: &Arc<Sandbox>) -> Result<Option<Stamps>> {
        let (launch, files, sandbox) = (self.clone(), files.clone(), sandbox.clone());
        blocking(move || launch.unpack(&files, Target::Merged, |tree| sandbox.merged(tree))).await
    }

    /// Makes a sandbox round the files.
    pub async fn prepare(
        self: &Arc<Self>,
        files: &Files,
        machine: &Arc<Machine>,
        background: bool,
    ) -> Result<(Sandbox, Option<Stamps>)> {
        let (launch, files, disks) = (self.clone(), files.clone(), machine.clone());
        let filled = blocking(move || {
            let disk = disks.host.empty_disk(launch.spec.limits.disk_bytes)?;
            launch.unpack(&files, Target::Empty, |tree| Ok(disk.tree(tree)?)).map(|stamps| (disk, stamps))
        });
        let (disk, stamps) = filled.await?;
        Ok((machine.host.prepare(self.spec.clone(), disk, background).await?, stamps))
    }

    /// Restores or boots the workloads. `lazily` lets them go on before all their memory has loaded.
    pub async fn start(
        &self,
        sandbox: &Sandbox,
        memory: Option<Memory>,
        lazily: bool,
        exit_code: Option<i32>,
    ) -> Result<(), Box<ActorCrash>> {
        let unless_completed = |workload: &Workload| match (workload.kind, exit_code) {
            (WorkloadKind::Job, Some(code)) => {
                Workload { kind: WorkloadKind::Completed { code }, ..workload.clone() }
            }
            _ => workload.clone(),
        };
        let started = match &memory {
            Some(image) => sandbox.restore(&image.path(), lazily).await.context(NOT_RESTORED),
            None => sandbox
                .start(self.workloads.iter().map(unless_completed).collect())
                .await
                .context("cannot start the sandbox"),
        };
        started.map_err(|error| crash::of_start(sandbox, &error))
    }

    pub async fn until_ready(&self, sandbox: &Sandbox) -> Result<(), Box<ActorCrash>> {
        let ready = async { probe::pass_all(sandbox.network(), &self.template.definition).await };
        tokio::select! {
            biased;
            end = sandbox.ended() => Err(crash::of_end(end, sandbox)),
            _ = sandbox.completed() => Ok(()),
            ready = ready => ready.map_err(|error| crash::of_start(sandbox, &error)),
        }
    }

    fn with_memory(&self) -> Option<&Snapshot> {
        self.snapshot.as_ref().filter(|_| self.fidelity == SnapshotFidelity::Memory)
    }

    fn unpack(
        &self,
        files: &Files,
        roots: Target,
        open: impl Fn(Tree<'_>) -> Result<OwnedFd>,
    ) -> Result<Option<Stamps>> {
        let mut stamps = self.snapshot.as_ref().map(Snapshot::new_stamps).transpose()?;
        for ((tree, ..), staged) in self.trees().zip(files.0.iter()) {
            let target = if matches!(tree, Tree::Rootfs(_)) { roots } else { Target::Empty };
            staged.unpack(open(tree)?.as_fd(), target, stamps.as_mut())?;
        }
        Ok(stamps)
    }

    fn trees(&self) -> impl Iterator<Item = (Tree<'_>, &Snapshot, TreeSummary)> {
        self.spec.trees(self.owns_roots).filter_map(|tree| {
            let snapshot = self.snapshot.as_ref()?;
            Some((tree, snapshot, snapshot.manifest().tree(&tree.name())?))
        })
    }
}

pub fn are_few(trees: impl Iterator<Item = TreeSummary>) -> bool {
    let (mut entries, mut bytes, mut has_redirects) = (0, 0, false);
    for tree in trees {
        entries += tree.entries;
        bytes += tree.bytes;
        has_redirects |= tree.has_redirects;
    }
    entries <= FEW_ENTRIES && bytes <= FEW_BYTES && !has_redirects
}
