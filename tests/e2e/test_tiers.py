"""Where an actor's state is kept, and what the node gives up when memory is short."""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from rig.api import ate, policy, refused
from rig.waiting import until

MEMINFO = Path("/proc/meminfo")
TICKER = "(while :; do echo >>/data/ticks; sleep 0.02; done) &"


def memory(field):
    return int(re.search(rf"{field}: +(\d+)", MEMINFO.read_text())[1]) << 10


def woke_resident(actor):
    return actor.resume().actor.status.last_wake.tier == ate.WAKE_TIER_RESIDENT


def is_ticking(actor):
    return actor.from_outside('before=$(wc -c <ticks); sleep 0.5; [ "$(wc -c <ticks)" != "$before" ]')


@pytest.mark.parametrize("thaw", ["request", "resume", "hold"])
def test_a_frozen_actor_stands_still_and_thaws_without_a_write(actor, thaw):
    actor.sh(f"count=41; {TICKER}")
    running = actor.get()
    assert actor.demote("FROZEN").status.tier == ate.TIER_FROZEN
    assert (actor.state, actor.tier) == ("RUNNING", "FROZEN")
    assert not is_ticking(actor)

    {"request": actor.request, "resume": actor.resume, "hold": lambda: actor.hold(60)}[thaw]()
    assert (actor.tier, actor.get().metadata) == ("RUNNING", running.metadata)
    until(lambda: is_ticking(actor), "the workload to go on")
    assert actor.count() == 42


def test_every_operation_works_on_a_frozen_actor(actor):
    for count, operation in enumerate([actor.checkpoint, lambda: actor.suspend_to("LOCAL")], start=1):
        assert actor.count() == count
        actor.demote("FROZEN")
        operation()
    assert actor.count() == 3
    actor.demote("FROZEN")
    actor.revert()
    assert actor.count() == 3
    actor.demote("FROZEN")
    sandbox = actor.sandbox
    actor.delete()
    until(lambda: not sandbox.exists(), "its sandbox to go")


def test_a_busy_workload_is_unharmed_by_freezes(actor):
    churn = "while :; do dd if=/dev/zero of=/dev/null bs=8M count=1 2>&- || echo $? >>/tmp/deaths; done &"
    actor.sh(f"touch /tmp/deaths; {churn} {churn}")
    for turn in range(30):
        actor.demote("FROZEN")
        if turn % 10 == 0:
            actor.suspend()
        assert actor.sh("cat /tmp/deaths") == ""


def test_a_frozen_actor_survives_a_kill_and_a_stop(start_server):
    server = start_server()
    actor = server.shared.actor()
    assert actor.count() == 1
    actor.demote("FROZEN")
    server.kill()
    server.start()
    assert actor.count() == 2
    actor.demote("FROZEN")
    server.restart()
    assert actor.count() == 3


def test_a_resident_copy_stands_still_and_wakes_in_place(api, space, actor):
    actor.sh(f"count=41; {TICKER}")
    pid = actor.kernel_pid
    assert actor.suspend().actor.status.tier == ate.TIER_RESIDENT
    assert [it.status.tier for it in api.ListActors(atespace=space.name).actors] == [ate.TIER_RESIDENT]
    stat = Path(f"/proc/{pid}/stat")
    cpu_times = stat.read_text().split()[13:15]
    time.sleep(0.5)
    assert stat.read_text().split()[13:15] == cpu_times

    assert woke_resident(actor)
    assert (actor.kernel_pid, actor.count()) == (pid, 42)


@pytest.mark.parametrize("tier", ["LOCAL", "PACKED", "REMOTE"])
def test_an_evicted_actor_is_restored_and_fetches_only_what_it_must(actor, tier):
    actor.mark("kept")
    sandbox = actor.sandbox
    actor.suspend("SYNCHRONOUS")
    assert actor.demote(tier).status.tier == ate.Tier.Value(f"TIER_{tier}")
    until(lambda: not sandbox.exists(), "the resident copy to go")
    assert actor.tier == tier
    assert not woke_resident(actor)
    assert (actor.status.last_wake.fetched_bytes > 0) == (tier == "REMOTE")
    assert actor.marks() == ["kept"] * 3


def test_a_tier_must_suit_the_state(actor):
    with refused("FAILED_PRECONDITION"):
        actor.demote("FROZEN")
    actor.resume()
    with refused("FAILED_PRECONDITION"):
        actor.demote("LOCAL")
    for tier in ("UNSPECIFIED", "RUNNING", "RESIDENT"):
        with refused("INVALID_ARGUMENT", "tier"):
            actor.demote(tier)


@pytest.mark.parametrize("tier", ["RESIDENT", "LOCAL"])
def test_no_quick_copy_is_used_after_a_roll_back(space, tier):
    actor = space.actor(policy=policy(keep_snapshots=2))
    # Enough for the node to park its disk.
    actor.sh("mkdir /data/many; for n in $(seq 1500); do echo $n >/data/many/$n; done")
    actor.mark("old")
    actor.checkpoint()
    actor.mark("new")
    old, _ = actor.suspend().actor.status.snapshots
    if tier != "RESIDENT":
        actor.evict(tier)
    assert actor.tier == tier
    actor.roll_back(old.generation)
    assert not woke_resident(actor)
    assert actor.marks() == ["old"] * 3


