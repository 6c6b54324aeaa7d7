//! Passing the `Workspace` service's calls to a guest, and its replies back.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::OptionFuture;
use futures::{TryStreamExt, stream};
use hibernal_api::gate::Pass;
use hibernal_api::node::{GuestCall, Span, Visit};
use hibernal_sandbox::{CallFailure, CallInput, Replies};
use tokio_util::task::AbortOnDropHandle;
use tonic::codegen::BoxStream;
use tonic::{Code, Status};

use crate::instance::Running;

struct Exchange {
    replies: Replies,
    feeding: Option<AbortOnDropHandle<Result<(), Status>>>,
    span: Span,
    entrance: Option<Pass>,
    _activity: Option<Pass>,
}

struct Admitted(Arc<Running>, Pass);

pub fn visit(running: &Arc<Running>) -> Option<Box<dyn Visit>> {
    Some(Box::new(Admitted(running.clone(), running.entrance.admit()?)))
}

#[async_trait]
impl Visit for Admitted {
    async fn call(self: Box<Self>, call: GuestCall) -> Result<BoxStream<Bytes>, Status> {
        let Self(running, pass) = *self;
        let names: Vec<_> = running.sandbox.spec().containers.iter().map(|it| it.name.as_str()).collect();
        let Some(index) = names.iter().position(|name| call.container.is_empty() || *name == call.container)
        else {
            let (given, names) = (call.container, names.join(", "));
            return Err(Status::invalid_argument(format!(
                "container: there is no {given:?}; it has {names}"
            )));
        };
        let opening = running.entrance.unless_cut(running.sandbox.call(index, call.method, &call.request));
        let (input, replies) = opening.await.unwrap_or(Err(CallFailure::HungUp)).map_err(status)?;
        let exchange = Exchange {
            replies,
            feeding: call.input.map(|data| AbortOnDropHandle::new(tokio::spawn(feed(data, input)))),
            span: call.span,
            entrance: Some(pass),
            _activity: running.lasting_calls.admit().filter(|_| call.span == Span::Lasting),
        };
        Ok(Box::pin(stream::try_unfold(exchange, async |mut it| {
            Ok(it.next().await?.map(|reply| (reply, it)))
        })))
    }
}

impl Exchange {
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        loop {
            tokio::select! {
                biased;
                reply = self.replies.next() => {
                    self.entrance.take_if(|_| self.span != Span::Brief);
                    return reply.map_err(status);
                }
                Some(fed) = OptionFuture::from(self.feeding.as_mut()) => {
                    self.feeding = None;
                    fed.map_err(|_| Status::internal("the request could not be passed on"))??;
                }
            }
        }
    }
}

async fn feed(mut data: BoxStream<(Bytes, bool)>, input: CallInput) -> Result<(), Status> {
    let mut is_whole = false;
    while !is_whole && let Some((piece, is_last)) = data.try_next().await? {
        if !input.send(piece).await {
            return Ok(());
        }
        is_whole = is_last;
    }
    input.finish(is_whole);
    Ok(())
}

pub fn status(failure: CallFailure) -> Status {
    match failure {
        CallFailure::Told(code, message) => match Code::from(i32::from(code)) {
            // A guest must not make a client think that it has been signed out.
            Code::Unauthenticated => Status::unknown(message),
            code => Status::new(code, message),
        },
        CallFailure::TooMany(most) => {
            Status::resource_exhausted(format!("a container can have {most} calls at once"))
        }
        CallFailure::TooLarge(most) => {
            Status::invalid_argument(format!("the request is over {most} bytes; use a file"))
        }
        CallFailure::GuestIsOld => Status::failed_precondition(
            "its memory holds a guest from before commands and files; suspend it with the fidelity ROOTFS to start it anew",
        ),
        CallFailure::HungUp => Status::unavailable("the actor was suspended or has ended meanwhile"),
    }
}
