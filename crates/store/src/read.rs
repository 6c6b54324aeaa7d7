//! Queries.

use std::time::SystemTime;

use hibernal_api::ate::{ActorState, ObjectRef};

use crate::actor::sortable;
use crate::sql::{Row, Statement, sql};
use crate::{ActorRecord, Error, Record, Sealing, Store, TemplateRecord, TemplateState, TokenRecord};

/// Keeps a page under the 4 MiB that gRPC clients accept by default.
const PAGE_BYTES: usize = 3 << 20;

/// Of a template. Of `NOT EXISTS`, PostgreSQL makes a join that reads every actor.
macro_rules! unneeded {
    () => {
        "(SELECT 1 FROM actors WHERE template_uid = templates.uid LIMIT 1) IS NULL \
         AND (SELECT 1 FROM snapshots WHERE template_uid = templates.uid LIMIT 1) IS NULL"
    };
}

#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    All,
    Atespace(&'a str),
    /// For actors: those on this worker.
    Worker(&'a str),
    /// For tokens: this user's.
    User(&'a str),
}

#[derive(Debug)]
pub struct Page<R> {
    pub records: Vec<R>,
    pub has_more: bool,
}

impl Store {
    pub async fn get<R: Record>(&self, name: &ObjectRef) -> Result<Option<R>, Error> {
        Ok(self.select("atespace = $1 AND name = $2", &[&name.atespace, &name.name]).await?.pop())
    }

    /// It finds a deleted template too.
    pub async fn template(&self, uid: &str) -> Result<Option<TemplateRecord>, Error> {
        Ok(self.select("uid = $1", &[uid]).await?.pop())
    }

    pub async fn actor(&self, uid: &str) -> Result<Option<ActorRecord>, Error> {
        Ok(self.select("uid = $1", &[uid]).await?.pop())
    }

    pub async fn actor_launched_with(&self, atespace: &str, key: &str) -> Result<Option<ActorRecord>, Error> {
        Ok(self.select("atespace = $1 AND launch_key = $2", &[atespace, key]).await?.pop())
    }

    /// In order of atespace and name, from just after `after`.
    pub async fn list<R: Record>(
        &self,
        scope: Scope<'_>,
        after: &ObjectRef,
        most: usize,
    ) -> Result<Page<R>, Error> {
        const LATER: &str = "(atespace, name) > ($1, $2)";
        let (filter, first, value) = match scope {
            Scope::All => (LATER.to_owned(), after.atespace.as_str(), None),
            Scope::Atespace(atespace) => ("atespace = $1 AND name > $2".to_owned(), atespace, None),
            Scope::User(user) => (format!("{LATER} AND user_id = $4"), after.atespace.as_str(), Some(user)),
            Scope::Worker(worker) => {
                (format!("{LATER} AND worker = $4"), after.atespace.as_str(), Some(worker))
            }
        };
        let text = format!("SELECT body FROM {} WHERE {filter} ORDER BY atespace, name LIMIT $3", R::TABLE);
        let mut statement = sql!(text, first, &after.name, most as i64 + 1);
        statement.values.extend(value.map(Into::into));
        let (mut rows, mut bytes, mut has_more) = (Vec::new(), 0, false);
        let mut keep = |row: Row| {
            bytes += row.bytes(0).map_or(0, <[u8]>::len);
            has_more = rows.len() == most || (bytes > PAGE_BYTES && !rows.is_empty());
            rows.extend((!has_more).then_some(row));
            !has_more
        };
        self.read(statement, &mut keep).await?;
        Ok(Page { records: rows.iter().map(|row| row.record(0)).collect::<Result<_, _>>()?, has_more })
    }

    pub async fn actors_in(&self, state: ActorState) -> Result<Vec<ActorRecord>, Error> {
        self.select(&in_state(state), &[]).await
    }

    pub async fn count_actors_in(&self, state: ActorState) -> Result<i64, Error> {
        let text = if state == ActorState::Suspended && self.postgres().is_some() {
            let all = "SELECT COALESCE(SUM(actors), 0)::bigint FROM tallies";
            format!("SELECT ({all}) - COUNT(*) FROM actors WHERE state <> '{}'", state.as_str_name())
        } else {
            format!("SELECT COUNT(*) FROM actors WHERE {}", in_state(state))
        };
        self.integer(sql!(text)).await
    }

    pub async fn actors_on(&self, worker: &str) -> Result<Vec<ActorRecord>, Error> {
        self.select("worker = $1", &[worker]).await
    }

    pub async fn actors_uploading(&self) -> Result<Vec<ActorRecord>, Error> {
        self.select("uploading IS NOT NULL", &[]).await
    }

    /// Those that have left a worker, while their external volumes have not.
    pub async fn actors_detaching(&self) -> Result<Vec<ActorRecord>, Error> {
        self.select("detaching IS NOT NULL", &[]).await
    }

    /// The first few whose alarm has come, or that are not running and whose policy has something to do.
    pub async fn actors_due(&self, now: SystemTime) -> Result<Vec<ActorRecord>, Error> {
        self.select("due <= $1 ORDER BY due LIMIT 256", &[&sortable(now)]).await
    }

    /// Deleted templates too.
    pub async fn all<R: Record>(&self) -> Result<Vec<R>, Error> {
        self.select("TRUE", &[]).await
    }

    /// Those that are on a worker.
    pub async fn actors_awake_in(&self, atespace: &str) -> Result<Vec<ActorRecord>, Error> {
        // The `||` keeps the planner on the index of workers, past any number of suspended actors.
        self.select("worker IS NOT NULL AND atespace || '' = $1", &[atespace]).await
    }

    /// Without those of golden builds, which are named after their templates.
    pub async fn count_actors(&self, atespace: &str) -> Result<i64, Error> {
        let all = match self.postgres() {
            Some(_) => "SELECT COALESCE(SUM(actors), 0)::bigint FROM tallies",
            None => "SELECT COUNT(*) FROM actors",
        };
        let text = format!(
            "SELECT ({all} WHERE atespace = $1) - COUNT(*) FROM templates WHERE state = $2 \
             AND uid = (SELECT template_uid FROM actors WHERE atespace = $1 AND name = templates.uid)"
        );
        self.integer(sql!(text, atespace, TemplateState::Building.name())).await
    }

    pub async fn expired_tokens(&self, now: SystemTime) -> Result<Vec<TokenRecord>, Error> {
        self.select("expiry <= $1", &[&sortable(now)]).await
    }

    /// The first few that are sealed with another master key.
    pub async fn sealed_not_under<R: Sealing>(&self, key_id: &str) -> Result<Vec<R>, Error> {
        self.select("key_id <> $1 LIMIT 512", &[key_id]).await
    }

    pub async fn templates_in(&self, state: TemplateState) -> Result<Vec<TemplateRecord>, Error> {
        self.select("state = $1", &[state.name()]).await
    }

    /// Deleted templates that no actor or snapshot needs any more.
    pub async fn unused_templates(&self) -> Result<Vec<TemplateRecord>, Error> {
        self.select(concat!("state = $1 AND ", unneeded!()), &[TemplateState::Deleted.name()]).await
    }

    /// Those that the server made for an image, and that no actor or snapshot needs.
    pub async fn idle_image_templates(&self) -> Result<Vec<TemplateRecord>, Error> {
        let found: Vec<TemplateRecord> =
            self.select(concat!("name LIKE 'image-%' AND ", unneeded!()), &[]).await?;
        Ok(found.into_iter().filter(|template| template.is_for_image).collect())
    }

    async fn select<R: Record>(&self, filter: &str, values: &[&str]) -> Result<Vec<R>, Error> {
        let text = format!("SELECT body FROM {} WHERE {filter}", R::TABLE).into();
        self.records(Statement { text, values: values.iter().map(|value| (*value).into()).collect() }).await
    }
}

/// Spelled out, so that PostgreSQL can tell that its partial index applies.
fn in_state(state: ActorState) -> String {
    format!("state = '{}'", state.as_str_name())
}
