//! The microVM driver. `hibernal_vm` draws the parts, and `docs/microvm.md` says why they are so.
//!
//! A prepared sandbox has only its steward. The monitor comes with the start or the restore, since it must
//! be told then where its memory is.

pub(crate) mod assets;
mod cloud_hypervisor;
mod household;
mod memory;
mod monitor;
mod qemu;
mod scratch;
mod steward;

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use hibernal_vm::{CONSOLE, CONSOLE_TAIL, Cell, ENDING, Ending, HOUSEHOLD, JAIL, Order, SILENT_SECONDS};
use rustix::fs::{CWD, Mode};

pub use self::assets::Assets;
use self::monitor::{IMAGE, Protocol, Shape};
pub use self::monitor::{Monitor, MonitorKind};
use self::scratch::Scratch;
use crate::bundle::OOM_SCORE;
use crate::driver::{Driver, PID};
use crate::guest::Guest;
use crate::mounts::{Mounts, OUTER_NETWORK};
use crate::place::Place;
use crate::sandbox::GUEST_TIMEOUT;
use crate::{End, Sandbox, Spec, blocking};

const LEAST_MEMORY: u64 = 128 << 20;
/// In an image: what the steward saves.
const FILES: &str = "files";
const PARK_TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough to move many GiB of memory to or from a slow disk.
const IMAGE_TIMEOUT: Duration = Duration::from_secs(480);

pub(crate) struct MicroVm;

#[async_trait]
impl Driver for MicroVm {
    async fn create(&self, place: &Place, spec: &Spec, mounts: &Mounts, guests: &[Guest]) -> Result<()> {
        let dir = &place.dir;
        fs::write(dir.join(HOUSEHOLD), serde_json::to_vec(&household::of(dir, spec, guests))?)?;
        fs::create_dir(dir.join(JAIL))?;
        rustix::fs::mkfifoat(CWD, dir.join(CONSOLE), Mode::RUSR | Mode::WUSR)?;
        let mut command = Command::new(&spec.runtime.program);
        command.arg("steward").stdin(steward::listen(dir)?).stdout(Stdio::null()).stderr(Stdio::null());
        let pid = spawn(command, place, mounts).context("starting the microVM's steward")?;
        fs::write(dir.join(PID), pid.to_string())?;
        let dir = dir.clone();
        let checked = blocking(move || steward::order(&dir, Order::Check, None)).await;
        checked.map_err(|error| match ending(&place.dir) {
            Some(Ending::Failed(why)) => error.context(why),
            _ => error,
        })
    }

    async fn start(&self, sandbox: &Sandbox) -> Result<()> {
        let limit = sandbox.spec.limits.memory_bytes;
        if limit < LEAST_MEMORY {
            let (least, limit) = (LEAST_MEMORY >> 20, limit >> 20);
            bail!("a microVM needs {least} MiB of memory; raise its template's limit of {limit} MiB");
        }
        let (kept, shape) =
            (sandbox.spec.runtime.program.parent().unwrap_or(&sandbox.place.dir), shape(sandbox)?);
        let seen = [assets::KERNEL, assets::INITRD].map(|name| (kept.join(name), Path::new("/").join(name)));
        launch(sandbox, &shape, false, seen.into())?;
        work(sandbox, GUEST_TIMEOUT, move |machine| {
            let link = machine.protocol.boot(&machine.scratch, &shape)?;
            machine.order(Order::Run, Some(link.into()))
        })
        .await
    }

    /// Pages are always loaded as the monitor sees fit.
    async fn restore(&self, sandbox: &Sandbox, image: &Path, _lazily: bool) -> Result<()> {
        let names = monitor(sandbox)?.protocol().image_files();
        let seen = names.iter().map(|name| (image.join(name), Path::new(IMAGE).join(name)));
        launch(sandbox, &shape(sandbox)?, true, seen.collect())?;
        let files = File::open(image.join(FILES))?;
        let restore = move |machine: Machine| {
            machine.order(Order::Load, Some(files.into()))?;
            machine.protocol.restore(&machine.scratch)
        };
        let link = work(sandbox, IMAGE_TIMEOUT, restore).await?;
        work(sandbox, GUEST_TIMEOUT, |machine| machine.order(Order::Run, Some(link.into()))).await?;
        sandbox.answered_in_time().await
    }

    async fn pause(&self, sandbox: &Sandbox) -> Result<()> {
        work(sandbox, PARK_TIMEOUT, |machine| {
            machine.order(Order::Park, None)?;
            machine.protocol.pause(&machine.scratch)
        })
        .await
    }

