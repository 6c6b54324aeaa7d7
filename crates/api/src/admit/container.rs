//! Rules for a container.

use super::common;
use crate::ate::{Capabilities, Container, EnvVar, Resources, Volume, WakeupProbe};
use crate::capabilities;
use crate::field::{Checked, Field};
use crate::suggest::suggest;

/// The sandbox mounts its own file systems here.
const RESERVED_TREES: [&str; 3] = ["/proc", "/sys", "/.hibernal"];
const LEAST_MILLICORES: i64 = 10;
/// The guest is in the container too.
const LEAST_MEMORY: i64 = 16 << 20;

/// `all` is the template's limits.
pub fn validate(at: &Field, container: &Container, volumes: &[Volume], all: Resources) -> Checked {
    common::label(&at.child("name"), &container.name)?;
    common::pinned_image(&at.child("image"), &container.image)?;
    words(&at.child("command"), &container.command, 0)?;
    words(&at.child("args"), &container.args, 0)?;
    variables(&at.child("env"), &container.env)?;
    let has_workload =
        container.runs_to_completion || !(container.command.is_empty() && container.args.is_empty());
    at.child("guest_only").ensure(
        !(container.guest_only && has_workload),
        "runs nothing; remove command, args and runs_to_completion",
    )?;
    if let Some(hook) = &container.wake_hook {
        words(&at.child("wake_hook.command"), &hook.command, 1)?;
        at.child("wake_hook.timeout_seconds").within(hook.timeout_seconds, 1..=3600)?;
    }

    if let Some(probe) = &container.wakeup_probe {
        wakeup_probe(&at.child("wakeup_probe"), probe)?;
    }

    let mut mounted = Vec::new();
    at.child("volume_mounts").each(&container.volume_mounts, 0..=32, |at, mount| {
        declared_volume(&at.child("name"), &mount.name, volumes)?;
        mount_path(&at.child("mount_path"), &mount.mount_path)?;
        common::claim_path(&at.child("mount_path"), &mount.mount_path, &mut mounted)
    })?;

    if let Some(changes) =
        container.security_context.as_ref().and_then(|context| context.capabilities.as_ref())
    {
        capability_changes(&at.child("security_context.capabilities"), changes)?;
    }

    let limits = container.resources.and_then(|resources| resources.limits).unwrap_or_default();
    own_limits(&at.child("resources.limits"), limits, all)
}

/// Only a microVM enforces them, and which class a worker has is not known yet.
fn own_limits(at: &Field, own: Resources, all: Resources) -> Checked {
    let others = Resources { cpu_millicores: 0, memory_bytes: 0, ..own };
    at.unsupported_if(others != Resources::default(), "a container can have only CPU and memory limits")?;
    for (field, own, least, most) in [
        ("cpu_millicores", own.cpu_millicores, LEAST_MILLICORES, all.cpu_millicores),
        ("memory_bytes", own.memory_bytes, LEAST_MEMORY, all.memory_bytes),
    ] {
        let range = format_args!("must be from {least} to the template's limit, {most}");
        at.child(field).ensure(own == 0 || (least..=most).contains(&own), range)?;
    }
    Ok(())
}

pub fn words(at: &Field, words: &[String], fewest: usize) -> Checked {
    at.each(words, fewest..=64, |at, word| c_string(at, word, 4096))
}

pub fn variables(at: &Field, variables: &[EnvVar]) -> Checked {
    at.each(variables, 0..=32, variable)?;
    at.distinct("name", variables.iter().map(|variable| &variable.name))
}

fn c_string(at: &Field, text: &str, max: usize) -> Checked {
    at.at_most(text, max)?;
    at.ensure(!text.contains('\0'), "holds a NUL, which cannot be passed to a process; remove it")
}

fn variable(at: &Field, variable: &EnvVar) -> Checked {
    let name = at.child("name");
    name.text(&variable.name, 256)?;
    name.ensure(
        variable.name.chars().all(|c| matches!(c, ' '..='~') && c != '='),
        "use printable ASCII without '='; the value goes in `value`",
    )?;
    c_string(&at.child("value"), &variable.value, 32768)
}

fn wakeup_probe(at: &Field, probe: &WakeupProbe) -> Checked {
    at.exactly_one(&[("http_get", probe.http_get.is_some()), ("tcp_socket", probe.tcp_socket.is_some())])?;
    at.child("timeout_seconds").within(probe.timeout_seconds, 1..=3600)?;
    if let Some(action) = &probe.tcp_socket {
        at.child("tcp_socket.port").within(action.port, 1..=65535)?;
    }
    if let Some(action) = &probe.http_get {
        at.child("http_get.port").within(action.port, 1..=65535)?;
        let path = at.child("http_get.path");
        path.at_most(&action.path, 1024)?;
        path.ensure(action.path.starts_with('/'), "must start with '/', as in /readyz")?;
        path.ensure(!action.path.contains(['?', '#']), "has a query or fragment; give the path alone")?;
        path.ensure(
            action.path.chars().all(|c| c.is_ascii_graphic()),
            "has a space or a character outside printable ASCII; percent-encode it",
        )?;
    }
    Ok(())
}

fn declared_volume(at: &Field, name: &str, volumes: &[Volume]) -> Checked {
    common::label(at, name)?;
    let declared = || volumes.iter().map(|volume| volume.name.as_str());
    if declared().any(|volume| volume == name) {
        return Ok(());
    }
    let fix = if volumes.is_empty() { "declare it under volumes".into() } else { suggest(name, declared()) };
    Err(at.violation(format_args!("there is no volume {name:?}; {fix}")))
}

fn mount_path(at: &Field, path: &str) -> Checked {
    at.text(path, 4096)?;
    at.ensure(
        path.strip_prefix('/').is_some_and(common::is_normal_relative),
        "use an absolute path below /, such as /data, with no '.', '..', '//' or trailing slash",
    )?;
    at.ensure(
        !path.contains(|c: char| c == ':' || c.is_control()),
        "has a colon or control character; remove it",
    )?;
    at.ensure(
        path != "/dev" && !RESERVED_TREES.iter().any(|tree| common::is_within(path, tree)),
        "belongs to the sandbox; choose a path that is not /dev and is outside /proc, /sys and /.hibernal",
    )
}

fn capability_changes(at: &Field, changes: &Capabilities) -> Checked {
    at.child("add").each(&changes.add, 0..=64, |at, name| {
        at.ensure(name != capabilities::ALL, "ALL cannot be added; list the capabilities")?;
        capability(at, name)
    })?;
    at.child("drop").each(&changes.drop, 0..=64, |at, name| {
        if name == capabilities::ALL { Ok(()) } else { capability(at, name) }
    })
}

fn capability(at: &Field, name: &str) -> Checked {
    if capabilities::KNOWN.contains(&name) {
        return Ok(());
    }
    at.at_most(name, 63)?;
    at.ensure(!name.starts_with("CAP_"), "leave out the CAP_ prefix")?;
    Err(at.violation(format_args!("{name:?} is not a capability; {}", suggest(name, capabilities::KNOWN))))
}
