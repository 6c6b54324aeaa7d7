//! Starting the container's main process as Docker would.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use hibernal_guest::{Kind, Workload};
use rustix::process::Pid;
use rustix::stdio::stdout;

use hibernal_guest::container::{Container, Launch};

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
    if matches!(workload.kind, Kind::GuestOnly | Kind::Completed { .. }) {
        return Ok(None);
    }
    let argv: Vec<_> = workload.argv.iter().map(OsStr::new).collect();
    let program = argv.first().ok_or("neither the template nor the image gives a command to run")?;
    let started = File::open("/dev/null").and_then(|null| {
        let (user, streams) = (&container.user, [null.as_fd(), stdout(), stdout()]);
        container.spawn(Launch {
            argv: &argv,
            user,
            own_env: Vec::new(),
            directory: None,
            streams,
            has_terminal: false,
        })
    });
    started.map(Some).map_err(|error| format!("cannot run {program:?}: {error}"))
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
    let (text, addition) = (hibernal_guest::text::read(path)?, fs::read_to_string(addition)?);
    if text.contains(&addition) {
        Ok(())
    } else {
        write!(File::options().append(true).open(path)?, "\n{addition}")
    }
}
