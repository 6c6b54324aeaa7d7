//! A node's side of the control plane's calls. Each runs to its end, even if its caller goes.

mod conversations;
mod turns;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hibernal_api::lease::Lease;
use hibernal_api::node::{ActorId, Node, Stored};
use hibernal_telemetry::traces;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};
use tracing::{Instrument, Span};

use self::turns::{Purpose, Turns};
use crate::node_wire::{LARGEST_MESSAGE, Result, duration, malformed, needed, optional};
use crate::proto::node_server::{self, NodeServer};
use crate::proto::question::About;
use crate::proto::{self, Answer, Question};
use crate::{Identity, Peer, Role};

/// A call can overtake the reply to the registration that led to it.
const WAIT_FOR_LEASE: Duration = Duration::from_secs(1);
const ANSWERS_AHEAD: usize = 2;

#[derive(Clone)]
struct Server {
    node: Arc<dyn Node>,
    lease: Arc<Lease>,
    leaving: CancellationToken,
    turns: Arc<Turns>,
    /// What hangs up each visit.
    visits: Arc<Mutex<HashMap<u64, CancellationToken>>>,
}

/// After `leaving` it refuses wakes, since a replica's view of it may be a moment old.
pub fn serve(
    listener: TcpListener,
    identity: &Identity,
    node: Arc<dyn Node>,
    lease: Arc<Lease>,
    leaving: CancellationToken,
    stop: CancellationToken,
) -> impl Future<Output = ()> + Send + use<> {
    let server = Server { node, lease, leaving, turns: Arc::new(Turns::new()), visits: Arc::default() };
    let service = NodeServer::new(server).max_decoding_message_size(LARGEST_MESSAGE);
    crate::serve(listener, identity, &[Role::Control], Routes::new(service), stop)
}

#[async_trait]
impl node_server::Node for Server {
    type ConverseStream = ReceiverStream<Result<Answer>>;

    async fn ask(&self, request: Request<Question>) -> Result<Response<Answer>> {
        let (span, server) = (self.let_in(&request).await?, self.clone());
        let answering = tokio::spawn(server.answer(request.into_inner()).instrument(span));
        let answer = answering.await.map_err(|_| Status::internal("the call failed; see the node's log"))?;
        Ok(Response::new(answer.unwrap_or_else(refused)))
    }

    async fn converse(
        &self,
        request: Request<Streaming<Question>>,
    ) -> Result<Response<Self::ConverseStream>> {
        Peer::calling(&request, &[Role::Control])?;
        let (metadata, extensions, mut rest) = request.into_parts();
        let first = Request::from_parts(metadata, extensions, rest.message().await?.ok_or_else(malformed)?);
        let (span, server) = (self.let_in(&first).await?, self.clone());
        let (answers, heard) = mpsc::channel(ANSWERS_AHEAD);
        let conversation = async move {
            let last =
                server.talk(first.into_inner(), Box::pin(rest), &answers).await.unwrap_or_else(refused);
            let _ = answers.send(Ok(Answer { is_last: true, ..last })).await;
        };
        tokio::spawn(conversation.instrument(span));
        Ok(Response::new(heard.into()))
    }
}

impl Server {
    async fn let_in(&self, request: &Request<Question>) -> Result<Span> {
        Peer::calling(request, &[Role::Control])?;
        if request.get_ref().about == Some(About::Knock(())) {
            let _ = timeout(WAIT_FOR_LEASE, self.lease.held()).await;
        }
        let headers: &http::HeaderMap = request.metadata().as_ref();
        if !headers.contains_key("traceparent") {
            return Ok(Span::none());
        }
        let span = tracing::info_span!("node call", otel.kind = "server");
        traces::continue_from(headers, &span);
        Ok(span)
    }

    fn check_nonce(&self, nonce: u64) -> Result<()> {
        if nonce != self.lease.nonce.load(std::sync::atomic::Ordering::SeqCst) {
            return Err(Status::unavailable("its worker has registered again meanwhile; try again"));
        }
        Ok(())
    }

