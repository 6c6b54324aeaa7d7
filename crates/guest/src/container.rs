//! What the workload and every command have in common: their variables, directory, user and capabilities.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use crate::Workload;
use hibernal_kernel::spawn::{Identity, Program, spawn};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Signal, Uid, getegid, geteuid};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::failure::{Code, Result};
use crate::reseed;
use crate::user::{Accounts, User};

/// The signals that a first process passes on.
pub const MEANT_FOR_WORKLOAD: [Signal; 6] =
    [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Container {
    pub user: User,
    env: Vec<(OsString, OsString)>,
    working_dir: PathBuf,
    /// In a Pod, programs run as this process does, which may have no right to choose, and are never cloned.
    is_actors: bool,
}

pub struct Launch<'a> {
    pub argv: &'a [&'a OsStr],
    pub user: &'a User,
    /// Over the container's.
    pub own_env: Vec<(OsString, OsString)>,
    pub directory: Option<&'a Path>,
    pub streams: [BorrowedFd<'a>; 3],
    pub has_terminal: bool,
}

impl Container {
    /// Call it before starting any thread.
    pub fn new(workload: &Workload, working_dir: PathBuf) -> std::result::Result<Self, String> {
        bound_capabilities(&workload.capabilities)
            .map_err(|error| format!("cannot drop capabilities: {error}"))?;
        let env = workload.env.iter().map(|(name, value)| (name.into(), value.into())).collect();
        Ok(Self { user: Accounts::read().resolve(&workload.user)?, env, working_dir, is_actors: true })
    }

    /// The one that a container runtime has set up for this process.
    pub fn inherited(env: Vec<(OsString, OsString)>) -> io::Result<Self> {
        let own = format!("{}:{}", geteuid().as_raw(), getegid().as_raw());
        let user = Accounts::read().resolve(&own).map_err(io::Error::other)?;
        Ok(Self { user, env, working_dir: env::current_dir()?, is_actors: false })
    }

    pub fn user(&self, spec: &str) -> Result<Cow<'_, User>> {
        if spec.is_empty() {
            return Ok(Cow::Borrowed(&self.user));
        }
        Accounts::read().resolve(spec).map(Cow::Owned).map_err(|why| Code::NotFound.because(why))
    }

    /// The absolute form of a request's path.
    pub fn locate(&self, path: &[u8], user: &User) -> PathBuf {
        let path = Path::new(OsStr::from_bytes(path));
        let whole = match path.strip_prefix("~") {
            Ok(rest) => Path::new("/").join(&user.home).join(rest),
            Err(_) => self.working_dir.join(path),
        };
        whole.components().collect()
    }

    pub fn spawn(&self, launch: Launch<'_>) -> io::Result<Pid> {
        let Launch { argv, user, own_env, directory, streams, has_terminal } = launch;
        let (env, name) =
            (self.environment(user, own_env, has_terminal), argv.first().copied().unwrap_or_default());
        let paths = match env.get(OsStr::new("PATH")).filter(|_| !name.as_bytes().contains(&b'/')) {
            Some(search) => c_strings(env::split_paths(search).map(|directory| directory.join(name))),
            None => c_strings([name]),
        };
        let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
        let groups = Vec::from_iter(user.groups.iter().copied().map(Gid::from_raw));
        spawn(&Program {
            paths: &paths?,
            argv: &c_strings(argv)?,
            env: &c_strings(env.iter().map(|(name, value)| [&**name, value].join(OsStr::new("="))))?,
            directory: &CString::new(directory.unwrap_or(&self.working_dir).as_os_str().as_bytes())?,
            streams,
            has_terminal,
            identity: self.is_actors.then_some(Identity { uid, gid, groups: &groups }),
        })
    }

    fn environment(
        &self,
        user: &User,
        own: Vec<(OsString, OsString)>,
        has_terminal: bool,
    ) -> BTreeMap<OsString, OsString> {
        let owned = |(name, value): (&str, &str)| (OsString::from(name), OsString::from(value));
        let personal = [("HOME", user.home.as_str()), ("USER", user.name.as_str())];
        let personal = personal.into_iter().filter(|(_, value)| !value.is_empty());
        let defaults = [("PATH", DEFAULT_PATH)].into_iter().chain(has_terminal.then_some(("TERM", "xterm")));
        // An image's HOME is that of its own user.
        let stranger = personal.clone().filter(|_| user.uid != self.user.uid);
        let containers = defaults.chain(personal).map(owned).chain(self.env.iter().cloned());
        let mut env = containers.chain(stranger.map(owned)).chain(own).collect();
        if self.is_actors {
            reseed::add_preloads(&mut env);
        }
        env
    }
}

/// The guest keeps its own, and no program that it or its later threads start can have more than these.
fn bound_capabilities(allowed: &[String]) -> rustix::io::Result<()> {
    let unwanted = CapabilitySet::all().iter_names().filter(|(name, _)| allowed.iter().all(|it| it != name));
    unwanted.map(|(_, capability)| remove_capability_from_bounding_set(capability)).try_for_each(|removed| {
        match removed {
            // This kernel has no such capability.
            Err(Errno::INVAL) => Ok(()),
            other => other,
        }
    })
}

fn c_strings(texts: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Vec<CString>> {
    texts.into_iter().map(|text| Ok(CString::new(text.as_ref().as_bytes())?)).collect()
}
