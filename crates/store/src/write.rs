//! Creating, replacing and deleting records.

use std::time::SystemTime;

use sqlx::query::Query;
use sqlx::sqlite::SqliteArguments;
use sqlx::{AssertSqlSafe, Sqlite};

use crate::database::seal;
use crate::{Error, Record, Store};

type Statement = Query<'static, Sqlite, SqliteArguments>;

const COMMON_COLUMNS: [&str; 5] = ["uid", "version", "atespace", "name", "body"];

impl Store {
    /// Gives the record its uid, version and times.
    pub async fn create<R: Record>(&self, mut record: R) -> Result<R, Error> {
        let metadata = record.metadata_mut();
        metadata.uid = uuid::Uuid::new_v4().to_string();
        metadata.version = 1;
        metadata.create_time = Some(SystemTime::now().into());
        metadata.update_time = metadata.create_time;

        let (names, places): (Vec<_>, Vec<_>) = columns::<R>().unzip();
        let text = format!("INSERT INTO {} ({}) VALUES ({})", R::TABLE, names.join(", "), places.join(", "));
        with_columns(text, &record).execute(&self.writer).await?;
        Ok(record)
    }

    pub async fn update<R: Record>(&self, old: &R, change: impl FnOnce(&mut R)) -> Result<R, Error> {
        let mut new = old.clone();
        change(&mut new);
        let metadata = new.metadata_mut();
        metadata.version += 1;
        metadata.update_time = Some(SystemTime::now().into());

        let changes: Vec<_> =
            columns::<R>().skip(1).map(|(name, place)| format!("{name} = {place}")).collect();
        let text =
            format!("UPDATE {} SET {} WHERE uid = $1 AND version = $2 - 1", R::TABLE, changes.join(", "));
        let kept = new.owned_uris();
        let dropped = old.owned_uris().into_iter().filter(|uri| !kept.contains(uri)).collect();
        self.replace(with_columns(text, &new), dropped).await?;
        Ok(new)
    }

    pub async fn delete<R: Record>(&self, old: &R) -> Result<(), Error> {
        let text = format!("DELETE FROM {} WHERE uid = $1 AND version = $2", R::TABLE);
        let statement =
            sqlx::query(AssertSqlSafe(text)).bind(&old.metadata().uid).bind(old.metadata().version);
        self.replace(statement, old.owned_uris()).await
    }

    /// Call it once the object is gone.
    pub async fn forget_garbage(&self, uri: &str) -> Result<(), Error> {
        sqlx::query("DELETE FROM garbage WHERE uri = $1").bind(uri).execute(&self.writer).await?;
        Ok(())
    }

    async fn replace(&self, statement: Statement, garbage: Vec<&str>) -> Result<(), Error> {
        let changed = |rows| if rows == 1 { Ok(()) } else { Err(Error::Stale) };
        // A wake makes no garbage, and should not pay for two more round trips.
        if garbage.is_empty() {
            return changed(statement.execute(&self.writer).await?.rows_affected());
        }
        let mut transaction = self.writer.begin().await?;
        changed(statement.execute(&mut *transaction).await?.rows_affected())?;
        for uri in garbage {
            let insert = sqlx::query("INSERT INTO garbage VALUES ($1) ON CONFLICT DO NOTHING");
            insert.bind(uri).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }
}

/// Each column's name and placeholder.
fn columns<R: Record>() -> impl Iterator<Item = (&'static str, String)> {
    COMMON_COLUMNS.iter().chain(R::COLUMNS).zip(1..).map(|(name, place)| (*name, format!("${place}")))
}

fn with_columns(text: String, record: &impl Record) -> Statement {
    let metadata = record.metadata();
    let listed = Some(metadata).filter(|_| record.is_listed());
    let statement = sqlx::query(AssertSqlSafe(text))
        .bind(&metadata.uid)
        .bind(metadata.version)
        .bind(listed.map(|metadata| &metadata.atespace))
        .bind(listed.map(|metadata| &metadata.name))
        .bind(seal(record));
    record.columns().into_iter().fold(statement, Query::bind)
}
