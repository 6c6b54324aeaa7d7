use std::collections::HashMap;

use futures::future::join_all;
use hibernal_api::hibernal::Event;

use super::*;

on_both!(
    changes_are_all_there_or_said_to_be_gone,
    a_watcher_misses_no_change_of_many_writers,
    events_get_ids_in_turn_and_the_oldest_go,
);

async fn changes_are_all_there_or_said_to_be_gone(place: Place) {
    let store = place.store().await;
    let (_, mut actor) = template_and_actor(&store).await;
    let mut revisions = Vec::new();
    for _ in 0..20 {
        revisions.push(store.revision().await.unwrap());
        let grow = |it: &mut ActorRecord| it.launch_hash = vec![0; 4 << 20];
        actor = store.update(&actor, None, grow).await.unwrap();
    }
    let newest = store.revision().await.unwrap();
    assert!(store.changes(revisions[4], "", "").await.unwrap().is_none());
    assert!(store.changes(i64::MAX, "", "").await.unwrap().is_none());
    let (mut after, mut seen) = (revisions[5], 0);
    while after < newest {
        let page = store.changes(after, "demo", "one").await.unwrap().unwrap();
        (after, seen) = (page.revision, seen + page.changes.len());
    }
    assert_eq!(seen, 15);
    assert_eq!(store.integer(sql!("SELECT COUNT(*) FROM changes")).await.unwrap(), 16);
}

async fn a_watcher_misses_no_change_of_many_writers(place: Place) {
    const WRITERS: usize = 8;
    const VERSIONS: i64 = 20;
    let stores = place.stores().await;
    let (_, actor) = template_and_actor(&stores[0]).await;
    let (mut after, mut writes) = (stores[1].revision().await.unwrap(), stores[1].writes());
    let write = async |number: usize| {
        let mut own = clone_of(&stores[number % 2], &actor, &number.to_string()).await.unwrap();
        for turn in 1..VERSIONS as usize {
            own = stores[(number + turn) % 2].update(&own, None, |_| ()).await.unwrap();
        }
    };
    let watch = async {
        let mut versions = HashMap::<String, i64>::new();
        while versions.values().sum::<i64>() < WRITERS as i64 * VERSIONS {
            writes.changed().await.unwrap();
            let page = stores[1].changes(after, "demo", "").await.unwrap().unwrap();
            for change in page.changes {
                let metadata = change.actor.unwrap().metadata.unwrap();
                assert!(change.revision > after);
                assert_eq!(
                    versions.insert(metadata.name, metadata.version).unwrap_or(0) + 1,
                    metadata.version
                );
                after = change.revision;
            }
        }
    };
    soon(async { tokio::join!(join_all((0..WRITERS).map(write)), watch) }).await;
}

async fn events_get_ids_in_turn_and_the_oldest_go(place: Place) {
    let stores = place.stores().await;
    let (_, actor) = template_and_actor(&stores[0]).await;
    let (uid, event) = (&actor.metadata().uid, Event::default());
    let added = join_all((0..16).map(|number| stores[number % 2].add_event(uid, &event))).await;
    let mut ids = Vec::from_iter(added.into_iter().map(Result::unwrap));
    ids.sort();
    assert_eq!(ids, Vec::from_iter(1..=16));

    stores[0].write(sql!("UPDATE events SET id = 1000 WHERE id = 16")).await.unwrap();
    assert_eq!(stores[0].add_event(uid, &event).await.unwrap(), 1001);
    assert_eq!(stores[1].events(uid, 0).await.unwrap()[0].id, 2);
    stores[0].delete(&actor).await.unwrap();
    assert!(matches!(stores[0].add_event(uid, &event).await, Err(Error::Dangling)));
}
