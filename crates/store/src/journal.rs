//! What callers follow: the changes to actors, and the events that actors post.

use hibernal_api::hibernal::{ActorChange, Event};
use tokio::sync::watch;

use crate::database::{seal, unseal};
use crate::{ActorRecord, Error, Store};

/// As in the trigger `change_added`.
const KEPT_REVISIONS: i64 = 64 << 20;
/// Revisions count bytes, so this bounds a page.
const PAGE_REVISIONS: i64 = 1 << 20;
const KEPT_EVENTS: i64 = 1000;
const PAGE_EVENTS: i64 = 32;

pub struct Changes {
    pub changes: Vec<ActorChange>,
    /// Where to go on from.
    pub revision: i64,
    pub has_more: bool,
}

impl Store {
    /// Changes after each write of a record.
    pub fn writes(&self) -> watch::Receiver<()> {
        self.written.subscribe()
    }

    pub async fn revision(&self) -> Result<i64, Error> {
        Ok(sqlx::query_scalar("SELECT revision FROM last_change").fetch_one(&self.readers).await?)
    }

    /// An empty atespace or name stands for any. `None` if what followed `after` is not kept.
    pub async fn changes(&self, after: i64, atespace: &str, name: &str) -> Result<Option<Changes>, Error> {
        let newest = self.revision().await?;
        let revision = newest.min(after.saturating_add(PAGE_REVISIONS));
        let text = "SELECT revision, kind, body FROM changes WHERE revision > $1 AND revision <= $2 \
            AND $3 IN ('', atespace) AND $4 IN ('', name) ORDER BY revision";
        let query = sqlx::query_as::<_, (i64, i32, Vec<u8>)>(text).bind(after).bind(revision);
        let rows = query.bind(atespace).bind(name).fetch_all(&self.readers).await?;
        // Asked again, since the oldest may have gone meanwhile.
        if after > newest || after < self.revision().await? - KEPT_REVISIONS {
            return Ok(None);
        }
        let change = |(revision, kind, body): (_, _, Vec<u8>)| {
            unseal(&body).map(|it: ActorRecord| ActorChange { revision, kind, actor: Some(it.actor) })
        };
        let changes = rows.into_iter().map(change).collect::<Result<_, _>>()?;
        Ok(Some(Changes { changes, revision, has_more: revision < newest }))
    }

    /// Returns its id.
    pub async fn add_event(&self, actor_uid: &str, event: &Event) -> Result<i64, Error> {
        let mut transaction = self.writer.begin().await?;
        let text = "INSERT INTO events SELECT $1, COALESCE(MAX(id), 0) + 1, $2 FROM events WHERE actor_uid = $1 RETURNING id";
        let id: i64 =
            sqlx::query_scalar(text).bind(actor_uid).bind(seal(event)).fetch_one(&mut *transaction).await?;
        let forget = sqlx::query("DELETE FROM events WHERE actor_uid = $1 AND id <= $2");
        forget.bind(actor_uid).bind(id - KEPT_EVENTS).execute(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(id)
    }

    /// The first few after an id.
    pub async fn events(&self, actor_uid: &str, after: i64) -> Result<Vec<Event>, Error> {
        let text = "SELECT id, body FROM events WHERE actor_uid = $1 AND id > $2 ORDER BY id LIMIT $3";
        let query = sqlx::query_as::<_, (i64, Vec<u8>)>(text).bind(actor_uid).bind(after).bind(PAGE_EVENTS);
        let rows = query.fetch_all(&self.readers).await?;
        rows.into_iter().map(|(id, body)| Ok(Event { id, ..unseal(&body)? })).collect()
    }
}
