"""Creating and starting actors in one call, one or many, and acting on them by label."""

import json

import pytest

from rig.access import outcome
from rig.actor import Actor
from rig.api import ate, names, ref, refused
from rig.atespace import MIB, Atespace
from rig.egress import http
from rig.waiting import until

POLICY = {"rules": [http("allowed.example")]}


def request(space, name="", key="", **fields):
    actor = {"metadata": space.named(name), "actor_template": ref(space.server.guest_template)} | fields
    return {"actor": actor, "idempotency_key": key}


def actors_in(space):
    return names(space.server.api.ListActors(atespace=space.name).actors)


def selecting(space, **labels):
    return {"atespace": space.name, "selector": {"match_labels": labels}}


def test_a_launch_names_an_actor_and_returns_it_running(api, space):
    records = [api.LaunchActor(**request(space)) for _ in range(2)]
    assert {it.status.state for it in records} == {ate.ACTOR_STATE_RUNNING}
    assert sorted(names(records)) == sorted(actors_in(space))
    with refused("ALREADY_EXISTS"):
        api.LaunchActor(**request(space, records[0].metadata.name))
    assert len(actors_in(space)) == 2


def test_the_egress_policy_is_in_force_from_the_first_instruction(server, api, space):
    # The gateway's DNS answers allowed names by itself, so nothing leaves.
    script = "for name in allowed other; do nslookup -type=a $name.example >/tmp/out; echo $?; done"
    image = {"reference": server.image("static"), "command": ["/bin/sh", "-c", script]}
    actor = space.launch(image=image, egress_policy=POLICY)
    until(lambda: actor.status.HasField("completion"), "the job to end")
    assert actor.logs().split() == ["0", "1"]
    [rule] = api.GetActorEgressPolicy(actor=actor.ref, name="default").rules
    assert rule.http.hostnames == ["allowed.example"]


def test_a_launch_that_is_refused_leaves_nothing(server, api, space):
    image = {"reference": server.image("static")}
    bare = {"actor": {"metadata": space.named("")}}
    for code, phrase, fields in [
        ("INVALID_ARGUMENT", "egress_policy", request(space) | {"egress_policy": {"rules": [http("A B")]}}),
        ("INVALID_ARGUMENT", "idempotency_key", request(space, key="k" * 257)),
        ("INVALID_ARGUMENT", "actor.metadata.name", request(space, "Not A Label")),
        ("INVALID_ARGUMENT", "actor_template", bare),
        ("INVALID_ARGUMENT", "image", request(space) | {"image": image}),
        ("INVALID_ARGUMENT", "image.reference", bare | {"image": {"reference": "no such"}}),
        ("INVALID_ARGUMENT", "image.env", bare | {"image": image | {"env": [{"name": "A=B"}]}}),
        ("FAILED_PRECONDITION", "missing", request(space, actor_template=space.named("missing"))),
    ]:
        with refused(code, phrase):
            api.LaunchActor(**fields)
    assert actors_in(space) == []
    assert not api.ListActorTemplates(atespace=space.name).actor_templates


@pytest.mark.parametrize("name", ["", "named"])
def test_launches_with_one_key_make_one_actor(server, api, space, background, name):
    same = request(space, name, "key", parameters={f"k{number}": "v" for number in range(20)})
    records = [call.result() for call in [background(api.LaunchActor, **same) for _ in range(8)]]
    [uid] = {it.metadata.uid for it in records}
    assert {it.status.state for it in records} == {ate.ACTOR_STATE_RUNNING}
    with refused("ALREADY_EXISTS", "key"):
        api.LaunchActor(**request(space, name, "key"))
    assert actors_in(space) == names(records[:1])

    Actor(server, records[0]).delete()
    assert api.LaunchActor(**same).metadata.uid != uid