def test_no_resident_copy_is_used_under_another_template(space, actor):
    actor.resume()
    actor.suspend("SYNCHRONOUS")
    assert actor.tier == "RESIDENT"
    actor.change_template(space.template(space.shell("version=2"), golden=False))
    assert not woke_resident(actor)
    assert actor.sh("echo $version") == "2"


def test_no_resident_copy_is_used_after_a_restart(start_server):
    server = start_server()
    actor = server.shared.actor()
    assert actor.count() == 1
    sandbox = actor.sandbox
    actor.suspend()
    assert actor.tier == "RESIDENT"
    server.kill()
    server.start()
    assert actor.state == "SUSPENDED"
    until(lambda: not sandbox.exists(), "the resident copy to go")
    assert not woke_resident(actor)
    assert actor.count() == 2


def test_a_resident_copy_that_has_died_is_only_a_slower_wake(actor):
    assert actor.count() == 1
    pid = actor.kernel_pid
    actor.suspend()
    os.kill(pid, signal.SIGKILL)
    assert actor.count() == 2


def test_resident_copies_stay_within_their_budget(start_server):
    space = start_server("--pool-memory", "256Mi").shared
    actors = [space.actor() for _ in range(3)]
    for actor in actors:
        actor.sh("count=41; head -c 48m /dev/zero | tr '\\0' x >/dev/shm/ballast")
        actor.suspend()
    until(lambda: actors[0].tier != "RESIDENT", "the oldest copy to be dropped")
    assert actors[-1].tier == "RESIDENT"
    assert [actor.count() for actor in actors] == [42] * 3


@contextlib.contextmanager
def reported_as_available(size, directory):
    """Stands in for a machine that fills up: this mount namespace sees another /proc/meminfo."""
    stand_in = directory / "meminfo"
    stand_in.write_text(re.sub(r"(MemAvailable: +)\d+", rf"\g<1>{size >> 10}", MEMINFO.read_text()))
    subprocess.run(["mount", "--bind", stand_in, MEMINFO], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", MEMINFO], check=True)


def test_pressure_takes_pools_then_resident_copies_then_frozen_actors(start_server, tmp_path):
    reserve = memory("MemAvailable") // 4
    server = start_server("--memory-reserve", str(reserve))
    running, frozen, resident = actors = [server.shared.actor() for _ in range(3)]
    for actor in actors:
        actor.mark("kept")
    owned = {actor.sandbox for actor in actors}
    frozen.demote("FROZEN")
    resident.suspend()
    until(lambda: set(server.sandboxes()) - owned, "the pools to fill")
    stages = []

    def all_given_up():
        held = {
            "frozen": frozen.state == "RUNNING",
            "resident": resident.tier == "RESIDENT",
            "pools": bool(set(server.sandboxes()) - owned),
        }
        left = [name for name in held if held[name]]
        if left not in stages:
            stages.append(left)
        return not left

    all_given_up()
    with reported_as_available(reserve - (1 << 20), tmp_path):
        until(all_given_up, "the node to give up what it can")
        frozen.wait_for("SUSPENDED")
    assert stages == [["frozen", "resident", "pools"], ["frozen", "resident"], ["frozen"], []]
    assert running.tier == "RUNNING"
    for actor in actors:
        assert actor.marks() == ["kept"] * 3


def test_a_wake_that_the_machine_has_no_memory_for_is_refused_and_loses_nothing(start_server, tmp_path):
    space = start_server().shared
    running, stored = space.actor(), space.actor()
    assert running.count() == stored.count() == 1
    stored.suspend_to("LOCAL")
    with reported_as_available(100 << 20, tmp_path):
        with refused("RESOURCE_EXHAUSTED", "100 MiB of memory available"):
            stored.resume()
        assert (stored.state, running.count()) == ("SUSPENDED", 2)
    assert stored.count() == 2


def test_a_node_that_is_always_short_keeps_only_running_actors(start_server):
    server = start_server("--memory-reserve", str(2 * memory("MemAvailable")))
    running, frozen = server.shared.actor(), server.shared.actor()
    assert running.count() == frozen.count() == 1
    pid = running.kernel_pid
    frozen.demote("FROZEN")
    frozen.wait_for("SUSPENDED")
    until(lambda: server.sandboxes() == [running.sandbox], "every other sandbox to go")
    assert (running.count(), frozen.count(), running.kernel_pid) == (2, 2, pid)


def test_overcommit_bounds_the_limits_of_running_actors(start_server, space):
    def three_large_actors(space):
        template = space.template(golden=False, limits={"memory_bytes": memory("MemTotal") * 6 // 10})
        return [space.actor(template) for _ in range(3)]

    assert all(actor.resume().resumed for actor in three_large_actors(space))

    first, second, third = three_large_actors(start_server("--overcommit", "1.5").shared)
    first.resume()
    second.resume()
    with refused("RESOURCE_EXHAUSTED"):
        third.resume()
    assert third.state == "SUSPENDED"
    first.suspend()
    assert third.resume().resumed
