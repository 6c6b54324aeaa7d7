"""Calls that are long, large or left open, and what becomes of them as an actor sleeps and wakes."""

import hashlib
import queue
import random
import threading
import time

import pytest

from rig.api import ate
from rig.egress import bearer, http, https, passthrough, raw_request, store_secret, tcp
from rig.waiting import PATIENCE, until

# Longer than the 30 s after which proxies commonly give up.
SILENCE = 35
IDLE = 0.4
RULES = pytest.mark.parametrize("rule", [http, https, passthrough])


def url(site, rule):
    return site.http if rule is http else site.https


def hold_open(site):
    """The site answers `open` and then nothing, until the event that is returned is set."""
    released = threading.Event()

    def chunks():
        yield b"open\n"
        released.wait(PATIENCE)

    site.routes["/held"] = lambda request: request.stream(chunks())
    return released


@RULES
def test_each_piece_of_a_reply_arrives_before_the_next_is_sent(agent, site, rule):
    pieces = queue.Queue()
    site.app = lambda request: request.stream(iter(pieces.get, None), "text/plain")
    agent.allow(rule(site))
    printed = agent.start(f"curl -sSN {url(site, rule)}; echo ' exit' $?")
    for piece, so_far in [(b"a", "a"), (b"b", "ab"), (None, "ab exit 0")]:
        pieces.put(piece)
        until(lambda so_far=so_far: printed() == so_far, repr(so_far))


def test_a_request_is_passed_on_before_its_body_ends(agent, site):
    received = []
    site.serve(81, lambda connection: received.extend(iter(lambda: connection.recv(1 << 16), b"")))
    agent.allow(http(site, ports=[81]))
    agent.start(f"(echo first-piece; sleep {PATIENCE}) | curl -sS -H Expect: -T . {site.http}:81")
    until(lambda: b"first-piece" in b"".join(received), "the first piece", timeout=PATIENCE / 2)


@pytest.mark.parametrize(("rule", "version"), [(https, "--http1.1"), (https, "--http2"), (passthrough, "")])
def test_large_bodies_pass_both_ways(agent, site, rule, version):
    content = random.randbytes(32 << 20)
    site.routes["/down"] = lambda request: request.reply(200, content)
    agent.allow(rule(site))
    curl = f"curl -fsS {version} {site.https}"
    agent.sh(f"{curl}/down -o /dev/shm/large && {curl}/up -T /dev/shm/large")
    assert hashlib.sha256(site.requests.pop().body).digest() == hashlib.sha256(content).digest()


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_a_reply_that_is_cut_short_does_not_look_whole(agent, site, version):
    def chunks():
        yield b"half"
        raise ConnectionAbortedError

    site.app = lambda request: request.stream(chunks())
    agent.allow(https(site))
    assert agent.curl(version, site.https).exit != 0
    assert len(site.requests) == 1


@pytest.mark.waits
def test_calls_survive_a_long_silence(new_agent, internet):
    def late_body():
        yield b"early "
        time.sleep(SILENCE)
        yield b"late"

    def late_head(request):
        time.sleep(SILENCE)
        request.reply(200, "early late")

    agent, ended, passed = new_agent(), internet.site(), internet.site()
    for site in (ended, passed):
        site.routes |= {"/head": late_head, "/body": lambda request: request.stream(late_body())}
    agent.allow(https(ended), passthrough(passed))
    calls = [
        agent.start(f"curl -sS --no-keepalive {version} {site.https}/{part}; echo ' exit' $?")
        for site, version in [(ended, "--http1.1"), (ended, "--http2"), (passed, "")]
        for part in ("head", "body")
    ]
    time.sleep(SILENCE)
    until(lambda: all("exit" in printed() for printed in calls), "the calls to end", interval=1)
    assert [printed() for printed in calls] == ["early late exit 0"] * len(calls)


