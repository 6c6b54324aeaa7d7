//! `process.v1`.

pub mod proto {
    tonic::include_proto!("process.v1");
}

use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use hibernal_guest::commands;
use hibernal_guest::proto::process_event::Event;
use hibernal_guest::proto::{Command, Exit, ProcessRef, ResizeRequest, SendInputRequest, TerminalSize};
use hibernal_rest::Result;
use tonic::{Code, Request, Response, Status};

use self::proto::execute_with_limits_response::Reason;
use self::proto::process_service_server::ProcessService;
use self::proto::write_stdin_request::Payload;
use self::proto::*;
use super::Api;

const DEFAULT_SIZE: TerminalSize = TerminalSize { columns: 80, rows: 24 };

#[tonic::async_trait]
impl ProcessService for Api {
    type StartStream = BoxStream<'static, Result<StartResponse>>;

    async fn execute(&self, request: Request<ExecuteRequest>) -> Result<Response<ExecuteResponse>> {
        let (command, directory) = command(request.into_inner().config);
        let outcome = self.0.execute(command, directory, [None; 2]).await?;
        let (exit_code, [stdout, stderr]) = (exit_code(outcome.exit), outcome.into_noted().map(Bytes::from));
        Ok(ExecuteResponse { exit_code, stdout, stderr }.into())
    }

    async fn execute_with_limits(
        &self,
        request: Request<ExecuteWithLimitsRequest>,
    ) -> Result<Response<ExecuteWithLimitsResponse>> {
        let ExecuteWithLimitsRequest { config, stdout_limit_bytes, stderr_limit_bytes, time_limit } =
            request.into_inner();
        if time_limit.is_some_and(|it| Duration::try_from(it).unwrap_or_default().is_zero()) {
            return Err(Status::invalid_argument("time_limit must be above zero"));
        }
        let ((command, directory), began) = (command(config), Instant::now());
        let command = Command { time_limit, ..command };
        let outcome = self.0.execute(command, directory, [stdout_limit_bytes, stderr_limit_bytes]).await?;
        Ok(Response::new(ExecuteWithLimitsResponse {
            exit_code: exit_code(outcome.exit),
            termination_reason: if outcome.exit.timed_out { Reason::TimeLimit } else { Reason::Exited }
                .into(),
            elapsed_duration: began.elapsed().try_into().ok(),
            stdout_truncated: outcome.stdout.is_truncated,
            stderr_truncated: outcome.stderr.is_truncated,
            stdout: outcome.stdout.data.into(),
            stderr: outcome.stderr.data.into(),
        }))
    }

    async fn start(&self, request: Request<StartRequest>) -> Result<Response<Self::StartStream>> {
        let StartRequest { config, pty } = request.into_inner();
        let terminal =
            pty.map(|it| if it == Default::default() { Ok(DEFAULT_SIZE) } else { size(it.cols, it.rows) });
        let (command, directory) = command(config);
        let command = Command { terminal: terminal.transpose()?, open_input: true, ..command };
        let events = self.0.start(command, directory)?.begun().await?;
        Ok(events.map_ok(|reply| StartResponse { event: reply.event.map(event) }).boxed().into())
    }

    async fn write_stdin(&self, request: Request<WriteStdinRequest>) -> Result<Response<()>> {
        let WriteStdinRequest { process_id, payload } = request.into_inner();
        let request = SendInputRequest { process: Some(self.running(process_id)?), ..Default::default() };
        let (data, is_last) = match payload.ok_or_else(|| Status::invalid_argument("give input or eof"))? {
            Payload::Input(data) => (data, false),
            Payload::Eof(()) => (Bytes::new(), true),
        };
        let send = |service: &_, call: &_| commands::send_input(service, call, request).map(|()| None);
        let replies = self.0.guest.call::<()>(send)?;
        replies.feed(data, is_last);
        match async { replies.begun().await?.try_collect::<()>().await }.await {
            Err(status) if status.code() == Code::FailedPrecondition => {
                Err(Status::failed_precondition("the command's input is closed"))
            }
            sent => sent.map(Response::new),
        }
    }

    async fn send_signal(&self, request: Request<SendSignalRequest>) -> Result<Response<()>> {
        let SendSignalRequest { process_id, signal } = request.into_inner();
        self.0.guest.signal(self.running(process_id)?, signal).map(Response::new)
    }

    async fn resize_tty(&self, request: Request<ResizeTtyRequest>) -> Result<Response<()>> {
        let ResizeTtyRequest { process_id, cols, rows } = request.into_inner();
        let (process, size) = (Some(self.running(process_id)?), Some(size(cols, rows)?));
        self.0
            .guest
            .tell(commands::resize, ResizeRequest { process, size, ..Default::default() })
            .map(Response::new)
    }
}

impl Api {
    /// The guest remembers commands that have ended, and this API does not.
    fn running(&self, id: i32) -> Result<ProcessRef> {
        let pid = id.try_into().ok().filter(|pid| self.0.guest.service.commands.running().contains(pid));
        let pid = pid.ok_or_else(|| Status::not_found(format!("no running command has the id {id}")))?;
        Ok(ProcessRef { pid, ..Default::default() })
    }
}

fn command(config: Option<ProcessConfig>) -> (Command, PathBuf) {
    let ProcessConfig { command, env_vars, cwd } = config.unwrap_or_default();
    let argv = command.into_iter().map(Into::into).collect();
    let env = env_vars.into_iter().map(|(name, value)| (name, value.into())).collect();
    (Command { argv, env, ..Default::default() }, cwd.unwrap_or_default().into())
}

fn size(columns: u32, rows: u32) -> Result<TerminalSize> {
    let is_fit = [columns, rows].iter().all(|it| (1..=u16::MAX.into()).contains(it));
    let unfit = || Status::invalid_argument("cols and rows go from 1 to 65535");
    is_fit.then_some(TerminalSize { columns, rows }).ok_or_else(unfit)
}

fn exit_code(exit: Exit) -> i32 {
    if exit.signal == 0 { exit.code } else { -1 }
}

fn event(event: Event) -> start_response::Event {
    use start_response::{Event as Theirs, Exit, Init};
    match event {
        Event::Started(process) => Theirs::Init(Init { process_id: process.pid.cast_signed() }),
        Event::Output(output) if output.is_stderr => Theirs::Stderr(output.data),
        Event::Output(output) => Theirs::Stdout(output.data),
        Event::Exit(exit) => Theirs::Exit(Exit { exit_code: exit_code(exit) }),
    }
}
