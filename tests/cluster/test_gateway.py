"""Requests through gateways and relays to actors on nodes, and actors' calls out of them."""

import contextlib
import hashlib
import random
import signal
import socket
import subprocess
from datetime import timedelta
from http.client import HTTPResponse
from types import SimpleNamespace

import httpx
import pytest

from rig.access import User, bind, client
from rig.actor import Actor
from rig.api import refused
from rig.atespace import MIB
from rig.browser import trusting
from rig.certificates import Authority
from rig.e2b import Default
from rig.egress import Agent, bearer, http, store_secret
from rig.paths import BINARY
from rig.waiting import PATIENCE, until

MEMBER = "spiffe://hibernal.internal"
# On port 81 it takes any upgrade and then echoes. /cgi-bin/headers lists a request's headers.
SETUP = r"""
cat >$site/echo <<'END'
#!/bin/sh
while read -r line && [ ${#line} -gt 1 ]; do :; done
printf 'HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n'
exec cat
END
printf '#!/bin/sh\necho Hibernal-Route: other 127.0.0.1:1\necho\nenv | grep ^HTTP_\n' >$site/cgi-bin/headers
printf '#!/bin/sh\necho\nhead -c $CONTENT_LENGTH | tee ../upload | sha256sum\n' >$site/cgi-bin/keep
chmod +x $site/echo $site/cgi-bin/*
busybox nc -ll -p 81 -e $site/echo &
"""


@pytest.fixture(scope="module")
def app(cluster):
    """A running actor that tests share."""
    actor = cluster.shared.cold_actor(cluster.shared.shell(SETUP))
    actor.resume()
    yield actor
    actor.delete()


@pytest.fixture
def own_ca(cluster, tmp_path):
    return Authority.of_server(SimpleNamespace(data_dir=cluster.credentials), tmp_path)


def status(gateway, actor, token=None):
    with gateway.new_client(headers={"hibernal-token": token} if token else {}) as it:
        return it.get("/readyz", headers=actor.target).status_code


def exchange(stream, method, target, headers):
    lines = [f"{method} {target} HTTP/1.1", "host: any", *map(": ".join, headers.items()), "", ""]
    stream.sendall("\r\n".join(lines).encode())
    reply = HTTPResponse(stream, method=method)
    reply.begin()
    return reply


def dial(member, port, tls, name=None):
    plain = socket.create_connection((member.address, port), PATIENCE)
    return tls.wrap_socket(plain, server_hostname=name or member.address)


def test_either_gateway_wakes_an_actor_and_follows_it_to_another_node(cluster, actor):
    views = [gateway.view(actor) for gateway in cluster.gateways[:2]]
    counts = []
    for waker, other in (views, views[::-1]):
        counts += [waker.count(), other.count()]
        old = cluster.node_of(actor)
        actor.suspend("SYNCHRONOUS")
    with cluster.placing_on(new := next(node for node in cluster.nodes if node is not old)):
        counts += [view.count() for view in views * 2]
    assert counts == list(range(1, 9))
    assert cluster.node_of(actor) is new
    assert views[0].request(headers={"ate-target-actor": "nowhere/nobody"}).status_code == 404


def test_neither_side_sees_or_sets_the_relays_headers(app):
    reply = app.request(path="/cgi-bin/headers", port=80, headers={"hibernal-hops": "9", "x-mine": "kept"})
    assert "HTTP_X_MINE=kept" in reply.text
    assert not [word for word in ("HIBERNAL", "ATE_", "FORWARDED") if f"_{word}" in reply.text]
    assert "hibernal-route" not in reply.headers


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
def test_large_bodies_pass_both_ways(cluster, app, version):
    body = random.Random(version).randbytes(4 * MIB)
    with cluster.gateway_client(http2=version == "HTTP/2") as it:
        sent = it.post("/cgi-bin/keep", headers=app.target, content=body)
        assert (sent.http_version, sent.text.split()[0]) == (version, hashlib.sha256(body).hexdigest())
        assert it.get("/upload", headers=app.target).content == body


def test_an_upgrade_and_a_tunnel_reach_the_actor(cluster, app):
    app.wait_for_port(81)
    gateway, tls = cluster.gateways[1], trusting(cluster.ca)
    with dial(gateway, 8080, tls) as stream:
        asking = {"connection": "upgrade", "upgrade": "websocket", "hibernal-port": "81"}
        assert exchange(stream, "GET", "/", app.routing | asking).status == 101
        for message in (b"one", b"\0two"):
            stream.sendall(message)
            assert stream.recv(100) == message
    with dial(gateway, 8080, tls, "atenet-router.ate-system.svc") as tunnel:
        assert exchange(tunnel, "CONNECT", "any:80", app.routing).status == 200
        assert exchange(tunnel, "GET", "/readyz", {}).read() == b"ok\n"


