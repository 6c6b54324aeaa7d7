//! Booting or restoring the workloads of a prepared sandbox.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use futures::FutureExt;
use futures::future::join_all;
use hibernal_guest::{Request, Status, Workload};

use super::{GUEST_TIMEOUT, Sandbox};
use crate::bundle::container_id;

impl Sandbox {
    /// Boots each container's workload. [`Sandbox::ended`] tells of one that could not start.
    pub async fn start(&self, workloads: Vec<Workload>) -> Result<()> {
        for command in self.launch_commands("start", &[])? {
            self.runsc.run(command).await?;
        }
        let started = async {
            for (guest, workload) in self.guests.iter().zip(workloads) {
                guest.send(&Request::Start(workload));
                guest.until(|report| report.status != Status::Idle).await;
            }
            anyhow::Ok(())
        };
        self.while_alive(started, GUEST_TIMEOUT).await
    }

    /// Returns as soon as the workload goes on, which if `lazily` is while its pages still load.
    pub async fn restore(&self, image: &Path, lazily: bool) -> Result<()> {
        // A guest can only answer once it has been restored, which is before `runsc` exits.
        self.guests.iter().for_each(|guest| guest.send(&Request::Report));
        let background = format!("--background={lazily}");
        let arguments =
            ["--detach".as_ref(), background.as_ref(), "--image-path".as_ref(), image.as_os_str()];
        let (commands, runsc) = (self.launch_commands("restore", &arguments)?, self.runsc.clone());
        let mut restoring = tokio::spawn(async move {
            for command in commands {
                runsc.run(command).await?;
            }
            Ok(())
        });
        let answered = || join_all(self.guests.iter().map(|guest| guest.until(|_| true)));
        tokio::select! {
            restored = &mut restoring => {
                restored??;
                self.while_alive(answered().map(|_| Ok(())), GUEST_TIMEOUT).await
            }
            _ = answered() => {
                *self.restoring.lock() = Some(restoring);
                Ok(())
            }
        }
    }

    fn launch_commands(&self, verb: &str, arguments: &[&std::ffi::OsStr]) -> Result<Vec<Command>> {
        let mut commands = Vec::new();
        for (index, guest) in self.guests.iter().enumerate() {
            let mut command = self.runsc.command(verb);
            command.args(arguments).arg(container_id(index));
            // Later containers get their streams and file servers only now.
            if index > 0 {
                guest.connect(&mut command)?;
                self.place.enclose(&mut command, &*self.mounts()?)?;
            }
            commands.push(command);
        }
        Ok(commands)
    }
}
