//! The API's streams, held here for pages to fetch from.
//!
//! Over HTTP/1.1 a browser has six connections for all of an origin's tabs, so a page cannot keep one
//! for each stream that it follows.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hibernal_api::client::Result;
use prost_reflect::DynamicMessage;
use serde::Serialize;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, Streaming};

use crate::calls::{Asked, Method};
use crate::keyring::Keyring;
use crate::sessions::Session;
use crate::wire::{self, Response, aside};

/// Since the last fetch.
const LIFETIME: Duration = Duration::from_secs(60);
const MOST_PER_USER: usize = 64;
/// A feed reads no further ahead of its page than this.
const BUFFER_BYTES: usize = 512 << 10;
const MESSAGE_OVERHEAD: usize = 64;
const FETCH_WAIT: Duration = Duration::from_millis(100);

/// With its share of the buffer.
type Unread = Result<(Bytes, OwnedSemaphorePermit)>;

pub struct Feeds(Keyring<Arc<Feed>>);

struct Feed {
    method: Method,
    fields: Vec<String>,
    unread: Mutex<mpsc::UnboundedReceiver<Unread>>,
    _reader: AbortOnDropHandle<Option<()>>,
}

#[derive(Serialize)]
struct Fetched {
    messages: Vec<DynamicMessage>,
    ended: bool,
}

impl Feeds {
    pub fn new() -> Self {
        Self(Keyring::new(LIFETIME, MOST_PER_USER))
    }

    pub async fn open(
        &self,
        runtime: &Handle,
        session: &Session,
        name: &str,
        asked: Asked<Value>,
    ) -> Result<String> {
        let method = Method::named(name, true)?;
        let stream = method.stream(&session.caller.channel, &asked.request).await?;
        let (sender, unread) = mpsc::unbounded_channel();
        let reader =
            runtime.spawn(session.ended.clone().run_until_cancelled_owned(read_ahead(stream, sender)));
        let feed = Feed {
            method,
            fields: asked.fields,
            unread: unread.into(),
            _reader: AbortOnDropHandle::new(reader),
        };
        Ok(self.0.add(&session.caller.user, feed.into()))
    }

    /// What has come since the last fetch.
    pub async fn fetch(&self, session: &Session, key: &str) -> Result<Response> {
        let feed = self.0.renew(key, &session.caller.user);
        let feed = feed.ok_or_else(|| Status::aborted("the feed has expired; open it again"))?;
        let mut batch = Vec::new();
        let receive = async { feed.unread.lock().await.recv_many(&mut batch, usize::MAX).await };
        let ended = timeout(FETCH_WAIT, receive).await == Ok(0);
        let batch: Vec<_> = batch.into_iter().map(|unread| Ok(unread?.0)).collect::<Result<_>>()?;
        let encode = move || {
            let messages = batch.into_iter().map(|message| feed.method.decode(message, &feed.fields));
            wire::encode(&Fetched { messages: messages.collect::<Result<_>>()?, ended })
        };
        aside(encode).await?.map(wire::encoded)
    }

    pub fn close(&self, key: &str) {
        self.0.take(key);
    }

    pub fn drop_expired(&self) {
        self.0.drop_expired();
    }
}

async fn read_ahead(mut stream: Streaming<Bytes>, sender: mpsc::UnboundedSender<Unread>) {
    let room = Arc::new(Semaphore::new(BUFFER_BYTES));
    let read = async {
        while let Some(message) = stream.message().await? {
            let size = (message.len() + MESSAGE_OVERHEAD).min(BUFFER_BYTES) as u32;
            let share = room.clone().acquire_many_owned(size).await.expect("it is never closed");
            let _ = sender.send(Ok((message, share)));
        }
        Ok(())
    };
    if let Err(status) = read.await {
        let _ = sender.send(Err(status));
    }
}
