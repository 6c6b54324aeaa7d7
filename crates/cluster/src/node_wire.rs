//! The `Node` trait's types as messages, and back.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use futures::stream::{self, StreamExt};
use hibernal_api::fidelity::Ceiling;
use hibernal_api::node::*;
use parking_lot::Mutex;
use prost::bytes::Bytes;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::codegen::BoxStream;

use crate::proto;
use crate::proto::question::About;
use crate::proto::wake::{self, FromSnapshot};

pub type Result<T> = std::result::Result<T, Status>;

/// A snapshot's list of objects, or a node's of instances, can be long.
pub const LARGEST_MESSAGE: usize = 256 << 20;
const MOST_CONSTANTS: usize = 1024;

/// A field that must be there.
pub fn needed<M, T: TryFrom<M, Error = Status>>(message: Option<M>) -> Result<T> {
    message.ok_or_else(malformed)?.try_into()
}

pub fn optional<M, T: TryFrom<M, Error = Status>>(message: Option<M>) -> Result<Option<T>> {
    message.map(T::try_from).transpose()
}

pub fn malformed() -> Status {
    Status::internal("a message between a node and the control plane is malformed")
}

pub fn duration(message: Option<prost_types::Duration>) -> Result<Duration> {
    message.and_then(|it| it.try_into().ok()).ok_or_else(malformed)
}

/// One of the control plane's string constants. A newer one may have some that this program has not.
fn constant(text: String) -> Result<&'static str> {
    static SEEN: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut seen = SEEN.lock();
    match seen.get(text.as_str()) {
        Some(known) => Ok(known),
        None if seen.len() < MOST_CONSTANTS => {
            let text: &'static str = text.leak();
            seen.insert(text);
            Ok(text)
        }
        None => Err(malformed()),
    }
}

macro_rules! mirror {
    ($name:ident: $($variant:ident),*) => {
        impl From<$name> for proto::$name {
            fn from(it: $name) -> Self {
                match it { $($name::$variant => Self::$variant),* }
            }
        }

        impl From<proto::$name> for $name {
            fn from(it: proto::$name) -> Self {
                match it { $(proto::$name::$variant => Self::$variant),* }
            }
        }
    };
}

mirror!(Span: Brief, Lasting, Watching);
mirror!(Stop: Discard, Suspend, Delete);
mirror!(Chore: Freeze, SuspendIdle, Suspend, Checkpoint);

impl From<About> for proto::Question {
    fn from(about: About) -> Self {
        Self { about: Some(about), ..Default::default() }
    }
}

impl From<Status> for proto::Refusal {
    fn from(it: Status) -> Self {
        Self { code: it.code().into(), message: it.message().into(), never_fits: NeverFits::is_on(&it) }
    }
}

impl From<proto::Refusal> for Status {
    fn from(it: proto::Refusal) -> Self {
        NeverFits::mark(Self::new(it.code.into(), it.message), it.never_fits)
    }
}

impl From<&ActorId> for proto::ActorId {
    fn from(it: &ActorId) -> Self {
        Self { key: it.key.to_string(), uid: it.uid.clone() }
    }
}

impl TryFrom<proto::ActorId> for ActorId {
    type Error = Status;

    fn try_from(it: proto::ActorId) -> Result<Self> {
        Ok(Self { key: it.key.parse().map_err(|_| malformed())?, uid: it.uid })
    }
}

impl fmt::Debug for proto::Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl From<Secret> for proto::Secret {
    fn from(it: Secret) -> Self {
        Self { bits: it.0.into() }
    }
}

impl TryFrom<proto::Secret> for Secret {
    type Error = Status;

    fn try_from(it: proto::Secret) -> Result<Self> {
        it.bits.try_into().map(Self).map_err(|_| malformed())
    }
}

impl From<&SnapshotRef> for proto::SnapshotRef {
    fn from(it: &SnapshotRef) -> Self {
        Self { uri: it.uri.clone(), key: Some(it.key.into()) }
    }
}

impl TryFrom<proto::SnapshotRef> for SnapshotRef {
    type Error = Status;

    fn try_from(it: proto::SnapshotRef) -> Result<Self> {
        Ok(Self { uri: it.uri, key: needed(it.key)? })
    }
}

