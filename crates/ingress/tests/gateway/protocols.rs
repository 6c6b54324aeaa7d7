use bytes::Bytes;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::Frame;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::app::App;
use crate::rig::*;

#[tokio::test]
async fn grpc_streams_both_ways_over_h2c_with_trailers() {
    let rig = Rig::start().await;
    let mut client = rig.tls(rig.secure, "h2").await;
    let call = |path| {
        rig.request("POST", path).header("content-type", "application/grpc+proto").header("te", "trailers")
    };
    for _ in 0..2 {
        let (upload, body) = channel();
        let (head, mut download) = client.send(call("/echo"), body).await.into_parts();
        assert_eq!(head.headers["app-version"], "HTTP/2.0");
        for _ in 0..3 {
            ping(&upload, &mut download).await;
        }
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 5.into())]);
        upload.send(Frame::trailers(trailers.clone())).await.unwrap();
        assert_eq!(soon(download.collect()).await.unwrap().trailers(), Some(&trailers));
    }
    let seen = client.text(call("/pkg.Service/Call")).await.1;
    assert!(
        seen.starts_with("POST http://app.example/pkg.Service/Call\n") && seen.ends_with("te: trailers"),
        "{seen}"
    );
    assert_eq!(rig.app.accepted(), 1);

    let web = rig.request("POST", "/").header("content-type", "application/grpc-web+proto");
    assert_eq!(client.send(web, full("")).await.headers()["app-version"], "HTTP/1.1");
}

#[tokio::test]
async fn each_event_arrives_before_the_next_is_sent() {
    let rig = Rig::start().await;
    for mut client in rig.clients().await {
        let (upload, body) = channel();
        let request = rig.request("POST", "/echo").header("accept", "text/event-stream");
        let (head, mut download) = client.send(request, body).await.into_parts();
        assert_eq!(head.headers["app-version"], "HTTP/1.1");
        for _ in 0..3 {
            ping(&upload, &mut download).await;
        }
        drop(upload);
        assert_eq!(soon(download.collect()).await.unwrap().to_bytes(), "");
    }
}

#[tokio::test]
async fn large_bodies_arrive_whole_both_ways() {
    let rig = Rig::start().await;
    let mut bytes = vec![0; 16 << 20];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let bytes = Bytes::from(bytes);
    for mut client in rig.clients().await {
        let response = client.send(rig.request("PUT", "/echo"), full(bytes.clone())).await;
        assert!(soon(response.collect()).await.unwrap().to_bytes() == bytes);
    }
}

#[tokio::test]
async fn a_client_that_does_not_read_slows_the_sender_instead_of_filling_memory() {
    let rig = Rig::start().await;
    let chunk = Bytes::from(vec![0; 1 << 20]);
    for mut client in [rig.http1().await, rig.http2().await] {
        let (upload, body) = channel();
        let _unread = client.send(rig.request("POST", "/echo"), body).await;
        let mut mebibytes = 0;
        while !waits(upload.send(Frame::data(chunk.clone()))).await {
            mebibytes += 1;
            assert!(mebibytes < 256, "more went in than the sockets on the way can hold");
        }
    }
}

#[tokio::test]
async fn an_upgraded_stream_carries_bytes_and_holds_its_pass() {
    let rig = Rig::start().await;
    let mut stream =
        rig.raw("GET /upgrade HTTP/1.1\r\nconnection: keep-alive, Upgrade\r\nupgrade: websocket").await;
    let head = read_head(&mut stream).await;
    assert!(head.starts_with("HTTP/1.1 101") && head.contains("upgrade: websocket"), "{head}");
    assert!(head.contains("connection: upgrade"), "{head}");
    stream.write_all(b"ping").await.unwrap();
    read_until(&mut stream, "ping").await;

    let entrance = rig.node.instance().unwrap();
    assert!(waits(entrance.drained()).await);
    stream.write_all(b"last").await.unwrap();
    stream.shutdown().await.unwrap();
    read_until(&mut stream, "last").await;
    soon(entrance.drained()).await;
}

