//! Excluding other replicas, by advisory locks of one session. Whatever is asked while a round trip is under
//! way goes in the next, releases first.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use sqlx::{Executor, PgConnection};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::pool::{END_IF_SILENT, HEARTBEAT, Pool, SHORT_WAIT, closed, within, without_nul};
use crate::{Error, Store};

const ASKED_AT_ONCE: usize = 512;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Excludes other processes until it is dropped. It does not exclude others in this process.
#[derive(Debug)]
#[must_use]
pub struct Claim(Option<Held>);

#[derive(Debug)]
struct Held {
    id: u64,
    stands: Arc<AtomicBool>,
    asks: mpsc::UnboundedSender<Ask>,
}

impl Claim {
    /// False from when the connection is found to be lost. A new one takes the claim again if it is free.
    pub fn is_held(&self) -> bool {
        self.0.as_ref().is_none_or(|held| held.stands.load(Ordering::Relaxed))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let _ = self.asks.send(Ask::Release(self.id));
    }
}

impl Store {
    /// `None` if another process has it.
    pub async fn try_claim(&self, name: &str) -> Result<Option<Claim>, Error> {
        let Some(postgres) = self.postgres() else { return Ok(Some(Claim(None))) };
        let (answer, answered) = oneshot::channel();
        let _ = postgres.claims.0.send(Ask::Take(without_nul(name).into_owned(), answer));
        answered.await.map_err(|_| closed())?
    }

    /// Waits for as long as another process has it. It may be cancelled at any point.
    pub async fn claim(&self, name: &str) -> Result<Claim, Error> {
        let mut pause = FIRST_PAUSE;
        loop {
            if let Some(claim) = self.try_claim(name).await? {
                return Ok(claim);
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

enum Ask {
    Take(String, oneshot::Sender<Result<Option<Claim>, Error>>),
    Release(u64),
}

pub struct Claims(mpsc::UnboundedSender<Ask>);

impl Claims {
    pub fn start(pool: Arc<Pool>, tasks: &mut JoinSet<()>) -> Self {
        let (asks, asked) = mpsc::unbounded_channel();
        let keeper = Keeper { pool, asks: asks.clone(), connection: None, held: HashMap::new(), last_id: 0 };
        tasks.spawn(keeper.serve(asked));
        Self(asks)
    }
}

struct Keeper {
    pool: Arc<Pool>,
    asks: mpsc::UnboundedSender<Ask>,
    connection: Option<PgConnection>,
    /// Each claim's name, and whether this connection has its lock.
    held: HashMap<u64, (String, Arc<AtomicBool>)>,
    last_id: u64,
}

impl Keeper {
    async fn serve(mut self, mut asked: mpsc::UnboundedReceiver<Ask>) {
        loop {
            let mut asks = Vec::new();
            let _ = timeout(HEARTBEAT, asked.recv_many(&mut asks, ASKED_AT_ONCE)).await;
            self.answer(asks).await;
        }
    }

    async fn answer(&mut self, asks: Vec<Ask>) {
        let (mut releases, mut takes, mut answers) = (Vec::new(), Vec::new(), Vec::new());
        for ask in asks {
            match ask {
                Ask::Release(id) => {
                    let held = self.held.remove(&id).filter(|(_, stands)| stands.load(Ordering::Relaxed));
                    releases.extend(held.map(|(name, _)| name));
                }
                Ask::Take(name, answer) => {
                    takes.push(name);
                    answers.push(answer);
                }
            }
        }
        match self.exchange(&releases, &takes).await {
            Ok(taken) => {
                for ((name, answer), is_taken) in takes.into_iter().zip(answers).zip(taken) {
                    // If the caller has gone, the claim is dropped here, and so released.
                    let _ = answer.send(Ok(is_taken.then(|| self.hold(name))));
                }
            }
            Err(error) => {
                let cause = if let Error::Unavailable(cause) = error { cause } else { error.to_string() };
                answers.into_iter().for_each(|it| drop(it.send(Err(Error::Unavailable(cause.clone())))));
            }
        }
    }

    fn hold(&mut self, name: String) -> Claim {
        let stands = Arc::new(AtomicBool::new(true));
        self.last_id += 1;
        self.held.insert(self.last_id, (name, stands.clone()));
        Claim(Some(Held { id: self.last_id, stands, asks: self.asks.clone() }))
    }

    /// After any failure the connection is closed, since it is not known which locks it has.
    async fn exchange(&mut self, releases: &[String], takes: &[String]) -> Result<Vec<bool>, Error> {
        if let Some(connection) = &mut self.connection {
            if let Ok(taken) = lock(connection, releases, takes).await {
                return Ok(taken);
            }
            self.connection = None;
            self.held.values().for_each(|(_, stands)| stands.store(false, Ordering::Relaxed));
        }
        let mut connection = self.pool.dial().await?;
        within(SHORT_WAIT, async { Ok(connection.execute(END_IF_SILENT).await?) }).await?;
        let names = self.held.values().map(|(name, _)| name).chain(takes);
        let mut taken = lock(&mut connection, &[], &Vec::from_iter(names.cloned())).await?.into_iter();
        for ((_, stands), is_taken) in self.held.values().zip(&mut taken) {
            stands.store(is_taken, Ordering::Relaxed);
        }
        self.connection = Some(connection);
        Ok(taken.collect())
    }
}

/// Says which of `takes` it took.
async fn lock(
    connection: &mut PgConnection,
    releases: &[String],
    takes: &[String],
) -> Result<Vec<bool>, Error> {
    let text = "SELECT ARRAY(SELECT pg_advisory_unlock(hashtextextended(name, 0)) FROM unnest($1) name), \
        ARRAY(SELECT pg_try_advisory_lock(hashtextextended(name, 0)) FROM unnest($2) name)";
    let query = sqlx::query_as::<_, (Vec<bool>, Vec<bool>)>(text).bind(releases).bind(takes);
    within(SHORT_WAIT, async { Ok(query.fetch_one(connection).await?.1) }).await
}
