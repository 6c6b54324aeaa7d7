"""What an actor prints."""

import pytest

from rig.api import refused
from rig.atespace import MIB


def test_both_streams_are_kept_in_order(space):
    actor = space.cold_actor(space.shell(r"echo out; echo err >&2; printf 'raw \377\n'"))
    actor.resume()
    actor.suspend()
    lines = list(actor.log_lines())
    assert [line.text for line in lines] == [b"out\n", b"err\n", b"raw \xff\n"]
    assert {line.container for line in lines} == {"main"}
    assert all(line.time.seconds >= actor.get().metadata.create_time.seconds for line in lines)


def test_logs_can_be_read_in_every_state_without_waking_the_actor(actor):
    assert actor.logs() == ""
    actor.sh("echo one >&3")
    actor.suspend()
    assert (actor.logs(), actor.state) == ("one\n", "SUSPENDED")
    actor.send("echo two >&3; printf unfinished >&3; exit 1")
    actor.wait_for("CRASHED")
    assert actor.logs() == "one\ntwo\nunfinished"
    assert actor.logs(source="LOG_SOURCE_LIFECYCLE").lower().count("crash") == 1
    actor.delete()
    with refused("NOT_FOUND"):
        actor.logs()


def test_following_goes_on_across_suspends_and_ends_with_the_actor(actor):
    actor.sh("echo 0 >&3")
    followed = actor.log_lines(follow=True)
    assert next(followed).text == b"0\n"
    for number in (1, 2, 3):
        actor.suspend()
        if number != 2:
            actor.evict("LOCAL")
        actor.sh(f"echo {number} >&3")
        assert next(followed).text == b"%d\n" % number
    actor.delete()
    assert list(followed) == []


def test_one_containers_lines_can_be_chosen(space):
    actor = space.cold_actor(space.shell("echo first"), space.shell("echo second", 81, name="side"))
    actor.resume()
    actor.suspend()
    assert sorted(actor.logs().split()) == ["first", "second"]
    assert actor.logs(container="side") == "second\n"


def test_logs_are_bounded_and_keep_the_newest_lines(server, actor):
    # A follower that never reads must not hold the workload up.
    stalled = server.api.StreamLogs(actor=actor.ref, follow=True)
    actor.sh("echo oldest >&3; head -c 12m /dev/zero | tr '\\0' x >&3")
    actor.sh("yes $(printf %01000d 0) | head -n 12000 >&3; echo newest >&3")
    actor.suspend()
    stalled.cancel()
    logs = actor.logs()
    assert logs.endswith("0\nnewest\n")
    assert "oldest" not in logs
    assert MIB < len(logs) <= 8 * MIB
    assert sum(file.stat().st_size for file in (server.data_dir / "logs" / actor.uid).iterdir()) <= 9 * MIB


@pytest.mark.parametrize("save", ["suspend", "checkpoint"])
def test_a_snapshot_loses_no_line_that_the_node_had_yet_to_read(actor, save):
    # Long lines would be read at once. Each of these takes 40 bytes of the log's rate.
    actor.sh("head -c 160000 /dev/zero | tr '\\0' '\\n' >&3; echo last >&3")
    getattr(actor, save)()
    assert actor.logs(tail=1) == "last\n"


def test_a_tail_gives_the_last_lines_and_then_follows_with_no_gap(server, actor):
    actor.sh("seq 30000 >&3")
    actor.wait_for_log("30000\n")
    for count in (0, 2, 20000, 100000):
        assert actor.logs(tail=count).split() == [str(it) for it in range(max(30000 - count, 0) + 1, 30001)]
    assert server.cli("logs", actor.name, "-a", actor.ref["atespace"], "--tail", "1").stdout == "30000\n"
    follower = actor.log_lines(tail=1, follow=True)
    assert next(follower).text == b"30000\n"
    actor.sh("echo later >&3")
    assert next(follower).text == b"later\n"
    with refused("INVALID_ARGUMENT", "tail"):
        actor.logs(tail=-1)


def test_the_lifecycle_log_tells_of_forks_and_rollbacks(actor):
    actor.resume()
    generation = actor.checkpoint().status.snapshots[-1].generation
    actor.roll_back(generation)
    actor.fork("one", "two")
    told = actor.logs(source="LOG_SOURCE_LIFECYCLE").splitlines()
    assert f"rolled back to snapshot {generation}" in told
    assert told[-2:] == [
        f"will wake from snapshot {actor.status.snapshots[-1].generation}",
        "forked into one, two",
    ]
