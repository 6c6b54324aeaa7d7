//! How the end of a sandbox is told to users.

use std::time::SystemTime;

use hibernal_api::ate::{ActorCrash, CrashReason};
use hibernal_sandbox::{End, Sandbox, Spec};

/// A guest's words are the workload's to choose.
const LONGEST_MESSAGE: usize = 2048;

pub fn of_end(end: End, spec: &Spec) -> Box<ActorCrash> {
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
        End::OutOfMemory => {
            let limit = spec.limits.memory_bytes >> 20;
            let message = format!("it ran out of memory; raise its template's limit of {limit} MiB");
            (CrashReason::OutOfMemory, message, String::new(), 0)
        }
        End::Lost => (CrashReason::SandboxLost, "its sandbox died".into(), String::new(), 0),
    };
    Box::new(ActorCrash { container, exit_code, ..*new(reason, message) })
}

pub fn of_start(sandbox: &Sandbox, error: &anyhow::Error) -> Box<ActorCrash> {
    if sandbox.ran_out_of_memory() {
        return of_end(End::OutOfMemory, sandbox.spec());
    }
    new(CrashReason::StartFailed, format!("{error:#}"))
}

fn new(reason: CrashReason, mut message: String) -> Box<ActorCrash> {
    message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
    let crash_time = Some(SystemTime::now().into());
    Box::new(ActorCrash { message, crash_time, reason: reason.into(), ..Default::default() })
}
