//! The one directory that a monitor can write to. A guest may have taken the monitor over, so no link in
//! it is followed.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};

use super::IMAGE_TIMEOUT;
use crate::mounts::by_descriptor;
use crate::sandbox::GUEST_TIMEOUT;

/// Where the monitor sees it.
pub const INSIDE: &str = "/run";
const PAUSE: Duration = Duration::from_millis(2);

pub struct Scratch(PathBuf);

impl Scratch {
    pub fn of(sandbox: &Path) -> Self {
        Self(sandbox.join("monitor"))
    }

    pub fn create(&self, owner: u32) -> io::Result<PathBuf> {
        crate::create_private_dir(&self.0)?;
        std::os::unix::fs::chown(&self.0, Some(owner), Some(owner)).map(|()| self.0.clone())
    }

    /// Waits until the monitor listens there.
    pub fn connect(&self, name: &str) -> Result<UnixStream> {
        let attempt = || {
            let socket = self.open(name, OFlags::PATH)?;
            if !socket.metadata()?.file_type().is_socket() {
                return Err(io::Error::other("it is not a socket"));
            }
            let stream = UnixStream::connect(by_descriptor(&socket))?;
            stream.set_read_timeout(Some(IMAGE_TIMEOUT)).map(|()| stream)
        };
        let connected = self.keep_trying(|| match attempt() {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                Ok(None)
            }
            other => Ok(Some(other?)),
        });
        connected.with_context(|| format!("connecting to the monitor's {name} socket"))
    }

    /// Until there is a result, the sandbox has been removed, or a guest's time is up.
    pub fn keep_trying<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let deadline = Instant::now() + GUEST_TIMEOUT;
        loop {
            if let Some(result) = attempt()? {
                return Ok(result);
            }
            ensure!(self.0.exists() && Instant::now() < deadline, "the monitor did not answer");
            std::thread::sleep(PAUSE);
        }
    }

    /// Moves a file that the monitor has written into an image.
    pub fn take(&self, name: &str, most_bytes: u64, image: &Path) -> Result<()> {
        let from =
            self.open(name, OFlags::NONBLOCK).with_context(|| format!("the monitor wrote no {name}"))?;
        let (found, _) = (from.metadata()?, fs::remove_file(self.0.join(name))?);
        ensure!(
            found.is_file() && (1..=most_bytes).contains(&found.len()),
            "the monitor wrote an unfit {name}"
        );
        let to = image_file(image, name, found.len())?;
        Ok(hibernal_vm::sparse::copy(&from, 0..found.len(), &to, 0)?)
    }

    /// What a failed save has left.
    pub fn discard(&self, name: &str) {
        let _ = fs::remove_file(self.0.join(name));
    }

    fn open(&self, name: &str, flags: OFlags) -> io::Result<File> {
        Ok(rustix::fs::open(self.0.join(name), flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?
            .into())
    }
}

/// The monitor that restores it is another user. Its directory keeps everybody else out.
pub fn image_file(image: &Path, name: &str, size: u64) -> io::Result<File> {
    let file = File::create_new(image.join(name))?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.set_len(size).map(|()| file)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_link_that_the_monitor_leaves_is_not_followed() {
        let dir = tempfile::tempdir().unwrap();
        let scratch = Scratch::of(dir.path());
        fs::create_dir(&scratch.0).unwrap();
        let _listener = UnixListener::bind(dir.path().join("socket")).unwrap();
        fs::write(dir.path().join("file"), "not the monitor's").unwrap();
        symlink("../socket", scratch.0.join("api")).unwrap();
        symlink("../file", scratch.0.join("state")).unwrap();
        assert!(format!("{:#}", scratch.connect("api").unwrap_err()).contains("not a socket"));
        assert!(scratch.take("state", 100, dir.path()).is_err());
        assert!(!dir.path().join("state").exists());
    }
}
