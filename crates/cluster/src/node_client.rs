//! A node in another process, as the control plane calls it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::future::ready;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use hibernal_api::cluster::{NodeDialer, Registration};
use hibernal_api::names::ActorKey;
use hibernal_api::node::*;
use hibernal_api::volumes::VolumeHost;
use hibernal_api::{ate, hibernal};
use hibernal_telemetry::traces;
use parking_lot::Mutex;
use prost::bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::codegen::BoxStream;
use tonic::{Request, Status, Streaming};

use crate::node_wire::{LARGEST_MESSAGE, Result, malformed, needed, send_input};
use crate::proto::node_client::NodeClient;
use crate::proto::question::About;
use crate::proto::{self, Answer, Question};
use crate::{Identity, Link, Peer, Role, was_not_sent};

/// For the calls that a node answers from memory. The others last as long as it answers the link's pings.
const QUICK: Duration = Duration::from_secs(10);
const FORGET_AFTER: Duration = Duration::from_secs(600);

pub struct Dialer {
    identity: Identity,
    /// By worker and address, each with when it was last used.
    links: Mutex<HashMap<(String, String), (Link, Instant)>>,
}

impl Dialer {
    pub fn new(identity: Identity) -> Arc<Self> {
        Arc::new(Self { identity, links: Mutex::default() })
    }
}

impl NodeDialer for Dialer {
    fn node(&self, registration: &Registration, fence: i64) -> Arc<dyn Node> {
        let worker = registration.name();
        let (address, nonce) = (registration.address.as_str(), registration.nonce);
        let (mut links, now) = (self.links.lock(), Instant::now());
        let key = (worker.to_owned(), address.to_owned());
        if !links.contains_key(&key) {
            links.retain(|(other, _), (_, used)| other != worker && now - *used < FORGET_AFTER);
        }
        let (link, used) = links.entry(key).or_insert_with(|| {
            (Link::to_peer(&self.identity, &Peer { role: Role::Node, name: worker.into() }, address), now)
        });
        *used = now;
        Arc::new(Remote { worker: worker.into(), link: link.clone(), fence, nonce })
    }
}

#[derive(Clone)]
struct Remote {
    worker: Arc<str>,
    link: Link,
    fence: i64,
    nonce: u64,
}

struct Conversation {
    node: Remote,
    id: u64,
    answers: Streaming<Answer>,
    /// The node may not be reading, and would then never learn from the stream that this end has gone.
    must_hang_up: bool,
    _stop_sending: DropGuard,
}

struct RemoteVisit {
    conversation: Conversation,
    go_on: oneshot::Sender<stream::BoxStream<'static, About>>,
}

impl Remote {
    fn client(&self) -> NodeClient<Link> {
        NodeClient::new(self.link.clone()).max_decoding_message_size(LARGEST_MESSAGE)
    }

    fn on(&self, actor: &ActorId, about: About) -> Question {
        Question { actor: Some(actor.into()), fence: self.fence, ..about.into() }
    }

    fn unheard(&self, status: Status) -> Status {
        match status.code() {
            tonic::Code::Unavailable => status,
            _ => Status::unavailable(format!("no answer from node {}: {}", self.worker, status.message())),
        }
    }

    async fn ask(&self, question: Question) -> Result<Answer> {
        let answer = self.client().ask(traced(question)).await.map_err(|status| self.unheard(status))?;
        unless_refused(answer.into_inner())
    }

    async fn ask_quickly(&self, question: Question) -> Result<Answer> {
        self.quickly(self.ask(question)).await
    }

