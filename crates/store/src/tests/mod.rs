//! One suite for both databases, and in `replicas` what only PostgreSQL does.

mod cluster;
mod journal;
mod records;
mod replicas;
mod server;
mod snapshots;

use std::sync::LazyLock;
use std::time::Duration;

use hibernal_api::ate::{self, ObjectRef};
use tempfile::TempDir;

use self::server::Server;
use crate::sql::sql;
use crate::*;

const OBJECT_BYTES: u64 = 10;

static SERVER: LazyLock<Server> = LazyLock::new(Server::start);

/// Makes two tests of each function that takes a [`Place`].
macro_rules! on_both {
    ($($test:ident),+ $(,)?) => {
        mod sqlite {
            $(#[tokio::test]
            async fn $test() {
                super::$test(super::Place::sqlite()).await;
            })+
        }

        mod postgres {
            $(#[tokio::test]
            async fn $test() {
                super::$test(super::Place::postgres().await).await;
            })+
        }
    };
}

use on_both;

/// An empty database.
enum Place {
    Sqlite(TempDir),
    Postgres(String),
}

impl Place {
    fn sqlite() -> Self {
        Self::Sqlite(tempfile::tempdir().unwrap())
    }

    async fn postgres() -> Self {
        Self::Postgres(SERVER.new_database().await)
    }

    async fn open(&self) -> Result<Store, Error> {
        match self {
            Self::Sqlite(dir) => Store::open(&dir.path().join("db")).await,
            Self::Postgres(url) => Store::connect(url).await,
        }
    }

    /// With the atespace `demo`.
    async fn store(&self) -> Store {
        let store = self.open().await.unwrap();
        create(&store, named::<ate::Atespace>("", "demo")).await.unwrap();
        store
    }

    /// Two replicas, where there can be.
    async fn stores(&self) -> [Store; 2] {
        let first = self.store().await;
        match self {
            Self::Sqlite(_) => [first.clone(), first],
            Self::Postgres(_) => [first, self.open().await.unwrap()],
        }
    }
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it should have ended")
}

async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

async fn clone_of(store: &Store, actor: &ActorRecord, name: &str) -> Result<ActorRecord, Error> {
    let mut clone = actor.clone();
    clone.metadata_mut().name = name.into();
    create(store, clone).await
}

async fn create<R: Record>(store: &Store, mut record: R) -> Result<R, Error> {
    store.create(std::slice::from_mut(&mut record)).await.map(|()| record)
}

fn named<R: Record>(atespace: &str, name: &str) -> R {
    let mut record = R::default();
    (record.metadata_mut().atespace, record.metadata_mut().name) = (atespace.into(), name.into());
    record
}

async fn template_and_actor(store: &Store) -> (TemplateRecord, ActorRecord) {
    let template = create(store, named::<TemplateRecord>("demo", "app")).await.unwrap();
    let actor = ActorRecord { template_uid: template.metadata().uid.clone(), ..named("demo", "one") };
    (template, create(store, actor).await.unwrap())
}

/// Replaces the actor's snapshot with a new one that needs `objects`, and added those named after it.
async fn suspend(
    store: &Store,
    actor: &ActorRecord,
    uuid: &str,
    objects: &[&str],
) -> Result<ActorRecord, Error> {
    let added = NewSnapshot {
        new_objects: Vec::from_iter(
            objects.iter().filter(|it| it.starts_with(uuid)).map(|it| (it.to_string(), OBJECT_BYTES)),
        ),
        record: SnapshotRecord { uuid: uuid.into(), ..Default::default() },
        template_uid: Some(actor.template_uid.clone()),
        runtimes: Vec::new(),
        objects: objects.iter().map(|it| it.to_string()).collect(),
    };
    let snapshot = ate::Snapshot { uuid: uuid.into(), ..Default::default() };
    store.update(actor, Some(&added), |it| it.status_mut().snapshots = vec![snapshot]).await
}

async fn garbage(store: &Store) -> Vec<String> {
    let mut uris = store.garbage().await.unwrap();
    uris.sort();
    uris
}