#[tokio::test]
async fn continue_is_sent_only_once_the_actor_is_awake() {
    let rig = Rig::start().await;
    let waking = rig.node.operation.lock().await;
    let mut stream = rig.raw("POST /echo HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 4").await;
    assert!(waits(stream.read_u8()).await);
    drop(waking);
    assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 100"));
    stream.write_all(b"ping").await.unwrap();
    assert!(read_until(&mut stream, "ping").await.starts_with("HTTP/1.1 200"));

    let mut stream = rig.tcp().await;
    stream.write_all(b"POST / HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 4\r\n\r\n").await.unwrap();
    assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 401"));
}

#[tokio::test]
async fn a_client_that_sends_its_whole_body_first_still_reads_its_refusal() {
    let rig = Rig::start().await;
    let mut stream = rig.tcp().await;
    stream.write_all(b"POST / HTTP/1.1\r\ncontent-length: 16000000\r\n\r\n").await.unwrap();
    soon(stream.write_all(&vec![0; 16_000_000])).await.unwrap();
    assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 401"));
}

#[tokio::test]
async fn a_get_keeps_a_chunked_body() {
    let rig = Rig::start().await;
    let mut stream = rig.raw("GET /echo HTTP/1.1\r\ntransfer-encoding: chunked").await;
    stream.write_all(b"4\r\nping\r\n0\r\n\r\n").await.unwrap();
    read_until(&mut stream, "ping").await;
}

async fn replying(reply: impl Into<Bytes>) -> Rig {
    let reply = reply.into();
    let app = App::scripted(move |mut stream| {
        let reply = reply.clone();
        async move {
            read_head(&mut stream).await;
            let _ = stream.write_all(&reply).await;
        }
    });
    Rig::with(app.await, |_| {})
}

#[tokio::test]
async fn an_http_1_0_app_does_not_close_the_clients_connection() {
    let rig = replying("HTTP/1.0 200 OK\r\nConnection: close\r\n\r\nuntil the end").await;
    for mut client in rig.clients().await {
        for _ in 0..2 {
            assert_eq!(client.text(rig.request("GET", "/")).await, (200, "until the end".into()));
        }
    }
}

#[tokio::test]
async fn a_reply_to_head_keeps_its_length() {
    let rig = replying("HTTP/1.1 200 OK\r\ncontent-length: 42\r\n\r\n").await;
    for mut client in rig.clients().await {
        assert_eq!(client.send(rig.request("HEAD", "/"), full("")).await.headers()["content-length"], "42");
    }
}

#[tokio::test]
async fn malformed_and_oversized_replies_are_502() {
    for reply in [
        "not http at all\r\n\r\n".to_owned(),
        format!("HTTP/1.1 200 OK\r\nx: {}\r\n\r\n", "y".repeat(1 << 20)),
        format!("HTTP/1.1 200 OK\r\n{}\r\n", "x: y\r\n".repeat(200)),
        "HTTP/1.1 200 OK\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\nab".to_owned(),
        "HTTP/1.1 200 OK\r\ntransfer-encoding: gzip\r\n\r\n".to_owned(),
        "HTTP/1.1 101 Switching Protocols\r\nupgrade: x\r\n\r\n".to_owned(),
    ] {
        assert_eq!(replying(reply.clone()).await.get("/").await, 502, "{reply:.60}");
    }
}

#[tokio::test]
async fn a_truncated_reply_does_not_look_complete() {
    let app = App::scripted(|mut stream| async move {
        read_head(&mut stream).await;
        stream
            .write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nping\r\n")
            .await
            .unwrap();
        read_until(&mut stream, "stop").await;
    });
    let rig = Rig::with(app.await, |_| {});
    for mut client in rig.clients().await {
        let (upload, body) = channel();
        let response = client.send(rig.request("POST", "/"), body).await;
        upload.send(Frame::data("stop".into())).await.unwrap();
        assert!(soon(response.collect()).await.is_err());
    }
}