    async fn quickly<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(QUICK, call).await.map_err(|_| self.unheard(Status::deadline_exceeded("it is too slow")))?
    }

    async fn order(&self, question: Question) -> Result<()> {
        self.ask(question).await.map(drop)
    }

    /// For what lets an instance run. The knock makes a node that is cut off a refusal, and not a doubt.
    async fn in_term(&self, question: Question) -> Result<Question> {
        self.ask_quickly(About::Knock(()).into()).await?;
        Ok(Question { nonce: self.nonce, ..question })
    }

    async fn begin(&self, first: Question, rest: stream::BoxStream<'static, About>) -> Result<Conversation> {
        let (id, over) = (fastrand::u64(1..), CancellationToken::new());
        let rest = rest.map(Question::from).take_until(over.clone().cancelled_owned());
        let questions = stream::iter([Question { conversation: id, ..first }]).chain(rest).boxed();
        let _stop_sending = over.drop_guard();
        let answers = self.client().converse(traced(questions)).boxed().await;
        let answers = answers.map_err(|status| self.unheard(status))?.into_inner();
        Ok(Conversation { node: self.clone(), id, answers, must_hang_up: false, _stop_sending })
    }
}

impl Conversation {
    async fn hear(&mut self) -> Result<Answer> {
        let answer = self.answers.message().await;
        let answer = answer.and_then(|it| it.ok_or_else(|| Status::aborted("it broke off")));
        self.must_hang_up &= answer.as_ref().is_ok_and(|answer| !answer.is_last);
        answer.map_err(|status| self.node.unheard(status))
    }

    async fn next(&mut self) -> Result<Answer> {
        unless_refused(self.hear().await?)
    }

    fn rest(self) -> impl Stream<Item = Result<Answer>> {
        stream::try_unfold(self, async |mut it| {
            let answer = it.next().await?;
            Ok((!answer.is_last).then_some((answer, it)))
        })
    }
}

impl Drop for Conversation {
    fn drop(&mut self) {
        if let (true, Ok(runtime)) = (self.must_hang_up, tokio::runtime::Handle::try_current()) {
            let (node, id) = (self.node.clone(), self.id);
            runtime.spawn(async move { node.ask_quickly(About::HangUp(id).into()).await });
        }
    }
}

fn traced<T>(message: T) -> Request<T> {
    let mut headers = http::HeaderMap::new();
    traces::pass_on(&mut headers);
    Request::from_parts(tonic::metadata::MetadataMap::from_headers(headers), Default::default(), message)
}

fn unless_refused(mut answer: Answer) -> Result<Answer> {
    answer.refusal.take().map_or(Ok(answer), |refusal| Err(refusal.into()))
}

fn call_off_at(cancel: &CancellationToken) -> stream::BoxStream<'static, About> {
    stream::once(cancel.clone().cancelled_owned()).map(About::CallOff).boxed()
}

fn names(names: impl Into<Vec<String>>) -> proto::Names {
    proto::Names { names: names.into() }
}

#[async_trait]
impl Visit for RemoteVisit {
    async fn call(self: Box<Self>, call: GuestCall) -> Result<BoxStream<Bytes>> {
        let Self { mut conversation, go_on } = *self;
        let first = About::GuestCall((&call).into());
        conversation.must_hang_up = call.input.is_some();
        let input = stream::iter(call.input).flat_map(send_input);
        let _ = go_on.send(stream::once(ready(first)).chain(input).boxed());
        conversation.next().await?;
        Ok(conversation.rest().map_ok(|answer| answer.data).boxed())
    }
}

#[async_trait]
impl Node for Remote {
    async fn instance(&self, actor: &ActorId) -> Result<Option<Instance>> {
        self.ask(self.on(actor, About::Instance(())))
            .await?
            .instances
            .pop()
            .map(Instance::try_from)
            .transpose()
    }

    async fn instances(&self) -> Result<Vec<Instance>> {
        let answer = self.ask_quickly(About::Instances(()).into()).await?;
        answer.instances.into_iter().map(Instance::try_from).collect()
    }

    async fn chore(&self, actor: &ActorId) -> Result<Option<Chore>> {
        let answer = self.ask_quickly(self.on(actor, About::Chore(()))).await?;
        Ok(answer.chore.and_then(|chore| proto::Chore::try_from(chore).ok()).map(Into::into))
    }

