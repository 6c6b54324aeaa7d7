"""Snapshots of a running actor, going back to one, and forks."""

import time

import pytest

from rig.api import ate, names, policy, ref, refused
from rig.paths import WORKLOADS
from rig.snapshots import is_stored
from rig.waiting import until


def generations(actor):
    return [snapshot.generation for snapshot in actor.status.snapshots]


def test_a_checkpoint_leaves_the_actor_running(actor):
    actor.mark("saved")
    pid, wake = actor.kernel_pid, actor.status.last_wake
    status = actor.checkpoint("SYNCHRONOUS").status
    [snapshot] = status.snapshots
    assert (status.state, status.last_wake, actor.kernel_pid) == (ate.ACTOR_STATE_RUNNING, wake, pid)
    assert (snapshot.generation, is_stored(snapshot)) == (2, True)
    assert actor.marks() == ["saved"] * 3

    actor.mark("unsaved")
    actor.revert()
    assert actor.marks() == ["saved"] * 3


def test_only_a_running_actor_can_be_checkpointed(actor):
    with refused("FAILED_PRECONDITION"):
        actor.checkpoint()
    assert actor.state == "SUSPENDED"


def test_periodic_checkpoints_spare_open_requests_and_stop_with_activity(space, background):
    actor = space.actor(policy=policy(checkpoint_every=1))
    actor.mark("saved")
    waiting = background(actor.sh, "echo begun >&3; until [ -e /data/go ]; do sleep 0.2; done; echo ended")
    actor.wait_for_log("begun")
    enough = actor.status.last_assigned_generation + 2
    until(lambda: actor.status.last_assigned_generation >= enough, "two checkpoints")
    assert actor.from_outside("touch go")
    assert waiting.result() == "ended"

    def at_rest():
        before = actor.status.last_assigned_generation
        time.sleep(2)
        return actor.status.last_assigned_generation == before

    until(at_rest, "checkpoints of an idle actor to stop")
    assert actor.state == "RUNNING"
    actor.revert()
    assert (actor.marks(), actor.sh("ls /data/go")) == (["saved"] * 3, "/data/go")


def test_writes_through_a_shared_mapping_are_caught(server, space):
    command = ["python3", "-c", (WORKLOADS / "mapped.py").read_text()]
    container = space.shell(image=server.image("python"), command=command)
    actor = space.actor(space.template(container, golden=False), policy=policy(keep_snapshots=4))
    saved = {}
    steps = [actor.checkpoint, actor.checkpoint, actor.suspend, actor.suspend]
    for number, save in enumerate(steps):
        assert actor.request("POST", content=f"word{number}").status_code == 204
        save()
        saved[actor.status.last_assigned_generation] = f"word{number}"
    for generation, word in saved.items():
        actor.roll_back(generation)
        actor.evict("PACKED")
        assert actor.request().text.split() == [word, word]


def test_a_file_rewritten_with_its_old_size_and_time_is_caught(actor):
    rewrite = "for f in /root/file /data/file; do echo {} 1<>$f; touch -d 2001-02-03 $f; done"
    actor.sh(rewrite.format("old"))
    actor.checkpoint()
    actor.sh(rewrite.format("new"))
    actor.suspend_to("PACKED")
    assert actor.marks()[1:] == ["new", "new"]


def test_the_last_snapshots_are_kept_and_each_can_be_gone_back_to(space):
    actor = space.actor(space.template(policy=policy(keep_snapshots=3)))
    for generation in (2, 3, 4, 5):
        actor.mark(generation)
        (actor.suspend if generation % 2 else actor.checkpoint)("SYNCHRONOUS")
    assert generations(actor) == [3, 4, 5]
    with refused("NOT_FOUND", "2"):
        actor.roll_back(2)

    # From SUSPENDED, RUNNING and CRASHED. What is gone back to becomes the newest.
    assert actor.roll_back(3).status.state == ate.ACTOR_STATE_SUSPENDED
    assert (actor.marks(), generations(actor)) == (["3"] * 3, [4, 5, 6])
    assert actor.roll_back(4).status.state == ate.ACTOR_STATE_SUSPENDED
    assert (actor.marks(), generations(actor)) == (["4"] * 3, [5, 6, 7])
    actor.send("exit 1")
    actor.wait_for("CRASHED")
    assert not actor.roll_back(6).status.HasField("crash")
    actor.evict("REMOTE")
    assert actor.marks() == ["3"] * 3


@pytest.mark.parametrize("keep", [-1, 15])
def test_the_number_kept_is_bounded(space, keep):
    with refused("INVALID_ARGUMENT", "policy.keep_snapshots"):
        space.actor(policy=policy(keep_snapshots=keep))


def test_the_snapshot_from_before_a_template_change_can_be_gone_back_to(api, space):
    old = space.template(space.shell("version=1"))
    actor = space.actor(old)
    actor.mark("before")
    [before] = actor.suspend("SYNCHRONOUS").actor.status.snapshots
    actor.change_template(space.template(space.shell("version=2"), golden=False))
    api.DeleteActorTemplate(actor_template=ref(old))
    for _ in range(2):
        actor.mark("after")
        actor.suspend("SYNCHRONOUS")
    assert generations(actor) == [before.generation, before.generation + 2]

    assert actor.roll_back(before.generation).actor_template.name == old.metadata.name
    for _ in range(2):
        assert (actor.marks(), actor.sh("echo $version")) == (["before"] * 3, "1")
        actor.suspend_to("PACKED")


@pytest.mark.parametrize("state", ["RUNNING", "SUSPENDED"])
def test_forks_share_a_past_and_nothing_after_it(space, state):
    source = space.actor(policy=policy(keep_snapshots=2), worker_selector={"match_labels": {"pool": "a"}})
    source.mark("shared")
    if state == "SUSPENDED":
        source.suspend()
    forks = source.fork("a", "b", "c")
    assert ([fork.name for fork in forks], source.state) == (["a", "b", "c"], state)

    for fork in forks:
        record, original = fork.get(), source.get()
        [seed] = record.status.snapshots
        assert (fork.state, seed.generation, seed.owner) == ("SUSPENDED", 1, ate.SNAPSHOT_OWNER_TAG)
        for field in ("actor_template", "worker_selector", "policy"):
            assert getattr(record, field) == getattr(original, field)
    family = [source, *forks]
    assert len({actor.sh("head -c 16 /dev/urandom | md5sum") for actor in family}) == 4
    for actor in family:
        assert actor.marks() == ["shared"] * 3
        assert actor.sh("cat /run/ate/name /run/ate/uid") == actor.name + actor.uid
        actor.mark(actor.name)
        actor.suspend_to("PACKED")
    for actor in family:
        assert actor.marks() == [actor.name] * 3


def test_a_fork_makes_all_its_clones_or_none(api, space, actor):
    actor.resume()
    with refused("ALREADY_EXISTS", actor.name):
        actor.fork("free", actor.name)
    for bad in ([], ["twice", "twice"], ["Upper"], [f"n{number}" for number in range(1001)]):
        with refused("INVALID_ARGUMENT", "names"):
            actor.fork(*bad)
    assert names(api.ListActors(atespace=space.name).actors) == [actor.name]
