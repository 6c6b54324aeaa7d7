//! Opening either database, and running statements on whichever it is.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;

use crate::Error;
use crate::postgres::{Postgres, Session};
use crate::sql::{Reader, Row, Statement};
use crate::sqlite::{self, Sqlite};

#[derive(Clone)]
pub struct Store {
    pub(crate) database: Arc<Database>,
    pub(crate) written: watch::Sender<()>,
    /// Where the last batch of garbage ended, unless it was the end of all.
    pub(crate) garbage_cursor: Arc<Mutex<String>>,
}

pub enum Database {
    Sqlite(Sqlite),
    Postgres(Postgres),
}

impl Store {
    /// SQLite.
    pub async fn open(file: &Path) -> Result<Self, Error> {
        Ok(Self::on(Database::Sqlite(Sqlite::open(file).await?), Default::default()))
    }

    /// Copies a SQLite database as it is at one instant, to a file that is new or empty. Another process may
    /// be writing to it, and its format is left as it is.
    pub async fn copy_file(from: &Path, to: &Path) -> Result<(), Error> {
        sqlite::copy_file(from, to).await
    }

    /// PostgreSQL. It does not wait for a server that is [`Error::Unavailable`].
    pub async fn connect(url: &str) -> Result<Self, Error> {
        let written = watch::Sender::default();
        Ok(Self::on(Database::Postgres(Postgres::connect(url, written.clone()).await?), written))
    }

    pub(crate) fn on(database: Database, written: watch::Sender<()>) -> Self {
        Self { database: Arc::new(database), written, garbage_cursor: Default::default() }
    }

    pub async fn close(&self) {
        match &*self.database {
            Database::Sqlite(sqlite) => sqlite.close().await,
            Database::Postgres(postgres) => postgres.close().await,
        }
    }

    pub(crate) fn postgres(&self) -> Option<&Postgres> {
        match &*self.database {
            Database::Sqlite(_) => None,
            Database::Postgres(postgres) => Some(postgres),
        }
    }

    pub(crate) async fn read(&self, statement: Statement, reader: Reader<'_>) -> Result<(), Error> {
        match &*self.database {
            Database::Sqlite(sqlite) => sqlite.read(&statement, reader).await,
            Database::Postgres(postgres) => postgres.pool.run(&statement, reader).await.map(drop),
        }
    }

    pub(crate) async fn rows(&self, statement: Statement) -> Result<Vec<Row>, Error> {
        let mut rows = Vec::new();
        let mut keep = |row| {
            rows.push(row);
            true
        };
        self.read(statement, &mut keep).await?;
        Ok(rows)
    }

    pub(crate) async fn records<R: Message + Default>(&self, statement: Statement) -> Result<Vec<R>, Error> {
        self.rows(statement).await?.into_iter().map(|row| row.record(0)).collect()
    }

    pub(crate) async fn texts(&self, statement: Statement) -> Result<Vec<String>, Error> {
        self.rows(statement).await?.into_iter().map(|row| row.text(0)).collect()
    }

    pub(crate) async fn integer(&self, statement: Statement) -> Result<i64, Error> {
        self.rows(statement).await?.pop().ok_or(sqlx::Error::RowNotFound)?.integer(0)
    }

    /// Returns whether it wrote a row.
    pub(crate) async fn write(&self, statement: Statement) -> Result<bool, Error> {
        let rows = match &*self.database {
            Database::Sqlite(sqlite) => sqlite.write(&statement).await?,
            Database::Postgres(postgres) => postgres.pool.run(&statement, &mut |_| true).await?,
        };
        Ok(rows > 0)
    }

    /// Makes all of these writes, or none. None may count on reading what another wrote, but constraints
    /// and triggers see all that came before.
    ///
    /// The guard is a write `RETURNING` an integer, which this returns. If it finds no row, all is stale.
    pub(crate) async fn transact(&self, guard: Option<Statement>, rest: &[Statement]) -> Result<i64, Error> {
        match &*self.database {
            _ if guard.is_none() && rest.is_empty() => Ok(0),
            Database::Sqlite(sqlite) => sqlite.transact(guard.as_ref(), rest).await,
            Database::Postgres(postgres) => postgres.transact(guard.as_ref(), rest).await,
        }
    }

    /// For more writes than fit in memory.
    pub(crate) async fn begin(&self) -> Result<Transaction<'_>, Error> {
        Ok(match &*self.database {
            Database::Sqlite(sqlite) => Transaction::Sqlite(sqlite.writer.begin().await?),
            Database::Postgres(postgres) => Transaction::Postgres(postgres.pool.begin().await?),
        })
    }
}

/// Dropping it undoes it.
pub enum Transaction<'a> {
    Sqlite(sqlx::Transaction<'static, sqlx::Sqlite>),
    Postgres(Session<'a>),
}

impl Transaction<'_> {
    pub async fn write(&mut self, statement: &Statement) -> Result<(), Error> {
        match self {
            Self::Sqlite(transaction) => _ = sqlite::query(statement).execute(&mut **transaction).await?,
            Self::Postgres(session) => _ = session.run(statement, &mut |_| true).await?,
        }
        Ok(())
    }

    pub async fn commit(self) -> Result<(), Error> {
        match self {
            Self::Sqlite(transaction) => Ok(transaction.commit().await?),
            Self::Postgres(session) => session.commit().await,
        }
    }
}