def test_each_kind_of_credential_is_checked(cluster, space, actor, own_ca):
    user, workload = User(cluster), "spiffe://cluster.local/ns/apps/sa/caller"
    gateways = cluster.gateways[:2]

    def everywhere(token=None):
        return {status(gateway, actor, token) for gateway in gateways}

    def by_certificate(name):
        with gateways[0].new_client(
            headers=actor.target, verify=trusting(cluster.ca, own_ca.issue(name))
        ) as it:
            return it.get("/readyz").status_code

    assert [everywhere(), everywhere("wrong"), everywhere(user.bearer)] == [{401}, {401}, {403}]
    bind(space, editor=[user.name, workload])
    until(lambda: everywhere(user.bearer) == {200}, "the role")
    assert [by_certificate(it) for it in (workload, workload + "2", f"{MEMBER}/gateway/a")] == [200, 403, 401]

    link = httpx.URL(user.api.CreateActorLink(actor=actor.ref).link)
    with gateways[1].new_client(headers={"host": link.netloc.decode()}) as browser:
        cookie = browser.get(link.raw_path.decode()).headers["set-cookie"].partition(";")[0]
        assert browser.get("/readyz", headers={"cookie": cookie}).status_code == 200

    for ports, expected in [([80], 200), ([], 401)]:
        actor.update(public_ports=ports)
        until(lambda expected=expected: everywhere() | everywhere("wrong") == {expected}, "the port")


def test_the_first_request_after_a_revocation_is_refused_by_every_gateway(cluster, space, actor):
    kept, revoked = User(cluster), User(cluster)
    bind(space, editor=[kept.name, revoked.name])
    gateways = cluster.gateways[:2]
    for user in (kept, revoked):
        until(lambda user=user: {status(it, actor, user.bearer) for it in gateways} == {200}, "the role")
    revoked.revoke()
    # Notices come in order, so once a gateway has heard of these changes it has heard of that one.
    for ports, expected in [([81], 503), ([], 401)]:
        actor.update(public_ports=ports)
        for gateway in gateways:
            with gateway.new_client(headers=actor.target | {"hibernal-port": "81"}) as it:
                until(lambda it=it, expected=expected: it.get("/").status_code == expected, "the port")
    assert [status(it, actor, revoked.bearer) for it in gateways] == [401, 401]
    assert [status(it, actor, kept.bearer) for it in gateways] == [200, 200]


def test_a_relay_serves_only_gateways_and_nodes(cluster, app, own_ca, tmp_path):
    def answer(leaf):
        tls = trusting(cluster.ca, leaf)
        tls.check_hostname = False
        with contextlib.suppress(OSError), dial(cluster.node_of(app), 8445, tls) as stream:
            return exchange(stream, "GET", "/readyz", app.routing | {"hibernal-hops": "1"}).status
        return None

    assert [answer(own_ca.issue(f"{MEMBER}/{role}/a")) for role in ("gateway", "node")] == [200, 200]
    refused_ones = [
        None,
        own_ca.issue("spiffe://cluster.local/ns/ate-system/sa/atenet-router"),
        own_ca.issue(f"{MEMBER}/control/a"),
        own_ca.issue(f"{MEMBER}/gateway/a", expired=True),
        Authority(tmp_path).issue(f"{MEMBER}/gateway/a"),
    ]
    assert [answer(leaf) for leaf in refused_ones] == [None] * 5


def test_a_relay_takes_no_request_on_an_open_connection_once_its_certificate_ends(cluster, app, own_ca):
    def answer():
        reply = exchange(stream, "GET", "/readyz", app.routing | {"hibernal-hops": "1"})
        return reply.status, b"has expired" in reply.read()

    node = cluster.node_of(app)
    tls = trusting(cluster.ca, own_ca.issue(f"{MEMBER}/gateway/a", life=timedelta(seconds=4)))
    tls.check_hostname = False
    with dial(node, 8445, tls) as stream:
        assert answer() == (200, False)
        until(lambda: answer() == (503, True), "the certificate's end", interval=0.2)


def test_a_gateways_certificate_opens_nothing_on_the_users_side_of_the_api(cluster, own_ca):
    api = client(cluster, leaf=own_ca.issue(f"{MEMBER}/gateway/a"))
    with api.channel, refused("UNAUTHENTICATED"):
        api.ListActors()


def test_a_node_injects_a_secret_and_hears_of_changes(cluster, space, origin):
    flags = ["--egress-allow-private", origin.address, "--metrics-addr", "0.0.0.0:9090"]
    node = cluster.add_node(*flags)
    agent = Agent.of(space.actor(worker_selector=node.selector))

    def key_sent():
        return agent.wget(origin.http) == origin.name and origin.last.headers["authorization"]

    assert not key_sent()
    for secret in ("first", "second"):
        agent.allow(http(origin, inject=bearer(store_secret(space, secret))))
        until(lambda secret=secret: key_sent() == f"Bearer {secret}", "the rule")
    with contextlib.ExitStack() as outage:
        for control in cluster.controls:
            outage.enter_context(control.paused())
        assert key_sent() == "Bearer second"
    cluster.api.DeleteActorEgressPolicy(actor=agent.ref, name="default")
    until(lambda: not key_sent(), "the end of the rule")
    assert 'hibernal_egress_decisions_total{decision="allow"}' in scrape(cluster, node, cluster.token).text
    agent.delete()
    cluster.remove(node)


