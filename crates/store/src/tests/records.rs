use std::time::SystemTime;

use futures::future::join_all;
use hibernal_api::ate::ActorState;

use super::*;

on_both!(
    a_deleted_template_frees_its_name_and_outlives_its_actors,
    pages_of_large_records_end_early,
    pages_come_in_the_order_of_bytes_whatever_the_names,
    many_are_created_together_or_not_at_all,
    of_writers_that_replace_one_version_one_wins,
    actors_are_found_and_counted_by_what_they_are_doing,
    damaged_records_and_newer_formats_are_refused,
);

async fn a_deleted_template_frees_its_name_and_outlives_its_actors(place: Place) {
    let store = place.store().await;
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

async fn pages_of_large_records_end_early(place: Place) {
    let store = place.store().await;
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

async fn pages_come_in_the_order_of_bytes_whatever_the_names(place: Place) {
    let store = place.store().await;
    let names = ["B", "a", "a\0", "a\u{1}", "a-c", "a0", "ab", "é'$1"];
    let mut members = Vec::from_iter(names.iter().rev().map(|name| named::<MemberRecord>("", name)));
    store.create(&mut members).await.unwrap();
    let mut after = ObjectRef::default();
    for name in names {
        let page = store.list::<MemberRecord>(Scope::All, &after, 1).await.unwrap();
        after = page.records[0].reference();
        assert_eq!((after.name.as_str(), page.has_more), (name, name != names[7]));
        assert_eq!(store.get(&after).await.unwrap().as_ref(), page.records.first());
    }
}

async fn many_are_created_together_or_not_at_all(place: Place) {
    let store = place.store().await;
    let (_, actor) = template_and_actor(&store).await;
    let another =
        |name: String| ActorRecord { template_uid: actor.template_uid.clone(), ..named("demo", &name) };
    let mut actors = Vec::from_iter((0..1100).map(|number| another(number.to_string())));
    let mut policies = [named::<ate::EgressPolicy>("demo", "absent")];
    assert!(matches!(store.create_together(&mut actors, &mut policies).await, Err(Error::Dangling)));
    assert!(matches!(
        store.create(&mut [another("new".into()), another("one".into())]).await,
        Err(Error::Exists)
    ));
    assert_eq!(store.count_actors("demo").await.unwrap(), 1);

    store.create_together(&mut actors, &mut [named::<ate::EgressPolicy>("demo", "1099")]).await.unwrap();
    assert_eq!(store.count_actors("demo").await.unwrap(), 1101);
}

async fn of_writers_that_replace_one_version_one_wins(place: Place) {
    let stores = place.stores().await;
    let (_, actor) = template_and_actor(&stores[0]).await;
    let write = async |number: usize| {
        suspend(&stores[number % 2], &actor, &number.to_string(), &[&format!("{number}/pack")]).await
    };
    let (won, lost): (Vec<_>, Vec<_>) =
        join_all((0..8).map(write)).await.into_iter().partition(Result::is_ok);
    assert!(won.len() == 1 && lost.iter().all(|it| matches!(it, Err(Error::Stale))), "{lost:?}");
    assert_eq!(stores[1].integer(sql!("SELECT COUNT(*) FROM objects")).await.unwrap(), 1);
}

async fn actors_are_found_and_counted_by_what_they_are_doing(place: Place) {
    let store = place.store().await;
    let (template, mut idle) = template_and_actor(&store).await;
    idle = store.update(&idle, None, |it| it.status_mut().set_state(ActorState::Suspended)).await.unwrap();
    // A golden build's actor is named after its template.
    clone_of(&store, &idle, &template.metadata().uid).await.unwrap();
    store.delete(&clone_of(&store, &idle, "gone").await.unwrap()).await.unwrap();
    let busy = suspend(&store, &clone_of(&store, &idle, "busy").await.unwrap(), "1", &[]).await.unwrap();
    let wake = |it: &mut ActorRecord| {
        it.launch_key = "key".into();
        let status = it.status_mut();
        status.set_state(ActorState::Running);
        status.worker_assignment.get_or_insert_default().worker.get_or_insert_default().name = "now".into();
    };
    let busy = [store.update(&busy, None, wake).await.unwrap()];

    assert_eq!(store.actors_in(ActorState::Running).await.unwrap(), busy);
    assert_eq!(store.actors_on("now").await.unwrap(), busy);
    assert_eq!(store.actors_awake_in("demo").await.unwrap(), busy);
    assert_eq!(store.actors_uploading().await.unwrap(), busy);
    assert_eq!(store.actor_launched_with("demo", "key").await.unwrap().as_slice(), busy);
    let on_worker = store.list::<ActorRecord>(Scope::Worker("now"), &ObjectRef::default(), 9).await.unwrap();
    assert_eq!(on_worker.records, busy);
    assert!(store.actors_due(SystemTime::now()).await.unwrap().is_empty());
    assert!(store.idle_image_templates().await.unwrap().is_empty());
    assert_eq!(store.count_actors_in(ActorState::Suspended).await.unwrap(), 2);
    assert_eq!(store.count_actors_in(ActorState::Running).await.unwrap(), 1);
    assert_eq!(store.count_actors("demo").await.unwrap(), 2);
}

async fn damaged_records_and_newer_formats_are_refused(place: Place) {
    let store = place.store().await;
    let mut body =
        store.rows(sql!("SELECT body FROM atespaces")).await.unwrap()[0].bytes(0).unwrap().to_vec();
    body[10] ^= 1;
    store.write(sql!("UPDATE atespaces SET body = $1", body)).await.unwrap();
    store.write(sql!("INSERT INTO format VALUES (99)")).await.unwrap();
    let name = ObjectRef { atespace: String::new(), name: "demo".into() };
    assert!(matches!(store.get::<ate::Atespace>(&name).await, Err(Error::Damaged(_))));
    assert!(matches!(place.open().await, Err(Error::TooNew(99))));
}

#[tokio::test]
async fn a_database_of_the_first_format_keeps_its_records_and_gains_the_rest() {
    let (today, old) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (today_file, old_file) = (today.path().join("db"), old.path().join("db"));
    let store = Store::open(&today_file).await.unwrap();
    create(&store, named::<ate::Atespace>("", "demo")).await.unwrap();
    let (_, actor) = template_and_actor(&store).await;
    let actor = suspend(&store, &actor, "1", &["pack"]).await.unwrap();
    store.close().await;

    let mut script = format!("{}; {}", schema::PREPARE, schema::upgrade(&schema::SQLITE[..1], 0).unwrap());
    script += &format!("ATTACH '{}' AS today;", today_file.display());
    for table in ["atespaces", "templates", "actors", "snapshots", "holds", "objects"] {
        let first_actors = "uid, atespace, name, version, body, state, template_uid, worker, uploading, due";
        let columns = if table == "actors" { first_actors } else { "*" };
        script += &format!("INSERT INTO main.{table} SELECT {columns} FROM today.{table};");
    }
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(&old_file).create_if_missing(true);
    let pool = sqlx::SqlitePool::connect_with(options).await.unwrap();
    sqlx::raw_sql(sqlx::AssertSqlSafe(script)).execute(&pool).await.unwrap();
    pool.close().await;

    let store = Store::open(&old_file).await.unwrap();
    assert_eq!(store.get(&actor.reference()).await.unwrap(), Some(actor.clone()));
    create(&store, named::<ate::EgressPolicy>("demo", "one")).await.unwrap();
    store.delete(&actor).await.unwrap();
    assert!(store.all::<ate::EgressPolicy>().await.unwrap().is_empty());
    assert_eq!(garbage(&store).await, ["pack"]);
    let changes = store.changes(1, "", "").await.unwrap().unwrap().changes;
    assert_eq!(Vec::from_iter(changes.into_iter().map(|it| (it.kind, it.actor))), [(3, Some(actor.actor))]);
}
