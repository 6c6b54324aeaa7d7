"""Which node an actor wakes on."""

import pytest

from rig.api import ate, refused
from rig.atespace import MIB
from rig.cluster import Cluster
from rig.runsc import GatedRunsc
from rig.waiting import PATIENCE, until


def labelled(**labels):
    return {"match_labels": labels}


@pytest.fixture(scope="module")
def server(site, tmp_path_factory):
    """Each node has room for one actor. A script round runsc stands in for the third's older CPU."""
    runsc = GatedRunsc(tmp_path_factory.mktemp("runsc"))
    flags = ["--max-actors", "1", "--pool-memory", "0", "--runsc", runsc.path]
    with Cluster(site, nodes=0, node_flags=flags) as cluster:
        cluster.add_node("--worker-label=zone=a", "--worker-label=cpu=new", start=False)
        cluster.add_node("--worker-label=zone=b", "--worker-label=cpu=new", start=False)
        cluster.start()
        with runsc.gate("fewer-cpu-features"):
            cluster.add_node("--worker-label=zone=a", "--memory=1Gi", "--overcommit=1")
        yield cluster


@pytest.fixture(scope="module")
def template(server):
    return server.shared.template(golden=False)


def assert_no_room(actor, *phrases):
    with refused("RESOURCE_EXHAUSTED", *phrases):
        actor.resume()
    assert actor.state == "SUSPENDED"


def assert_kept_memory_on(node, actor):
    assert actor.marks() == ["kept"] * 3
    assert actor.status.last_wake.fidelity == ate.SNAPSHOT_FIDELITY_MEMORY
    assert actor.server.node_of(actor) is node


def test_a_node_must_match_both_selectors_and_have_room(server, space):
    first, _, small = server.nodes
    in_a = space.template(golden=False, worker_selector=labelled(zone="a"))
    assert_no_room(space.actor(in_a, worker_selector=labelled(zone="b")), "zone=b")
    large = space.template(
        golden=False, worker_selector=labelled(zone="a"), limits={"memory_bytes": 2048 * MIB}
    )
    assert_no_room(space.actor(large, worker_selector=small.selector), "memory")

    actors = [space.actor(in_a, worker_selector=labelled(cpu="new")), space.actor(in_a)]
    assert [actor.resume() and server.node_of(actor) for actor in actors] == [first, small]
    assert_no_room(space.actor(in_a))


def test_memory_goes_to_the_node_that_has_it_or_else_to_a_cpu_that_can_run_it(server, space, template):
    home, twin, older = server.nodes
    actor = space.actor(template)
    # Whichever of two equal nodes it was on, it goes back.
    with server.placing_on(twin):
        actor.mark("kept")
    for node, other in [(twin, home), (home, twin)]:
        actor.suspend_to("LOCAL")
        assert_kept_memory_on(node, actor)
        assert actor.status.last_wake.fetched_bytes == 0
        actor.suspend()
        filler = space.actor(template, worker_selector=node.selector)
        filler.resume()
        assert_kept_memory_on(other, actor)
        assert actor.status.last_wake.fetched_bytes > 0
        filler.delete()

    # The only node with room could run its files but not its memory, so it waits.
    actor.suspend()
    fillers = [space.actor(template, worker_selector=node.selector) for node in (home, twin)]
    for filler in fillers:
        filler.resume()
    assert_no_room(actor)
    fillers[0].delete()
    assert_kept_memory_on(home, actor)

    # With no such CPU to wait for, it keeps its files, and says why that is all.
    actor.suspend()
    actor.update(worker_selector=older.selector)
    assert actor.marks() == ["", "kept", "kept"]
    assert "CPU" in actor.status.last_wake.reason
    # More features than were used do no harm.
    actor.mark("kept")
    actor.suspend()
    actor.update(worker_selector=home.selector)
    assert_kept_memory_on(home, actor)


def test_scaling_down_suspends_an_actor_that_has_nowhere_to_go(server, space, template):
    zone = ["--worker-label=zone=c"]
    leaving = server.add_node(*zone)
    actor = space.actor(template, worker_selector=labelled(zone="c"))
    actor.mark("kept")
    server.api.DrainWorker(worker=leaving.ref)
    assert (actor.marks(), server.node_of(actor)) == (["kept"] * 3, leaving)

    # Nor does it leave while it has the only copy.
    with server.store.outage():
        leaving.process.terminate()
        until(lambda: actor.status.upload_error, "an upload to fail", interval=0.1)
        assert leaving.is_running
    assert leaving.process.wait(PATIENCE) == 0
    server.remove(leaving)
    assert (actor.state, actor.status.HasField("crash")) == ("SUSPENDED", False)
    # It was running, so it needs no request to wake it.
    arriving = server.add_node(*zone)
    actor.wait_for("RUNNING")
    assert_kept_memory_on(arriving, actor)
    actor.delete()
    server.remove(arriving)


def test_a_drain_gives_an_actor_back_if_the_others_are_full(server, space, template):
    draining = server.add_node("--worker-label=zone=b")
    with server.placing_on(draining):
        actor = space.actor(template, worker_selector=labelled(zone="b"))
        actor.mark("kept")
    space.actor(template, worker_selector=labelled(zone="b")).resume()
    server.api.DrainWorker(worker=draining.ref)
    until(lambda: actor.status.wake_generation > 1, "a try to move it")
    assert_kept_memory_on(draining, actor)
    actor.delete()
    server.remove(draining)
