use std::rc::Rc;
use std::time::Duration;

use tokio::task::{JoinSet, LocalSet};
use tonic::Code;

use crate::app::App;
use crate::rig::*;

#[tokio::test]
async fn waiting_requests_share_one_wake() {
    let rig = Rig::start().await;
    let waking = rig.node.operation.lock().await;
    let mut streams = Vec::new();
    for _ in 0..20 {
        streams.push(rig.raw("GET / HTTP/1.1").await);
    }
    assert!(waits(read_head(&mut streams[19])).await);
    drop(waking);
    for mut stream in streams {
        assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 200"));
    }
    assert_eq!(rig.node.wakes(), 1);
}

#[tokio::test]
async fn a_slow_wake_is_504_but_is_not_cancelled() {
    let rig = Rig::with(App::start().await, |config| config.wake_timeout = Duration::from_millis(50));
    let waking = rig.node.operation.lock().await;
    assert_eq!([rig.get("/").await, rig.get("/").await], [504, 504]);
    drop(waking);
    until(|| rig.node.instance().is_some()).await;
    soon(rig.node.instance().unwrap().drained()).await;
    assert_eq!(rig.node.wakes(), 1);
}

#[tokio::test]
async fn a_wake_in_progress_is_served_after_the_budget() {
    let rig = Rig::with(App::start().await, |config| config.park_budget = Duration::from_millis(1));
    let waking = rig.node.operation.lock().await;
    let mut stream = rig.raw("GET / HTTP/1.1").await;
    assert!(waits(read_head(&mut stream)).await);
    drop(waking);
    assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn lasting_failures_map_to_statuses_without_a_retry() {
    for (code, status) in [
        (Code::NotFound, 404),
        (Code::FailedPrecondition, 503),
        (Code::DeadlineExceeded, 504),
        (Code::Unauthenticated, 401),
        (Code::PermissionDenied, 403),
        (Code::Internal, 500),
        (Code::DataLoss, 500),
    ] {
        let rig = Rig::start().await;
        rig.node.failures.lock().push_back(code);
        assert_eq!((rig.get("/").await, rig.node.wakes()), (status, 1), "{code:?}");
    }
}

#[tokio::test]
async fn passing_failures_are_retried_within_the_budget() {
    let rig = Rig::start().await;
    rig.node.failures.lock().extend([Code::ResourceExhausted, Code::Unavailable, Code::Aborted]);
    assert_eq!((rig.get("/").await, rig.node.wakes()), (200, 4));

    let rig = Rig::with(App::start().await, |config| config.park_budget = Duration::from_millis(300));
    rig.node.failures.lock().extend([Code::ResourceExhausted; 4]);
    assert_eq!(rig.get("/").await, 503);
    assert!(rig.node.wakes() <= 3);
}

#[tokio::test]
async fn without_a_lot_only_aborted_is_retried() {
    let rig = Rig::with(App::start().await, |config| config.park_max = 0);
    rig.node.failures.lock().extend([Code::ResourceExhausted, Code::Aborted]);
    assert_eq!([rig.get("/").await, rig.get("/").await], [503, 200]);
}

#[tokio::test]
async fn a_full_lot_refuses_waiters_but_not_requests_for_running_actors() {
    let rig = Rig::with(App::start().await, |config| config.park_max = 1);
    assert_eq!(rig.get("/").await, 200);
    let _waking = rig.node.operation.lock().await;
    let sleeper =
        || bare("GET", "/").header("hibernal-token", TOKEN).header("ate-target-actor", "demo/other");
    let mut first = rig.http1().await;
    let parked = tokio::spawn(async move { first.text(sleeper()).await });
    until(|| rig.node.wakes() == 2).await;
    assert_eq!(rig.http1().await.text(sleeper()).await.0, 503);
    assert_eq!(rig.get("/").await, 200);
    assert!(!parked.is_finished());
}

#[tokio::test]
async fn a_crash_that_is_not_on_record_is_503_without_spinning() {
    let rig = Rig::with(App::start().await, |config| config.park_budget = Duration::from_millis(300));
    assert_eq!(rig.get("/").await, 200);
    rig.node.instance().unwrap().cut();
    assert_eq!(rig.get("/").await, 503);
    assert!(rig.node.wakes() < 15, "{} wakes", rig.node.wakes());
}

#[tokio::test]
async fn a_request_parked_by_a_failed_suspend_is_served() {
    let rig = Rig::start().await;
    assert_eq!(rig.get("/").await, 200);
    let (entrance, suspending) = (rig.node.instance().unwrap(), rig.node.operation.lock().await);
    entrance.close();
    let mut stream = rig.raw("GET / HTTP/1.1").await;
    until(|| rig.node.wakes() == 2).await;
    entrance.open();
    drop(suspending);
    assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn a_loop_of_suspends_under_load_shows_no_error() {
    let rig = Rc::new(Rig::start().await);
    let (tasks, mut clients) = (LocalSet::new(), JoinSet::new());
    for mut client in rig.clients().await.into_iter().chain(rig.clients().await) {
        let rig = rig.clone();
        let load = async move {
            for _ in 0..200 {
                let response = client.send(rig.request("POST", "/echo"), full("ping")).await;
                assert_eq!(response.status(), 200);
                assert_eq!(http_body_util::BodyExt::collect(response).await.unwrap().to_bytes(), "ping");
            }
        };
        clients.spawn_local_on(load, &tasks);
    }
    let suspends = async {
        loop {
            until(|| rig.node.instance().is_some()).await;
            rig.node.suspend().await;
        }
    };
    tokio::select! {
        _ = tasks.run_until(clients.join_all()) => assert!(rig.node.wakes() > 10),
        () = suspends => {}
    }
}
