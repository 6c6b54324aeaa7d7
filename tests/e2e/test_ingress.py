"""Requests through the gateway into real actors."""

import functools
import hashlib
import queue
import random
import socket
import ssl
import threading
from http.client import HTTPResponse

import grpc
import httpx
import pytest
from websockets.sync.client import connect

from rig.api import ate, refused
from rig.atespace import MIB
from rig.paths import WORKLOADS
from rig.waiting import PATIENCE, until


@pytest.fixture(scope="module")
def protocols(server):
    command = ["python3", "-c", (WORKLOADS / "protocols.py").read_text()]
    container = server.shared.shell(image=server.image("python"), command=command)
    # Less than the large bodies below.
    return server.shared.template(container, limits={"memory_bytes": 128 * MIB})


@pytest.fixture
def app(space, protocols):
    """A suspended actor that runs tests/workloads/protocols.py."""
    return space.actor(protocols)


@pytest.fixture(params=["HTTP/1.1", "HTTP/2"])
def client(request, server, app):
    def check_version(reply):
        assert reply.http_version == request.param

    http2 = request.param == "HTTP/2"
    with server.gateway_client(http1=not http2, http2=http2, event_hooks={"response": [check_version]}) as it:
        it.headers.update(app.target)
        yield it


def ways_to_suspend(actor):
    """For a loop whose turns find the actor new, resident and restored."""
    return [actor.suspend, lambda: actor.suspend_to("LOCAL"), actor.suspend]


def data(reply):
    return (line.removeprefix("data: ") for line in reply.iter_lines() if line)


def test_a_request_arrives_whole_but_for_the_routing_headers(client):
    headers = {"host": "app.example", "authorization": "Bearer mine", "hibernal-port": "80"}
    seen = client.get("/a/b?c=d%20e", headers=headers).json()
    assert seen["url"] == "http://app.example/a/b?c=d%20e"
    assert seen["headers"]["authorization"] == "Bearer mine"
    assert not seen["headers"].keys() & {"ate-target-actor", "hibernal-token", "hibernal-port"}


def test_large_bodies_pass_both_ways(client):
    block = random.Random(1).randbytes(MIB)
    sent = hashlib.sha256(block * 64).hexdigest()
    assert client.post("/digest", content=(block for _ in range(64))).json() == sent
    received = client.get("/download?mib=64").content
    assert (
        hashlib.sha256(received).digest()
        == hashlib.sha256(b"".join(bytes([number]) * MIB for number in range(64))).digest()
    )


def test_server_sent_events_arrive_one_by_one(client, app):
    with client.stream("GET", "/events") as reply:
        events = data(reply)
        assert next(events) == "open"
        for text in ("first", "second"):
            app.request("POST", "/signal", content=text)
            assert next(events) == text
        app.request("POST", "/signal")
        assert list(events) == []


def test_a_websocket_wakes_the_actor(server, app):
    url = server.config["gateway"].replace("http", "ws") + "/echo"
    for put_away in ways_to_suspend(app):
        with connect(url, additional_headers=app.routing, proxy=None, open_timeout=PATIENCE) as websocket:
            for message in (b"abc", random.Random(2).randbytes(500_000)):
                websocket.send(message)
                assert websocket.recv(PATIENCE) == message[::-1]
        put_away()


def test_a_websocket_stays_open_across_checkpoints_and_forks(server, app):
    url = server.config["gateway"].replace("http", "ws") + "/echo"
    with connect(url, additional_headers=app.routing, proxy=None, open_timeout=PATIENCE) as websocket:
        for save in (app.checkpoint, app.checkpoint, lambda: app.fork("fork")):
            websocket.send(b"before")
            save()
            websocket.send(b"after")
            assert [websocket.recv(PATIENCE) for _ in range(2)] == [b"erofeb", b"retfa"]
    app.revert()
    assert app.request(path="/count").json() == 1


def test_grpc_streams_both_ways_with_trailers(server, app):
    metadata = [*app.routing.items(), ("hibernal-port", "50051")]
    with grpc.insecure_channel(server.config["gateway"].removeprefix("http://")) as channel:
        chat = channel.stream_stream("/test.Echo/Chat")
        for put_away in ways_to_suspend(app):
            outbox = queue.Queue()
            call = chat(iter(outbox.get, None), metadata=metadata, timeout=PATIENCE)
            for word in (b"one", b"two"):
                outbox.put(word)
                assert next(call) == word.upper()
            outbox.put(None)
            assert list(call) == []
            assert ("farewell", "bye") in call.trailing_metadata()
            put_away()
        with refused("OUT_OF_RANGE", "nothing to say"):
            list(chat(iter([b""]), metadata=metadata, timeout=PATIENCE))