    async fn glance(&self, actors: Vec<(ActorId, Option<String>)>) -> Result<Vec<Glance>> {
        let of = |(actor, snapshot_uri): (ActorId, _)| proto::glances::Of {
            actor: Some((&actor).into()),
            snapshot_uri,
        };
        let actors = actors.into_iter().map(of).collect();
        let answer = self.ask_quickly(About::Glance(proto::Glances { actors }).into()).await?;
        Ok(answer.glances.into_iter().map(|it| Glance { tier: it.tier(), holds: it.holds }).collect())
    }

    async fn wake(&self, request: WakeRequest) -> std::result::Result<Instance, WakeError> {
        let (actor, call_off) = (request.actor.clone(), call_off_at(&request.cancel));
        let question = self.on(&actor, About::Wake(request.into()));
        let question = self.in_term(question).await.map_err(WakeError::Refused)?;
        let mut conversation = self.begin(question, call_off).await.map_err(|status| {
            if was_not_sent(&status) { WakeError::Refused(status) } else { WakeError::Unanswered(status) }
        })?;
        match conversation.hear().await.map_err(WakeError::Unanswered)? {
            Answer { refusal: Some(refusal), .. } => Err(WakeError::Refused(refusal.into())),
            Answer { unfit: Some(why), .. } => Err(WakeError::Unfit(why)),
            Answer { crash: Some(crash), .. } => Err(WakeError::Crashed(Box::new(crash))),
            Answer { mut instances, .. } => needed(instances.pop()).map_err(WakeError::Unanswered),
        }
    }

    async fn introduce(&self, actor: &ActorId, introduction: &Introduction) -> Result<()> {
        self.order(self.on(actor, About::Introduce(introduction.clone().into()))).await
    }

    async fn visit(&self, actor: &ActorKey) -> Result<Option<Box<dyn Visit>>> {
        let (go_on, rest) = oneshot::channel();
        let rest = rest.map(|rest| stream::iter(rest).flatten()).flatten_stream().boxed();
        let admission = async {
            let mut conversation = self.begin(About::Visit(actor.to_string()).into(), rest).await?;
            let is_admitted = !conversation.next().await?.is_last;
            Ok(is_admitted.then(|| Box::new(RemoteVisit { conversation, go_on }) as Box<dyn Visit>))
        };
        self.quickly(admission).await
    }

    async fn usage(&self, atespace: &str, name: &str) -> Result<Vec<hibernal::Usage>> {
        let wanted = ate::ObjectRef { atespace: atespace.into(), name: name.into() };
        Ok(self.ask_quickly(About::Usage(wanted).into()).await?.usage)
    }

    async fn capture(&self, request: CaptureRequest) -> Result<Captured> {
        let answer = self.ask(self.on(&request.actor, About::Capture((&request).into()))).await?;
        answer.captured.map(Into::into).ok_or_else(malformed)
    }

    async fn upload(&self, snapshot: &SnapshotRef) -> Result<()> {
        self.order(About::Upload(snapshot.into()).into()).await
    }

    async fn carry_on(&self, actor: &ActorId) -> Result<()> {
        self.order(self.in_term(self.on(actor, About::CarryOn(()))).await?).await
    }

    async fn freeze(&self, actor: &ActorId, patiently: bool) -> Result<()> {
        self.order(self.on(actor, About::FreezePatiently(patiently))).await
    }

    async fn thaw(&self, actor: &ActorId) -> Result<()> {
        self.order(self.on(actor, About::Thaw(()))).await
    }

    async fn hold(&self, actor: &ActorId, name: &str, duration: Duration) -> Result<()> {
        let hold = proto::Hold { name: name.into(), duration: duration.try_into().ok() };
        self.ask_quickly(self.on(actor, About::Hold(hold))).await.map(drop)
    }

    async fn evict(
        &self,
        actor: &ActorId,
        snapshot: &SnapshotRef,
        golden: Option<&SnapshotRef>,
        tier: ate::Tier,
    ) -> Result<()> {
        let evict = proto::Evict {
            snapshot: Some(snapshot.into()),
            golden: golden.map(Into::into),
            tier: tier.into(),
        };
        self.order(self.on(actor, About::Evict(evict))).await
    }

