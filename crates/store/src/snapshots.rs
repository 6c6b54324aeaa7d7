//! Snapshots: their wrapped keys, who holds them, and which objects they need.

use prost::Message;
use sqlx::SqliteConnection;

use crate::database::{seal, unseal};
use crate::{Error, Store};

#[derive(Clone, PartialEq, Message)]
pub struct SnapshotRecord {
    #[prost(string, tag = "1")]
    pub uuid: String,
    /// The one that its key is wrapped for.
    #[prost(string, tag = "2")]
    pub atespace: String,
    /// Names the master key.
    #[prost(string, tag = "3")]
    pub key_id: String,
    #[prost(bytes = "vec", tag = "4")]
    pub wrapped_key: Vec<u8>,
}

pub struct NewSnapshot {
    pub record: SnapshotRecord,
    /// The template that it keeps alive, which a golden snapshot does not.
    pub template_uid: Option<String>,
    /// The `runsc` and the guest, if it has memory.
    pub runtimes: Vec<String>,
    pub objects: Vec<String>,
    /// The URI and size of each of them that it added.
    pub new_objects: Vec<(String, u64)>,
}

impl NewSnapshot {
    pub(crate) async fn insert(&self, transaction: &mut SqliteConnection) -> Result<(), Error> {
        let SnapshotRecord { uuid, key_id, .. } = &self.record;
        let insert = sqlx::query("INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5, $6)");
        let insert = insert.bind(uuid).bind(&self.template_uid).bind(key_id);
        let insert = insert.bind(self.runtimes.first()).bind(self.runtimes.get(1)).bind(seal(&self.record));
        insert.execute(&mut *transaction).await?;
        for uri in &self.objects {
            sqlx::query("INSERT INTO objects VALUES ($1, $2)")
                .bind(uuid)
                .bind(uri)
                .execute(&mut *transaction)
                .await?;
        }
        for (uri, bytes) in &self.new_objects {
            let insert = sqlx::query("INSERT INTO object_sizes VALUES ($1, $2, $3)");
            insert
                .bind(uri)
                .bind(&self.record.atespace)
                .bind(bytes.cast_signed())
                .execute(&mut *transaction)
                .await?;
        }
        Ok(())
    }
}

pub(crate) async fn move_holds(
    transaction: &mut SqliteConnection,
    holder: &str,
    old: &[&str],
    new: &[&str],
) -> Result<(), Error> {
    for uuid in new.iter().filter(|uuid| !old.contains(uuid)) {
        sqlx::query("INSERT INTO holds VALUES ($1, $2)")
            .bind(*uuid)
            .bind(holder)
            .execute(&mut *transaction)
            .await?;
    }
    for uuid in old.iter().filter(|uuid| !new.contains(uuid)) {
        let release = sqlx::query("DELETE FROM holds WHERE snapshot_uid = $1 AND holder_uid = $2");
        release.bind(*uuid).bind(holder).execute(&mut *transaction).await?;
        let mut run =
            async |text: &'static str| sqlx::query(text).bind(*uuid).execute(&mut *transaction).await;
        let unheld = "DELETE FROM snapshots WHERE uid = $1 AND NOT EXISTS (SELECT 1 FROM holds WHERE snapshot_uid = $1)";
        if run(unheld).await?.rows_affected() > 0 {
            run("INSERT INTO garbage SELECT uri FROM objects own WHERE snapshot_uid = $1 AND NOT EXISTS \
                 (SELECT 1 FROM objects WHERE uri = own.uri AND snapshot_uid <> $1) ON CONFLICT DO NOTHING")
            .await?;
            run("DELETE FROM object_sizes WHERE uri IN \
                 (SELECT uri FROM objects JOIN garbage USING (uri) WHERE snapshot_uid = $1)")
            .await?;
            run("DELETE FROM objects WHERE snapshot_uid = $1").await?;
        }
    }
    Ok(())
}

impl Store {
    pub async fn snapshot(&self, uuid: &str) -> Result<Option<SnapshotRecord>, Error> {
        let query = sqlx::query_scalar::<_, Vec<u8>>("SELECT body FROM snapshots WHERE uid = $1");
        query.bind(uuid).fetch_optional(&self.readers).await?.map(|body| unseal(&body)).transpose()
    }

    pub async fn objects_of(&self, uuid: &str) -> Result<Vec<String>, Error> {
        let query = sqlx::query_scalar("SELECT uri FROM objects WHERE snapshot_uid = $1");
        Ok(query.bind(uuid).fetch_all(&self.readers).await?)
    }

    pub async fn count_snapshots_needing(&self, runtime: &str) -> Result<i64, Error> {
        let query = sqlx::query_scalar("SELECT COUNT(*) FROM snapshots WHERE runsc = $1 OR guest = $1");
        Ok(query.bind(runtime).fetch_one(&self.readers).await?)
    }

    pub async fn stored_bytes(&self, atespace: &str) -> Result<i64, Error> {
        let query =
            sqlx::query_scalar("SELECT COALESCE(SUM(bytes), 0) FROM object_sizes WHERE atespace = $1");
        Ok(query.bind(atespace).fetch_one(&self.readers).await?)
    }

    /// The master keys that anything is wrapped with.
    pub async fn key_ids(&self) -> Result<Vec<String>, Error> {
        let text = "SELECT key_id FROM snapshots UNION SELECT key_id FROM secrets UNION SELECT key_id FROM key_pools";
        Ok(sqlx::query_scalar(text).fetch_all(&self.readers).await?)
    }

    /// The first few that are wrapped with another master key.
    pub async fn snapshots_not_under(&self, key_id: &str) -> Result<Vec<SnapshotRecord>, Error> {
        let query =
            sqlx::query_scalar::<_, Vec<u8>>("SELECT body FROM snapshots WHERE key_id <> $1 LIMIT 512");
        query.bind(key_id).fetch_all(&self.readers).await?.iter().map(|body| unseal(body)).collect()
    }

    pub async fn rewrap(&self, records: &[SnapshotRecord]) -> Result<(), Error> {
        let mut transaction = self.writer.begin().await?;
        for record in records {
            let update = sqlx::query("UPDATE snapshots SET key_id = $2, body = $3 WHERE uid = $1");
            update
                .bind(&record.uuid)
                .bind(&record.key_id)
                .bind(seal(record))
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn garbage(&self) -> Result<Vec<String>, Error> {
        Ok(sqlx::query_scalar("SELECT uri FROM garbage").fetch_all(&self.readers).await?)
    }

    /// Call it once the object is gone.
    pub async fn forget_garbage(&self, uri: &str) -> Result<(), Error> {
        sqlx::query("DELETE FROM garbage WHERE uri = $1").bind(uri).execute(&self.writer).await?;
        Ok(())
    }
}
