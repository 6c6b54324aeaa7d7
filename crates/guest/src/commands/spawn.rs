//! Starting a command, on pipes or on a terminal.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::fchown;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{Mode, OFlags};
use rustix::io::ioctl_fionbio;
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::Started;
use super::output::Transcript;
use super::pump::Pump;
use crate::container::Launch;
use crate::failure::{About, Result};
use crate::proto::{ExecRequest, Process, TerminalSize};
use crate::service::Service;
use crate::sync::{Bell, Monitor};
use crate::user::User;

/// The guest's ends.
struct Streams {
    input: Option<Arc<File>>,
    outputs: Vec<Arc<File>>,
}

pub fn spawn(service: &Service, request: ExecRequest) -> Result<(Arc<Started>, Pump)> {
    let given = request.command.unwrap_or_default();
    let user = service.container.user(&given.user)?;
    let argv: Vec<_> = given.argv.iter().map(|word| OsStr::from_bytes(word)).collect();
    let directory = (!given.directory.is_empty()).then(|| service.container.locate(&given.directory, &user));
    // Or the failure would seem to be the program's.
    directory.iter().try_for_each(|directory| directory.join(".").metadata().about(directory).map(drop))?;

    let (streams, theirs) = match given.terminal {
        Some(size) => on_terminal(&user, size)?,
        None => on_pipes(&user, given.open_input || !request.input.is_empty())?,
    };
    // It fits in a pipe.
    streams.input.iter().try_for_each(|input| (&**input).write_all(&request.input))?;
    let ended = Arc::new(Bell::new()?);
    let pid = service.container.spawn(Launch {
        argv: &argv,
        user: &user,
        own_env: given
            .env
            .iter()
            .map(|(name, value)| (name.into(), OsStr::from_bytes(value).into()))
            .collect(),
        directory: directory.as_deref(),
        streams: theirs.each_ref().map(AsFd::as_fd),
        has_terminal: given.terminal.is_some(),
    });
    let pid = pid.about(argv.first().copied().unwrap_or_default())?;

    let time_limit = given.time_limit.and_then(|it| Duration::try_from(it).ok()).filter(|it| !it.is_zero());
    let started = Arc::new(Started {
        pid,
        idempotency_key: request.idempotency_key,
        input: Monitor::new(streams.input.filter(|_| given.open_input || given.terminal.is_some())),
        has_terminal: given.terminal.is_some(),
        transcript: Transcript::default(),
        end: OnceLock::new(),
        ended: Monitor::new(Some(ended.clone())),
        description: Process {
            pid: pid.as_raw_pid().unsigned_abs(),
            command: Some(given.clone()),
            start_time: Some(SystemTime::now().into()),
            exit: None,
        },
    });
    let deadline = time_limit.and_then(|limit| Instant::now().checked_add(limit));
    Ok((started.clone(), Pump::new(started, streams.outputs, ended, deadline)))
}

pub fn resize(terminal: impl AsFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_col: size.columns as u16, ws_row: size.rows as u16, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(terminal, size)?)
}

fn on_pipes(user: &User, has_input: bool) -> io::Result<(Streams, [OwnedFd; 3])> {
    let split = |ours: OwnedFd, theirs: OwnedFd| io::Result::Ok((own(ours)?, give(theirs, user)?));
    let output = || io::pipe().and_then(|(reader, writer)| split(reader.into(), writer.into()));
    let ((ours_1, stdout), (ours_2, stderr)) = (output()?, output()?);
    let input =
        has_input.then(|| io::pipe().and_then(|(reader, writer)| split(writer.into(), reader.into())));
    let (input, stdin) = input.transpose()?.unzip();
    let stdin = stdin.map_or_else(|| File::open("/dev/null").map(Into::into), Ok)?;
    Ok((Streams { input, outputs: vec![ours_1, ours_2] }, [stdin, stdout, stderr]))
}

fn on_terminal(user: &User, size: TerminalSize) -> io::Result<(Streams, [OwnedFd; 3])> {
    let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    unlockpt(&ours)?;
    resize(&ours, size)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = give(rustix::fs::open(ptsname(&ours, [])?, flags, Mode::empty())?, user)?;
    let (ours, theirs) = (own(ours)?, [theirs.try_clone()?, theirs.try_clone()?, theirs]);
    Ok((Streams { input: Some(ours.clone()), outputs: vec![ours] }, theirs))
}

fn own(end: OwnedFd) -> io::Result<Arc<File>> {
    ioctl_fionbio(&end, true)?;
    Ok(Arc::new(end.into()))
}

/// So that the user can open it again, as /dev/stdout.
fn give(end: OwnedFd, user: &User) -> io::Result<OwnedFd> {
    if user.uid != 0 {
        fchown(&end, Some(user.uid), Some(user.gid))?;
    }
    Ok(end)
}
