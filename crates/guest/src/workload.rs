//! Starting the container's main process as Docker would.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use hibernal_guest::{Kind, Workload};
use rustix::process::Pid;

use crate::container::Container;

pub fn prepare(workload: &Workload) -> Result<Container, String> {
    let working_dir = Path::new("/").join(&workload.working_dir);
    furnish(&workload.files, &working_dir).map_err(|error| format!("cannot set up its files: {error}"))?;
    for (path, addition) in &workload.additions {
        // Most are not there, and a read-only one is the template's choice.
        let _ = add_once(path, addition);
    }
    Container::new(workload, working_dir)
}

pub fn start(workload: &Workload, container: &Container) -> Result<Option<Pid>, String> {
    if workload.kind == Kind::GuestOnly {
        return Ok(None);
    }
    let (program, args) =
        workload.argv.split_first().ok_or("neither the template nor the image gives a command to run")?;
    let mut command = container.command(program.as_ref(), &container.user, [], false);
    let child = command.args(args).stdin(Stdio::null()).stderr(io::stdout()).spawn();
    Ok(Some(Pid::from_child(&child.map_err(|error| format!("cannot run {program:?}: {error}"))?)))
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
