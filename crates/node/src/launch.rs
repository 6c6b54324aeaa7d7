//! Everything that one wake needs, resolved, and the steps from that to a running sandbox.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use hibernal_api::ate::{ActorCrash, SnapshotFidelity};
use hibernal_api::node::{Origin, Template};
use hibernal_sandbox::{RuntimeId, Sandbox, Spec, Tree, Workload, blocking};
use hibernal_snapshot::tree::Target;
use hibernal_snapshot::{Provenance, Snapshot, TreeSummary};

use crate::machine::{Machine, snapshot_id};
use crate::{crash, images, probe, workload};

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
    pub reason: &'static str,
    /// The image to restore, and its size. Without one the workloads start anew.
    pub memory: Option<(PathBuf, u64)>,
    workloads: Vec<Workload>,
    snapshot: Option<Snapshot>,
    /// The snapshot's root file system changes are the actor's own, and not a shared base.
    owns_roots: bool,
}

impl Launch {
    pub async fn plan(machine: &Arc<Machine>, template: Template, origin: &Origin) -> Result<Arc<Self>> {
        let definition = &template.definition;
        let images = images::of_template(&machine.images, definition).await?;
        let uri = match origin {
            Origin::GoldenBuild => None,
            Origin::Template => template.golden.as_ref(),
            Origin::Snapshot(uri) | Origin::VolumesOf(uri) => Some(uri),
        };
        let snapshot = match uri {
            Some(uri) => Some(machine.open_snapshot(uri).await.context("cannot open its snapshot")?),
            None => None,
        };
        let has_roots = |snapshot: &&Snapshot| {
            let first = Tree::Rootfs(&definition.containers[0].name).name();
            !matches!(origin, Origin::VolumesOf(_)) && snapshot.manifest().trees.contains_key(&first)
        };
        let with_roots = snapshot.as_ref().filter(has_roots);
        let saved = with_roots.map(|snapshot| &snapshot.manifest().provenance);

        let saved_runtime = saved.and_then(|saved| {
            machine
                .runtimes
                .find(&RuntimeId { runsc: saved.runsc_digest.clone(), guest: saved.guest_digest.clone() })
        });
        let saved_memory = with_roots.and_then(Snapshot::memory);
        let (memory, runtime, lost_runtime) = match (saved_memory, saved_runtime) {
            (Some(memory), Some(runtime)) => (Some(memory), runtime, false),
            (memory, _) => (None, machine.runtimes.current().clone(), memory.is_some()),
        };
        let mut spec = workload::spec(definition, &images, runtime);
        if let Some(saved) = saved {
            (spec.limits.disk_bytes, spec.limits.processes) = (saved.disk_bytes, saved.processes);
        }

        let owns_roots = saved.is_some() && *origin != Origin::Template;
        let golden_id = match (saved, uri) {
            (Some(saved), _) if owns_roots => saved.golden_id.as_str(),
            (Some(_), Some(golden)) => snapshot_id(golden),
            _ => "",
        };
        if !golden_id.is_empty() {
            add_base(machine, &template, golden_id, &mut spec)
                .await
                .context("cannot use its golden snapshot")?;
        }

        const BY_TEMPLATE: &str = "the template's preferred fidelity keeps no more";
        let (fidelity, reason) = match origin {
            _ if memory.is_some() => (SnapshotFidelity::Memory, ""),
            _ if lost_runtime => (SnapshotFidelity::Rootfs, "the runtime that saved its memory is gone"),
            _ if saved.is_some() => (SnapshotFidelity::Rootfs, BY_TEMPLATE),
            Origin::VolumesOf(_) => (SnapshotFidelity::Volumes, "its template has changed"),
            _ if snapshot.is_some() => (SnapshotFidelity::Volumes, BY_TEMPLATE),
            _ => (SnapshotFidelity::Unspecified, ""),
        };
        let provenance = Provenance {
            runsc_digest: spec.runtime.id.runsc.clone(),
            guest_digest: spec.runtime.id.guest.clone(),
            images: definition.image_references().map(String::from).collect(),
            golden_id: golden_id.to_owned(),
            disk_bytes: spec.limits.disk_bytes,
            processes: spec.limits.processes,
        };
        let workloads = (definition.containers.iter())
            .map(|container| workload::workload(container, &images[&container.image].config))
            .collect();
        Ok(Arc::new(Self {
            template,
            spec,
            provenance,
            fidelity,
            reason,
            memory,
            workloads,
            snapshot,
            owns_roots,
        }))
    }

