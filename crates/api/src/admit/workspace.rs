//! Rules for commands and files.

use std::time::Duration;

use super::requests::actor_reference;
use super::{common, policy, rules};
use crate::ate::ObjectRef;
use crate::field::{Checked, Field};
use crate::hibernal::*;

const LONGEST_PATH: usize = 4096;
const LONGEST_NAME: usize = 256;
const MOST_FIRST_INPUT: usize = 64 << 10;
const MOST_ATTRIBUTE_BYTES: usize = 4 << 10;
const LONGEST_TIME_LIMIT: Duration = Duration::from_hours(24 * 366);

rules! {
    ExecRequest => |request, _| {
        container(&request.actor, &request.container)?;
        let at = Field::root("command");
        command(&at, at.required(request.command.as_ref())?)?;
        Field::root("input").ensure(request.input.len() <= MOST_FIRST_INPUT, "is over 64 KiB; use SendInput")?;
        Field::root("idempotency_key").at_most(&request.idempotency_key, LONGEST_NAME)
    }
    AttachRequest, SendInputRequest => |request, _| {
        process(&request.actor, &request.container, &request.process)
    }
    SignalRequest => |request, _| {
        process(&request.actor, &request.container, &request.process)?;
        Field::root("signal").within(request.signal, 1..=31)
    }
    ResizeRequest => |request, _| {
        process(&request.actor, &request.container, &request.process)?;
        let at = Field::root("size");
        terminal(&at, at.required(request.size)?)
    }
    ListProcessesRequest => |request, _| {
        container(&request.actor, &request.container)
    }

    StatFileRequest,
    ListFilesRequest,
    MakeDirectoryRequest,
    RemoveFileRequest,
    WatchFilesRequest,
    ReadArchiveRequest,
    WriteArchiveRequest => |request, _| {
        file(&request.actor, &request.container, &request.path, &request.user)
    }
    ReadFileRequest => |request, _| {
        file(&request.actor, &request.container, &request.path, &request.user)?;
        Field::root("offset").ensure(request.offset >= 0, "is negative")?;
        Field::root("length").ensure(request.length >= 0, "is negative")
    }
    WriteFileRequest => |request, _| {
        file(&request.actor, &request.container, &request.path, &request.user)?;
        Field::root("mode").ensure(request.mode <= 0o7777, "has more than the permission bits")?;
        let at = Field::root("attributes");
        let bytes: usize = request.attributes.iter().map(|(name, value)| name.len() + value.len()).sum();
        at.ensure(bytes <= MOST_ATTRIBUTE_BYTES, "holds over 4 KiB")?;
        request.attributes.keys().try_for_each(|name| at.text(name, 250).and(c_string(&at, name.as_bytes())))
    }
    MoveFileRequest => |request, _| {
        file(&request.actor, &request.container, &request.path, &request.user)?;
        path(&Field::root("destination"), &request.destination)
    }
    ForwardPortRequest => |request, _| {
        container(&request.actor, &request.container)?;
        Field::root("port").within(request.port, 1..=65535)
    }
}

fn container(actor: &Option<ObjectRef>, container: &str) -> Checked {
    actor_reference(actor)?;
    common::optional_label(&Field::root("container"), container)
}

fn process(actor: &Option<ObjectRef>, name: &str, process: &Option<ProcessRef>) -> Checked {
    container(actor, name)?;
    let at = Field::root("process");
    let ProcessRef { pid, tag } = at.required(process.as_ref())?;
    at.ensure((*pid == 0) != tag.is_empty(), "set exactly one of pid, tag")?;
    at.child("tag").at_most(tag, LONGEST_NAME)
}

fn file(actor: &Option<ObjectRef>, name: &str, given: &[u8], user: &str) -> Checked {
    container(actor, name)?;
    Field::root("user").at_most(user, LONGEST_NAME)?;
    path(&Field::root("path"), given)
}

fn path(at: &Field, path: &[u8]) -> Checked {
    at.ensure(!path.is_empty(), "is required; use . for the working directory")?;
    at.ensure(path.len() <= LONGEST_PATH, format_args!("is over {LONGEST_PATH} bytes long"))?;
    c_string(at, path)
}

fn c_string(at: &Field, bytes: &[u8]) -> Checked {
    at.ensure(!bytes.contains(&0), "holds a NUL; remove it")
}

fn terminal(at: &Field, size: TerminalSize) -> Checked {
    at.child("columns").within(size.columns, 0..=65535)?;
    at.child("rows").within(size.rows, 0..=65535)
}

fn command(at: &Field, command: &Command) -> Checked {
    at.child("argv").each(&command.argv, 1..=1 << 16, |at, word| c_string(at, word))?;
    let env = at.child("env");
    for (name, value) in &command.env {
        env.ensure(
            !name.is_empty() && !name.contains(['=', '\0']),
            "has a name that is empty, or holds '=' or a NUL",
        )?;
        c_string(&env, value)?;
    }
    if !command.directory.is_empty() {
        path(&at.child("directory"), &command.directory)?;
    }
    at.child("user").at_most(&command.user, LONGEST_NAME)?;
    at.child("tag").at_most(&command.tag, LONGEST_NAME)?;
    terminal(&at.child("terminal"), command.terminal.unwrap_or_default())?;
    let limits = Duration::from_millis(1)..=LONGEST_TIME_LIMIT;
    policy::duration(&at.child("time_limit"), command.time_limit.unwrap_or_default(), limits)
}
