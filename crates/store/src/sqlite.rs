//! The database of one process.

use std::fs::File;
use std::path::Path;

use futures::TryStreamExt;
use sqlx::query::Query;
use sqlx::sqlite::{
    SqliteArguments, SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous,
};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqlitePool};

use crate::sql::{Reader, Row, Statement, Value};
use crate::{Error, schema};

const READERS: u32 = 4;

pub struct Sqlite {
    /// One connection, so that writers queue here and never poll SQLite's lock.
    pub writer: SqlitePool,
    pub readers: SqlitePool,
}

impl Sqlite {
    pub async fn open(file: &Path) -> Result<Self, Error> {
        let options = SqliteConnectOptions::new()
            .filename(file)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full);
        let pool = |size| {
            let pool = SqlitePoolOptions::new().max_connections(size).min_connections(1);
            pool.test_before_acquire(false)
                .idle_timeout(None)
                .max_lifetime(None)
                .connect_with(options.clone())
        };
        let writer = pool(1).await?;
        migrate(&writer).await?;
        Ok(Self { writer, readers: pool(READERS).await? })
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    pub async fn read(&self, statement: &Statement, reader: Reader<'_>) -> Result<(), Error> {
        let mut rows = query(statement).fetch(&self.readers);
        while let Some(row) = rows.try_next().await?
            && reader(Row::decode(&row)?)
        {}
        Ok(())
    }

    pub async fn write(&self, statement: &Statement) -> Result<u64, Error> {
        Ok(query(statement).execute(&self.writer).await?.rows_affected())
    }

    pub async fn transact(&self, guard: Option<&Statement>, rest: &[Statement]) -> Result<i64, Error> {
        let (mut transaction, mut returned) = (self.writer.begin().await?, 0);
        if let Some(guard) = guard {
            let row = query(guard).fetch_all(&mut *transaction).await?.pop().ok_or(Error::Stale)?;
            returned = Row::decode(&row)?.integer(0)?;
        }
        for statement in rest {
            query(statement).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        Ok(returned)
    }
}

pub async fn copy_file(from: &Path, to: &Path) -> Result<(), Error> {
    // SQLite makes no file for a connection that may not make its own.
    let to = std::path::absolute(to)
        .and_then(|to| File::options().append(true).create(true).open(&to).map(|_| to));
    let to = to.map_err(|error| Error::Database(error.into()))?;
    let mut source = SqliteConnectOptions::new().filename(from).read_only(true).connect().await?;
    sqlx::query("VACUUM INTO $1").bind(to.to_string_lossy()).execute(&mut source).await?;
    Ok(source.close().await?)
}

pub fn query(statement: &Statement) -> Query<'static, sqlx::Sqlite, SqliteArguments> {
    let query = sqlx::query(AssertSqlSafe(&*statement.text));
    statement.values.iter().fold(query, |query, value| match value {
        Value::Text(text) => query.bind(text),
        Value::Integer(integer) => query.bind(integer),
        Value::Bytes(bytes) => query.bind(bytes),
    })
}

async fn migrate(pool: &SqlitePool) -> Result<(), Error> {
    let mut transaction = pool.begin().await?;
    sqlx::query(schema::PREPARE).execute(&mut *transaction).await?;
    let found = sqlx::query_scalar(schema::VERSION).fetch_one(&mut *transaction).await?;
    let script = schema::upgrade(&schema::SQLITE, found)?;
    sqlx::raw_sql(AssertSqlSafe(script)).execute(&mut *transaction).await?;
    Ok(transaction.commit().await?)
}