def test_a_key_belongs_to_one_atespace_and_outlasts_a_restart(apart):
    server, other = apart.server, Atespace(apart.server)
    same = request(apart, key="key", parameters={f"k{number}": "v" for number in range(20)})
    first = Actor(server, server.api.LaunchActor(**same))
    assert server.api.LaunchActor(**request(other, key="key")).metadata.uid != first.uid
    other.empty()
    first.fork("fork")
    first.update(labels={"changed": "since"})
    server.kill()
    server.start()
    assert server.api.LaunchActor(**same).metadata.uid == first.uid


# Straight from an image


def test_an_actor_from_an_image_runs_only_the_guest_under_a_shared_template(server, api, space, background):
    image = {"reference": server.image("static").partition("@")[0], "env": [{"name": "A", "value": "b"}]}
    first, second = (call.result() for call in [background(space.launch, image=image) for _ in range(2)])
    assert first.status.last_wake.tier == ate.WAKE_TIER_COLD
    assert first.run("echo $A; pidof nginx; true") == "b"

    [template] = api.ListActorTemplates(atespace=space.name).actor_templates
    assert template.containers[0].image == server.image("static")
    assert (template.resources.limits.cpu_millicores, template.resources.limits.memory_bytes) == (
        1000,
        1 << 30,
    )
    assert {it.get().actor_template.name for it in (first, second)} == {template.metadata.name}
    second.write("/root/file", "kept")
    first.delete()
    second.suspend_to("LOCAL")
    assert second.read("/root/file") == b"kept"


def test_an_images_template_has_its_limits_and_does_not_keep_its_atespace(server, api):
    space, limits = Atespace(server), {"memory_bytes": 128 * MIB}
    actor = space.launch(image={"reference": server.image("static"), "limits": limits})
    [usage] = api.ListUsage(**actor.ref).actors
    assert (usage.limits.cpu_millicores, usage.limits.memory_bytes) == (1000, 128 * MIB)
    with refused("FAILED_PRECONDITION"):
        api.DeleteAtespace(atespace={"name": space.name})
    assert actor.run("echo unharmed") == "unharmed"
    actor.delete()
    api.DeleteAtespace(atespace={"name": space.name})
    assert space.name not in [it.metadata.atespace for it in api.ListActorTemplates().actor_templates]


# Many at once


def test_a_batch_gives_a_result_for_each(server, api, space):
    space.actor(name="taken")
    batch = [request(space, name, parameters={"me": name}) for name in ("a", "taken", "b")]
    batch += [request(space, key="twice")] * 2
    results = sorted(api.LaunchActors(actors=batch), key=lambda it: it.index)
    assert [(it.index, it.code) for it in results] == [(0, 0), (1, 6), (2, 0), (3, 0), (4, 0)]
    assert (results[1].actor.metadata.name, "taken" in results[1].message) == ("taken", True)
    assert results[3].actor.metadata.uid == results[4].actor.metadata.uid
    assert json.loads(Actor(server, results[2].actor).read("/.hibernal/actor/parameters.json")) == {"me": "b"}


def test_a_batch_is_checked_whole_before_any_of_it_starts(api, space):
    with refused("INVALID_ARGUMENT", "actors[1]"):
        list(api.LaunchActors(actors=[request(space), request(space, "Not A Label")]))
    with refused("INVALID_ARGUMENT", "actors"):
        list(api.LaunchActors(actors=[request(space)] * 10_001))
    assert actors_in(space) == []


def test_a_batch_waits_for_room_and_one_launch_does_not(apart):
    server, api = apart.server, apart.server.api
    results = api.LaunchActors(actors=[request(apart, labels={"batch": "yes"})] * 6)
    first = [next(results) for _ in range(4)]
    with refused("RESOURCE_EXHAUSTED"):
        apart.launch(name="single")
    assert "single" not in actors_in(apart)

    Actor(server, first[0].actor).suspend()
    fifth = next(results)
    Actor(server, first[1].actor).delete()
    done = [*first, fifth, *results]
    assert sorted((it.index, it.code) for it in done) == [(index, 0) for index in range(6)]
    assert {it.actor.status.state for it in done} == {ate.ACTOR_STATE_RUNNING}
    assert len(actors_in(apart)) == 5


