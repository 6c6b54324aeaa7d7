//! Connections. sqlx's own pool pings after every statement, which doubles the round trips, and lets a
//! statement wait for ever on a server that has vanished.

use std::borrow::Cow;
use std::io::ErrorKind;
use std::time::Duration;

use futures::TryStreamExt;
use parking_lot::Mutex;
use sqlx::postgres::{PgConnectOptions, PgDatabaseError};
use sqlx::{AssertSqlSafe, Connection, Either, Executor, PgConnection};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

use super::is_socket;
use crate::Error;
use crate::sql::{Reader, Row, Statement, Value, sql};

/// With the two for claims and notices, four replicas fit in PostgreSQL's default of 100.
const CONNECTIONS: usize = 20;
/// For a free connection, for a new one, and for an answer that takes the server no work.
pub const SHORT_WAIT: Duration = Duration::from_secs(5);
/// Just over `statement_timeout`.
const STATEMENT_WAIT: Duration = Duration::from_secs(11);
/// A connection that has been idle for longer is tried before a write is risked on it.
const TRUSTED_FOR: Duration = Duration::from_secs(2);
const DEADLOCK_RETRIES: u32 = 4;

/// Every statement is written for an index, and a plan made while a table was empty must do when it is full.
const SETTINGS: &str = "SET statement_timeout = '10s'; SET idle_in_transaction_session_timeout = '15s'; \
    SET default_transaction_isolation = 'read committed'; SET client_min_messages = error; \
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 5; \
    SET tcp_user_timeout = '15s'; SET plan_cache_mode = force_generic_plan; SET jit = off; \
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; \
    SET enable_mergejoin = off";

/// For a connection that others depend on: the server ends it once this process has stopped or is cut off.
pub const END_IF_SILENT: &str = "SET idle_session_timeout = '15s'";
/// How often such a connection must speak.
pub const HEARTBEAT: Duration = Duration::from_secs(2);

pub struct Pool {
    pub options: PgConnectOptions,
    /// With when each was last used, the latest last.
    idle: Mutex<Vec<(PgConnection, Instant)>>,
    places: Semaphore,
}

impl Pool {
    pub fn new(options: PgConnectOptions) -> Self {
        Self { options, idle: Default::default(), places: Semaphore::new(CONNECTIONS) }
    }

    /// A connection outside the pool.
    pub async fn dial(&self) -> Result<PgConnection, Error> {
        self.first_dial().await.map_err(|error| match error {
            // These settings have worked, so this is an outage, such as a certificate that has expired.
            Error::Tls(_) => Error::Unavailable(error.to_string()),
            other => other,
        })
    }

    /// As `dial`, but a failure of TLS is put down to the settings, which no waiting mends.
    pub async fn first_dial(&self) -> Result<PgConnection, Error> {
        let dial = async {
            let connected = PgConnection::connect_with(&self.options).await;
            let mut connection = connected.map_err(|error| match error {
                sqlx::Error::Tls(cause) => Error::Tls(cause.to_string()),
                // This is how rustls refuses a certificate.
                sqlx::Error::Io(cause) if cause.kind() == ErrorKind::InvalidData => {
                    Error::Tls(cause.to_string())
                }
                sqlx::Error::Io(cause)
                    if cause.kind() == ErrorKind::NotFound && !is_socket(&self.options) =>
                {
                    Error::Tls("the file that sslrootcert, sslcert or sslkey names does not exist".into())
                }
                other => other.into(),
            })?;
            connection.execute(SETTINGS).await?;
            Ok(connection)
        };
        within(SHORT_WAIT, dial).await
    }

    /// When one connection breaks, the others most likely have.
    pub fn forget_idle(&self) {
        self.idle.lock().clear();
    }

    pub async fn close(&self) {
        self.places.close();
        let idle = std::mem::take(&mut *self.idle.lock());
        for (connection, _) in idle {
            let _ = timeout(SHORT_WAIT, connection.close()).await;
        }
    }

    /// Returns how many rows it wrote. `reader` must bear being given them again after a deadlock.
    pub async fn run(&self, statement: &Statement, reader: Reader<'_>) -> Result<u64, Error> {
        let (mut session, mut retries) = (self.session().await?, 0);
        loop {
            match session.run(statement, reader).await {
                Err(error) if should_retry(&error, &mut retries) => {}
                outcome => return outcome,
            }
        }
    }

