use hibernal_api::ate::{self, ObjectRef};
use tempfile::TempDir;

use super::*;

async fn open() -> (TempDir, Store) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(&dir.path().join("db")).await.unwrap();
    store.create(named::<ate::Atespace>("", "demo")).await.unwrap();
    (dir, store)
}

fn named<R: Record>(atespace: &str, name: &str) -> R {
    let mut record = R::default();
    (record.metadata_mut().atespace, record.metadata_mut().name) = (atespace.into(), name.into());
    record
}

async fn template_and_actor(store: &Store) -> (TemplateRecord, ActorRecord) {
    let template = store.create(named::<TemplateRecord>("demo", "app")).await.unwrap();
    let actor = ActorRecord { template_uid: template.metadata().uid.clone(), ..named("demo", "one") };
    (template, store.create(actor).await.unwrap())
}

#[tokio::test]
async fn a_stale_writer_changes_nothing_and_makes_no_garbage() {
    let (_dir, store) = open().await;
    let (_, actor) = template_and_actor(&store).await;
    let first = store.update(&actor, |it| it.pending_uri = Some("file:/a".into())).await.unwrap();
    let second = store.update(&first, |it| it.directories.push("file:/d".into())).await.unwrap();

    assert!(matches!(store.update(&first, |it| it.pending_uri = None).await, Err(Error::Stale)));
    assert!(matches!(store.delete(&first).await, Err(Error::Stale)));
    assert_eq!(store.get(&actor.reference()).await.unwrap(), Some(second.clone()));
    assert!(store.garbage().await.unwrap().is_empty());

    let third = store.update(&second, |it| it.pending_uri = None).await.unwrap();
    assert_eq!(store.garbage().await.unwrap(), ["file:/a"]);
    store.forget_garbage("file:/a").await.unwrap();
    store.delete(&third).await.unwrap();
    assert_eq!(store.garbage().await.unwrap(), ["file:/d"]);
}

#[tokio::test]
async fn a_deleted_template_frees_its_name_and_outlives_its_actors() {
    let (_dir, store) = open().await;
    let (template, actor) = template_and_actor(&store).await;
    assert!(matches!(store.create(named::<TemplateRecord>("demo", "app")).await, Err(Error::Exists)));
    let deleted = store.update(&template, |it| it.metadata_mut().delete_time = Some(Default::default()));
    let deleted = deleted.await.unwrap();
    store.create(named::<TemplateRecord>("demo", "app")).await.unwrap();

    assert!(store.unused_templates().await.unwrap().is_empty());
    assert!(matches!(store.delete(&deleted).await, Err(Error::Dangling)));
    store.delete(&actor).await.unwrap();
    assert_eq!(store.unused_templates().await.unwrap(), [deleted]);
}

#[tokio::test]
async fn pages_of_large_records_end_early() {
    let (_dir, store) = open().await;
    for name in ["a", "b", "c", "d"] {
        let large = TemplateRecord { pending_uri: Some("x".repeat(1 << 20)), ..named("demo", name) };
        store.create(large).await.unwrap();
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
    let damage = "UPDATE atespaces SET body = CAST(replace(body, 'demo', 'dem0') AS BLOB); INSERT INTO format VALUES (2)";
    sqlx::raw_sql(damage).execute(&store.writer).await.unwrap();
    let name = ObjectRef { atespace: String::new(), name: "demo".into() };
    assert!(matches!(store.get::<ate::Atespace>(&name).await, Err(Error::Damaged("atespaces"))));
    assert!(matches!(Store::open(&dir.path().join("db")).await, Err(Error::TooNew(2))));
}