    /// Whether [`Self::fill`] is the better way to a sandbox.
    pub fn suits_prepared(&self) -> bool {
        let roots = self.trees().filter(|(tree, ..)| matches!(tree, Tree::Rootfs(_)));
        are_few(roots.map(|(.., summary)| summary))
    }

    /// Puts the snapshot's files into a prepared sandbox.
    pub async fn fill(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let (launch, sandbox) = (self.clone(), sandbox.clone());
        blocking(move || {
            launch.trees().try_for_each(|(tree, snapshot, _)| {
                let target = if matches!(tree, Tree::Rootfs(_)) { Target::Merged } else { Target::Empty };
                Ok(snapshot.unpack(&tree.name(), sandbox.merged(tree)?.as_fd(), target)?)
            })
        })
        .await
    }

    /// Makes a sandbox round the snapshot's files.
    pub async fn prepare(self: &Arc<Self>, machine: &Arc<Machine>, background: bool) -> Result<Sandbox> {
        let (launch, disks) = (self.clone(), machine.clone());
        let disk = blocking(move || {
            let disk = disks.host.empty_disk(launch.spec.limits.disk_bytes)?;
            for (tree, snapshot, _) in launch.trees() {
                snapshot.unpack(&tree.name(), disk.tree(tree)?.as_fd(), Target::Empty)?;
            }
            anyhow::Ok(disk)
        });
        machine.host.prepare(self.spec.clone(), disk.await?, background).await
    }

    /// Restores or boots the workloads. `lazily` lets them go on before all their memory has loaded.
    pub async fn start(&self, sandbox: &Sandbox, lazily: bool) -> Result<(), Box<ActorCrash>> {
        let started = match &self.memory {
            Some((image, _)) => sandbox.restore(image, lazily).await.context("cannot restore its memory"),
            None => sandbox.start(self.workloads.clone()).await.context("cannot start the sandbox"),
        };
        started.map_err(|error| crash::of_start(sandbox, &error))
    }

    pub async fn until_ready(&self, sandbox: &Sandbox) -> Result<(), Box<ActorCrash>> {
        let ready = async { probe::pass_all(sandbox.network(), &self.template.definition).await };
        tokio::select! {
            biased;
            end = sandbox.ended() => Err(crash::of_end(end, sandbox.spec())),
            ready = ready => ready.map_err(|error| crash::of_start(sandbox, &error)),
        }
    }

    fn trees(&self) -> impl Iterator<Item = (Tree<'_>, &Snapshot, TreeSummary)> {
        self.spec.trees(self.owns_roots).filter_map(|tree| {
            let snapshot = self.snapshot.as_ref()?;
            Some((tree, snapshot, *snapshot.manifest().trees.get(&tree.name())?))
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

async fn add_base(
    machine: &Arc<Machine>,
    template: &Template,
    golden_id: &str,
    spec: &mut Spec,
) -> Result<()> {
    if !machine.bases.has(golden_id) {
        let uri = template.golden.as_deref().unwrap_or_default();
        ensure!(snapshot_id(uri) == golden_id, "the template no longer has the golden snapshot {golden_id}");
        let golden = machine.open_snapshot(uri).await?;
        let containers: Vec<_> = spec.containers.iter().map(|container| container.name.clone()).collect();
        let (machine, golden_id) = (machine.clone(), golden_id.to_owned());
        blocking(move || machine.bases.unpack(&golden_id, &golden, &containers)).await?;
    }
    for container in &mut spec.containers {
        container.layers.insert(0, machine.bases.layer(golden_id, &container.name));
    }
    Ok(())
}
