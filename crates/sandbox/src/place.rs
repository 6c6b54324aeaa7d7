//! Where a sandbox is, whole or half made.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use crate::blocking;
use crate::bundle::container_id;
use crate::cgroup::Cgroup;
use crate::mounts::{self, Mounts};

pub(crate) const NOTE: &str = "note";
const REMOVALS: usize = 500;

/// The two things that all of a sandbox hangs from.
#[derive(Clone)]
pub(crate) struct Place {
    pub(crate) dir: PathBuf,
    pub(crate) cgroup: Cgroup,
}

impl Place {
    pub(crate) async fn clear(self) {
        blocking(move || {
            // First, so that a half-destroyed sandbox is never adopted.
            self.disown();
            if let Err(error) = self.cgroup.destroy() {
                tracing::warn!("{error:#}");
            }
            mounts::unpin(&self.dir);
            // A `runsc` command is outside the cgroup, and may write here until its own kill lands.
            let remove = || fs::remove_dir_all(&self.dir);
            let mut removed = remove();
            for _ in 0..REMOVALS {
                if !removed.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::DirectoryNotEmpty) {
                    break;
                }
                std::thread::sleep(Duration::from_millis(10));
                removed = remove();
            }
            match removed {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    tracing::warn!("cannot remove {}: {error}", self.dir.display());
                }
                _ => {}
            }
        })
        .await;
    }

    pub(crate) fn disown(&self) {
        // It fails only if there is no note.
        let _ = fs::remove_file(self.dir.join(NOTE));
    }

    pub(crate) fn bundle(&self, index: usize) -> PathBuf {
        self.dir.join(container_id(index))
    }

    /// Makes `command` and the processes that it leaves behind part of the sandbox.
    pub(crate) fn enclose(&self, command: &mut Command, mounts: &Mounts) -> io::Result<()> {
        let (procs, namespace) = (self.cgroup.procs_file()?, mounts.namespace.try_clone()?);
        hibernal_kernel::child::start_inside(command, procs, namespace, &self.dir)
    }
}