    async fn stop(&self, actor: &ActorId, how: Stop) -> Result<()> {
        self.order(self.on(actor, About::Stop(proto::Stop::from(how).into()))).await
    }

    async fn volume_host(&self, socket: &str) -> Result<VolumeHost> {
        self.ask_quickly(About::VolumeHost(socket.into()).into()).await?.volume_host.ok_or_else(malformed)
    }

    async fn unmount(&self, actor: &ActorId) -> Result<()> {
        self.order(self.on(actor, About::Unmount(()))).await
    }

    async fn verify_golden(&self, template: &Template, cancel: &CancellationToken) -> Result<()> {
        let question = About::VerifyGolden(template.clone().into()).into();
        self.begin(question, call_off_at(cancel)).await?.next().await.map(drop)
    }

    async fn warm(&self, template: &Template) -> Result<()> {
        self.order(About::Warm(template.clone().into()).into()).await
    }

    async fn cool(&self, template_uid: &str) -> Result<()> {
        self.order(About::Cool(template_uid.into()).into()).await
    }

    async fn forget(&self, uris: &[String]) -> Result<()> {
        self.order(About::Forget(names(uris)).into()).await
    }

    async fn remove_stored(&self, uri: &str) -> Result<()> {
        self.order(About::RemoveStored(uri.into()).into()).await
    }

    async fn keep_unsent(&self, uris: &[String], grace: Duration) -> Result<()> {
        let kept = proto::KeepUnsent { uris: uris.into(), grace: grace.try_into().ok() };
        self.order(About::KeepUnsent(kept).into()).await
    }

    async fn trim_images(&self, in_use: Vec<String>) -> Result<()> {
        self.order(About::TrimImages(names(in_use)).into()).await
    }

    async fn trust(&self, gateway_cas: Vec<String>) -> Result<()> {
        self.order(About::Trust(names(gateway_cas)).into()).await
    }

    async fn runtimes(&self) -> Result<Vec<hibernal::Runtime>> {
        Ok(self.ask_quickly(About::Runtimes(()).into()).await?.runtimes)
    }

    async fn retire_runtime(&self, name: &str) -> Result<()> {
        self.order(About::RetireRuntime(name.into()).into()).await
    }

    async fn check(&self, stored: Stored) -> Result<Verdicts> {
        let about = match stored {
            Stored::Snapshot(snapshot, objects) => {
                About::CheckSnapshot(proto::CheckSnapshot { snapshot: Some((&snapshot).into()), objects })
            }
            Stored::Image(reference) => About::CheckImage(reference),
            Stored::Runtime(name) => About::CheckRuntime(name),
        };
        Ok(self.ask(about.into()).await?.verdicts)
    }

    async fn pull_image(&self, reference: &str, progress: OnProgress<'_>) -> Result<hibernal::Image> {
        let question = About::PullImage(reference.into()).into();
        let mut conversation = self.begin(question, stream::empty().boxed()).await?;
        loop {
            match conversation.next().await? {
                Answer { is_last: true, mut images, .. } => return images.pop().ok_or_else(malformed),
                answer => progress(answer.progress.unwrap_or_default()),
            }
        }
    }

    async fn import_image(
        &self,
        name: Option<String>,
        archive: BoxStream<Bytes>,
    ) -> Result<Vec<hibernal::Image>> {
        let pieces = send_input(archive.map_ok(|data| (data, false)).boxed());
        let question = About::ImportImage(proto::ImportImage { name }).into();
        Ok(self.begin(question, pieces).await?.next().await?.images)
    }

    async fn tell(&self, actor: &ActorId, event: &str) -> Result<()> {
        self.ask_quickly(self.on(actor, About::Tell(event.into()))).await.map(drop)
    }

    async fn logs(
        &self,
        actor: &ActorId,
        request: hibernal::StreamLogsRequest,
    ) -> Result<BoxStream<hibernal::LogBatch>> {
        let beginning = self.begin(self.on(actor, About::Logs(request)), stream::empty().boxed());
        Ok(self.quickly(beginning).await?.rest().map_ok(|answer| answer.logs.unwrap_or_default()).boxed())
    }
}
