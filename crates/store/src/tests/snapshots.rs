use std::collections::HashSet;

use futures::future::join_all;

use super::*;

on_both!(
    a_stale_writer_changes_nothing_and_makes_no_garbage,
    an_object_is_garbage_once_no_held_snapshot_needs_it,
    holders_that_let_go_together_leak_nothing_and_free_nothing_held,
    garbage_comes_in_batches_that_leave_none_out,
    snapshots_move_to_another_master_key,
);

async fn a_stale_writer_changes_nothing_and_makes_no_garbage(place: Place) {
    let store = place.store().await;
    let (_, actor) = template_and_actor(&store).await;
    let first = suspend(&store, &actor, "1", &["a"]).await.unwrap();
    let second = store.update(&first, None, |_| ()).await.unwrap();

    assert!(matches!(suspend(&store, &first, "2", &["b"]).await, Err(Error::Stale)));
    assert!(matches!(store.delete(&first).await, Err(Error::Stale)));
    assert_eq!(store.get(&actor.reference()).await.unwrap(), Some(second));
    assert!(garbage(&store).await.is_empty() && store.snapshot("2").await.unwrap().is_none());
}

async fn an_object_is_garbage_once_no_held_snapshot_needs_it(place: Place) {
    let store = place.store().await;
    let (_, actor) = template_and_actor(&store).await;
    let first = suspend(&store, &actor, "1", &["shared", "old"]).await.unwrap();
    let clone = clone_of(&store, &first, "clone").await.unwrap();
    let second = suspend(&store, &first, "2", &["shared", "new"]).await.unwrap();
    assert!(garbage(&store).await.is_empty());

    store.delete(&clone).await.unwrap();
    assert_eq!(garbage(&store).await, ["old"]);
    assert!(matches!(clone_of(&store, &first, "late").await, Err(Error::Dangling)));
    store.forget_all_garbage(&["old".into()]).await.unwrap();
    store.delete(&second).await.unwrap();
    assert_eq!(garbage(&store).await, ["new", "shared"]);
}

async fn holders_that_let_go_together_leak_nothing_and_free_nothing_held(place: Place) {
    let stores = place.stores().await;
    let (_, actor) = template_and_actor(&stores[0]).await;
    let keeper = suspend(&stores[0], &actor, "kept", &["kept/pack"]).await.unwrap();
    let mut expected = Vec::new();
    for round in 0..12 {
        // Two snapshots share two objects, and each has three holders.
        let (a, b) = (format!("{round}a"), format!("{round}b"));
        let objects = [format!("{a}/1"), format!("{a}/2"), format!("{b}/1")];
        let mut holders = Vec::new();
        for (uuid, needs) in [(&a, &objects[..2]), (&b, &objects[..])] {
            let needs = Vec::from_iter(needs.iter().map(String::as_str).chain(["kept/pack"]));
            let first = clone_of(&stores[0], &keeper, uuid).await.unwrap();
            let first = suspend(&stores[0], &first, uuid, &needs).await.unwrap();
            for copy in ["x", "y"] {
                holders.push(clone_of(&stores[0], &first, &format!("{uuid}{copy}")).await.unwrap());
            }
            holders.push(first);
        }
        let deletes = holders.iter().zip(stores.iter().cycle()).map(|(holder, store)| store.delete(holder));
        let (deleted, late) = tokio::join!(join_all(deletes), clone_of(&stores[1], &holders[5], "late"));
        deleted.into_iter().for_each(Result::unwrap);
        match late {
            Ok(late) => {
                assert!(!garbage(&stores[0]).await.iter().any(|uri| objects.contains(uri)));
                stores[0].delete(&late).await.unwrap();
            }
            Err(error) => assert!(matches!(error, Error::Dangling), "{error}"),
        }
        expected.extend(objects);
    }
    expected.sort();
    assert_eq!(garbage(&stores[0]).await, expected);
    assert_eq!(stores[1].texts(sql!("SELECT uid FROM snapshots")).await.unwrap(), ["kept"]);
    assert_eq!(stores[1].stored_bytes("").await.unwrap(), OBJECT_BYTES as i64);
}

async fn garbage_comes_in_batches_that_leave_none_out(place: Place) {
    let store = place.store().await;
    let (_, actor) = template_and_actor(&store).await;
    let uris = Vec::from_iter((0..GARBAGE_BATCH + 100).map(|number| format!("big/{number}")));
    let actor =
        suspend(&store, &actor, "big", &Vec::from_iter(uris.iter().map(String::as_str))).await.unwrap();
    assert_eq!(store.stored_bytes("").await.unwrap(), uris.len() as i64 * OBJECT_BYTES as i64);
    store.delete(&actor).await.unwrap();

    let (first, second) = (garbage(&store).await, garbage(&store).await);
    assert_eq!((first.len(), second.len()), (GARBAGE_BATCH, GARBAGE_BATCH));
    assert_eq!(HashSet::<_>::from_iter(first.iter().chain(&second)), HashSet::from_iter(&uris));
    store.forget_all_garbage(&first).await.unwrap();
    assert_eq!((garbage(&store).await.len(), store.stored_bytes("").await.unwrap()), (100, 0));
}

async fn snapshots_move_to_another_master_key(place: Place) {
    let store = place.store().await;
    let (_, actor) = template_and_actor(&store).await;
    let mut records = Vec::new();
    for (uuid, key_id) in [("1", "a"), ("2", "b"), ("3", "c"), ("4", "c")] {
        suspend(&store, &clone_of(&store, &actor, uuid).await.unwrap(), uuid, &[]).await.unwrap();
        records.push(SnapshotRecord { uuid: uuid.into(), key_id: key_id.into(), ..Default::default() });
    }
    store.rewrap(&records).await.unwrap();
    assert_eq!(
        HashSet::from_iter(store.key_ids().await.unwrap()),
        HashSet::from(["a", "b", "c"].map(String::from))
    );
    let mut others = store.snapshots_not_under("b").await.unwrap();
    others.sort_by(|a, b| a.uuid.cmp(&b.uuid));
    records.remove(1);
    assert_eq!(others, records);
    assert_eq!(store.count_snapshots_needing("runsc").await.unwrap(), 0);
}
