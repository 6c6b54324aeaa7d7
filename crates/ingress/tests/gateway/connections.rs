use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Frame;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::app::App;
use crate::rig::*;

const UPGRADE: &str = "GET /upgrade HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket";

#[tokio::test]
async fn connections_are_reused_but_never_across_entrances() {
    let rig = Rig::start().await;
    let mut client = rig.http1().await;
    for instance in 1..=3 {
        for (method, path) in [("GET", "/"), ("HEAD", "/"), ("POST", "/echo"), ("GET", "/")] {
            assert_eq!(client.text(rig.request(method, path)).await.0, 200);
        }
        assert_eq!(rig.app.accepted(), instance);
        rig.node.suspend().await;
        until(|| rig.app.open() == 0).await;
    }
}

#[tokio::test]
async fn idle_connections_to_an_actor_are_closed() {
    let rig = Rig::start().await;
    let mut client = rig.http1().await;
    for _ in 0..2 {
        assert_eq!(client.text(rig.request("GET", "/")).await.0, 200);
        until(|| rig.app.open() == 0).await;
    }
    assert_eq!(rig.node.wakes(), 1);
}

#[tokio::test]
async fn only_a_repeatable_request_is_sent_again_after_a_stale_connection() {
    let app = App::scripted(|mut stream| async move {
        read_head(&mut stream).await;
        stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
        // Hangs up just as the next request arrives.
        is_closed(&mut stream).await;
    });
    let rig = Rig::with(app.await, |_| {});
    let mut client = rig.http1().await;
    for method in ["GET", "GET", "DELETE"] {
        assert_eq!(client.text(rig.request(method, "/")).await.0, 204);
    }
    assert_eq!(client.text(rig.request("POST", "/")).await.0, 503);
    assert_eq!(rig.app.accepted(), 3);
}

#[tokio::test]
async fn a_cut_ends_everything_that_is_open() {
    let rig = Rig::start().await;
    let mut waiting = rig.raw("GET /hang HTTP/1.1").await;
    let mut waiting_grpc = rig.raw("POST /hang HTTP/1.1\r\ncontent-type: application/grpc").await;
    until(|| rig.app.accepted() == 2).await;
    let mut upgraded = rig.raw(UPGRADE).await;
    read_head(&mut upgraded).await;
    let mut streams = Vec::new();
    for content_type in ["text/event-stream", "application/grpc"] {
        for mut client in [rig.http1().await, rig.http2().await] {
            let (upload, body) = channel();
            let request = rig.request("POST", "/echo").header("content-type", content_type);
            let mut download = client.send(request, body).await.into_body();
            ping(&upload, &mut download).await;
            streams.push((client, upload, download));
        }
    }
    let (mut stalled, (upload, body)) = (rig.http1().await, channel());
    let _unread = stalled.send(rig.request("POST", "/echo"), body).await;
    while !waits(upload.send(Frame::data(vec![0; 1 << 20].into()))).await {}
    assert_eq!(rig.get("/").await, 200);

    rig.node.instance().unwrap().cut();
    assert!(read_head(&mut waiting).await.starts_with("HTTP/1.1 503"));
    assert!(read_head(&mut waiting_grpc).await.starts_with("HTTP/1.1 503"));
    assert!(is_closed(&mut upgraded).await);
    for (_client, _upload, download) in streams {
        assert!(soon(download.collect()).await.is_err());
    }
    until(|| rig.app.open() == 0).await;
}

#[tokio::test]
async fn a_suspend_waits_for_a_response_body() {
    let rig = Rig::start().await;
    let (mut client, (upload, body)) = (rig.http1().await, channel());
    let mut download = client.send(rig.request("POST", "/echo"), body).await.into_body();
    let entrance = rig.node.instance().unwrap();
    entrance.close();
    assert!(waits(entrance.drained()).await);
    ping(&upload, &mut download).await;
    drop(upload);
    soon(entrance.drained()).await;
    soon(download.collect()).await.unwrap();
}

#[tokio::test]
async fn a_client_that_leaves_frees_its_pass_and_its_connection_to_the_actor() {
    let rig = Rig::start().await;
    let stream = rig.raw("GET /hang HTTP/1.1").await;
    until(|| rig.app.open() == 1).await;
    drop(stream);
    soon(rig.node.instance().unwrap().drained()).await;
    until(|| rig.app.open() == 0).await;
}

#[tokio::test]
async fn clients_that_do_not_authenticate_are_dropped_and_others_are_not() {
    let rig = Rig::start().await;
    let mut known = rig.http1().await;
    assert_eq!(known.text(rig.request("GET", "/")).await.0, 200);
    let mut strangers = vec![TcpStream::connect(rig.secure).await.unwrap()];
    for start in ["", "GET / HTTP/1.1\r\nx:", "GET / HTTP/1.1\r\n\r\n", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"] {
        let mut stream = rig.tcp().await;
        stream.write_all(start.as_bytes()).await.unwrap();
        strangers.push(stream);
    }
    for mut stream in strangers {
        soon(stream.read_to_end(&mut Vec::new())).await.unwrap();
    }
    assert_eq!(known.text(rig.request("GET", "/")).await.0, 200);
}

#[tokio::test]
async fn shutdown_stops_accepting_and_lets_open_requests_finish() {
    let rig = Rig::start().await;
    let (mut idle, mut client, (upload, body)) = (rig.tcp().await, rig.http2().await, channel());
    let mut download = client.send(rig.request("POST", "/echo"), body).await.into_body();
    let mut shutdown = tokio::spawn(rig.gateway.shutdown(Duration::from_secs(600)));
    assert!(is_closed(&mut idle).await);
    assert!(waits(&mut shutdown).await);
    ping(&upload, &mut download).await;
    drop(upload);
    soon(download.collect()).await.unwrap();
    soon(shutdown).await.unwrap();
    assert!(TcpStream::connect(rig.plain).await.is_err());
}

#[tokio::test]
async fn shutdown_cuts_what_outlasts_the_grace() {
    let rig = Rig::start().await;
    let mut uploading = rig.raw("POST /hang HTTP/1.1\r\ncontent-length: 9").await;
    until(|| rig.app.open() == 1).await;
    let mut upgraded = rig.raw(UPGRADE).await;
    read_head(&mut upgraded).await;
    soon(rig.gateway.shutdown(Duration::from_millis(10))).await;
    assert!(is_closed(&mut upgraded).await && is_closed(&mut uploading).await);
    soon(rig.node.instance().unwrap().drained()).await;
}
