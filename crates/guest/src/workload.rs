//! Starting the container's main process as Docker would.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use hibernal_guest::Workload;
use hibernal_kernel::child::{Credentials, start_as};
use rustix::process::{Gid, Pid, Uid};
use rustix::thread::CapabilitySet;

use crate::user::User;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn start(workload: Workload) -> Result<Pid, String> {
    let (program, args) =
        workload.argv.split_first().ok_or("neither the template nor the image gives a command to run")?;
    let working_dir = Path::new("/").join(&workload.working_dir);
    furnish(&workload.files, &working_dir).map_err(|error| format!("cannot set up its files: {error}"))?;
    for (path, addition) in &workload.additions {
        // Most are not there, and a read-only one is the template's choice.
        let _ = add_once(path, addition);
    }

    let table = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    let user = User::resolve(&workload.user, &table("/etc/passwd"), &table("/etc/group"))?;
    let mut command = Command::new(program);
    command
        .args(args)
        .env_clear()
        .envs([("PATH", DEFAULT_PATH), ("HOME", &user.home)])
        .envs(workload.env)
        .current_dir(working_dir)
        .stdin(Stdio::null())
        .stderr(io::stdout());
    let credentials = Credentials {
        uid: Uid::from_raw(user.uid),
        gid: Gid::from_raw(user.gid),
        groups: user.groups.into_iter().map(Gid::from_raw).collect(),
        capabilities: workload
            .capabilities
            .iter()
            .filter_map(|name| CapabilitySet::from_name(name))
            .collect(),
    };
    start_as(&mut command, credentials);
    let child = command.spawn().map_err(|error| format!("cannot run {program:?}: {error}"))?;
    Ok(Pid::from_child(&child))
}

fn furnish(files: &[(String, String)], working_dir: &Path) -> io::Result<()> {
    if fs::create_dir("/tmp").is_ok() {
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    }
    for (path, contents) in files {
        // A read-only volume may cover the path, and then the template's choice stands.
        let _ = replace(Path::new(path), contents);
    }
    fs::create_dir_all(working_dir)
}

fn replace(path: &Path, contents: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // Images often ship these as links to nowhere.
    let _ = fs::remove_file(path);
    fs::write(path, contents)
}

fn add_once(path: &str, addition: &str) -> io::Result<()> {
    let (text, addition) = (fs::read_to_string(path)?, fs::read_to_string(addition)?);
    if text.contains(&addition) {
        Ok(())
    } else {
        write!(File::options().append(true).open(path)?, "\n{addition}")
    }
}
