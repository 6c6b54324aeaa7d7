//! A gateway in front of two relays. `Placement` stands in for the control plane, and TLS is one-way: the
//! cluster suite tests who may connect.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use hibernal_api::cluster::{Route, Router};
use hibernal_api::entrance::Waker;
use hibernal_api::names::ActorKey;
use hibernal_ingress::{Gateway, Toward};
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::Frame;
use tokio::io::AsyncWriteExt;
use tonic::Status;

use crate::app::App;
use crate::rig::*;

const GRACE: Duration = Duration::from_secs(60);

struct Placement {
    nodes: [(Arc<Node>, Route); 2],
    /// Which of them has the actor. It is locked during a move.
    host: tokio::sync::Mutex<usize>,
    is_down: AtomicBool,
    asked: AtomicUsize,
}

impl Placement {
    async fn move_to(&self, index: usize) {
        let mut host = self.host.lock().await;
        self.nodes[*host].0.suspend().await;
        *host = index;
    }
}

#[async_trait::async_trait]
impl Router for Placement {
    async fn route(&self, actor: &ActorKey) -> Result<Route, Status> {
        self.asked.fetch_add(1, SeqCst);
        if self.is_down.load(SeqCst) {
            return Err(Status::unavailable("it is down"));
        }
        let host = self.host.lock().await;
        let (node, route) = &self.nodes[*host];
        node.wake(actor).await.map(|()| route.clone())
    }
}

async fn start(app: App) -> (Rig, Arc<Placement>, [Gateway; 2]) {
    let (server, client) = tls_pair();
    let toward = || -> Toward {
        let client = client.clone();
        Box::new(move |_| (client.clone(), "localhost".try_into().unwrap()))
    };
    let sockets = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let nodes = sockets.each_ref().map(|socket| {
        let address = socket.local_addr().unwrap();
        (Arc::default(), Route { worker: format!("node-{}", address.port()), relay: address.to_string() })
    });
    let placement = Arc::new(Placement { nodes, host: 0.into(), is_down: false.into(), asked: 0.into() });
    let mut nodes = placement.nodes.iter().cloned();
    let relays = sockets.map(|socket| {
        let (node, route) = nodes.next().unwrap();
        Gateway::start_relay(
            socket,
            server.clone(),
            Default::default(),
            route.worker,
            node,
            placement.clone(),
            toward(),
        )
        .unwrap()
    });
    let rig = Rig::around(app, |listeners, warden| {
        Gateway::start_in_cluster(listeners, Default::default(), placement.clone(), warden, toward())
    });
    (rig, placement, relays)
}

#[tokio::test]
async fn the_actor_gets_the_same_request_as_from_up_however_many_relays_it_passes() {
    let (alone, (rig, placement, _relays)) = (Rig::start().await, start(App::start().await).await);
    let request = |rig: &Rig| {
        let ours = rig.request("GET", "/a?b=c").header("hibernal-hops", 9).header("hibernal-route", "x y");
        ours.header("cookie", "a=1; hibernal-link=x").header("te", "trailers").header("x-forwarded-for", "z")
    };
    for (turn, (mut direct, mut relayed)) in
        alone.clients().await.into_iter().zip(rig.clients().await).enumerate()
    {
        let expected = direct.text(request(&alone)).await;
        assert!(expected.0 == 200 && !expected.1.contains("hops"), "{expected:?}");
        placement.move_to(turn % 2).await;
        for _ in 0..2 {
            assert_eq!(relayed.text(request(&rig)).await, expected);
        }
    }
}

#[tokio::test]
async fn grpc_and_upgrades_pass_through_two_relays() {
    let (rig, placement, _relays) = start(App::start().await).await;
    assert_eq!(rig.get("/").await, 200);
    placement.move_to(1).await;
    let call =
        rig.request("POST", "/echo").header("content-type", "application/grpc").header("te", "trailers");
    let ((upload, body), mut client) = (channel(), rig.http2().await);
    let (head, mut download) = client.send(call, body).await.into_parts();
    assert_eq!(head.headers["app-version"], "HTTP/2.0");
    ping(&upload, &mut download).await;
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 5.into())]);
    upload.send(Frame::trailers(trailers.clone())).await.unwrap();
    assert_eq!(soon(download.collect()).await.unwrap().trailers(), Some(&trailers));

    placement.move_to(0).await;
    let mut stream = rig.raw("GET /upgrade HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket").await;
    let head = read_head(&mut stream).await;
    assert!(head.starts_with("HTTP/1.1 101") && !head.contains("hibernal"), "{head}");
    stream.write_all(b"ping").await.unwrap();
    read_until(&mut stream, "ping").await;
    let entrance = placement.nodes[0].0.instance().unwrap();
    assert!(waits(entrance.drained()).await);
    drop(stream);
    soon(entrance.drained()).await;
}

#[tokio::test]
async fn a_route_is_corrected_by_a_relay_and_never_by_an_actor() {
    let app = App::scripted(|mut stream| async move {
        read_head(&mut stream).await;
        let reply = "HTTP/1.1 204 No Content\r\nhibernal-route: \r\nconnection: close\r\n\r\n";
        stream.write_all(reply.as_bytes()).await.unwrap();
    });
    let (rig, placement, _relays) = start(app.await).await;
    for host in 0..2 {
        placement.move_to(host).await;
        for _ in 0..3 {
            let reply = rig.http1().await.send(rig.request("GET", "/"), full("")).await;
            assert_eq!((reply.status().as_u16(), reply.headers().get("hibernal-route")), (204, None));
            placement.is_down.store(true, SeqCst);
        }
        placement.is_down.store(false, SeqCst);
        assert_eq!(placement.asked.load(SeqCst), host + 1);
    }
}

#[tokio::test]
async fn a_post_finds_its_actor_when_the_remembered_node_has_died() {
    let (rig, placement, [first, _second]) = start(App::start().await).await;
    assert_eq!(rig.get("/").await, 200);
    placement.move_to(1).await;
    first.shutdown(Duration::ZERO).await;
    let reply = rig.http1().await.send(rig.request("POST", "/echo"), full("once")).await;
    assert_eq!(soon(reply.collect()).await.unwrap().to_bytes(), "once");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_post_fails_while_its_actor_moves_and_the_old_node_leaves() {
    for _ in 0..5 {
        let (rig, placement, [first, _second]) = start(App::start().await).await;
        let (rig, answered, stop) =
            (Arc::new(rig), Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        let mut clients = tokio::task::JoinSet::new();
        for _ in 0..8 {
            let (rig, answered, stop) = (rig.clone(), answered.clone(), stop.clone());
            clients.spawn(async move {
                let mut client = rig.http1().await;
                while !stop.load(SeqCst) {
                    let reply = client.send(rig.request("POST", "/echo"), full("once")).await;
                    assert_eq!(soon(reply.collect()).await.unwrap().to_bytes(), "once");
                    answered.fetch_add(1, SeqCst);
                }
            });
        }
        until(|| answered.load(SeqCst) > 20).await;
        placement.move_to(1).await;
        soon(first.shutdown(GRACE)).await;
        let enough = answered.load(SeqCst) + 20;
        until(|| answered.load(SeqCst) > enough).await;
        stop.store(true, SeqCst);
        clients.join_all().await;
    }
}
