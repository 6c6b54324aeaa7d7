//! Snapshots: their wrapped keys, who holds them, and which objects they need.

use prost::Message;

use crate::sql::{ROWS_AT_ONCE, Statement, inserts, places, seal, sql};
use crate::{Error, Store};

/// The most that [`Store::garbage`] gives at once.
pub const GARBAGE_BATCH: usize = 1024;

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
    pub(crate) fn inserts(&self) -> Vec<Statement> {
        let SnapshotRecord { uuid, atespace, key_id, .. } = &self.record;
        let (runsc, guest) = (self.runtimes.first().cloned(), self.runtimes.get(1).cloned());
        let text = "INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5, $6)";
        let snapshot = sql!(text, uuid, self.template_uid.clone(), key_id, runsc, guest, seal(&self.record));
        let objects = self.objects.iter().map(|uri| vec![uuid.into(), uri.into()]);
        let sizes = self.new_objects.iter();
        let sizes = sizes.map(|(uri, bytes)| vec![uri.into(), atespace.into(), bytes.cast_signed().into()]);
        [snapshot]
            .into_iter()
            .chain(inserts("objects", objects))
            .chain(inserts("object_sizes", sizes))
            .collect()
    }
}

impl Store {
    pub async fn snapshot(&self, uuid: &str) -> Result<Option<SnapshotRecord>, Error> {
        Ok(self.records(sql!("SELECT body FROM snapshots WHERE uid = $1", uuid)).await?.pop())
    }

    pub async fn objects_of(&self, uuid: &str) -> Result<Vec<String>, Error> {
        self.texts(sql!("SELECT uri FROM objects WHERE snapshot_uid = $1", uuid)).await
    }

    pub async fn runtimes_of(&self, uuid: &str) -> Result<Vec<String>, Error> {
        let text = "SELECT runsc FROM snapshots WHERE uid = $1 AND runsc IS NOT NULL \
            UNION ALL SELECT guest FROM snapshots WHERE uid = $1 AND guest IS NOT NULL";
        self.texts(sql!(text, uuid)).await
    }

    pub async fn count_snapshots_needing(&self, runtime: &str) -> Result<i64, Error> {
        self.integer(sql!("SELECT COUNT(*) FROM snapshots WHERE runsc = $1 OR guest = $1", runtime)).await
    }

    pub async fn stored_bytes(&self, atespace: &str) -> Result<i64, Error> {
        let table = if self.postgres().is_some() { "tallies" } else { "object_sizes" };
        let text = format!("SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM {table} WHERE atespace = $1");
        self.integer(sql!(text, atespace)).await
    }

    /// The master keys that anything is wrapped with.
    pub async fn key_ids(&self) -> Result<Vec<String>, Error> {
        let of_snapshots = match self.postgres() {
            // It skips through the index from one key to the next.
            Some(_) => {
                "WITH RECURSIVE used (id) AS (SELECT MIN(key_id) FROM snapshots UNION ALL \
                 SELECT (SELECT MIN(key_id) FROM snapshots WHERE key_id > id) FROM used WHERE id IS NOT NULL) \
                 SELECT id FROM used WHERE id IS NOT NULL"
            }
            None => "SELECT key_id FROM snapshots",
        };
        let of_others = "SELECT key_id FROM secrets UNION SELECT key_id FROM key_pools";
        self.texts(sql!(format!("{of_snapshots} UNION {of_others}"))).await
    }

    /// The first few that are wrapped with another master key.
    pub async fn snapshots_not_under(&self, key_id: &str) -> Result<Vec<SnapshotRecord>, Error> {
        // An index does not serve `<>`.
        let text = "SELECT body FROM snapshots WHERE key_id < $1 \
            UNION ALL SELECT body FROM snapshots WHERE key_id > $1 LIMIT 512";
        self.records(sql!(text, key_id)).await
    }

    pub async fn rewrap(&self, records: &[SnapshotRecord]) -> Result<(), Error> {
        let text = "UPDATE snapshots SET key_id = $2, body = $3 WHERE uid = $1";
        let updates = Vec::from_iter(records.iter().map(|it| sql!(text, &it.uuid, &it.key_id, seal(it))));
        self.transact(None, &updates).await.map(drop)
    }

    /// A full batch is followed by what comes after it, so that objects that cannot be removed hold up no others.
    pub async fn garbage(&self) -> Result<Vec<String>, Error> {
        let batch = |side: &str, cursor: &str, most: usize| {
            let text = format!("SELECT uri FROM garbage WHERE uri {side} $1 ORDER BY uri LIMIT $2");
            self.texts(sql!(text, cursor, most as i64))
        };
        let cursor = self.garbage_cursor.lock().clone();
        let mut uris = batch(">", &cursor, GARBAGE_BATCH).await?;
        if uris.len() < GARBAGE_BATCH && !cursor.is_empty() {
            uris.extend(batch("<=", &cursor, GARBAGE_BATCH - uris.len()).await?);
        }
        *self.garbage_cursor.lock() = uris.get(GARBAGE_BATCH - 1).cloned().unwrap_or_default();
        Ok(uris)
    }

    /// Call it once the objects are gone.
    pub async fn forget_all_garbage(&self, uris: &[String]) -> Result<(), Error> {
        let forget = |uris: &[String]| Statement {
            text: format!("DELETE FROM garbage WHERE uri IN ({})", places(0, uris.len())).into(),
            values: uris.iter().map(Into::into).collect(),
        };
        self.transact(None, &Vec::from_iter(uris.chunks(ROWS_AT_ONCE).map(forget))).await.map(drop)
    }
}
