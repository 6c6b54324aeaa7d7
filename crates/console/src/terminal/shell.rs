//! One shell in an actor, as the API's calls reach it.

use bytes::Bytes;
use hibernal_api::ate::control_client::ControlClient;
use hibernal_api::ate::{ActorState, GetActorRequest, ObjectRef};
use hibernal_api::client::{Channel, Result};
use hibernal_api::hibernal::workspace_client::WorkspaceClient;
use hibernal_api::hibernal::{
    AttachRequest, Command, ExecRequest, ProcessEvent, ProcessRef, ResizeRequest, SendInputRequest,
    SignalRequest, TerminalSize,
};
use tonic::body::Body;
use tonic::{Status, Streaming};
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

use crate::keyring::new_key;
use crate::sessions::SESSION_LIFETIME;

const BEST_SHELL: &str = "command -v bash >/dev/null && exec bash || exec sh";
/// Given a session's id as `$0`. gVisor does not hang up on a session whose leader has gone, and nor does `sh`.
const HANG_UP_JOBS: &str = r#"for file in /proc/[0-9]*/stat; do
    read -r stat <"$file" && set -- ${stat##*) } && [ "$4" = "$0" ] && kill -HUP "${stat%% *}"
done"#;
const SIGHUP: i32 = 1;

/// With a boxed error, rustc cannot tell that calls may move between threads.
type SendChannel = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;

pub struct Shell {
    channel: SendChannel,
    actor: ObjectRef,
    container: String,
    /// After a revert its pid could be another command's.
    pub tag: String,
}

impl Shell {
    pub fn new(channel: Channel, actor: ObjectRef, container: String) -> Self {
        let channel = BoxCloneSyncService::new(channel.map_err(Status::from_error));
        Self { channel, actor, container, tag: format!("console-{:.16}", new_key()) }
    }

    pub async fn start(&self, size: TerminalSize) -> Result<Streaming<ProcessEvent>> {
        let command = Command {
            argv: ["sh", "-c", BEST_SHELL].map(Into::into).into(),
            env: [("TERM".into(), "xterm-256color".into())].into(),
            terminal: Some(size),
            tag: self.tag.clone(),
            // One that is left in a snapshot or a clone must neither keep it awake nor stay for good.
            background: true,
            time_limit: SESSION_LIFETIME.try_into().ok(),
            ..Default::default()
        };
        self.exec(command).await
    }

    pub async fn attach(&self, offset: i64) -> Result<Streaming<ProcessEvent>> {
        let (actor, container, process) = self.address();
        let request = AttachRequest { actor, container, process, offset, may_skip: false };
        Ok(self.workspace().attach(request).await?.into_inner())
    }

    pub async fn send(&self, data: Bytes) -> Result<()> {
        let (actor, container, process) = self.address();
        let request = SendInputRequest { actor, container, process, data, last: false };
        self.workspace().send_input(futures::stream::iter([request])).await.map(drop)
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        let (actor, container, process) = self.address();
        self.workspace().resize(ResizeRequest { actor, container, process, size: Some(size) }).await.map(drop)
    }

    /// It wakes no suspended actor for this.
    pub async fn hang_up(&self, pid: Option<u32>) -> Result<()> {
        let (actor, container, process) = self.address();
        let record = ControlClient::new(self.channel.clone())
            .get_actor(GetActorRequest { actor: actor.clone() })
            .await?;
        if record.into_inner().status.is_none_or(|status| status.state() != ActorState::Running) {
            return Ok(());
        }
        // By its tag, which shows that the pid is still this shell's.
        self.workspace().signal(SignalRequest { actor, container, process, signal: SIGHUP }).await?;
        if let Some(pid) = pid {
            let argv = ["sh", "-c", HANG_UP_JOBS, &pid.to_string()].map(Into::into).into();
            self.exec(Command { argv, ..Default::default() }).await?.message().await?;
        }
        Ok(())
    }

    async fn exec(&self, command: Command) -> Result<Streaming<ProcessEvent>> {
        let (actor, container, _) = self.address();
        let request = ExecRequest { actor, container, command: Some(command), ..Default::default() };
        Ok(self.workspace().exec(request).await?.into_inner())
    }

    fn address(&self) -> (Option<ObjectRef>, String, Option<ProcessRef>) {
        (Some(self.actor.clone()), self.container.clone(), Some(ProcessRef { pid: 0, tag: self.tag.clone() }))
    }

    fn workspace(&self) -> WorkspaceClient<SendChannel> {
        WorkspaceClient::new(self.channel.clone())
    }
}