impl From<Template> for proto::Template {
    fn from(it: Template) -> Self {
        Self { uid: it.uid, definition: Some(it.definition), golden: it.golden.as_ref().map(Into::into) }
    }
}

impl TryFrom<proto::Template> for Template {
    type Error = Status;

    fn try_from(it: proto::Template) -> Result<Self> {
        Ok(Self {
            uid: it.uid,
            definition: it.definition.ok_or_else(malformed)?,
            golden: optional(it.golden)?,
        })
    }
}

impl From<Introduction> for proto::Introduction {
    fn from(Introduction { generation, labels, parameters, policy }: Introduction) -> Self {
        Self { generation, labels, parameters, policy: Some(policy) }
    }
}

impl From<proto::Introduction> for Introduction {
    fn from(proto::Introduction { generation, labels, parameters, policy }: proto::Introduction) -> Self {
        Self { generation, labels, parameters, policy: policy.unwrap_or_default() }
    }
}

impl From<WakeRequest> for proto::Wake {
    fn from(it: WakeRequest) -> Self {
        let origin = match it.origin {
            Origin::GoldenBuild => wake::Origin::GoldenBuild(()),
            Origin::Template => wake::Origin::FromTemplate(()),
            Origin::Snapshot(snapshot, ceiling) => wake::Origin::FromSnapshot(FromSnapshot {
                snapshot: Some((&snapshot).into()),
                ceiling: ceiling.fidelity.into(),
                reason: ceiling.reason.into(),
            }),
        };
        Self {
            introduction: Some(it.introduction.into()),
            exit_code: it.exit_code,
            template: Some(it.template.into()),
            origin: Some(origin),
            insists_on_memory: it.insists_on_memory,
            fails_over: it.fails_over,
            volumes: it.volumes,
        }
    }
}

impl proto::Wake {
    pub fn into_request(self, actor: ActorId, cancel: CancellationToken) -> Result<WakeRequest> {
        let origin = match self.origin.ok_or_else(malformed)? {
            wake::Origin::GoldenBuild(()) => Origin::GoldenBuild,
            wake::Origin::FromTemplate(()) => Origin::Template,
            wake::Origin::FromSnapshot(it) => {
                let ceiling = Ceiling { fidelity: it.ceiling(), reason: constant(it.reason)? };
                Origin::Snapshot(needed(it.snapshot)?, ceiling)
            }
        };
        Ok(WakeRequest {
            actor,
            introduction: self.introduction.unwrap_or_default().into(),
            exit_code: self.exit_code,
            template: needed(self.template)?,
            origin,
            insists_on_memory: self.insists_on_memory,
            fails_over: self.fails_over,
            volumes: self.volumes,
            cancel,
        })
    }
}

impl From<Instance> for proto::Instance {
    fn from(it: Instance) -> Self {
        Self {
            actor: Some((&it.actor).into()),
            wake: Some(it.wake),
            runtime: Some(it.runtime),
            resources: Some(it.resources),
            crash: it.crash,
            holds: it.holds,
            exit_code: it.exit_code,
            had_completed: it.had_completed,
            is_waiting: it.is_waiting,
            generation: it.generation,
        }
    }
}

impl TryFrom<proto::Instance> for Instance {
    type Error = Status;

    fn try_from(it: proto::Instance) -> Result<Self> {
        Ok(Self {
            actor: needed(it.actor)?,
            wake: it.wake.unwrap_or_default(),
            runtime: it.runtime.unwrap_or_default(),
            resources: it.resources.unwrap_or_default(),
            crash: it.crash,
            holds: it.holds,
            exit_code: it.exit_code,
            had_completed: it.had_completed,
            is_waiting: it.is_waiting,
            generation: it.generation,
        })
    }
}

impl From<&CaptureRequest> for proto::Capture {
    fn from(it: &CaptureRequest) -> Self {
        Self {
            snapshot: Some((&it.snapshot).into()),
            fidelity: it.fidelity.into(),
            golden: it.golden.as_ref().map(Into::into),
            previous: it.previous.as_ref().map(Into::into),
            hash_key: Some(it.hash_key.into()),
            is_last: it.is_last,
        }
    }
}

