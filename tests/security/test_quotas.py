"""Limits on an atespace's actors, memory and stored bytes."""

from collections import Counter

import pytest

from rig.access import outcome, running
from rig.api import ate, ref, refused
from rig.atespace import MIB, Atespace, unique
from rig.waiting import until

DEFAULT = ate.Quota(actors=50, memory_bytes=8 << 30, stored_bytes=1 << 30)
# The limit of the shell template.
ONE_ACTOR = 512 * MIB


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--default-quota", "actors=50,memory=8Gi,stored=1Gi", "--parked-request-budget", "200ms"]
    with running(tmp_path_factory, *flags) as server:
        yield server


def limit(space, **quota):
    return space.server.api.SetQuota(atespace={"name": space.name}, quota=quota or None)


def used(space):
    return space.server.api.GetQuota(atespace={"name": space.name}).used


def outcomes(background, calls):
    return Counter(each.result() for each in [background(outcome, call) for call in calls])


def test_a_quota_replaces_the_servers_default_until_it_is_unset(api, space):
    status = api.GetQuota(atespace={"name": space.name})
    assert (status.limit, status.used) == (DEFAULT, ate.Quota())
    assert limit(space, actors=1).limit == ate.Quota(actors=1)
    assert api.GetAtespace(atespace={"name": space.name}).quota.actors == 1
    assert limit(space).limit == DEFAULT
    with refused("INVALID_ARGUMENT", "quota.actors"):
        limit(space, actors=-1)
    with refused("NOT_FOUND"):
        api.SetQuota(atespace={"name": "missing"})


def test_actors_are_counted_at_create_and_fork(server, api, space):
    limit(space, actors=3)
    first, second = space.actor(), space.actor()
    with refused("RESOURCE_EXHAUSTED", "quota", "actors"):
        first.fork("one", "two")
    assert used(space).actors == 2
    first.fork("one")
    spec = {"metadata": space.named("more"), "actor_template": ref(server.shell_template)}
    for package in (api, api.legacy):
        with refused("RESOURCE_EXHAUSTED", "quota", "actors"):
            package.CreateActor(actor=spec)

    Atespace(server).actor().delete()
    second.delete()
    space.actor()
    assert used(space).actors == 3


def test_an_actor_that_is_named_like_a_golden_one_counts_too(space):
    template = space.template(golden=False)
    space.actor(template, template.metadata.uid)
    assert used(space).actors == 1


def test_concurrent_creates_and_forks_fill_the_quota_exactly(api, space, background):
    limit(space, actors=9)
    sources = [space.actor() for _ in range(4)]
    forks = [lambda it=it: it.fork(unique("fork")) for it in sources]
    assert outcomes(background, forks + [space.actor] * 20) == {"OK": 5, "RESOURCE_EXHAUSTED": 19}
    assert len(api.ListActors(atespace=space.name).actors) == used(space).actors == 9


def test_memory_is_counted_while_an_actor_runs(space):
    limit(space, memory_bytes=ONE_ACTOR)
    first, second = space.actor(), space.actor()
    first.resume()
    assert used(space).memory_bytes == ONE_ACTOR
    for wake in (second.resume, lambda: second.hold(60)):
        with refused("RESOURCE_EXHAUSTED", "quota", "memory"):
            wake()
    assert (second.request().status_code, second.state) == (503, "SUSPENDED")
    first.demote("FROZEN")
    assert outcome(second.resume) == "RESOURCE_EXHAUSTED"

    first.suspend()
    assert used(space).memory_bytes == 0
    assert second.count() == 1
    # Still resident, it needs room all the same.
    assert outcome(first.resume) == "RESOURCE_EXHAUSTED"
    second.send("exit 1")
    second.wait_for("CRASHED")
    assert first.count() == 1
    first.delete()
    assert used(space).memory_bytes == 0


def test_concurrent_wakes_fill_the_quota_exactly(space, background):
    limit(space, memory_bytes=2 * ONE_ACTOR + MIB)
    actors = [space.actor() for _ in range(8)]
    assert outcomes(background, [it.resume for it in actors]) == {"OK": 2, "RESOURCE_EXHAUSTED": 6}
    assert Counter(it.state for it in actors) == {"RUNNING": 2, "SUSPENDED": 6}


def test_over_its_stored_bytes_an_atespace_can_only_suspend_and_delete(space, background):
    big, awake, asleep = (space.actor() for _ in range(3))
    awake.mark("kept")
    big.fill(mib=4)
    big.suspend("SYNCHRONOUS")
    until(lambda: used(space).stored_bytes >= 12 * MIB, "the snapshot to be counted")
    assert used(space).stored_bytes <= sum(space.server.stored(space.name).values())
    limit(space, stored_bytes=10 * MIB)

    growth = [space.actor, space.template, asleep.resume, awake.checkpoint, lambda: big.fork("fork")]
    for call in growth:
        with refused("RESOURCE_EXHAUSTED", "quota", "stored"):
            call()
    assert outcomes(background, [space.actor, space.template] * 4) == {"RESOURCE_EXHAUSTED": 8}
    assert awake.marks() == ["kept"] * 3
    awake.suspend("SYNCHRONOUS")

    big.delete()
    until(lambda: outcome(awake.resume) == "OK", "the deleted bytes to be given back", interval=0.1)
    assert awake.marks() == ["kept"] * 3
