use std::sync::atomic::{AtomicBool, Ordering};

use futures::FutureExt;
use futures::future::join_all;

use super::*;

#[tokio::test]
async fn replicas_that_start_together_make_the_tables_once() {
    let place = Place::postgres().await;
    for store in join_all((0..4).map(|_| place.open())).await {
        let versions = store.unwrap().integer(sql!("SELECT COUNT(*) FROM format")).await.unwrap();
        assert_eq!(versions, schema::POSTGRES.len() as i64);
    }
}

#[tokio::test]
async fn a_failure_to_connect_does_not_show_the_password() {
    let refusal = async |url: &str| {
        let error = Store::connect(url).await.err().unwrap();
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{error:?}");
        error
    };
    assert!(matches!(refusal("mysql://u:hunter2@localhost/db").await, Error::BadUrl(_)));
    assert!(matches!(refusal("postgres://u:hunter2/x@localhost/db").await, Error::BadUrl(_)));
    assert!(matches!(refusal(&(SERVER.url("postgres") + "&sslmode=yes")).await, Error::BadUrl(_)));
    assert!(matches!(refusal(&(SERVER.url("postgres") + "/absent")).await, Error::Unavailable(_)));
    assert!(
        refusal(&(SERVER.url("absent") + "\r\n")).await.to_string().contains("\"absent\" does not exist")
    );
    assert!(refusal(&(SERVER.url("postgres") + "&sslmode=require")).await.to_string().contains("TLS"));
}

#[tokio::test]
async fn a_claim_excludes_other_replicas_until_it_is_dropped_or_its_holder_ends() {
    let [one, other] = Place::postgres().await.stores().await;
    let claim = one.claim("name").await.unwrap();
    assert!(other.try_claim("name").await.unwrap().is_none());
    assert!(other.try_claim("another name").await.unwrap().is_some());
    drop(claim);
    drop(soon(other.claim("name")).await.unwrap());

    assert!(one.claim("cancelled").now_or_never().is_none());
    let _kept = soon(one.claim("name")).await.unwrap();
    drop(soon(other.claim("cancelled")).await.unwrap());
    one.close().await;
    drop(soon(other.claim("name")).await.unwrap());
    assert!(matches!(one.try_claim("name").await, Err(Error::Unavailable(_))));
}

#[tokio::test]
async fn many_claims_at_once_each_have_one_holder() {
    let stores = Place::postgres().await.stores().await;
    let is_taken = Vec::from_iter((0..300).map(|_| AtomicBool::new(false)));
    let contend = async |(store, number): (&Store, usize)| {
        for _ in 0..5 {
            let _claim = store.claim(&number.to_string()).await.unwrap();
            assert!(!is_taken[number].swap(true, Ordering::Relaxed));
            tokio::time::sleep(Duration::from_millis(2)).await;
            is_taken[number].store(false, Ordering::Relaxed);
        }
    };
    let contenders = (0..is_taken.len()).flat_map(|number| stores.iter().map(move |store| (store, number)));
    soon(join_all(contenders.map(contend))).await;
}

#[tokio::test]
async fn notices_and_writes_reach_the_other_replicas() {
    let [one, other] = Place::postgres().await.stores().await;
    let (mut own, mut others) = (one.notices(), other.notices());
    one.announce("it's a $1 notice").await.unwrap();
    other.announce("").await.unwrap();
    assert_eq!(soon(others.recv()).await.unwrap(), Notice::Heard("it's a $1 notice".into()));
    assert_eq!(soon(own.recv()).await.unwrap(), Notice::Heard(String::new()));

    let mut writes = one.writes();
    create(&other, named::<MemberRecord>("", "new")).await.unwrap();
    soon(writes.changed()).await.unwrap();
}

#[tokio::test]
async fn a_slow_commit_holds_up_no_stranger_and_is_not_missed() {
    let [one, other] = Place::postgres().await.stores().await;
    let (_, actor) = template_and_actor(&one).await;
    let golden = suspend(&one, &actor, "golden", &["golden/pack"]).await.unwrap();
    let mut holders = vec![golden.clone()];
    for name in ["two", "three"] {
        holders.push(clone_of(&one, &golden, name).await.unwrap());
    }
    // A release does hold up that of the next holder.
    holders.sort_by_key(|holder| holder.metadata().uid.clone());
    let (slow, quick) = (&holders[0], &holders[2]);
    let start = one.revision().await.unwrap();

    let mut transaction = one.begin().await.unwrap();
    for text in ["DELETE FROM actors WHERE uid = $1", "DELETE FROM holds WHERE holder_uid = $1"] {
        transaction.write(&sql!(text, &slow.metadata().uid)).await.unwrap();
    }
    suspend(&other, quick, "own", &["own/pack", "golden/pack"]).await.unwrap();
    clone_of(&other, &golden, "new").await.unwrap();
    other.revision().await.unwrap();
    transaction.commit().await.unwrap();

    other.revision().await.unwrap();
    let changes = other.changes(start, "", "").await.unwrap().unwrap().changes;
    let names = Vec::from_iter(changes.into_iter().map(|it| it.actor.unwrap().metadata.unwrap().name));
    assert_eq!(names, [quick.metadata().name.as_str(), "new", slow.metadata().name.as_str()]);
}

#[tokio::test]
async fn writes_that_deadlock_are_tried_again() {
    let [one, other] = Place::postgres().await.stores().await;
    let (_, actor) = template_and_actor(&one).await;
    clone_of(&one, &actor, "two").await.unwrap();
    let touch_both = async |store: &Store, first: &str, second: &str| {
        let touch = "UPDATE actors SET version = version + 1 WHERE name = $1";
        let guard = sql!(format!("{touch} RETURNING version"), first);
        let late = sql!(format!("{touch} AND (SELECT pg_sleep(0.2)) IS NOT NULL"), second);
        store.transact(Some(guard), &[late]).await.unwrap()
    };
    let versions = tokio::join!(touch_both(&one, "one", "two"), touch_both(&other, "two", "one"));
    assert!(matches!(versions, (2, 3) | (3, 2)));
}

#[tokio::test]
async fn a_replica_carries_on_after_the_server_has_crashed() {
    let server = Server::start();
    let [one, other] = Place::Postgres(server.new_database().await).stores().await;
    let (_, actor) = template_and_actor(&one).await;
    let (claim, mut notices) = (one.claim("name").await.unwrap(), one.notices());

    server.crash();
    assert!(matches!(one.update(&actor, None, |_| ()).await, Err(Error::Unavailable(_))));
    assert!(matches!(one.claim("another name").await, Err(Error::Unavailable(_))));
    assert!(!claim.is_held());

    server.resume();
    assert_eq!(soon(notices.recv()).await.unwrap(), Notice::Missed);
    one.update(&actor, None, |_| ()).await.unwrap();
    assert!(one.try_claim("another name").await.unwrap().is_some() && claim.is_held());
    assert!(other.try_claim("name").await.unwrap().is_none());
    until(async || other.announce("back").await.is_ok()).await;
    assert_eq!(soon(notices.recv()).await.unwrap(), Notice::Heard("back".into()));
}