def test_e2b_and_events_work_across_gateways(cluster):
    first, second = cluster.gateways[:2]
    default = Default(cluster, "static")
    with first.new_client(headers={}) as rest, second.new_client(headers={}) as envd:
        assert rest.get("/sandboxes", headers={"x-api-key": ""}).status_code == 401
        made = rest.post(
            "/sandboxes", headers={"x-api-key": cluster.token}, json={"templateID": "base"}
        ).json()
        sandbox = {"e2b-sandbox-id": made["sandboxID"], "x-access-token": made["envdAccessToken"]}
        file = {"params": {"path": "/data/file"}, "headers": sandbox}
        assert envd.post("/files", files={"file": b"written"}, **file).status_code == 200
        assert envd.get("/files", **file).text == "written"
        assert (
            envd.get("/files", **file | {"headers": sandbox | {"x-access-token": "0" * 64}}).status_code
            == 401
        )

    [record] = cluster.api.ListActors(atespace=default.name).actors
    actor = Actor(cluster, record)
    actor.run("wget -qO- --post-data hello http://169.254.17.1/events")
    with second.client.stream("GET", "/.hibernal/events", headers=actor.target) as events:
        assert "data: hello" in events.iter_lines()
    default.empty()
    cluster.api.DeleteAtespace(atespace={"name": default.name})


def test_sandboxes_tokens_change_with_the_installations_on_a_gateway_that_runs_on(new_cluster):
    def read(token):
        headers = {"e2b-sandbox-id": made["sandboxID"], "x-access-token": token}
        return it.get("/files", params={"path": "/etc/passwd"}, headers=headers).status_code

    cluster = new_cluster()
    Default(cluster, "static")
    with cluster.gateway_client(headers={}) as it:
        made = it.post("/sandboxes", headers={"x-api-key": cluster.token}, json={"templateID": "base"}).json()
        assert read(made["envdAccessToken"]) == 200
        (file := cluster.credentials / "token").unlink()
        subprocess.run([BINARY, "init", cluster.credentials], check=True, capture_output=True)
        cluster.token = file.read_text().strip()
        cluster.controls[0].restart()
        until(lambda: read(made["envdAccessToken"]) == 401, "the old token to end")
        now = it.post(
            f"/sandboxes/{made['sandboxID']}/connect",
            headers={"x-api-key": cluster.token},
            json={"timeout": 60},
        ).json()
        assert read(now["envdAccessToken"]) == 200


def test_the_console_calls_the_api_as_its_user(cluster, space):
    with cluster.gateways[1].new_client(headers={"host": "console.localhost"}) as console:

        def post(route, key, **body):
            return console.post(f"/api/{route}", headers={"authorization": f"Bearer {key}"}, json=body)

        assert console.get("/").status_code == 200
        assert post("link", cluster.token).json()["link"].startswith("https://console.localhost:8080/#")
        assert post("sign-in", "wrong").status_code == 401
        for token, expected in [(cluster.token, 200), (User(cluster).bearer, 403)]:
            session = post("sign-in", token).json()["session"]
            assert post("call/ListActors", session, request={"atespace": space.name}).status_code == expected


def scrape(cluster, member, token):
    with dial(member, 9090, trusting(cluster.ca)) as stream:
        reply = exchange(stream, "GET", "/metrics", {"authorization": f"Bearer {token}"})
        return httpx.Response(reply.status, content=reply.read())


def test_a_gateway_shows_metrics_to_viewers_and_finishes_its_requests_when_stopped(cluster, app, background):
    gateway = cluster.add_gateway("--metrics-addr", "0.0.0.0:9090", "--drain-timeout", "60s")
    assert status(gateway, app, cluster.token) == 200
    assert 'hibernal_ingress_requests_total{status="2xx"} 1\n' in scrape(cluster, gateway, cluster.token).text
    assert [scrape(cluster, gateway, it).status_code for it in ("", User(cluster).bearer)] == [401, 403]

    def readiness():
        return httpx.get(f"{gateway.health_url}/readyz", trust_env=False).status_code

    assert readiness() == 200
    slow = background(
        gateway.view(app).sh, "echo begun >&3; until [ -e /data/go ]; do sleep 0.05; done; echo done"
    )
    app.wait_for_log("begun")
    gateway.process.send_signal(signal.SIGTERM)
    until(lambda: readiness() == 503, "the gateway to stop being ready")
    app.write("/data/go", b"")
    assert (slow.result(), gateway.process.wait(PATIENCE)) == ("done", 0)
    cluster.remove(gateway)
