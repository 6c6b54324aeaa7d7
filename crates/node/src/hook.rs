//! Wake hooks.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use hibernal_api::ate::WakeHook;
use hibernal_api::hibernal::process_event::Event;
use hibernal_api::hibernal::{Command, ExecRequest, ProcessEvent};
use hibernal_api::node::WakeRequest;
use hibernal_telemetry::traces;
use prost::Message;
use tokio::time::timeout;
use tracing::Instrument;

use crate::calls::status;
use crate::instance::Running;

pub async fn run_all(request: &WakeRequest, running: &Running, is_clone: bool) -> Result<()> {
    let env =
        [("HIBERNAL_GENERATION", request.introduction.generation), ("HIBERNAL_CLONED", is_clone.into())];
    let containers = request.template.definition.containers.iter().enumerate();
    let hooks = containers.filter_map(|(index, container)| {
        let (WakeHook { command, timeout_seconds }, name) = (container.wake_hook.as_ref()?, &container.name);
        let span = tracing::info_span!("wake hook", hibernal.container = name);
        let env = env.map(|(name, value)| (name.into(), value.to_string())).into_iter();
        let command = Command {
            argv: command.iter().cloned().map(Into::into).collect(),
            env: env
                .chain(span.in_scope(traces::variables))
                .map(|(name, value)| (name, value.into()))
                .collect(),
            ..Default::default()
        };
        Some(async move {
            let ran = timeout(
                Duration::from_secs(timeout_seconds.unsigned_abs().into()),
                run(running, index, name, command).instrument(span),
            );
            let ran = ran.await.with_context(|| format!("it did not end in {timeout_seconds} s")).flatten();
            ran.with_context(|| format!("the wake hook of container {name:?} failed"))
        })
    });
    try_join_all(hooks.collect::<Vec<_>>()).await.map(drop)
}

async fn run(running: &Running, index: usize, container: &str, command: Command) -> Result<()> {
    let told = |failure| anyhow::anyhow!("{}", status(failure).message());
    let request = ExecRequest { command: Some(command), ..Default::default() }.encode_to_vec();
    let (_, mut replies) = running.sandbox.call(index, "Exec", &request).await.map_err(told)?;
    while let Some(reply) = replies.next().await.map_err(told)? {
        match ProcessEvent::decode(reply)?.event {
            Some(Event::Output(output)) => running.recorder.print(container, &output.data).await,
            Some(Event::Exit(exit)) if exit.code != 0 => bail!("it exited with code {}", exit.code),
            _ => {}
        }
    }
    Ok(())
}
