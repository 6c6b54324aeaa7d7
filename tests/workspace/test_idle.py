"""What keeps an actor from being idle, and what it is using."""

import signal
import socket
import time

import pytest

from rig.api import refused
from rig.atespace import MIB
from rig.egress import tcp
from rig.waiting import PATIENCE, until
from rig.workspace import Upload

IDLE = 0.4


def assert_left_awake(*actors):
    """Gives them an idle policy, and long enough for it to have acted several times over."""
    for actor in actors:
        actor.set_policy(freeze_after=IDLE, suspend_after=IDLE)
    before = [actor.status.wake_generation for actor in actors]
    time.sleep(4 * IDLE)
    assert [(actor.tier, actor.status.wake_generation) for actor in actors] == [
        ("RUNNING", it) for it in before
    ]


def test_commands_open_calls_and_cpu_use_are_activity(space):
    commanded, followed, writing, busy = actors = [space.launch() for _ in range(4)]
    sleeper = commanded.spawn(["sleep", "600"])
    reader = followed.exec(["sleep", "600"], background=True)
    upload = Upload(writing, "/data/file")
    spinner = busy.spawn("while :; do :; done", background=True)
    assert_left_awake(*actors)

    commanded.signal(sleeper, signal.SIGKILL)
    reader.stream.cancel()
    upload.finish()
    busy.signal(spinner, signal.SIGKILL)
    for actor in actors:
        actor.wait_for("SUSPENDED")


def test_a_background_command_and_a_watch_are_not(space):
    actor = space.launch()
    pid = actor.spawn(["cat"], open_input=True, background=True)
    watch = actor.call("WatchFiles", path="/data")
    next(watch)
    actor.set_policy(suspend_after=IDLE)
    with refused("UNAVAILABLE"):
        next(watch)
    actor.wait_for("SUSPENDED")
    actor.set_policy()
    actor.feed(pid, "alive", last=True)
    assert actor.attach(pid).finish().stdout == b"alive"


def test_a_command_is_still_activity_in_a_clone_and_after_a_wake_or_a_kill(apart):
    adopted = apart.launch()
    pid = adopted.spawn(["sleep", "600"])
    [clone] = adopted.fork("clone")
    apart.server.kill()
    apart.server.start()
    clone.resume()
    assert_left_awake(adopted, clone)
    for actor in (adopted, clone):
        actor.signal(pid, signal.SIGKILL)
    for actor in (adopted, clone):
        actor.wait_for("SUSPENDED")


def test_a_call_out_is_not_broken_while_it_waits_for_its_answer(apart):
    with socket.create_server(("127.0.0.1", 0)) as model:
        model.settimeout(PATIENCE)
        port = model.getsockname()[1]
        actor = apart.launch(egress_policy={"rules": [tcp("localhost", ports=[port])]})
        # Inside, the name would be the actor's own loopback, so it asks the gateway's DNS.
        address = actor.run("nslookup -type=a localhost | grep -o '198\\.1[89][0-9.]*'")
        pid = actor.spawn(["nc", address, str(port)], input="question", open_input=True, background=True)
        with model.accept()[0] as call:
            assert call.recv(100) == b"question"
            assert_left_awake(actor)
            call.sendall(b"answer")
    actor.wait_for("SUSPENDED")
    actor.set_policy()
    assert actor.attach(pid).expect("answer").stdout == b"answer"


def test_usage_follows_what_running_actors_do_and_wakes_none(api, space):
    actor, asleep = space.launch(), space.actor()
    [before] = api.ListUsage(atespace=space.name).actors
    assert (before.actor.name, before.limits.memory_bytes) == (actor.name, 512 * MIB)
    assert before.time.seconds == pytest.approx(time.time(), abs=60)
    actor.run("for file in /dev/shm/memory /data/disk; do dd if=/dev/zero of=$file bs=1M count=32; done")

    def grown():
        [now] = api.ListUsage(**actor.ref).actors
        growth = now.memory_bytes - before.memory_bytes, now.disk_bytes - before.disk_bytes
        return min(growth) > 24 * MIB and now

    after = until(grown, "its usage to grow")
    assert after.cpu_time.ToTimedelta() > before.cpu_time.ToTimedelta()
    assert after.cache_bytes > 0
    actor.demote("FROZEN")
    assert actor.name in [it.actor.name for it in api.ListUsage().actors]
    assert not api.ListUsage(**asleep.ref).actors
    assert (actor.tier, asleep.state) == ("FROZEN", "SUSPENDED")
