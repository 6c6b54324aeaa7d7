//! The database that replicas share.

mod claims;
mod merge;
mod notices;
mod pool;
mod stamps;

use std::env;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Executor};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use self::claims::Claim;
use self::claims::Claims;
pub use self::notices::Notice;
use self::notices::Notices;
use self::pool::Pool;
pub use self::pool::Session;
use self::stamps::Stamper;
use crate::sql::{Row, Statement};
use crate::{Error, schema};

pub struct Postgres {
    pub pool: Arc<Pool>,
    pub stamper: Arc<Stamper>,
    claims: Claims,
    notices: Notices,
    tasks: Mutex<JoinSet<()>>,
}

impl Postgres {
    pub async fn connect(url: &str, written: watch::Sender<()>) -> Result<Self, Error> {
        let pool = Arc::new(Pool::new(options(url)?));
        migrate(&pool).await?;
        let mut tasks = JoinSet::new();
        let notices = Notices::start(pool.clone(), written, &mut tasks).await?;
        let claims = Claims::start(pool.clone(), &mut tasks);
        let stamper = Stamper::start(pool.clone(), &mut tasks);
        Ok(Self { pool, stamper, claims, notices, tasks: Mutex::new(tasks) })
    }

    pub async fn close(&self) {
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.shutdown().await;
        self.pool.close().await;
    }

    pub async fn transact(&self, guard: Option<&Statement>, rest: &[Statement]) -> Result<i64, Error> {
        let mut first = None;
        let mut keep = |row: Row| {
            first.get_or_insert(row);
            true
        };
        match &merge::merge(guard, rest)[..] {
            [only] => drop(self.pool.run(only, &mut keep).await?),
            several => self.pool.run_together(several, &mut keep).await?,
        }
        first.map_or(Ok(0), |row| row.integer(0))
    }
}

fn options(url: &str) -> Result<PgConnectOptions, Error> {
    let url = url.trim_start_matches('\u{feff}').trim();
    if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
        return Err(Error::BadUrl("it has another form".into()));
    }
    let url = url.parse().map_err(|error| Error::BadUrl(format!("{error}")))?;
    let mut options = PgConnectOptions::from_url(&url).map_err(|error| match error {
        sqlx::Error::Configuration(cause) => Error::BadUrl(cause.to_string()),
        other => other.into(),
    })?;
    // sqlx tells neither whether a mode was named nor which address it will dial.
    let setting = |keys: &[&str], variable: &str| {
        let given = url.query_pairs().filter(|(key, _)| keys.contains(&&**key)).last();
        given.map(|(_, value)| value.into_owned()).or_else(|| env::var(variable).ok())
    };
    let has_mode =
        setting(&["sslmode", "ssl-mode"], "PGSSLMODE").is_some_and(|it| it.parse::<PgSslMode>().is_ok());
    let address = setting(&["hostaddr"], "PGHOSTADDR").filter(|it| it.parse::<IpAddr>().is_ok());
    if !has_mode && !is_socket(&options) && !is_loopback(address.as_deref().unwrap_or(options.get_host())) {
        options = options.ssl_mode(PgSslMode::VerifyFull);
    }
    let name = options.get_application_name().unwrap_or("hibernal").to_owned();
    Ok(options.application_name(&name).statement_cache_capacity(256).disable_statement_logging())
}

fn is_socket(options: &PgConnectOptions) -> bool {
    options.get_socket().is_some() || options.get_host().starts_with('/')
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|it| it.to_canonical().is_loopback())
}

async fn migrate(pool: &Pool) -> Result<(), Error> {
    let mut connection = pool.first_dial().await?;
    // Replicas that start together take turns, and an upgrade takes as long as the tables are large.
    connection
        .execute("BEGIN; SET LOCAL statement_timeout = '1h'; SELECT pg_advisory_xact_lock(0, 0)")
        .await?;
    connection.execute(schema::PREPARE).await?;
    let found = sqlx::query_scalar(schema::VERSION).fetch_one(&mut connection).await?;
    // Pages come in the order of bytes, whatever the database's locale.
    let script = schema::upgrade(&schema::POSTGRES, found)?.replace(" TEXT", " TEXT COLLATE \"C\"");
    connection.execute(AssertSqlSafe(script + "COMMIT")).await?;
    Ok(connection.close().await?)
}
