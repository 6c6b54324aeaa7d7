//! Creating an actor with its egress policy and waking it, in one call.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use hibernal_api::ate::{ActorState, EgressPolicy, Tag};
use hibernal_api::hibernal::{ActorResult, LaunchActorRequest};
use hibernal_api::node::NeverFits;
use hibernal_store::{ActorRecord, Record, TemplateRecord};
use prost::Message;
use tokio::sync::{Notify, OnceCell};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::codegen::BoxStream;
use tonic::{Code, Status};

use crate::Control;
use crate::clones::named;
use crate::errors::{OnRecord, Result, title};
use crate::locks::Taker;

/// Room can also come with no event to say so.
const RETRY_PERIOD: Duration = Duration::from_secs(2);
/// An actor leaves its node just after its record says that it has.
const VACATING: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Launches {
    pub vacancy: Notify,
}

/// What the launches of one call share.
#[derive(Default)]
pub struct Batch {
    /// Set if they wait for room: it is cancelled when the caller has gone.
    patience: Option<CancellationToken>,
    /// So that a tag is looked up once, and means one image, and one that is refused is pulled once.
    digests: parking_lot::Mutex<HashMap<String, Arc<OnceCell<Result<String>>>>>,
}

impl Control {
    pub(crate) fn launch_all(self: Arc<Self>, requests: Vec<LaunchActorRequest>) -> BoxStream<ActorResult> {
        let caller = self.stopping.child_token();
        let batch = Arc::new(Batch { patience: Some(caller.clone()), ..Default::default() });
        let (control, caller) = (self.clone(), caller.drop_guard());
        self.results(stream::iter(requests).map(move |request| {
            let (control, batch, _held) = (control.clone(), batch.clone(), &caller);
            let name = ActorRecord::new(request.actor.clone().unwrap_or_default()).reference();
            Ok((name, async move { control.launch(request, &batch).await }))
        }))
    }

    pub(crate) async fn launch(
        self: &Arc<Self>,
        request: LaunchActorRequest,
        batch: &Batch,
    ) -> Result<ActorRecord> {
        let atespace = request.actor.as_ref().and_then(|it| it.metadata.clone()).unwrap_or_default().atespace;
        let key = &request.idempotency_key;
        let (_turn, earlier) = match key.as_str() {
            "" => (None, None),
            key => (
                Some(self.locks.turn(format!("launch/{atespace}/{key}")).await?),
                self.store.actor_launched_with(&atespace, key).await.or_internal()?,
            ),
        };
        let actor = match earlier {
            Some(earlier) if earlier.launch_hash != fingerprint(&request) => {
                let it = title::<ActorRecord>(&earlier.reference());
                return Err(Status::already_exists(format!(
                    "{it} was launched with that idempotency key by another request"
                )));
            }
            Some(earlier) if has_run(&earlier) => return Ok(earlier),
            Some(earlier) => earlier,
            None => self.with_room(batch, || self.create_for_launch(&request, batch)).await?,
        };
        let name = actor.reference();
        let failure = match self.with_room(batch, || self.lock_awake(&name, Taker::Waiter)).await {
            Ok((_, running, _)) => return Ok(running),
            Err(failure) => failure,
        };
        // One that crashed stays, for its logs.
        if let Ok((_lock, left)) = self.lock(&name, Taker::Waiter).await
            && left.metadata().uid == actor.metadata().uid
            && !has_run(&left)
        {
            self.remove_actor(&left).await?;
        }
        Err(failure)
    }

    async fn create_for_launch(
        self: &Arc<Self>,
        request: &LaunchActorRequest,
        batch: &Batch,
    ) -> Result<ActorRecord> {
        let mut actor = request.actor.clone().unwrap_or_default();
        let metadata = actor.metadata.get_or_insert_default();
        if metadata.name.is_empty() {
            metadata.name = format!("a{:.15}", uuid::Uuid::new_v4().simple().to_string());
        }
        let template: TemplateRecord = match (&request.image, &actor.actor_template) {
            (Some(image), _) => {
                let digest = batch.digests.lock().entry(image.reference.clone()).or_default().clone();
                let pull = async || match self.any_node().await?.pull_image(&image.reference, &|_| ()).await {
                    Err(passing) if passing.code() == Code::Unavailable => Err(passing),
                    settled => Ok(settled.map(|it| it.reference)),
                };
                let digest = digest.get_or_try_init(pull).await?.clone()?;
                self.template_for_image(&metadata.atespace, image, &digest).await?
            }
            (None, Some(template)) => self.referenced(template).await?,
            (None, None) => {
                let tag: Tag = self.referenced(&actor.source_tag.clone().unwrap_or_default()).await?;
                self.template(&tag.status.unwrap_or_default().actor_template_uid).await?
            }
        };
        let mut record = self.draft_actor(actor, &template).await?;
        if !request.idempotency_key.is_empty() {
            (record.launch_key, record.launch_hash) = (request.idempotency_key.clone(), fingerprint(request));
        }
        let metadata = Some(named(&record.reference()));
        let policy =
            request.egress_policy.clone().map(|policy| EgressPolicy { metadata, rules: policy.rules });
        self.add_actor(record, policy).await
    }

    async fn with_room<T, F: Future<Output = Result<T>>>(
        &self,
        batch: &Batch,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let Some(caller) = &batch.patience else { return attempt().await };
        loop {
            let vacancy = self.launches.vacancy.notified();
            if !self.fleet.is_short_of_memory() {
                match attempt().await {
                    Err(full) if full.code() == Code::ResourceExhausted && !NeverFits::is_on(&full) => {}
                    outcome => return outcome,
                }
            }
            let waited = caller.run_until_cancelled(timeout(RETRY_PERIOD, vacancy)).await;
            waited.map(drop).ok_or_else(|| Status::cancelled("the call ended while it waited for room"))?;
            sleep(VACATING).await;
        }
    }
}

fn has_run(actor: &ActorRecord) -> bool {
    actor.state() != ActorState::Suspended || actor.wake_generation() > 0
}

/// Without alarms' times, which a retry may work out anew.
fn fingerprint(request: &LaunchActorRequest) -> Vec<u8> {
    let mut request = request.clone();
    request.actor.iter_mut().flat_map(|actor| &mut actor.alarms).for_each(|alarm| alarm.time = None);
    blake3::hash(&request.encode_to_vec()).as_bytes().into()
}
