//! What the workload and every command have in common: their variables, directory, user and capabilities.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use hibernal_guest::Workload;
use hibernal_kernel::child::{Credentials, start_as};
use rustix::process::{Gid, Uid};
use rustix::thread::CapabilitySet;

use crate::failure::{Code, Result};
use crate::reseed;
use crate::user::{Accounts, User};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Container {
    pub user: User,
    env: Vec<(String, String)>,
    working_dir: PathBuf,
    capabilities: CapabilitySet,
}

impl Container {
    pub fn new(workload: &Workload, working_dir: PathBuf) -> std::result::Result<Self, String> {
        Ok(Self {
            user: Accounts::read().resolve(&workload.user)?,
            env: workload.env.clone(),
            working_dir,
            capabilities: workload
                .capabilities
                .iter()
                .filter_map(|it| CapabilitySet::from_name(it))
                .collect(),
        })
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

    pub fn command(
        &self,
        program: &OsStr,
        user: &User,
        own_env: impl IntoIterator<Item = (OsString, OsString)>,
        has_terminal: bool,
    ) -> Command {
        let owned = |(name, value): (&str, &str)| (OsString::from(name), OsString::from(value));
        let personal = [("HOME", user.home.as_str()), ("USER", user.name.as_str())];
        let personal = personal.into_iter().filter(|(_, value)| !value.is_empty());
        let defaults = [("PATH", DEFAULT_PATH)].into_iter().chain(has_terminal.then_some(("TERM", "xterm")));
        let containers = self.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        // An image's HOME is that of its own user.
        let stranger = personal.clone().filter(|_| user.uid != self.user.uid);
        let mut env: BTreeMap<_, _> =
            defaults.chain(personal).chain(containers).chain(stranger).map(owned).chain(own_env).collect();
        reseed::add_preloads(&mut env);

        let mut command = Command::new(program);
        command.env_clear().envs(env).current_dir(&self.working_dir);
        let credentials = Credentials {
            uid: Uid::from_raw(user.uid),
            gid: Gid::from_raw(user.gid),
            groups: user.groups.iter().copied().map(Gid::from_raw).collect(),
            capabilities: self.capabilities,
        };
        start_as(&mut command, credentials, has_terminal);
        command
    }
}