def test_a_batch_does_not_wait_for_room_that_cannot_come(server, api, space):
    api.SetQuota(atespace={"name": space.name}, quota={"memory_bytes": MIB})
    results = api.LaunchActors(actors=[request(space)] * 9)
    assert [result.code for result in results] == [8] * 9
    assert actors_in(space) == []


def test_a_cancelled_batch_leaves_none_that_it_had_not_begun(apart):
    api = apart.server.api
    results = api.LaunchActors(actors=[request(apart)] * 50)
    launched = names(next(results).actor for _ in range(4))
    results.cancel()
    until(lambda: sorted(actors_in(apart)) == sorted(launched), "those that waited to go")
    api.DeleteActor(actor=apart.named(launched[0]))
    apart.launch(name="later")
    assert sorted(actors_in(apart)) == sorted([*launched[1:], "later"])


def test_a_batch_of_jobs_gets_through_a_worker_that_is_too_small_for_it(apart):
    server, image = apart.server, {"reference": apart.server.image("static")}
    jobs = [
        {"actor": {"metadata": apart.named(f"job-{it}")}, "image": image | {"command": ["false"]}}
        for it in range(7)
    ]
    assert [it.code for it in server.api.LaunchActors(actors=jobs)] == [0] * 7

    def statuses():
        return [it.status.completion.exit_code for it in server.api.ListActors(atespace=apart.name).actors]

    until(lambda: statuses() == [1] * 7, "every job to complete")


@pytest.mark.parametrize("quota", [{"memory_bytes": 512 * MIB}, {"actors": 1}], ids=["memory", "actors"])
def test_a_batch_waits_for_a_quota(server, api, space, quota):
    api.SetQuota(atespace={"name": space.name}, quota=quota)
    results = api.LaunchActors(actors=[request(space)] * 2)
    first = next(results)
    with refused("RESOURCE_EXHAUSTED", "quota"):
        space.launch()
    Actor(server, first.actor).delete()
    assert [it.code for it in (first, *results)] == [0, 0]
    assert len(actors_in(space)) == 1


def test_actors_are_deleted_by_label(server, api, space):
    labels = {"run": "1", "kind": "rollout"}
    doomed = [space.launch(labels=labels), *(space.actor(labels=labels) for _ in range(5))]
    kept, elsewhere = space.actor(labels={"run": "1"}), Atespace(server).actor(labels=labels)
    with refused("INVALID_ARGUMENT", "selector"):
        list(api.DeleteActors(**selecting(space)))
    results = list(api.DeleteActors(**selecting(space, **labels)))
    assert sorted((it.index, it.code) for it in results) == [(index, 0) for index in range(6)]
    assert {it.actor.metadata.uid for it in results} == {it.uid for it in doomed}
    assert (actors_in(space), outcome(elsewhere.delete)) == ([kept.name], "OK")
    assert list(api.DeleteActors(**selecting(space, **labels))) == []


def test_actors_are_moved_to_a_template_by_label(server, api, space):
    new = space.template(space.guest(env=[{"name": "VERSION", "value": "2"}]), golden=False)
    unfit = space.template(space.guest(volume_mounts=[]), volumes=[], golden=False)
    running, asleep = (space.launch(labels={"move": "yes"}) for _ in range(2))
    stuck, other = space.launch(unfit, labels={"move": "yes"}), space.actor(server.guest_template)
    for actor in (running, asleep):
        actor.write("/root/file", actor.name)
    asleep.suspend()

    results = api.MoveActors(**selecting(space, move="yes"), actor_template=ref(new))
    failed = {it.actor.metadata.name: it.code != 0 for it in results}
    assert failed == {running.name: False, asleep.name: False, stuck.name: True}
    assert [it.state for it in (running, asleep, stuck)] == ["RUNNING", "SUSPENDED", "RUNNING"]
    for actor in (running, asleep):
        assert actor.run("echo $VERSION $(cat /root/file)") == f"2 {actor.name}"
    assert other.get().actor_template.name == server.guest_template.metadata.name
