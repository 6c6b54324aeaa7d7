//! The baseline for starts, wakes and commands: plain `runsc`, with every flag at its default unless said.

use std::cell::Cell;
use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_kernel::namespace::on_scratch_thread;
use hibernal_sandbox::network::{ACTOR_ADDRESS, GATEWAY_ADDRESS};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use serde_json::{Value, json};
use tokio::process::Command;

use super::http::Route;
use super::processes::{self, command, output};
use super::scratch::Scratch;
use super::workload::{self, PORT, PROBE_PATH, Workload};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// Where the host overlay is mounted, if there is one.
const OVERLAY: &str = "overlay";
const INNER_MAC: &str = "02:00:00:00:00:02";
const OUTER_MAC: &str = "02:00:00:00:00:01";

pub struct Stock {
    runsc: PathBuf,
    dir: PathBuf,
    rootfs: PathBuf,
    /// The `process` of every sandbox's OCI spec.
    process: Value,
    made: Cell<u32>,
}

/// Made beforehand, and used for one sandbox.
pub struct Slot {
    id: String,
    bundle: PathBuf,
    /// For every `runsc` command.
    flags: &'static [&'static str],
    outer: File,
    _inner: File,
}

impl Slot {
    pub fn route(&self) -> Route<'_> {
        Route {
            network: Some(&self.outer),
            address: (ACTOR_ADDRESS, PORT).into(),
            headers: Vec::new(),
            tls: None,
        }
    }

    pub fn checkpoint_dir(&self) -> PathBuf {
        self.bundle.join("checkpoint")
    }
}

impl Stock {
    /// Unpacks the image, once in a run. Sandboxes share it: by default `runsc` keeps their changes in its
    /// own overlay.
    pub async fn new(runsc: PathBuf, scratch: &Scratch, workload: Workload, layout: &Path) -> Result<Self> {
        let (dir, unpacked) =
            (scratch.baseline_dir(), scratch.root().join(format!("unpacked-{}", workload.image())));
        if !unpacked.exists() {
            workload::umoci_unpack(layout, &unpacked).await?;
        }
        fs::create_dir(&dir)?;
        let mut spec: Value = serde_json::from_slice(&fs::read(unpacked.join("config.json"))?)?;
        let mut process = spec["process"].take();
        process["terminal"] = false.into();
        let env = process["env"].as_array_mut().context("umoci gave no environment")?;
        env.extend(workload.env().map(|(name, value)| format!("{name}={value}").into()));
        Ok(Self { runsc, dir, rootfs: unpacked.join("rootfs"), process, made: Cell::new(0) })
    }

    pub async fn prepare(&self) -> Result<Slot> {
        self.prepare_with(&self.rootfs, &self.process, &[]).await
    }

    /// A running sandbox that does nothing. Like an actor's, its root is a host overlay over the image.
    pub async fn idle_on_host_overlay(&self) -> Result<Slot> {
        let [root, upper, work] = [OVERLAY, "upper", "work"].map(|name| self.dir.join(name));
        [&root, &upper, &work].into_iter().try_for_each(fs::create_dir)?;
        let (lower, upper, work) = (self.rootfs.display(), upper.display(), work.display());
        let options = CString::new(format!("lowerdir={lower},upperdir={upper},workdir={work}"))?;
        mount("overlay", &root, "overlay", MountFlags::empty(), &*options)
            .context("cannot mount an overlay")?;
        let mut process = self.process.clone();
        process["args"] = json!(["sleep", "infinity"]);
        let slot = self.prepare_with(&root, &process, &["--overlay2=none"]).await?;
        self.run(&slot, "create", &[]).await?;
        self.run(&slot, "start", &[]).await?;
        Ok(slot)
    }

    /// `runsc exec`, ready for a program and its arguments.
    pub fn exec(&self, slot: &Slot) -> Command {
        self.runsc(slot, "exec", &[])
    }

    async fn prepare_with(&self, root: &Path, process: &Value, flags: &'static [&str]) -> Result<Slot> {
        // `runsc` takes a prefix of an id for the id, so all have one length.
        let id = format!("{}{:06}", id_prefix(), self.made.replace(self.made.get() + 1));
        let (inner, outer) = networks().await?;
        let spec = json!({
            "ociVersion": "1.1.0",
            "root": {"path": root},
            "process": process,
            "linux": {"namespaces": [
                {"type": "pid"}, {"type": "mount"}, {"type": "ipc"}, {"type": "uts"},
                {"type": "network", "path": path_of(&inner)},
            ]},
        });
        let bundle = self.dir.join(&id);
        fs::create_dir(&bundle)?;
        fs::write(bundle.join("config.json"), spec.to_string())?;
        Ok(Slot { id, bundle, flags, outer, _inner: inner })
    }

