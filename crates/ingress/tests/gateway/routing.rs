use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;

use crate::app::App;
use crate::rig::*;

#[tokio::test]
async fn the_app_sees_its_own_headers_and_none_of_the_gateways() {
    let rig = Rig::start().await;
    for mut client in rig.clients().await {
        let request = rig.request("GET", "/a%2Fb/../c?q=1").header("authorization", "Bearer mine");
        let seen = "GET /a%2Fb/../c?q=1\nauthorization: Bearer mine\nhost: app.example";
        assert_eq!(client.text(request).await, (200, seen.into()));
    }
    assert_eq!(rig.node.wakes(), 1);
}

#[tokio::test]
async fn hop_by_hop_headers_and_upgrades_to_h2c_stop_at_the_gateway() {
    let rig = Rig::start().await;
    let request = rig
        .request("GET", "/")
        .header("connection", "Upgrade, HTTP2-Settings")
        .header("upgrade", "h2c")
        .header("http2-settings", "")
        .header("keep-alive", "timeout=5")
        .header("proxy-authorization", "Basic x");
    assert_eq!(rig.http1().await.text(request).await.1, "GET /\nhost: app.example");
}

#[tokio::test]
async fn cookies_split_by_http2_are_joined() {
    let rig = Rig::start().await;
    let request = rig.request("GET", "/").header("cookie", "a=1").header("cookie", "b=2");
    assert_eq!(rig.http2().await.text(request).await.1, "GET /\ncookie: a=1; b=2\nhost: app.example");
}

#[tokio::test]
async fn without_the_token_nothing_is_revealed_or_woken() {
    let rig = Rig::start().await;
    let mut client = rig.http1().await;
    let mut answers = Vec::new();
    for actor in [ACTOR, "demo/absent", "malformed"] {
        let request = || bare("GET", "/").header("ate-target-actor", actor);
        answers.push(client.text(request()).await);
        answers.push(client.text(request().header("hibernal-token", "wrong")).await);
        answers.push(client.text(request().header("authorization", format!("Bearer {TOKEN}"))).await);
    }
    assert!(answers.iter().all(|answer| answer.0 == 401 && *answer == answers[0]), "{answers:?}");
    assert_eq!(rig.node.wakes(), 0);

    assert_eq!(client.text(rig.request("GET", "/")).await.0, 200);
    assert_eq!(client.text(bare("GET", "/").header("ate-target-actor", ACTOR)).await.0, 401);
}

#[tokio::test]
async fn each_request_on_a_connection_names_its_own_actor_and_port() {
    let rig = Rig::start().await;
    let (other, port) = (App::start().await, rig.app.port);
    for mut client in [rig.http1().await, rig.http2().await] {
        for (host, status) in [
            (format!("{port}.counter.demo.localhost:8000"), 200),
            (format!("{port}.absent.demo.localhost"), 404),
            (format!("{}.counter.demo.localhost", other.port), 200),
            (format!("127.0.0.1:{port}"), 404),
        ] {
            let request = http::Request::get(format!("http://{host}/")).header("hibernal-token", TOKEN);
            let (got, text) = client.text(request).await;
            assert_eq!(got, status, "{host}: {text}");
            assert_eq!(text.ends_with(&format!("host: {host}")), status == 200);
        }
        assert_eq!(client.text(rig.request("GET", "/").header("hibernal-port", "x")).await.0, 400);
    }
    assert!(rig.app.accepted() > 0 && other.accepted() > 0);
}

#[tokio::test]
async fn a_port_with_nothing_listening_is_503() {
    let mut rig = Rig::start().await;
    let unused = tokio::net::TcpSocket::new_v4().unwrap();
    unused.bind(([127, 0, 0, 1], 0).into()).unwrap();
    rig.app.port = unused.local_addr().unwrap().port();
    let (status, text) = rig.http1().await.text(rig.request("GET", "/")).await;
    assert_eq!(status, 503);
    assert!(text.contains(&format!("port {} of actor {ACTOR}", rig.app.port)), "{text}");
}

fn connect(authority: &str) -> http::request::Builder {
    http::Request::connect(authority).header("ate-target-actor", ACTOR)
}

#[tokio::test]
async fn requests_in_a_tunnel_need_no_token_stay_with_its_actor_and_wake_it() {
    let rig = Rig::start().await;
    let authority = format!("ignored.example:{}", rig.app.port);
    for inner_http2 in [false, true] {
        let dedicated = [rig.tls(rig.connect_only, "http/1.1").await, rig.tls(rig.connect_only, "h2").await];
        for mut outer in dedicated.into_iter().chain([rig.http1().await, rig.http2().await]) {
            let response = outer.send(connect(&authority).header("hibernal-token", TOKEN), full("")).await;
            assert_eq!(response.status(), 200);
            let tunnel = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
            let mut inner = Client::over(tunnel, inner_http2).await;
            for _ in 0..2 {
                let request = bare("GET", "/").header("ate-target-actor", "a/b").header("hibernal-port", "x");
                assert_eq!(inner.text(request).await, (200, "GET /\nhost: app.example".into()));
                rig.node.suspend().await;
            }
            assert_eq!(inner.text(connect(&authority)).await.0, 400);
        }
    }
    assert_eq!(rig.node.wakes(), 16);
}

#[tokio::test]
async fn bad_tunnels_are_refused() {
    let rig = Rig::start().await;
    let mut client = rig.tls(rig.connect_only, "h2").await;
    assert_eq!(client.text(rig.request("GET", "/")).await.0, 405);
    assert_eq!(client.text(connect("actor:80")).await.0, 401);
    assert_eq!(client.text(connect("actor").header("hibernal-token", TOKEN)).await.0, 400);
    assert_eq!(client.text(http::Request::connect("actor:80").header("hibernal-token", TOKEN)).await.0, 404);
    assert_eq!(rig.node.wakes(), 0);
}

#[tokio::test]
async fn malformed_requests_are_refused() {
    let rig = Rig::with(
        App::scripted(|mut stream| async move { while !is_closed(&mut stream).await {} }).await,
        |_| {},
    );
    let many = "x: y\r\n".repeat(200);
    for (start, body, status) in [
        ("NONSENSE", "", "400"),
        ("POST / HTTP/1.1\r\ncontent-length: 1\r\ncontent-length: 2", "", "400"),
        ("POST / HTTP/1.1\r\ntransfer-encoding: chunked", "zz\r\n", "400"),
        ("POST / HTTP/1.1\r\ntransfer-encoding: gzip, chunked", "", "501"),
        (&format!("GET / HTTP/1.1\r\n{many}host: a"), "", "431"),
    ] {
        let mut stream = rig.raw(start).await;
        stream.write_all(body.as_bytes()).await.unwrap();
        assert_eq!(&read_head(&mut stream).await[9..12], status, "{start}");
    }
}
