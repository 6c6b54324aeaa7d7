"""Wakes, suspends and deletes at a set time or on a schedule."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from rig.access import outcome
from rig.api import ate, refused
from rig.waiting import until

EVERY_SECOND = "* * * * * *"


def after(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def note(file):
    return ["/bin/sh", "-c", f"echo $EPOCHREALTIME >>{file}"]


def rings(actor, file):
    return [float(line) for line in actor.run(f"cat {file} 2>&-; true").split()]


def test_each_action_happens_once_and_not_before_its_time(server, space):
    due = after(1)

    def alarm(action, **fields):
        return [{"name": "once", "time": due, "action": f"ALARM_ACTION_{action}"} | fields]

    woken = space.actor(server.guest_template, alarms=alarm("WAKE", command=note("/data/rings")))
    plain = space.actor(server.guest_template, alarms=alarm("UNSPECIFIED"))
    deleted = space.actor(server.guest_template, alarms=alarm("DELETE"))
    later = space.actor(server.guest_template, alarms=alarm("WAKE", time=after(3600)))
    suspended = space.launch()
    suspended.update(alarms=alarm("SUSPEND", fidelity="SNAPSHOT_FIDELITY_ROOTFS"))

    assert plain.wait_for("RUNNING").last_wake.time.ToDatetime(UTC) >= due
    woken.wait_for("RUNNING")
    [rang] = until(lambda: rings(woken, "/data/rings"), "the command")
    assert rang >= due.timestamp() - 0.1
    assert "alarm-once" in [process.command.tag for process in woken.processes().values()]
    until(lambda: outcome(deleted.get) == "NOT_FOUND", "the delete")
    suspended.wait_for("SUSPENDED")
    until(lambda: not any(it.get().alarms for it in (woken, plain, suspended)), "the alarms to be removed")
    assert suspended.resume().actor.status.last_wake.fidelity == ate.SNAPSHOT_FIDELITY_ROOTFS
    assert (later.state, len(later.get().alarms)) == ("SUSPENDED", 1)


def test_a_schedule_rings_again_and_its_runs_never_overlap(server, space):
    slow = ["/bin/sh", "-c", "echo 1 >>/data/slow; sleep 600"]
    alarms = [
        {"name": "quick", "cron": EVERY_SECOND, "command": note("/data/quick")},
        {"name": "slow", "cron": EVERY_SECOND, "command": slow},
        {"name": "broken", "cron": EVERY_SECOND, "command": ["/missing"]},
    ]
    actor = space.actor(server.guest_template, alarms=alarms)
    actor.wait_for("RUNNING")
    until(lambda: len(rings(actor, "/data/quick")) >= 3, "three rings", interval=0.2)
    assert rings(actor, "/data/slow") == [1]
    assert [alarm.name for alarm in actor.get().alarms] == ["quick", "slow", "broken"]


def test_an_alarm_that_cannot_ring_holds_up_no_other(server, api, space):
    api.SetQuota(atespace={"name": space.name}, quota={"memory_bytes": 1})
    delete = {"name": "delete", "time": after(1), "action": "ALARM_ACTION_DELETE"}
    actor = space.actor(server.guest_template, alarms=[{"name": "wake", "time": after(0)}, delete])
    until(lambda: outcome(actor.get) == "NOT_FOUND", "the delete")


def test_memory_is_left_out_of_an_actor_that_is_suspended_already(server, space):
    by_alarm, by_verb = space.launch(), space.launch()
    by_alarm.suspend()
    by_verb.suspend()
    alarm = {"name": "a", "time": after(0), "action": "ALARM_ACTION_SUSPEND"}
    by_alarm.update(alarms=[alarm | {"fidelity": "SNAPSHOT_FIDELITY_ROOTFS"}])
    server.cli("suspend", "actor", by_verb.name, "-a", space.name, "--keep", "rootfs")
    until(lambda: not by_alarm.get().alarms, "the alarm")
    for actor in (by_alarm, by_verb):
        assert actor.resume().actor.status.last_wake.fidelity == ate.SNAPSHOT_FIDELITY_ROOTFS


def test_an_alarm_that_is_moved_or_removed_does_not_ring(server, space):
    def change_in_time():
        due = after(1)
        actors = [space.actor(server.guest_template, alarms=[{"name": "a", "time": due}]) for _ in range(3)]
        actors[0].update(alarms=[{"name": "a", "time": after(3600)}])
        actors[1].update(alarms=[])
        return after(0) < due and actors

    moved, removed, witness = until(change_in_time, "the updates to come before the time")
    witness.wait_for("RUNNING")
    assert (moved.state, removed.state) == ("SUSPENDED", "SUSPENDED")


@pytest.mark.parametrize(
    ("cron", "zone", "hour", "minute"),
    [("30 9 * * *", "", 9, 30), ("30 9 * * *", "Asia/Kolkata", 4, 0), ("@daily", "Asia/Tokyo", 15, 0)],
)
def test_the_server_says_when_a_schedule_next_rings(space, cron, zone, hour, minute):
    before = datetime.now(UTC)
    [alarm] = space.actor(alarms=[{"name": "a", "cron": cron, "time_zone": zone}]).get().alarms
    rings_at = alarm.time.ToDatetime(UTC)
    assert (rings_at.hour, rings_at.minute, rings_at.second) == (hour, minute, 0)
    assert before < rings_at <= after(24 * 3600)


DAILY = {"name": "a", "cron": "@daily"}


@pytest.mark.parametrize(
    "alarms",
    [
        [{"name": "a"}],
        [DAILY | {"name": "Not A Label"}],
        [DAILY | {"cron": "61 * * * *"}],
        [DAILY | {"cron": "0 0 30 2 *"}],
        [DAILY | {"time_zone": "Nowhere/City"}],
        [DAILY | {"action": "ALARM_ACTION_DELETE", "command": ["true"]}],
        [DAILY, DAILY],
        [DAILY | {"name": f"a{number}"} for number in range(17)],
    ],
    ids=["no-time", "name", "cron", "never", "zone", "command", "twice", "many"],
)
def test_a_wrong_alarm_is_refused(space, alarms):
    with refused("INVALID_ARGUMENT", "actor.alarms"):
        space.actor(alarms=alarms)


def test_alarms_outlast_the_server_and_a_missed_one_rings_late(apart):
    server, template = apart.server, apart.server.guest_template
    ticking = apart.actor(
        template, alarms=[{"name": "a", "cron": EVERY_SECOND, "command": note("/data/rings")}]
    )
    ticking.wait_for("RUNNING")
    missed = apart.actor(template, alarms=[{"name": "a", "time": after(1), "command": note("/data/rings")}])
    server.kill()
    time.sleep(2)
    restarted = time.time()
    server.start()

    missed.wait_for("RUNNING")
    until(lambda: not missed.get().alarms and rings(missed, "/data/rings"), "the late ring")

    def since():
        return [at for at in rings(ticking, "/data/rings") if at > restarted]

    times = until(lambda: len(found := since()) >= 2 and found, "the schedule to go on", interval=0.2)
    # One late ring and then one for each second that has begun, with none for each that was missed.
    assert len(times) <= 1 + int(times[-1]) - int(restarted)
    assert len(rings(missed, "/data/rings")) == 1