def test_many_requests_wake_an_actor_once(app, background):
    def versions_spent(wake):
        before = app.suspend("SYNCHRONOUS").actor.metadata.version
        app.evict("LOCAL")
        return wake(), app.get().metadata.version - before

    def crowd():
        replies = [background(app.request, path="/count") for _ in range(40)]
        return sorted(reply.result().json() for reply in replies)

    app.resume()
    _, of_one_wake = versions_spent(app.resume)
    assert versions_spent(crowd) == (list(range(1, 41)), of_one_wake)


@pytest.mark.parametrize(("wake", "each_time"), [("RESIDENT", 20), ("UNPREPARED", 6)])
def test_suspends_under_load_lose_and_repeat_no_request(request, start_server, background, wake, each_time):
    if wake == "RESIDENT":
        app = request.getfixturevalue("app")
        count = functools.partial(app.request, path="/count")
    else:
        app = start_server("--pool-memory", "0").shared.actor()
        count = functools.partial(app.send, "echo $((count += 1))")
    stop, counts = threading.Event(), []

    def load():
        while not stop.is_set():
            reply = count()
            assert reply.status_code == 200, reply.text
            counts.append(reply.json())

    clients = [background(load) for _ in range(6)]
    try:
        for _ in range(10):
            enough = len(counts) + each_time
            until(lambda enough=enough: len(counts) > enough or any(c.done() for c in clients), "requests")
            assert not app.suspend().actor.status.HasField("worker_assignment")
    finally:
        stop.set()
    for each in clients:
        each.result()
    assert sorted(counts) == list(range(1, len(counts) + 1))
    assert app.status.last_assigned_generation == 11
    assert ate.WakeTier.Name(app.status.last_wake.tier) == f"WAKE_TIER_{wake}"


def test_a_suspend_lets_open_requests_finish(server, app, background):
    with server.gateway.stream("GET", "/events?after=1", headers=app.target) as reply:
        events = data(reply)
        assert next(events) == "open"
        suspending = background(app.suspend)
        assert list(events) == ["done"]
    suspending.result()
    assert app.state == "SUSPENDED"


def test_a_suspend_cuts_requests_that_do_not_finish(start_server, background):
    actor = start_server("--drain-timeout", "200ms").shared.actor()
    endless = background(actor.send, "echo begun >&3; sleep 1000")
    actor.wait_for_log("begun")
    actor.suspend()
    assert endless.result().status_code == 503


def test_a_request_without_the_token_does_not_wake_the_actor(server, actor):
    for token in ({}, {"hibernal-token": "wrong"}, {"authorization": f"Bearer {server.token}"}):
        reply = httpx.get(server.config["gateway"], headers=actor.target | token, trust_env=False)
        assert reply.status_code == 401
    assert actor.state == "SUSPENDED"


def test_actors_are_found_by_name_only(server, space, actor):
    for host in ("localhost", "actors.resources.substrate.ate.dev"):
        reply = server.gateway.get("/readyz", headers={"host": f"{actor.name}.{space.name}.{host}"})
        assert reply.text == "ok\n"
    for target in (None, "no-slash", f"{space.name}/missing", server.config["api"]):
        reply = server.gateway.get("/", headers={"ate-target-actor": target} if target else {})
        assert reply.status_code == 404
    assert actor.request(port=81).status_code == 503


def test_connect_reaches_other_ports_over_tls(start_server):
    # Nothing else is in this network namespace to have taken the port.
    address = ("127.0.0.1", 8444)
    server = start_server("--connect-addr", "{}:{}".format(*address))
    actor = server.shared.cold_actor(server.shared.shell(port=9000))
    trust = ssl.create_default_context(cadata=server.ca.decode())
    plain = socket.create_connection(address, PATIENCE)
    with trust.wrap_socket(plain, server_hostname="atenet-router.ate-system.svc") as tunnel:

        def exchange(method, target, headers):
            lines = [f"{method} {target} HTTP/1.1", "host: any", *map(": ".join, headers.items()), "", ""]
            tunnel.sendall("\r\n".join(lines).encode())
            reply = HTTPResponse(tunnel, method=method)
            reply.begin()
            return reply

        assert exchange("CONNECT", "any:9000", actor.routing).status == 200
        for put_away in ways_to_suspend(actor):
            assert exchange("GET", "/readyz", {}).read() == b"ok\n"
            put_away()