    pub async fn run_together(&self, statements: &[Statement], reader: Reader<'_>) -> Result<(), Error> {
        let mut retries = 0;
        loop {
            let attempt = async {
                let mut session = self.begin().await?;
                for statement in statements {
                    session.run(statement, reader).await?;
                }
                session.commit().await
            };
            match attempt.await {
                Err(error) if should_retry(&error, &mut retries) => {}
                outcome => return outcome,
            }
        }
    }

    pub async fn begin(&self) -> Result<Session<'_>, Error> {
        let mut session = self.session().await?;
        session.is_in_transaction = true;
        session.run(&sql!("BEGIN"), &mut |_| true).await?;
        Ok(session)
    }

    async fn session(&self) -> Result<Session<'_>, Error> {
        let place = timeout(SHORT_WAIT, self.places.acquire()).await;
        let place = place.map_err(|_| Error::Unavailable("every connection to it is busy".into()))?;
        let place = place.map_err(|_| closed())?;
        let connection = match self.reuse().await {
            Some(connection) => connection,
            None => self.dial().await?,
        };
        Ok(Session { pool: self, connection: Some(connection), is_in_transaction: false, _place: place })
    }

    async fn reuse(&self) -> Option<PgConnection> {
        let (mut connection, since) = self.idle.lock().pop()?;
        if since.elapsed() > TRUSTED_FOR
            && !matches!(timeout(SHORT_WAIT, connection.ping()).await, Ok(Ok(())))
        {
            self.forget_idle();
            return None;
        }
        Some(connection)
    }
}

/// One that is dropped in the middle of a statement or a transaction closes its connection.
pub struct Session<'a> {
    pool: &'a Pool,
    connection: Option<PgConnection>,
    is_in_transaction: bool,
    _place: SemaphorePermit<'a>,
}

impl Session<'_> {
    pub async fn run(&mut self, statement: &Statement, reader: Reader<'_>) -> Result<u64, Error> {
        let mut connection = self.connection.take().ok_or_else(closed)?;
        let outcome = within(STATEMENT_WAIT, run(&mut connection, statement, reader)).await;
        match outcome {
            Err(Error::Unavailable(_)) => self.pool.forget_idle(),
            _ => self.connection = Some(connection),
        }
        outcome
    }

    pub async fn commit(mut self) -> Result<(), Error> {
        self.run(&sql!("COMMIT"), &mut |_| true).await?;
        self.is_in_transaction = false;
        Ok(())
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take().filter(|_| !self.is_in_transaction) {
            self.pool.idle.lock().push((connection, Instant::now()));
        }
    }
}

async fn run(connection: &mut PgConnection, statement: &Statement, reader: Reader<'_>) -> Result<u64, Error> {
    let query = sqlx::query(AssertSqlSafe(&*statement.text));
    let query = statement.values.iter().fold(query, |query, value| match value {
        Value::Text(text) => query.bind(text.as_deref().map(without_nul)),
        Value::Integer(integer) => query.bind(integer),
        Value::Bytes(bytes) => query.bind(bytes),
    });
    let (mut answers, mut written, mut wants_more) = (connection.fetch_many(query), 0, true);
    while let Some(answer) = answers.try_next().await? {
        match answer {
            Either::Left(done) => written += done.rows_affected(),
            Either::Right(row) => wants_more = wants_more && reader(Row::decode(&row)?),
        }
    }
    Ok(written)
}

/// PostgreSQL's text cannot hold NUL, but what a user looks for can. Texts stay distinct, and in order.
pub fn without_nul(text: &str) -> Cow<'_, str> {
    match text.bytes().any(|byte| byte <= 1) {
        true => text.replace('\x01', "\x01\x02").replace('\0', "\x01\x01").into(),
        false => text.into(),
    }
}

pub async fn within<T>(wait: Duration, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let outcome = timeout(wait, work).await;
    outcome.unwrap_or_else(|_| Err(Error::Unavailable(format!("it did not answer in {wait:?}"))))
}

pub fn closed() -> Error {
    Error::Unavailable("the connection is closed".into())
}

fn should_retry(error: &Error, retries: &mut u32) -> bool {
    *retries += 1;
    let Error::Database(sqlx::Error::Database(cause)) = error else { return false };
    let code = cause.try_downcast_ref().map(PgDatabaseError::code);
    matches!(code, Some("40001" | "40P01")) && *retries <= DEADLOCK_RETRIES
}
