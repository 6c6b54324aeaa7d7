//! The gVisor driver.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};
use async_trait::async_trait;
use rustix::process::Signal;

use crate::bundle::{self, container_id};
use crate::driver::{Driver, PID};
use crate::guest::Guest;
use crate::mounts::Mounts;
use crate::place::Place;
use crate::runsc::{self, Runsc};
use crate::{Sandbox, Spec};

pub(crate) struct Gvisor;

#[async_trait]
impl Driver for Gvisor {
    async fn create(&self, place: &Place, spec: &Spec, mounts: &Mounts, guests: &[Guest]) -> Result<()> {
        let runsc = runsc_for(place, spec);
        for (index, guest) in guests.iter().enumerate() {
            let config = bundle::config(&place.dir, spec, index, &place.cgroup.oci_path());
            fs::write(place.bundle(index).join("config.json"), config.to_string())?;
            let mut command = runsc.command("create");
            command.arg("--bundle").arg(place.bundle(index));
            if index == 0 {
                command.arg(format!("--pid-file=/proc/self/cwd/{PID}"));
                guest.connect(&mut command)?;
            }
            place.enclose(command.arg(container_id(index)), mounts)?;
            runsc.run(command).await?;
        }
        Ok(())
    }

    async fn start(&self, sandbox: &Sandbox) -> Result<()> {
        if let Some(limited) = sandbox.spec.containers.iter().find(|it| it.limits != Default::default()) {
            bail!(
                "container {:?} has limits of its own, which only a microVM enforces; run it on a worker of \
                 class microvm, or set limits on the template alone",
                limited.name
            );
        }
        for command in launch_commands(sandbox, "start", &[])? {
            runsc_for(&sandbox.place, &sandbox.spec).run(command).await?;
        }
        Ok(())
    }

    async fn restore(&self, sandbox: &Sandbox, image: &Path, lazily: bool) -> Result<()> {
        let background = format!("--background={lazily}");
        let arguments =
            ["--detach".as_ref(), background.as_ref(), "--image-path".as_ref(), image.as_os_str()];
        let commands = launch_commands(sandbox, "restore", &arguments)?;
        let runsc = runsc_for(&sandbox.place, &sandbox.spec);
        let mut restoring = tokio::spawn(async move {
            for command in commands {
                runsc.run(command).await?;
            }
            Ok(())
        });
        // A guest can only answer once it has been restored, which is before `runsc` exits.
        tokio::select! {
            restored = &mut restoring => {
                restored??;
                sandbox.answered_in_time().await
            }
            () = sandbox.answered() => {
                *sandbox.restoring.lock() = Some(restoring);
                Ok(())
            }
        }
    }

    async fn pause(&self, sandbox: &Sandbox) -> Result<()> {
        unless_already("paused", on_root(sandbox, "pause", &[]).await)
    }

    async fn checkpoint(&self, sandbox: &Sandbox, image: &Path) -> Result<()> {
        let arguments = ["--leave-running".as_ref(), "--image-path".as_ref(), image.as_os_str()];
        let saved =
            on_root(sandbox, "checkpoint", &arguments).await.and_then(|()| runsc::check_checkpoint(image));
        saved.inspect_err(|_| runsc::empty_checkpoint(image))
    }

    async fn resume(&self, sandbox: &Sandbox) -> Result<()> {
        unless_already("running", on_root(sandbox, "resume", &[]).await)
    }

    /// Stops gVisor's kernel, so that each thread of the workload waits at its next system call or fault.
    ///
    /// Not through `cgroup.freeze`: that interrupts the seccomp notifications by which the kernel drives
    /// its stub processes, and it then kills them, at times.
    fn set_frozen(&self, sandbox: &Sandbox, is_frozen: bool) -> Result<()> {
        sandbox.signal_kernel(if is_frozen { Signal::STOP } else { Signal::CONT })
    }
}

fn runsc_for(place: &Place, spec: &Spec) -> Runsc {
    Runsc { binary: spec.runtime.program.clone(), dir: place.dir.clone() }
}

fn launch_commands(sandbox: &Sandbox, verb: &str, arguments: &[&OsStr]) -> Result<Vec<Command>> {
    let (runsc, mut commands) = (runsc_for(&sandbox.place, &sandbox.spec), Vec::new());
    for (index, guest) in sandbox.guests.iter().enumerate() {
        let mut command = runsc.command(verb);
        command.args(arguments).arg(container_id(index));
        // Later containers get their streams and file servers only now.
        if index > 0 {
            guest.connect(&mut command)?;
            sandbox.place.enclose(&mut command, &*sandbox.mounts()?)?;
        }
        commands.push(command);
    }
    Ok(commands)
}

async fn on_root(sandbox: &Sandbox, verb: &str, arguments: &[&OsStr]) -> Result<()> {
    let runsc = runsc_for(&sandbox.place, &sandbox.spec);
    let mut command = runsc.command(verb);
    command.args(arguments).arg(container_id(0));
    runsc.run(command).await
}

fn unless_already(state: &str, changed: Result<()>) -> Result<()> {
    match changed {
        Err(error) if error.to_string().ends_with(&format!("in state {state}")) => Ok(()),
        other => other,
    }
}
