use super::*;

on_both!(
    a_lease_is_renewed_until_it_is_revoked_or_outdone,
    of_a_renewal_and_a_revocation_one_wins,
    a_claim_can_be_taken_again_at_once,
    a_copy_has_everything_at_its_new_uris,
);

const HOUR: Duration = Duration::from_hours(1);

async fn a_lease_is_renewed_until_it_is_revoked_or_outdone(place: Place) {
    let store = place.store().await;
    assert!(!store.renew_lease("w", 1, HOUR, b"").await.unwrap());
    assert!(store.grant_lease("w", 2, HOUR, b"report").await.unwrap());
    assert!(!store.grant_lease("w", 2, HOUR, b"again").await.unwrap());
    assert!(!store.renew_lease("w", 1, HOUR, b"").await.unwrap());
    assert!(!store.revoke_lease("w", 2).await.unwrap());

    assert!(store.renew_lease("w", 2, Duration::from_millis(20), b"").await.unwrap());
    until(async || store.lease("w").await.unwrap().unwrap().has_expired).await;
    assert!(store.renew_lease("w", 2, Duration::ZERO, b"load").await.unwrap());
    assert!(!store.revoke_lease("w", 1).await.unwrap());
    assert!(store.revoke_lease("w", 2).await.unwrap());
    assert!(!store.revoke_lease("w", 2).await.unwrap());
    assert!(!store.renew_lease("w", 2, HOUR, b"late").await.unwrap());
    let (report, load) = (b"report".to_vec(), b"load".to_vec());
    let revoked = Lease { worker: "w".into(), epoch: 2, has_expired: true, is_revoked: true, report, load };
    assert_eq!(store.leases().await.unwrap(), std::slice::from_ref(&revoked));

    assert!(store.grant_lease("w", 3, HOUR, b"").await.unwrap());
    let anew =
        Lease { epoch: 3, has_expired: false, is_revoked: false, report: vec![], load: vec![], ..revoked };
    assert_eq!(store.lease("w").await.unwrap(), Some(anew));
    let worker = create(&store, named::<hibernal_api::ate::Worker>("", "w")).await.unwrap();
    store.drop_lease("the uid of an earlier w").await.unwrap();
    assert!(store.lease("w").await.unwrap().is_some());
    store.drop_lease(&worker.metadata().uid).await.unwrap();
    assert_eq!(store.lease("w").await.unwrap(), None);
}

async fn of_a_renewal_and_a_revocation_one_wins(place: Place) {
    let [one, other] = place.stores().await;
    for epoch in 1..30 {
        assert!(one.grant_lease("w", epoch, Duration::ZERO, b"").await.unwrap());
        let (renewed, revoked) =
            tokio::join!(one.renew_lease("w", epoch, HOUR, b""), other.revoke_lease("w", epoch));
        assert_ne!(renewed.unwrap(), revoked.unwrap());
    }
}

async fn a_claim_can_be_taken_again_at_once(place: Place) {
    let store = place.store().await;
    for _ in 0..20 {
        assert!(store.try_claim("name").await.unwrap().unwrap().is_held());
    }
    store.announce("to nobody").await.unwrap();
}

async fn a_copy_has_everything_at_its_new_uris(place: Place) {
    let source_place = Place::sqlite();
    let source = source_place.store().await;
    let (_, actor) = template_and_actor(&source).await;
    let actor = suspend(&source, &actor, "old", &["old/gone"]).await.unwrap();
    let actor = suspend(&source, &actor, "old/2", &["old/2/pack"]).await.unwrap();
    let locate = |it: &mut ActorRecord, uri: &str| {
        let storage = it.status_mut().snapshots[0].durable_snapshot.get_or_insert_default();
        storage.object = Some(ate::ObjectSnapshot { snapshot_uri: uri.into() });
    };
    let mut actor = source.update(&actor, None, |it| locate(it, "old/2")).await.unwrap();
    let mut members = Vec::from_iter((0..150).map(|number| named::<MemberRecord>("", &number.to_string())));
    source.create(&mut members).await.unwrap();
    source.add_event(&actor.metadata().uid, &Default::default()).await.unwrap();

    let (target, rewrite) = (place.open().await.unwrap(), |uri: &str| uri.replace("old", "new"));
    source.copy_to(&target, &rewrite).await.unwrap();
    assert!(matches!(source.copy_to(&target, &rewrite).await, Err(Error::Exists)));
    let tables = source.texts(sql!("SELECT name FROM sqlite_schema WHERE type = 'table'")).await.unwrap();
    let copied = crate::copy::TABLES.map(|(table, _)| table);
    for table in tables.iter().filter(|table| !["format", "changes"].contains(&table.as_str())) {
        let count =
            async |store: &Store| store.integer(sql!(format!("SELECT COUNT(*) FROM {table}"))).await.unwrap();
        assert!(copied.contains(&table.as_str()) && count(&source).await == count(&target).await, "{table}");
    }
    locate(&mut actor, "new/2");
    assert_eq!(target.get(&actor.reference()).await.unwrap(), Some(actor.clone()));
    assert_eq!(target.stored_bytes("").await.unwrap(), OBJECT_BYTES as i64);
    assert!(target.changes(source.revision().await.unwrap(), "", "").await.unwrap().is_none());
    target.delete(&actor).await.unwrap();
    assert_eq!(garbage(&target).await, ["new/2/pack", "new/gone"]);
}
