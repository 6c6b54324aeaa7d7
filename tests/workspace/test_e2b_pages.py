"""E2B's list of sandboxes, when it has many pages."""

import time

import pytest
from e2b import Sandbox, SandboxQuery, SandboxState

from rig.access import running
from rig.e2b import every, serving

CROWD = 3000


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    with running(tmp_path_factory, "--pool-memory", "0") as server, serving(server, "static") as space:
        yield space


def paused_forks(space, count, **metadata):
    """Their ids."""
    source = Sandbox.create(metadata=metadata)
    actor, forks = space.actor_of(source), []
    source.pause()
    for start in range(0, count, 1000):
        clones = [{"name": f"{actor.name}-{n}"} for n in range(start, min(start + 1000, count))]
        forks += space.server.api.ForkActor(actor=actor.ref, clones=clones).actors
    source.kill()
    return [it.metadata.uid.replace("-", "") for it in forks]


def ids(sandboxes):
    return [it.sandbox_id for it in sandboxes]


def test_later_pages_show_sandboxes_as_they_are_by_then(default):
    query = SandboxQuery(metadata={"group": "few"}, state=[SandboxState.PAUSED])
    made = paused_forks(default, 12, group="few")
    order = ids(every(Sandbox.list(query, order="asc")))
    assert sorted(order) == sorted(made)

    pages = Sandbox.list(query, limit=2, order="asc")
    assert ids(pages.next_items()) == order[:2]
    token = pages.next_token
    for gone in order[2:5]:
        Sandbox.kill(gone)
    Sandbox.connect(order[6])
    newest = paused_forks(default, 1, group="few")
    rest = [order[5], *order[7:], *newest]
    assert ids(every(pages)) == rest
    # A token can be used again, and another list does not disturb it.
    assert ids(every(Sandbox.list(query, limit=3, order="asc"))) == [*order[:2], *rest]
    assert ids(every(Sandbox.list(query, limit=2, order="asc", next_token=token))) == rest


def test_a_later_page_does_not_read_every_sandbox_again(default):
    made = paused_forks(default, CROWD, group="many")
    query = SandboxQuery(metadata={"group": "many"})
    pages, seconds = Sandbox.list(query, limit=1), []
    for _ in range(6):
        started = time.perf_counter()
        pages.next_items()
        seconds.append(time.perf_counter() - started)
    assert min(seconds[1:]) < seconds[0] / 5
    assert sorted(ids(every(Sandbox.list(query)))) == sorted(made)
