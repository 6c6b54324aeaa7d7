//! How the end of a sandbox is told to users.

use std::time::SystemTime;

use hibernal_api::ate::{ActorCrash, CrashReason};
use hibernal_sandbox::{End, Sandbox};

/// A guest's words are the workload's to choose.
const LONGEST_MESSAGE: usize = 2048;
/// Enough for a panic and its stack.
const CONSOLE_LINES: usize = 50;
const LONGEST_CONSOLE_LINE: usize = 256;

pub fn of_end(end: End, sandbox: &Sandbox) -> Box<ActorCrash> {
    let spec = sandbox.spec();
    let (reason, message, container, exit_code) = match end {
        End::Exited { container, code } => {
            (CrashReason::Exited, format!("container {container:?} exited with code {code}"), container, code)
        }
        End::NotStarted { container, why } => {
            (CrashReason::StartFailed, format!("container {container:?} did not start: {why}"), container, 0)
        }
        End::CompletedEarly => {
            let message = "its job completed in the golden build; have it wait until /.hibernal/actor/generation \
                is above 0, or disable the golden snapshot";
            (CrashReason::StartFailed, message.into(), String::new(), 0)
        }
        End::OutOfMemory { container: Some(container) } => {
            let limits = spec.containers.iter().find(|it| it.name == container).map(|it| it.limits);
            let limit = limits.and_then(|it| it.memory_bytes).unwrap_or_default() >> 20;
            let message =
                format!("container {container:?} ran out of memory; raise its limit of {limit} MiB");
            (CrashReason::OutOfMemory, message, container, 0)
        }
        End::OutOfMemory { container: None } => {
            let limit = spec.limits.memory_bytes >> 20;
            let message = format!("it ran out of memory; raise its template's limit of {limit} MiB");
            (CrashReason::OutOfMemory, message, String::new(), 0)
        }
        End::MachineFailed { why } => return with_console(CrashReason::SandboxLost, why, sandbox),
        End::Lost => (CrashReason::SandboxLost, "its sandbox died".into(), String::new(), 0),
    };
    Box::new(ActorCrash { container, exit_code, ..*new(reason, message) })
}

pub fn of_start(sandbox: &Sandbox, error: &anyhow::Error) -> Box<ActorCrash> {
    match sandbox.cause_of_death() {
        Some(end @ End::OutOfMemory { .. }) => of_end(end, sandbox),
        Some(End::MachineFailed { why }) => {
            with_console(CrashReason::StartFailed, format!("{error}: {why}"), sandbox)
        }
        _ => with_console(CrashReason::StartFailed, format!("{error:#}"), sandbox),
    }
}

fn with_console(reason: CrashReason, mut message: String, sandbox: &Sandbox) -> Box<ActorCrash> {
    let console = sandbox.console();
    let shorten =
        |line: &str| line[..line.floor_char_boundary(LONGEST_CONSOLE_LINE)].replace(char::is_control, " ");
    let lines = Vec::from_iter(console.lines().filter(|line| !line.is_empty()).map(shorten));
    // When the init fails, the panic that follows only says that it has.
    let last_with = |mark| lines.iter().rfind(|line| line.contains(mark));
    let cause = last_with("Attempted to kill init").and(last_with("Error: ")).or(last_with("Kernel panic"));
    if let Some(telling) = cause.or(lines.last()) {
        message += &format!("; its console says: {telling}");
    }
    let last_log_lines = lines[lines.len().saturating_sub(CONSOLE_LINES)..].into();
    Box::new(ActorCrash { last_log_lines, ..*new(reason, message) })
}

fn new(reason: CrashReason, mut message: String) -> Box<ActorCrash> {
    message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
    let crash_time = Some(SystemTime::now().into());
    Box::new(ActorCrash { message, crash_time, reason: reason.into(), ..Default::default() })
}
