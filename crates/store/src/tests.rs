use hibernal_api::ate::{self, ObjectRef};
use tempfile::TempDir;

use super::*;

async fn open() -> (TempDir, Store) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(&dir.path().join("db")).await.unwrap();
    create(&store, named::<ate::Atespace>("", "demo")).await.unwrap();
    (dir, store)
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

/// Replaces the actor's snapshot with a new one that needs `objects`.
async fn suspend(
    store: &Store,
    actor: &ActorRecord,
    uuid: &str,
    objects: &[&str],
) -> Result<ActorRecord, Error> {
    let added = NewSnapshot {
        new_objects: Vec::new(),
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

#[tokio::test]
async fn a_stale_writer_changes_nothing_and_makes_no_garbage() {
    let (_dir, store) = open().await;
    let (_, actor) = template_and_actor(&store).await;
    let first = suspend(&store, &actor, "1", &["a"]).await.unwrap();
    let second = store.update(&first, None, |_| ()).await.unwrap();

    assert!(matches!(suspend(&store, &first, "2", &["b"]).await, Err(Error::Stale)));
    assert!(matches!(store.delete(&first).await, Err(Error::Stale)));
    assert_eq!(store.get(&actor.reference()).await.unwrap(), Some(second));
    assert!(garbage(&store).await.is_empty() && store.snapshot("2").await.unwrap().is_none());
}

#[tokio::test]
async fn an_object_is_garbage_once_no_held_snapshot_needs_it() {
    let (_dir, store) = open().await;
    let (_, actor) = template_and_actor(&store).await;
    let first = suspend(&store, &actor, "1", &["shared", "old"]).await.unwrap();
    let clone_of_first = |name: &str| {
        let mut clone = first.clone();
        clone.metadata_mut().name = name.into();
        create(&store, clone)
    };
    let clone = clone_of_first("clone").await.unwrap();
    let second = suspend(&store, &first, "2", &["shared", "new"]).await.unwrap();
    assert!(garbage(&store).await.is_empty());

    store.delete(&clone).await.unwrap();
    assert_eq!(garbage(&store).await, ["old"]);
    assert!(matches!(clone_of_first("late").await, Err(Error::Dangling)));
    store.forget_garbage("old").await.unwrap();
    store.delete(&second).await.unwrap();
    assert_eq!(garbage(&store).await, ["new", "shared"]);
}

#[tokio::test]
async fn a_deleted_template_frees_its_name_and_outlives_its_actors() {
    let (_dir, store) = open().await;
    let (template, actor) = template_and_actor(&store).await;
    assert!(matches!(create(&store, named::<TemplateRecord>("demo", "app")).await, Err(Error::Exists)));
    let deleted =
        store.update(&template, None, |it| it.metadata_mut().delete_time = Some(Default::default()));
    let deleted = deleted.await.unwrap();
    create(&store, named::<TemplateRecord>("demo", "app")).await.unwrap();

    assert!(store.unused_templates().await.unwrap().is_empty());
    assert!(matches!(store.delete(&deleted).await, Err(Error::Dangling)));
    store.delete(&actor).await.unwrap();
    assert_eq!(store.unused_templates().await.unwrap(), [deleted]);
}

#[tokio::test]
async fn pages_of_large_records_end_early() {
    let (_dir, store) = open().await;
    for name in ["a", "b", "c", "d"] {
        let mut large: TemplateRecord = named("demo", name);
        large.golden_status_mut().error_message = "x".repeat(1 << 20);
        create(&store, large).await.unwrap();
    }
    let first = store.list::<TemplateRecord>(Scope::All, &ObjectRef::default(), 1000).await.unwrap();
    assert_eq!((first.records.len(), first.has_more), (2, true));
    let after = first.records[1].reference();
    let rest = store.list::<TemplateRecord>(Scope::Atespace("demo"), &after, 2).await.unwrap();
    assert_eq!(
        (rest.records[0].metadata().name.as_str(), rest.records.len(), rest.has_more),
        ("c", 2, false)
    );
}

#[tokio::test]
async fn damaged_records_and_newer_formats_are_refused() {
    let (dir, store) = open().await;
    let damage = "UPDATE atespaces SET body = CAST(replace(body, 'demo', 'dem0') AS BLOB); INSERT INTO format VALUES (99)";
    sqlx::raw_sql(damage).execute(&store.writer).await.unwrap();
    let name = ObjectRef { atespace: String::new(), name: "demo".into() };
    assert!(matches!(store.get::<ate::Atespace>(&name).await, Err(Error::Damaged(_))));
    assert!(matches!(Store::open(&dir.path().join("db")).await, Err(Error::TooNew(99))));
}

#[tokio::test]
async fn a_database_of_the_first_format_keeps_its_records_and_gains_the_rest() {
    let dir = tempfile::tempdir().unwrap();
    let options =
        sqlx::sqlite::SqliteConnectOptions::new().filename(dir.path().join("db")).create_if_missing(true);
    let pool = sqlx::SqlitePool::connect_with(options).await.unwrap();
    let format = "CREATE TABLE format (version BIGINT PRIMARY KEY); INSERT INTO format VALUES (1)";
    // Today's code writes the records, and needs its newest column for that.
    for statements in [include_str!("schema-1.sql"), format, "ALTER TABLE actors ADD COLUMN launch_key TEXT"]
    {
        sqlx::raw_sql(statements).execute(&pool).await.unwrap();
    }
    let old = Store { writer: pool.clone(), readers: pool, written: Default::default() };
    create(&old, named::<ate::Atespace>("", "demo")).await.unwrap();
    let (_, actor) = template_and_actor(&old).await;
    sqlx::raw_sql("ALTER TABLE actors DROP COLUMN launch_key").execute(&old.writer).await.unwrap();
    old.close().await;

    let store = Store::open(&dir.path().join("db")).await.unwrap();
    assert_eq!(store.get(&actor.reference()).await.unwrap(), Some(actor.clone()));
    create(&store, named::<ate::EgressPolicy>("demo", "one")).await.unwrap();
    store.delete(&actor).await.unwrap();
    assert!(store.all::<ate::EgressPolicy>().await.unwrap().is_empty());
    let changes = store.changes(1, "", "").await.unwrap().unwrap().changes;
    assert_eq!(Vec::from_iter(changes.into_iter().map(|it| (it.kind, it.actor))), [(3, Some(actor.actor))]);
}

#[tokio::test]
async fn changes_are_all_there_or_said_to_be_gone() {
    let (_dir, store) = open().await;
    let (_, mut actor) = template_and_actor(&store).await;
    let mut revisions = Vec::new();
    for _ in 0..20 {
        revisions.push(store.revision().await.unwrap());
        let grow = |it: &mut ActorRecord| it.launch_hash = vec![0; 4 << 20];
        actor = store.update(&actor, None, grow).await.unwrap();
    }
    assert!(store.changes(revisions[4], "", "").await.unwrap().is_none());
    assert!(store.changes(i64::MAX, "", "").await.unwrap().is_none());
    let (mut after, mut seen) = (revisions[5], 0);
    while after < store.revision().await.unwrap() {
        let page = store.changes(after, "demo", "one").await.unwrap().unwrap();
        (after, seen) = (page.revision, seen + page.changes.len());
    }
    assert_eq!(seen, 15);
}
