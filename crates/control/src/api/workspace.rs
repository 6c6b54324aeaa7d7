//! `hibernal.v1.Workspace`. The guest serves it: here a call is let in, and its actor is woken.

use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::admit::Admit;
use hibernal_api::ate::ObjectRef;
use hibernal_api::hibernal::*;
use hibernal_api::names::ActorKey;
use hibernal_api::node::{GuestCall, Span, Visit};
use hibernal_store::ActorRecord;
use hibernal_telemetry::traces;
use prost::Message;
use prost::bytes::Bytes;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, given};
use crate::access::Guarded;
use crate::errors::Result;
use crate::lifecycle;
use crate::locks::Taker;

/// A request that is for one container's guest.
trait Addressed: Message + Admit + Guarded + Default + Sync + 'static {
    fn take_address(&mut self) -> (ObjectRef, String);
}

/// One of a stream of requests.
trait Piece: Addressed {
    /// With whether it is marked as the last.
    fn take_data(&mut self) -> (Bytes, bool);
}

impl Piece for SendInputRequest {
    fn take_data(&mut self) -> (Bytes, bool) {
        (std::mem::take(&mut self.data), self.last)
    }
}

impl Piece for WriteFileRequest {
    fn take_data(&mut self) -> (Bytes, bool) {
        (std::mem::take(&mut self.data), self.last)
    }
}

impl Piece for WriteArchiveRequest {
    fn take_data(&mut self) -> (Bytes, bool) {
        (std::mem::take(&mut self.data), false)
    }
}

impl Piece for ForwardPortRequest {
    fn take_data(&mut self) -> (Bytes, bool) {
        // Only the first has a port, and it may be empty.
        let is_end = self.data.is_empty() && self.port == 0;
        (std::mem::take(&mut self.data), is_end)
    }
}

macro_rules! relay {
    ($($rpc:ident $method:literal $send:ident($input:ty: $request:ty) -> $gather:ident($reply:ty), $span:ident;)*) => {
        $(impl Addressed for $request {
            fn take_address(&mut self) -> (ObjectRef, String) {
                (given(self.actor.take()), std::mem::take(&mut self.container))
            }
        })*

        #[async_trait::async_trait]
        impl workspace_server::Workspace for Api {
            $(async fn $rpc(&self, request: Request<$input>) -> Result<Response<$reply>> {
                $gather(self.$send(request, $method, Span::$span).await?).await.map(Response::new)
            })*
        }
    };
}

relay! {
    exec "Exec" traced(ExecRequest: ExecRequest) -> all(BoxStream<ProcessEvent>), Lasting;
    attach "Attach" one(AttachRequest: AttachRequest) -> all(BoxStream<ProcessEvent>), Lasting;
    send_input "SendInput" many(Streaming<SendInputRequest>: SendInputRequest) -> only(()), Lasting;
    signal "Signal" one(SignalRequest: SignalRequest) -> only(()), Brief;
    resize "Resize" one(ResizeRequest: ResizeRequest) -> only(()), Brief;
    list_processes "ListProcesses" one(ListProcessesRequest: ListProcessesRequest) -> all(BoxStream<Process>), Brief;

    read_file "ReadFile" one(ReadFileRequest: ReadFileRequest) -> all(BoxStream<Chunk>), Brief;
    write_file "WriteFile" many(Streaming<WriteFileRequest>: WriteFileRequest) -> only(FileInfo), Brief;
    stat_file "StatFile" one(StatFileRequest: StatFileRequest) -> only(FileInfo), Brief;
    list_files "ListFiles" one(ListFilesRequest: ListFilesRequest) -> all(BoxStream<FileList>), Brief;
    make_directory "MakeDirectory" one(MakeDirectoryRequest: MakeDirectoryRequest) -> only(FileInfo), Brief;
    move_file "MoveFile" one(MoveFileRequest: MoveFileRequest) -> only(FileInfo), Brief;
    remove_file "RemoveFile" one(RemoveFileRequest: RemoveFileRequest) -> only(()), Brief;
    watch_files "WatchFiles" one(WatchFilesRequest: WatchFilesRequest) -> all(BoxStream<FileChanges>), Watching;
    read_archive "ReadArchive" one(ReadArchiveRequest: ReadArchiveRequest) -> all(BoxStream<Chunk>), Brief;
    write_archive "WriteArchive" many(Streaming<WriteArchiveRequest>: WriteArchiveRequest) -> only(()), Brief;

    forward_port "ForwardPort" many(Streaming<ForwardPortRequest>: ForwardPortRequest) -> all(BoxStream<Chunk>), Lasting;
}