    async fn answer(self, question: Question) -> Result<Answer> {
        let (node, mut answer) = (&self.node, Answer::default());
        let (about, actor) = (question.about.ok_or_else(unknown)?, optional::<_, ActorId>(question.actor)?);
        let actor = || actor.as_ref().ok_or_else(malformed);
        let _turn = match purpose(&about) {
            Some(purpose) => Some(self.turns.take(actor()?, question.fence, purpose).await?),
            None => None,
        };
        match about {
            About::Knock(()) => {}
            About::Instance(()) => answer.instances.extend(node.instance(actor()?).await?.map(Into::into)),
            About::Instances(()) => {
                answer.instances.extend(node.instances().await?.into_iter().map(Into::into))
            }
            About::Chore(()) => {
                answer.chore = node.chore(actor()?).await?.map(|it| proto::Chore::from(it).into())
            }
            About::Glance(it) => {
                let actors = it.actors.into_iter().map(|it| Ok((needed(it.actor)?, it.snapshot_uri)));
                let actors = actors.collect::<Result<_>>()?;
                for glance in node.glance(actors).await? {
                    answer.glances.push(proto::Glance { tier: glance.tier.into(), holds: glance.holds });
                }
            }
            About::Introduce(it) => node.introduce(actor()?, &it.into()).await?,
            About::Usage(it) => answer.usage = node.usage(&it.atespace, &it.name).await?,
            About::Capture(it) => {
                answer.captured = Some(node.capture(it.into_request(actor()?.clone())?).await?.into());
            }
            About::Upload(it) => node.upload(&it.try_into()?).await?,
            About::CarryOn(()) => {
                self.check_nonce(question.nonce)?;
                node.carry_on(actor()?).await?;
            }
            About::FreezePatiently(patiently) => node.freeze(actor()?, patiently).await?,
            About::Thaw(()) => node.thaw(actor()?).await?,
            About::Hold(it) => node.hold(actor()?, &it.name, duration(it.duration)?).await?,
            About::Evict(it) => {
                let (tier, snapshot, golden) = (it.tier(), needed(it.snapshot)?, optional(it.golden)?);
                node.evict(actor()?, &snapshot, golden.as_ref(), tier).await?;
            }
            About::Stop(how) => {
                node.stop(actor()?, proto::Stop::try_from(how).unwrap_or_default().into()).await?
            }
            About::VolumeHost(socket) => answer.volume_host = Some(node.volume_host(&socket).await?),
            About::Unmount(()) => node.unmount(actor()?).await?,
            About::Warm(it) => node.warm(&it.try_into()?).await?,
            About::Cool(template_uid) => node.cool(&template_uid).await?,
            About::Forget(it) => node.forget(&it.names).await?,
            About::RemoveStored(uri) => node.remove_stored(&uri).await?,
            About::KeepUnsent(it) => node.keep_unsent(&it.uris, duration(it.grace)?).await?,
            About::TrimImages(it) => node.trim_images(it.names).await?,
            About::Trust(it) => node.trust(it.names).await?,
            About::Runtimes(()) => answer.runtimes = node.runtimes().await?,
            About::RetireRuntime(name) => node.retire_runtime(&name).await?,
            About::CheckSnapshot(it) => {
                answer.verdicts = node.check(Stored::Snapshot(needed(it.snapshot)?, it.objects)).await?
            }
            About::CheckImage(reference) => answer.verdicts = node.check(Stored::Image(reference)).await?,
            About::CheckRuntime(name) => answer.verdicts = node.check(Stored::Runtime(name)).await?,
            About::Tell(event) => node.tell(actor()?, &event).await?,
            About::HangUp(id) => self.visits.lock().get(&id).into_iter().for_each(CancellationToken::cancel),
            _ => return Err(malformed()),
        }
        Ok(answer)
    }
}

/// `None` if the call is not fenced.
fn purpose(about: &About) -> Option<Purpose> {
    use About::*;
    match about {
        Instance(_) => Some(Purpose::Look),
        Stop(_) | Unmount(_) => Some(Purpose::Stop),
        Introduce(_) | Capture(_) | CarryOn(_) | FreezePatiently(_) | Thaw(_) => Some(Purpose::Other),
        _ => None,
    }
}

fn refused(status: Status) -> Answer {
    Answer { refusal: Some(status.into()), ..Default::default() }
}

fn unknown() -> Status {
    Status::unimplemented("the node is too old for this call; upgrade it")
}
