"""What a node does when it cannot renew its lease, and what the control plane does about it."""

import contextlib
import time

import httpx
import pytest

from rig.api import ate, refused
from rig.atespace import Atespace
from rig.cluster import Cluster
from rig.leases import FAIL_OVER, SHORT_LEASE, move_expiry
from rig.relay import Relay
from rig.snapshots import is_stored
from rig.waiting import until


@pytest.fixture(scope="module")
def uplink(site):
    """The first node's own way to the bucket."""
    with contextlib.closing(Relay(site.seaweedfs.address, site.network.address)) as relay:
        yield relay


@pytest.fixture(scope="module")
def server(site, uplink):
    impatient = {"node_flags": [*SHORT_LEASE["node_flags"], "--parked-request-budget", "1s"]}
    with Cluster(site, nodes=2, **SHORT_LEASE | impatient) as cluster:
        cluster.nodes[0].env |= site.seaweedfs.env(uplink.url)
        cluster.start()
        yield cluster


@pytest.fixture(scope="module")
def template(server, witness):
    return witness.template(server.shared)


def assert_shut_in(actor, witness, while_live):
    since = time.monotonic()
    with contextlib.suppress(httpx.TimeoutException):
        assert actor.request(timeout=0.5).status_code == 503
    witness.wait_for(while_live, times=3)
    assert witness.seen(actor, since) == []


@contextlib.contextmanager
def control_is_down(cluster, node):
    [control] = cluster.controls
    control.kill()
    yield
    # The other node is heard first, and this one only once its lease has long run out.
    node.cut_off(control)
    control.start()
    until(lambda: any(it.state == "ACTIVE" for it in cluster.nodes), "a renewal")
    assert node.state == "UNAVAILABLE"
    node.heal()


@contextlib.contextmanager
def postgres_is_down(cluster, _):
    cluster.site.postgres.stop()
    try:
        yield
    finally:
        cluster.site.postgres.start()


@contextlib.contextmanager
def node_is_cut_off(cluster, node):
    """It comes back before its epoch is revoked: a window that the test holds open."""
    node.cut_off(*cluster.controls)
    move_expiry(node, 3600)
    yield
    node.heal()


@pytest.mark.parametrize("outage", [control_is_down, postgres_is_down, node_is_cut_off])
def test_a_lapse_freezes_only_what_may_fail_over_and_loses_nothing(server, space, template, witness, outage):
    node = server.nodes[0]
    actors = fenced, waiting = space.actor(template, policy=FAIL_OVER), space.actor(template)
    with server.placing_on(node):
        assert [actor.count() for actor in actors] == [1, 1]
    for actor in actors:
        witness.wait_for(actor)
    before = [actor.status for actor in actors]

    with outage(server, node):
        until(lambda: node.view(fenced).is_kernel_stopped, "the lease to lapse", interval=0.1)
        assert_shut_in(fenced, witness, while_live=waiting)
        assert waiting.count() == 2

    witness.wait_for(fenced)
    assert [actor.count() for actor in actors] == [2, 3]
    for actor, then in zip(actors, before, strict=True):
        now = actor.status
        assert (now.wake_generation, now.worker_assignment) == (then.wake_generation, then.worker_assignment)
    for each in server.nodes:
        each.wait_for("ACTIVE")


def test_requests_to_a_running_actor_cause_no_query(server, space, template):
    def mentions(action):
        start = len(postgres.log())
        action()
        return sum(space.name in line for line in postgres.log()[start:].splitlines())

    postgres, actor = server.site.postgres, space.actor(template)
    actor.count()
    try:
        server.query("ALTER SYSTEM SET log_statement = 'all'")
        server.query("SELECT pg_reload_conf()")
        until(lambda: mentions(actor.get), "the log to show queries")
        # What is left is upkeep, and the gateway's refreshing of what it remembers.
        assert mentions(lambda: [actor.request().raise_for_status() for _ in range(100)]) < 10
    finally:
        server.query("ALTER SYSTEM RESET log_statement")
        server.query("SELECT pg_reload_conf()")


def test_only_what_may_fail_over_leaves_a_node_that_is_not_known_to_be_dead(
    server, template, witness, uplink
):
    space, (node, other) = Atespace(server), server.nodes
    moving, pending_moving = (space.actor(template, policy=FAIL_OVER) for _ in range(2))
    waiting, pending = (space.actor(template) for _ in range(2))
    with server.placing_on(node):
        for actor in (moving, waiting, pending_moving, pending):
            assert actor.count() == 1
            actor.checkpoint("SYNCHRONOUS")
            assert actor.count() == 2
    with refused("FAILED_PRECONDITION", "still has its lease"):
        server.api.DeleteWorker(worker=node.ref)
    uplink.fault = "cut"
    for actor in (pending_moving, pending):
        assert not is_stored(actor.suspend().actor.status.snapshots[-1])
    node.cut_off(*server.controls)

    # Each that may goes back to what is in storage.
    assert witness.wait_for(moving, away_from=node).node == other.address
    for actor in (moving, pending_moving):
        # The gateway learns from a refusal that its route is stale.
        until(lambda it=actor: it.request().is_success, "a new route")
        assert actor.count() == 2
    assert node.view(moving).is_kernel_stopped
    assert node.state == "UNAVAILABLE"

    # The others wait, and lose nothing.
    for call in (pending.resume, waiting.suspend):
        with refused("UNAVAILABLE", node.name):
            call()
    assert pending.state == "SUSPENDED"
    assert witness.wait_for(waiting).node == node.address
    assert (waiting.count(), server.node_of(waiting)) == (3, node)

    # A new machine gets its name only once it is known to be dead, and does not pass for it.
    node.destroy()
    node.heal()
    uplink.fault = None
    node.token_file.write_text(server.join_token("node", "--name", node.name))
    assert f"hibernal delete worker {node.name}" in node.refusal()
    server.api.DeleteWorker(worker=node.ref)
    node.start()
    assert waiting.wait_for("CRASHED").crash.reason == ate.CRASH_REASON_NODE_LOST
    with refused("FAILED_PRECONDITION", "revert"):
        pending.resume()
    for actor in (waiting, pending):
        actor.revert()
        assert actor.count() == 2
    space.empty()