impl proto::Capture {
    pub fn into_request(self, actor: ActorId) -> Result<CaptureRequest> {
        Ok(CaptureRequest {
            actor,
            fidelity: self.fidelity(),
            snapshot: needed(self.snapshot)?,
            golden: optional(self.golden)?,
            previous: optional(self.previous)?,
            hash_key: needed(self.hash_key)?,
            is_last: self.is_last,
        })
    }
}

impl From<Captured> for proto::Captured {
    fn from(Captured { objects, runtimes, new_objects, exit_code }: Captured) -> Self {
        let object = |(uri, size_bytes)| proto::captured::Object { uri, size_bytes };
        Self { objects, runtimes, new_objects: new_objects.into_iter().map(object).collect(), exit_code }
    }
}

impl From<proto::Captured> for Captured {
    fn from(proto::Captured { objects, runtimes, new_objects, exit_code }: proto::Captured) -> Self {
        let new_objects = new_objects.into_iter().map(|it| (it.uri, it.size_bytes)).collect();
        Self { objects, runtimes, new_objects, exit_code }
    }
}

impl From<&GuestCall> for proto::GuestCall {
    fn from(it: &GuestCall) -> Self {
        Self {
            container: it.container.clone(),
            method: it.method.into(),
            data: it.request.clone().into(),
            has_input: it.input.is_some(),
            span: proto::Span::from(it.span).into(),
        }
    }
}

impl proto::GuestCall {
    pub fn into_call(self, rest: BoxStream<proto::Question>) -> Result<GuestCall> {
        Ok(GuestCall {
            span: self.span().into(),
            container: self.container,
            method: constant(self.method)?,
            request: self.data.into(),
            input: self.has_input.then(|| receive_input(rest)),
        })
    }
}

/// Its pieces, and then how it ended.
pub fn send_input(input: BoxStream<(Bytes, bool)>) -> stream::BoxStream<'static, About> {
    let next = async |input: Option<BoxStream<(Bytes, bool)>>| {
        let mut input = input?;
        Some(match input.next().await {
            Some(Ok((data, is_last))) => (About::Piece(proto::Piece { data, is_last }), Some(input)),
            Some(Err(status)) => (About::InputBroke(status.into()), None),
            None => (About::InputEnded(()), None),
        })
    };
    stream::unfold(Some(input), next).boxed()
}

pub fn receive_input(questions: BoxStream<proto::Question>) -> BoxStream<(Bytes, bool)> {
    let next = async |mut questions: BoxStream<proto::Question>| match questions
        .next()
        .await
        .and_then(|question| question.ok()?.about)
    {
        Some(About::Piece(piece)) => Ok(Some(((piece.data, piece.is_last), questions))),
        Some(About::InputEnded(())) => Ok(None),
        Some(About::InputBroke(refusal)) => Err(refusal.into()),
        _ => Err(Status::unavailable("its input was cut short")),
    };
    stream::try_unfold(questions, next).boxed()
}

#[cfg(test)]
mod tests {
    use futures::TryStreamExt;
    use tonic::Code;

    use super::*;

    /// What arrives of an input, if only so many messages do.
    async fn across(input: Vec<Result<(Bytes, bool)>>, messages: usize) -> Result<Vec<(Bytes, bool)>> {
        let sent = send_input(stream::iter(input).boxed()).take(messages);
        receive_input(sent.map(|about| Ok(about.into())).boxed()).try_collect().await
    }

    #[tokio::test]
    async fn only_an_input_that_says_so_has_ended() {
        let piece = || Ok((Bytes::from("a"), false));
        assert_eq!(across(vec![piece(), piece()], 3).await.unwrap().len(), 2);
        assert_eq!(across(vec![piece(), piece()], 2).await.unwrap_err().code(), Code::Unavailable);
        let broken = vec![piece(), Err(Status::cancelled("")), piece()];
        assert_eq!(across(broken, 9).await.unwrap_err().code(), Code::Cancelled);
    }

    #[test]
    fn a_refusal_keeps_its_mark_and_a_key_is_not_printed() {
        for never_fits in [true, false] {
            let sent = proto::Refusal::from(NeverFits::mark(Status::resource_exhausted("full"), never_fits));
            assert_eq!(NeverFits::is_on(&sent.into()), never_fits);
        }
        let snapshot = proto::SnapshotRef::from(&SnapshotRef { uri: "s3://a".into(), key: Secret([77; 32]) });
        assert!(!format!("{snapshot:?}").contains("77"));
    }
}
