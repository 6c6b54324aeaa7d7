//! Calling the guest's code, which blocks, from tasks.

use std::marker::PhantomData;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{Stream, stream};
use hibernal_guest::call::{Call, cancelled};
use hibernal_guest::container::Container;
use hibernal_guest::failure::{self, Failure, out_of_processes};
use hibernal_guest::frame::{Kind, Taken};
use hibernal_guest::service::Service;
use hibernal_rest::{Result, text};
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::TaskTracker;
use tonic::Status;

const WIND_UP_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Guest {
    pub service: &'static Service,
    jobs: TaskTracker,
}

/// Dropping them cancels the call.
pub struct Replies<R> {
    call: Arc<Call>,
    /// The call's window is what bounds them.
    frames: mpsc::UnboundedReceiver<(Kind, Bytes)>,
    taken: Taken,
    reply: PhantomData<fn() -> R>,
}

pub fn status(failure: Failure) -> Status {
    Status::new((failure.code as i32).into(), failure.message)
}

impl Guest {
    pub fn new(container: Container) -> Self {
        Self { service: Service::start(container, drop), jobs: TaskTracker::new() }
    }

    /// It starts at once, and goes on if the future is dropped.
    pub fn run<T: Send + 'static, J: FnOnce() -> failure::Result<T> + Send + 'static>(
        &self,
        job: J,
    ) -> impl Future<Output = Result<T>> + use<T, J> {
        let (sender, outcome) = oneshot::channel();
        let started = self.spawn(Box::new(move || _ = sender.send(job())));
        async {
            started?;
            outcome.await.map_err(|_| Status::internal("the call panicked"))?.map_err(status)
        }
    }

    /// Runs one of the guest's methods, which gives its last reply unless it has sent them all.
    pub fn call<R: Message>(
        &self,
        method: impl FnOnce(&'static Service, &Call) -> failure::Result<Option<R>> + Send + 'static,
    ) -> Result<Replies<R>> {
        let (sender, frames) = mpsc::unbounded_channel();
        let call = Arc::new(Call::new(move |frames| {
            let mut sent =
                frames.iter().map(|(kind, data)| sender.send((*kind, Bytes::copy_from_slice(data))));
            sent.try_for_each(|sent| sent.map_err(|_| cancelled()))
        }));
        let (service, served) = (self.service, call.clone());
        self.spawn(Box::new(move || {
            served.finish(method(service, &served).map(|last| last.map(|it| it.encode_to_vec())));
        }))?;
        Ok(Replies { call, frames, taken: Taken::default(), reply: PhantomData })
    }

    /// Runs a method that never waits and sends nothing, even when no thread can be had.
    pub fn tell<Q>(&self, method: fn(&Service, &Call, Q) -> failure::Result, request: Q) -> Result<()> {
        method(self.service, &Call::unheard(), request).map_err(status)
    }

    /// Gives cancelled calls a moment to remove what they left unfinished.
    pub fn wind_up(&self) {
        let began = Instant::now();
        while !self.jobs.is_empty() && began.elapsed() < WIND_UP_PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn spawn(&self, job: Box<dyn FnOnce() + Send>) -> Result<()> {
        let unfinished = self.jobs.token();
        let started = self.service.threads.run(move || {
            job();
            drop(unfinished);
        });
        started.map_err(|_| status(out_of_processes()))
    }
}

impl<R: Message + Default> Replies<R> {
    /// Gives the call all of its input.
    pub fn feed(&self, data: Bytes, is_last: bool) {
        self.call.hear(Kind::Data, data.into());
        self.call.hear(Kind::End, vec![is_last.into()]);
    }

    /// Not to be asked again after `None` or an error.
    pub async fn next(&mut self) -> Result<Option<R>> {
        while let Some((kind, payload)) = self.frames.recv().await {
            match (kind, payload.first()) {
                (Kind::Data, _) => {
                    if let Some(credit) = self.taken.add(payload.len()) {
                        self.call.hear(Kind::Credit, credit.into());
                    }
                    return R::decode(payload).map(Some).map_err(|error| Status::internal(error.to_string()));
                }
                (Kind::End, Some(&code @ 1..)) => {
                    return Err(Status::new(i32::from(code).into(), text(&payload[1..])));
                }
                (Kind::End, _) => break,
                _ => {}
            }
        }
        Ok(None)
    }

    /// Waits for the first, so that a failure to begin is known before any reply is sent.
    pub async fn begun(mut self) -> Result<impl Stream<Item = Result<R>>> {
        let first = self.next().await?;
        Ok(stream::try_unfold((Some(first), self), async |(first, mut rest)| {
            let next = match first {
                Some(first) => first,
                None => rest.next().await?,
            };
            Ok(next.map(|reply| (reply, (None, rest))))
        }))
    }
}

impl<R> Drop for Replies<R> {
    fn drop(&mut self) {
        self.call.cancel();
    }
}
