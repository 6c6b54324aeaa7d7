use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::app::App;
use crate::rig::*;

#[tokio::test]
async fn a_body_stays_a_body_when_the_client_has_its_length_removed() {
    let rig = Rig::start().await;
    let hidden = "GET /hidden HTTP/1.1\r\n\r\n";
    let head =
        format!("POST /echo HTTP/1.1\r\nconnection: content-length\r\ncontent-length: {}", hidden.len());
    let mut stream = rig.raw(&head).await;
    stream.write_all(hidden.as_bytes()).await.unwrap();
    assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 200"));
    assert_eq!(read_until(&mut stream, "\r\n\r\n").await, hidden);
}

#[tokio::test]
async fn a_chunked_upload_reaches_the_actor_with_its_trailers() {
    let app = App::scripted(|mut stream| async move {
        read_head(&mut stream).await;
        let body = read_until(&mut stream, "\r\n\r\n").await;
        stream.write_all(format!("HTTP/1.1 200 OK\r\nbody: {body:?}\r\n\r\n").as_bytes()).await.unwrap();
    });
    let rig = Rig::with(app.await, |_| {});
    let mut stream = rig.raw("POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\ntrailer: sum").await;
    let body = "a\r\n0123456789\r\n0\r\nsum: 45\r\n\r\n";
    stream.write_all(body.as_bytes()).await.unwrap();
    assert!(read_head(&mut stream).await.contains(&format!("{body:?}")));
}

#[tokio::test]
async fn a_malformed_upload_is_400_and_never_looks_complete() {
    let (report, mut received) = tokio::sync::mpsc::unbounded_channel();
    let app = App::scripted(move |mut stream| {
        let report = report.clone();
        async move {
            let mut request = String::new();
            stream.read_to_string(&mut request).await.unwrap();
            report.send(request).unwrap();
        }
    });
    let rig = Rig::with(app.await, |_| {});
    let mut stream = rig.raw("POST / HTTP/1.1\r\ntransfer-encoding: chunked").await;
    stream.write_all(b"2\r\nhi\r\nnonsense\r\n").await.unwrap();
    assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 400"));
    assert!(soon(received.recv()).await.unwrap().ends_with("\r\n\r\n2\r\nhi\r\n"));
}

#[tokio::test]
async fn a_reply_that_nobody_asked_for_reaches_nobody() {
    let app = App::scripted(|mut stream| async move {
        read_head(&mut stream).await;
        stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\nHTTP/1.1 418 Unasked\r\n\r\n").await.unwrap();
        is_closed(&mut stream).await;
    });
    let rig = Rig::with(app.await, |_| {});
    let mut client = rig.http1().await;
    for _ in 0..2 {
        assert_eq!(client.text(rig.request("POST", "/")).await.0, 204);
    }
}

#[tokio::test]
async fn a_reply_may_end_with_its_connection() {
    let app = App::scripted(|mut stream| async move {
        read_head(&mut stream).await;
        stream.write_all(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n\r\nall of it").await.unwrap();
    });
    let rig = Rig::with(app.await, |_| {});
    for mut client in rig.clients().await {
        assert_eq!(client.text(rig.request("GET", "/")).await, (200, "all of it".into()));
    }
}

#[tokio::test]
async fn bytes_that_come_with_a_101_begin_the_upgraded_stream() {
    let app = App::scripted(|mut stream| async move {
        read_head(&mut stream).await;
        stream.write_all(b"HTTP/1.1 101 Switching Protocols\r\nupgrade: x\r\n\r\nhello").await.unwrap();
    });
    let rig = Rig::with(app.await, |_| {});
    let mut stream = rig.raw("GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: x").await;
    assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 101"));
    assert_eq!(read_until(&mut stream, "hello").await, "hello");
    assert!(is_closed(&mut stream).await);
}
