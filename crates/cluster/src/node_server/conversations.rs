//! The calls that take more than one message, either way.

use futures::{StreamExt, TryStreamExt};
use hibernal_api::names::ActorKey;
use hibernal_api::node::{ActorId, WakeError};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tonic::codegen::BoxStream;

use super::turns::Purpose;
use super::{Server, unknown};
use crate::node_wire::{Result, malformed, needed, receive_input};
use crate::proto::question::About;
use crate::proto::{Answer, Question};

type Answers = mpsc::Sender<Result<Answer>>;

impl Server {
    /// Returns its last answer.
    pub(super) async fn talk(
        &self,
        first: Question,
        rest: BoxStream<Question>,
        answers: &Answers,
    ) -> Result<Answer> {
        let (node, mut last, cancel) = (&self.node, Answer::default(), CancellationToken::new());
        match first.about.ok_or_else(unknown)? {
            About::Wake(wake) => {
                let _listening = listen_for_call_off(rest, cancel.clone());
                let request = wake.into_request(needed(first.actor)?, cancel.clone())?;
                let _turn = self.turns.take(&request.actor, first.fence, Purpose::Wake(cancel)).await?;
                self.check_nonce(first.nonce)?;
                if self.leaving.is_cancelled() {
                    return Err(Status::resource_exhausted("the worker is leaving"));
                }
                match node.wake(request).await {
                    Ok(instance) => last.instances.push(instance.into()),
                    Err(WakeError::Unfit(why)) => last.unfit = Some(why),
                    Err(WakeError::Crashed(crash)) => last.crash = Some(*crash),
                    Err(WakeError::Refused(status) | WakeError::Unanswered(status)) => return Err(status),
                }
            }
            About::VerifyGolden(template) => {
                let _listening = listen_for_call_off(rest, cancel.clone());
                node.verify_golden(&template.try_into()?, &cancel).await?;
            }
            About::PullImage(reference) => {
                // A later report makes up for one that there is no room for.
                let report =
                    |it| _ = answers.try_send(Ok(Answer { progress: Some(it), ..Default::default() }));
                last.images.push(node.pull_image(&reference, &report).await?);
            }
            About::ImportImage(import) => {
                let archive = receive_input(rest).map_ok(|(data, _)| data).boxed();
                last.images = node.import_image(import.name, archive).await?;
            }
            About::Logs(request) => {
                let actor: ActorId = needed(first.actor)?;
                let batches = node.logs(&actor, request).await?;
                let batches = batches.map_ok(|it| Answer { logs: Some(it), ..Default::default() });
                while_heard(answers, &cancel, pass_on(batches.boxed(), answers)).await?;
            }
            About::Visit(actor) => {
                let actor = actor.parse().map_err(|_| malformed())?;
                self.visits.lock().insert(first.conversation, cancel.clone());
                let visited = while_heard(answers, &cancel, self.visit(&actor, rest, answers)).await;
                self.visits.lock().remove(&first.conversation);
                visited?;
            }
            _ => return Err(malformed()),
        }
        Ok(last)
    }

    /// One empty answer says that it is admitted, and another that its call has begun.
    async fn visit(&self, actor: &ActorKey, mut rest: BoxStream<Question>, answers: &Answers) -> Result<()> {
        let Some(visit) = self.node.visit(actor).await? else { return Ok(()) };
        let _ = answers.send(Ok(Answer::default())).await;
        let Some(About::GuestCall(call)) = rest.try_next().await?.and_then(|it| it.about) else {
            return Err(hung_up());
        };
        let replies = visit.call(call.into_call(rest)?).await?;
        let _ = answers.send(Ok(Answer::default())).await;
        pass_on(replies.map_ok(|data| Answer { data, ..Default::default() }).boxed(), answers).await
    }
}

/// A caller that has merely gone calls nothing off.
fn listen_for_call_off(mut rest: BoxStream<Question>, cancel: CancellationToken) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        if let Ok(Some(Question { about: Some(About::CallOff(())), .. })) = rest.try_next().await {
            cancel.cancel();
        }
    }))
}

async fn pass_on(mut stream: BoxStream<Answer>, answers: &Answers) -> Result<()> {
    while let Some(answer) = stream.try_next().await? {
        answers.send(Ok(answer)).await.map_err(|_| hung_up())?;
    }
    Ok(())
}

/// For work that leaves nothing behind, and is of no use once its caller has gone.
async fn while_heard(
    answers: &Answers,
    hang_up: &CancellationToken,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    tokio::select! {
        done = work => done,
        () = answers.closed() => Err(hung_up()),
        () = hang_up.cancelled() => Err(hung_up()),
    }
}

fn hung_up() -> Status {
    Status::cancelled("its caller has gone")
}