def test_open_calls_are_activity_and_idle_connections_are_not(new_agent, space, site):
    released = hold_open(site)
    site.serve_websocket(81)
    websocket = f"""exec python3 -uc '
import signal, websockets.sync.client as client
with client.connect("ws://{site.name}:81", ping_interval=None):
    print("open")
    signal.pause()'"""
    kept_alive = (
        f"(printf '{raw_request(site.name, last=False)}'; sleep {PATIENCE}) | busybox nc {site.name} 80"
    )
    calls = {
        "request": (https(site), f"curl -sSN {site.https}/held"),
        "passthrough": (passthrough(site), f"curl -sSN {site.https}/held"),
        "tcp": (tcp(site, ports=[80]), f"curl -sSN {site.http}/held"),
        "websocket": (http(site, ports=[81], allow_websocket=True), websocket),
        "kept alive": (http(site), kept_alive),
    }
    agents = {kind: new_agent(space) for kind in calls}
    for kind, (rule, command) in calls.items():
        agents[kind].allow(rule)
        until(agents[kind].start(command), f"the {kind} to open")
        agents[kind].set_policy(suspend_after=IDLE)

    agents.pop("kept alive").wait_for("SUSPENDED")
    time.sleep(3 * IDLE)
    assert {kind: agent.tier for kind, agent in agents.items()} == dict.fromkeys(agents, "RUNNING")
    released.set()
    agents["websocket"].sh("kill $!")
    for agent in agents.values():
        agent.wait_for("SUSPENDED")


@pytest.mark.parametrize("tier", ["RESIDENT", "LOCAL"])
def test_a_suspend_cuts_open_calls_and_egress_works_after_the_wake(agent, space, site, tier):
    released = hold_open(site)
    site.serve_echo(7)
    rules = [https(site, inject=bearer(store_secret(space, "key"))), tcp(site, ports=[7])]
    agent.allow(*rules)
    address = agent.sh(f"musl-resolve {site.name}")
    printed = agent.start(f"curl -sN {site.https}/held; echo exit $?")
    until(printed, "the call to open")
    agent.suspend()
    if tier != "RESIDENT":
        agent.evict(tier)

    # An address that the actor remembers is still good, with no new lookup.
    assert agent.wire("exchange", address, 7, half_close=True) == "bye"
    assert (agent.status.last_wake.tier == ate.WAKE_TIER_RESIDENT) == (tier == "RESIDENT")
    until(lambda: "exit" in printed(), "the call to fail", timeout=PATIENCE / 2)
    assert "exit 0" not in printed()
    assert agent.curl_with_key(site.https).status == 200
    assert site.last.headers["authorization"] == "Bearer key"
    released.set()


def test_a_change_made_while_it_sleeps_holds_when_it_wakes(agent, internet):
    before, after = internet.site(), internet.site()
    agent.allow(http(before))
    assert agent.curl(before.http).status == 200
    agent.suspend()
    agent.allow(http(after))
    assert [agent.curl("-H", f"Host: {it.name}", after.http).status for it in (before, after)] == [403, 200]


def test_an_adopted_actor_keeps_its_policy_secrets_and_trust(lax_server, new_lax_agent, internet):
    agent, site, denied = new_lax_agent(), internet.site(), internet.site()
    site.serve_echo(7)
    agent.allow(https(site, inject=bearer(store_secret(lax_server.shared, "key"))), tcp(site, ports=[7]))
    address, pid = agent.sh(f"musl-resolve {site.name}"), agent.kernel_pid
    assert agent.curl(f"{site.https}/before").status == 200
    agent.audited("allow https .* /before")
    attempt = f"curl -s -m 1 --resolve {denied.name}:80:{denied.address} {denied.http}"
    agent.start(f"until [ -e /data/go ]; do sleep 0.05; done; {attempt}; touch /data/tried")

    lax_server.kill()
    try:
        assert agent.from_outside("touch go")
        until(lambda: agent.from_outside("test -e tried"), "the attempt without a server")
    finally:
        lax_server.start()

    assert agent.wire("exchange", address, 7, half_close=True) == "bye"
    assert agent.curl_with_key(site.https).status == 200
    assert (agent.kernel_pid, site.last.headers["authorization"]) == (pid, "Bearer key")
    assert denied.connections == []
    agent.audited("allow https .* /before")