    /// Boots the workload, and saves it once its probe passes.
    pub async fn golden(&self) -> Result<PathBuf> {
        let slot = self.prepare().await?;
        self.run(&slot, "create", &[]).await?;
        self.run(&slot, "start", &[]).await?;
        slot.route().get(PROBE_PATH).await?;
        self.shelve(slot).await
    }

    /// Saves a sandbox, uncompressed.
    pub async fn checkpoint(&self, slot: &Slot, flags: &[&str]) -> Result<PathBuf> {
        let image = slot.checkpoint_dir();
        let flags = flags.iter().chain(&["-image-path"]).map(OsStr::new).chain([image.as_os_str()]);
        self.run(slot, "checkpoint", &flags.collect::<Vec<_>>()).await?;
        Ok(image)
    }

    /// Saves a sandbox, and deletes it.
    pub async fn shelve(&self, slot: Slot) -> Result<PathBuf> {
        let image = self.checkpoint(&slot, &[]).await?;
        self.delete(&[slot]).await?;
        Ok(image)
    }

    /// What is timed. Returns the first reply to `GET /`.
    pub async fn restore(&self, slot: &Slot, image: &Path) -> Result<String> {
        self.run(slot, "create", &[]).await?;
        let flags = ["-background".as_ref(), "-detach".as_ref(), "-image-path".as_ref(), image.as_ref()];
        self.run(slot, "restore", &flags).await?;
        slot.route().get("/").await
    }

    pub async fn delete(&self, slots: &[Slot]) -> Result<()> {
        let deletions = slots.iter().map(async |slot| self.run(slot, "delete", &["-force".as_ref()]).await);
        processes::reaping_orphans(futures::future::try_join_all(deletions)).await.map(drop)
    }

    async fn run(&self, slot: &Slot, verb: &str, flags: &[&OsStr]) -> Result<()> {
        // Not a pipe, because the sandbox keeps it open.
        let log = slot.bundle.join("log");
        let mut runsc = self.runsc(slot, verb, flags);
        runsc.stderr(File::options().create(true).append(true).open(&log)?);
        let status = processes::spawn(&mut runsc, None)?.wait().await?;
        ensure!(status.success(), "stock `runsc {verb}` failed: {}", fs::read_to_string(&log)?.trim());
        Ok(())
    }

    fn runsc(&self, slot: &Slot, verb: &str, flags: &[&OsStr]) -> Command {
        let mut runsc = command(&self.runsc);
        runsc.current_dir(&slot.bundle).arg("-root").arg(self.dir.join("state")).args(slot.flags);
        runsc.arg(verb).args(flags).arg(&slot.id);
        runsc
    }
}

/// Removes the overlay in `dir`, and the cgroups of sandboxes that were killed.
pub fn sweep(dir: &Path) -> Result<()> {
    // Most cases mount none.
    let _ = unmount(dir.join(OVERLAY), UnmountFlags::DETACH);
    let hierarchies = fs::read_dir(CGROUP_ROOT)?.flatten().map(|entry| entry.path());
    for hierarchy in hierarchies.chain([CGROUP_ROOT.into()]) {
        for cgroup in fs::read_dir(hierarchy).into_iter().flatten().flatten() {
            if cgroup.file_name().to_string_lossy().starts_with(&id_prefix()) {
                fs::remove_dir(cgroup.path())?;
            }
        }
    }
    Ok(())
}

/// `runsc` names a sandbox's cgroups after its id.
fn id_prefix() -> String {
    format!("hibernal-bench-{}-", std::process::id())
}

/// The two ends of a veth pair. Like an actor's they have fixed neighbours, so nothing waits for ARP.
async fn networks() -> Result<(File, File)> {
    let (inner, outer) =
        on_scratch_thread(|thread| anyhow::Ok((thread.new_network()?, thread.new_network()?)))?;
    let peer = format!("peer eth0 address {INNER_MAC} netns {}", path_of(&inner));
    ip(&outer, &format!("link add eth0 address {OUTER_MAC} type veth {peer}")).await?;
    for (network, address, neighbour, mac) in [
        (&outer, GATEWAY_ADDRESS, ACTOR_ADDRESS, INNER_MAC),
        (&inner, ACTOR_ADDRESS, GATEWAY_ADDRESS, OUTER_MAC),
    ] {
        ip(network, "link set lo up").await?;
        ip(network, "link set eth0 addrgenmode none").await?;
        ip(network, "link set eth0 up").await?;
        ip(network, &format!("address add {address}/30 dev eth0")).await?;
        ip(network, &format!("neighbour add {neighbour} lladdr {mac} dev eth0")).await?;
    }
    Ok((inner, outer))
}

pub async fn ip(network: &File, words: &str) -> Result<()> {
    output(command("ip").args(words.split(' ')), Some(network)).await.map(drop)
}

fn path_of(namespace: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd())
}