    async fn checkpoint(&self, sandbox: &Sandbox, image: &Path) -> Result<()> {
        let (image, memory_bytes) = (image.to_owned(), shape(sandbox)?.memory_bytes);
        work(sandbox, IMAGE_TIMEOUT, move |machine| {
            machine.order(Order::Save, Some(File::create_new(image.join(FILES))?.into()))?;
            machine.protocol.save(&machine.scratch, &image, memory_bytes)
        })
        .await
    }

    async fn resume(&self, sandbox: &Sandbox) -> Result<()> {
        work(sandbox, GUEST_TIMEOUT, |machine| {
            machine.protocol.resume(&machine.scratch)?;
            machine.order(Order::Run, None)
        })
        .await
    }

    /// The guest's clock runs on meanwhile, as the machine has not been paused.
    fn set_frozen(&self, sandbox: &Sandbox, is_frozen: bool) -> Result<()> {
        ensure!(!sandbox.has_died(), "the sandbox died");
        sandbox.place.cgroup.set_frozen(is_frozen)
    }

    fn cause_of_death(&self, sandbox: &Sandbox) -> Option<End> {
        let why = match ending(&sandbox.place.dir)? {
            Ending::OutOfMemory(container) => {
                let limited = container.and_then(|index| sandbox.spec.containers.get(index));
                return Some(End::OutOfMemory { container: limited.map(|it| it.name.clone()) });
            }
            Ending::Stopped => "its microVM stopped".into(),
            Ending::Hung => format!("its microVM hung: nothing came from it for {SILENT_SECONDS} s"),
            Ending::Failed(why) => format!("its microVM failed: {why}"),
        };
        Some(End::MachineFailed { why })
    }
}

/// The last that a microVM's kernel and monitor have printed. Empty for any other sandbox.
pub(crate) fn console(dir: &Path) -> String {
    String::from_utf8_lossy(&fs::read(dir.join(CONSOLE_TAIL)).unwrap_or_default()).into_owned()
}

fn ending(dir: &Path) -> Option<Ending> {
    serde_json::from_slice(&fs::read(dir.join(ENDING)).ok()?).ok()
}

/// The two processes that the node talks to.
struct Machine {
    dir: PathBuf,
    scratch: Scratch,
    protocol: &'static dyn Protocol,
}

impl Machine {
    fn order(&self, order: Order, descriptor: Option<OwnedFd>) -> Result<()> {
        steward::order(&self.dir, order, descriptor)
    }
}

/// `talk` blocks. If it is given up on, it ends with the sandbox's processes.
async fn work<T: Send + 'static>(
    sandbox: &Sandbox,
    patience: Duration,
    talk: impl FnOnce(Machine) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (dir, protocol) = (sandbox.place.dir.clone(), monitor(sandbox)?.protocol());
    let machine = Machine { scratch: Scratch::of(&dir), dir, protocol };
    sandbox.while_alive(blocking(move || talk(machine)), patience).await
}

fn monitor(sandbox: &Sandbox) -> Result<&Monitor> {
    sandbox.spec.runtime.monitor.as_ref().context("it is no microVM")
}

fn shape(sandbox: &Sandbox) -> Result<Shape> {
    Ok(Shape::of(&sandbox.spec.limits, monitor(sandbox)?.is_emulated))
}

fn launch(
    sandbox: &Sandbox,
    shape: &Shape,
    restores: bool,
    read_only: Vec<(PathBuf, PathBuf)>,
) -> Result<()> {
    let (dir, monitor) = (&sandbox.place.dir, monitor(sandbox)?);
    let user = sandbox.network().monitor_user()?;
    let cell = Cell {
        program: monitor.program.clone(),
        arguments: monitor.protocol().arguments(shape, restores),
        user,
        network: dir.join(OUTER_NETWORK),
        has_kvm: !monitor.is_emulated,
        scratch: Scratch::of(dir).create(user)?,
        read_only,
    };
    let console = File::options().read(true).write(true).open(dir.join(CONSOLE))?;
    let mut command = Command::new(&sandbox.spec.runtime.program);
    command.arg("confine").arg(serde_json::to_string(&cell)?);
    command.stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console);
    spawn(command, &sandbox.place, &*sandbox.mounts()?).map(drop).context("starting the monitor")
}

fn spawn(mut command: Command, place: &Place, mounts: &Mounts) -> Result<u32> {
    // Ctrl-C at the server's terminal must not reach it.
    place.enclose(command.env_clear().process_group(0), mounts)?;
    // Tokio reaps it.
    let pid = tokio::process::Command::from(command).spawn()?.id().context("it has ended")?;
    fs::write(format!("/proc/{pid}/oom_score_adj"), OOM_SCORE.to_string())?;
    place.cgroup.charge(pid).map(|()| pid)
}