impl Api {
    async fn one<R: Addressed>(
        &self,
        request: Request<R>,
        method: &'static str,
        span: Span,
    ) -> Result<BoxStream<Bytes>> {
        self.call(self.let_in(request).await?.0, None, method, span).await
    }

    /// The command continues the call's trace, unless it was given one.
    async fn traced(
        &self,
        request: Request<ExecRequest>,
        method: &'static str,
        span: Span,
    ) -> Result<BoxStream<Bytes>> {
        let (mut request, _) = self.let_in(request).await?;
        if let Some(command) = &mut request.command {
            for (name, value) in traces::variables() {
                command.env.entry(name).or_insert(value.into());
            }
        }
        self.call(request, None, method, span).await
    }

    async fn many<R: Piece>(
        &self,
        request: Request<Streaming<R>>,
        method: &'static str,
        span: Span,
    ) -> Result<BoxStream<Bytes>> {
        let (metadata, extensions, mut rest) = request.into_parts();
        let first = rest.message().await?.unwrap_or_default();
        let (mut first, _) = self.let_in(Request::from_parts(metadata, extensions, first)).await?;
        let data = stream::iter([Ok(first.take_data())]).chain(rest.map_ok(|mut piece| piece.take_data()));
        self.call(first, Some(data.boxed()), method, span).await
    }

    async fn call(
        &self,
        mut request: impl Addressed,
        input: Option<BoxStream<(Bytes, bool)>>,
        method: &'static str,
        span: Span,
    ) -> Result<BoxStream<Bytes>> {
        let (name, container) = request.take_address();
        let key = lifecycle::key(&name)?;
        let visit = match self.visit(&key).await? {
            Some(visit) => visit,
            None => {
                // It is let in under the lock, so that no suspend gets in first.
                let wake = self.0.detached(async move |control| {
                    let (_lock, actor, _) = control.lock_awake(&name, Taker::Waiter).await?;
                    let visit = control.host(&actor).await?.visit(&key).await?;
                    visit.ok_or_else(|| Status::unavailable("the actor has just ended"))
                });
                wake.await?
            }
        };
        visit.call(GuestCall { container, method, request: request.encode_to_vec(), input, span }).await
    }

    /// `None` unless it is taking requests.
    async fn visit(&self, key: &ActorKey) -> Result<Option<Box<dyn Visit>>> {
        if let Some(node) = self.0.fleet.own() {
            return node.visit(key).await;
        }
        let actor: ActorRecord = self.0.addressed(&key.to_ref()).await?;
        let Some(worker) = actor.worker() else { return Ok(None) };
        Ok(self.0.fleet.ask(worker, 0, |node| async move { node.visit(key).await }).await.flatten())
    }
}

async fn all<R: Message + Default + 'static>(replies: BoxStream<Bytes>) -> Result<BoxStream<R>> {
    let decode = |reply| R::decode(reply).map_err(|_| nonsense());
    Ok(replies.map(move |reply| reply.and_then(decode)).boxed())
}

async fn only<R: Message + Default + 'static>(replies: BoxStream<Bytes>) -> Result<R> {
    let mut replies = all(replies).await?.fuse();
    match (replies.try_next().await?, replies.try_next().await?) {
        (Some(reply), None) => Ok(reply),
        _ => Err(nonsense()),
    }
}

fn nonsense() -> Status {
    Status::internal("the actor's guest talks nonsense")
}
