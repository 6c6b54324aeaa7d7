"""An actor's states, and every way from one to another."""

import os
import signal

import pytest

from rig.api import ate, refused
from rig.atespace import MIB, probe
from rig.waiting import until


def crash(actor):
    actor.send("exit 1")
    actor.wait_for("CRASHED")


@pytest.fixture(params=["SUSPENDED", "RUNNING", "CRASHED"])
def settled(request, actor):
    """An actor with a snapshot in which the count is 1, in each state that lasts."""
    actor.count()
    actor.suspend("SYNCHRONOUS")
    if request.param != "SUSPENDED":
        assert actor.count() == 2
    if request.param == "CRASHED":
        crash(actor)
    assert actor.state == request.param
    return actor


def test_resume_and_suspend_may_be_repeated(actor):
    created = actor.get()
    assert actor.suspend().actor == created

    first, second = actor.resume(), actor.resume()
    assert (first.resumed, second.resumed) == (True, False)
    assert first.actor == second.actor == actor.get()
    assert actor.state == "RUNNING"

    first, second = actor.suspend("SYNCHRONOUS").actor, actor.suspend().actor
    assert first == second == actor.get()
    assert actor.state == "SUSPENDED"
    assert not first.status.HasField("worker_assignment")


def test_a_crashed_actor_cannot_be_resumed_or_suspended(actor):
    crash(actor)
    for call in (actor.resume, actor.suspend):
        with refused("FAILED_PRECONDITION"):
            call()
    assert actor.request().status_code == 503
    assert actor.state == "CRASHED"


def test_revert_goes_back_to_the_last_snapshot(settled):
    status = settled.revert().actor.status
    assert status.state == ate.ACTOR_STATE_SUSPENDED
    assert not status.HasField("crash")
    assert not status.HasField("worker_assignment")
    assert settled.count() == 2


def test_revert_needs_something_to_discard(space):
    actor = space.cold_actor()
    with refused("FAILED_PRECONDITION"):
        actor.revert()
    assert actor.count() == 1
    actor.revert()
    assert actor.count() == 1


def test_delete_works_from_every_state_and_frees_the_name(server, space, settled):
    assert settled.delete().metadata.uid == settled.uid
    with refused("NOT_FOUND"):
        settled.get()
    assert settled.request().status_code == 404
    assert not (server.data_dir / "logs" / settled.uid).exists()
    stored = server.data_dir / "storage/atespaces" / space.name / "actors" / settled.uid
    until(lambda: not stored.exists(), "its snapshots to be collected")

    successor = space.actor(name=settled.name)
    assert successor.uid != settled.uid
    assert successor.count() == 1


def test_only_a_suspended_actor_can_change_its_template(api, space, settled):
    other = space.template(golden=False)
    if settled.state == "SUSPENDED":
        assert settled.change_template(other).actor_template.name == other.metadata.name
    else:
        with refused("FAILED_PRECONDITION"):
            settled.change_template(other)
    record = settled.get()
    record.worker_selector.match_labels["may"] = "change"
    assert api.UpdateActor(actor=record).worker_selector == record.worker_selector


def test_one_operation_runs_at_a_time(gated, runsc, background):
    actor = gated.shared.actor()
    for operation, verb, state in [
        (actor.resume, "restore", "RESUMING"),
        (actor.suspend, "checkpoint", "SUSPENDING"),
    ]:
        with runsc.gate(f"before-{verb}") as reached:
            first = background(operation)
            reached()
            assert actor.state == state
            for overlapping in (actor.resume, actor.suspend, actor.revert, actor.delete):
                with refused("ABORTED"):
                    overlapping()
            with refused("ABORTED"):
                gated.api.UpdateActor(actor=actor.get())
        first.result()
    assert actor.count() == 1


def test_an_operation_outlives_a_caller_that_gives_up(gated, runsc):
    actor = gated.shared.actor()
    for count, (operation, verb, end) in enumerate(
        [(actor.resume, "restore", "RUNNING"), (actor.suspend, "checkpoint", "SUSPENDED")], start=1
    ):
        with runsc.gate(f"before-{verb}") as reached:
            with refused("DEADLINE_EXCEEDED"):
                operation(timeout=1)
            reached()
        actor.wait_for(end)
        assert actor.count() == count
    actor.delete()
    assert gated.api.GetWorker(worker={"name": "local"}).status.allocated.actors == 0


@pytest.mark.parametrize(
    ("script", "code"), [("exit 0", 0), ("exit 7", 7), ("kill -KILL $$", 137), ("kill 1; sleep 9", 143)]
)
def test_an_exit_is_a_crash_with_its_code_and_last_lines(actor, script, code):
    actor.send(f"echo last words >&3; {script}")
    status = actor.wait_for("CRASHED")
    assert not status.HasField("worker_assignment")
    report = status.crash
    assert (report.reason, report.container, report.exit_code) == (ate.CRASH_REASON_EXITED, "main", code)
    assert report.last_log_lines[-1].strip() == "last words"
    assert str(code) in report.message
    assert report.crash_time.seconds > 0


def test_running_out_of_memory_is_a_crash_that_says_so(space):
    actor = space.cold_actor(limits={"memory_bytes": 64 * MIB})
    actor.sh("dd if=/dev/zero of=/dev/null bs=32M count=1")
    reply = actor.send("echo growing >&3; dd if=/dev/zero of=/dev/null bs=512M count=1")
    assert reply.status_code in (502, 503)
    report = actor.wait_for("CRASHED").crash
    assert report.reason == ate.CRASH_REASON_OUT_OF_MEMORY
    assert "memory" in report.message
    assert report.last_log_lines[-1].strip() == "growing"


def test_a_lost_sandbox_is_a_crash(actor):
    actor.resume()
    os.kill(actor.kernel_pid, signal.SIGKILL)
    assert actor.wait_for("CRASHED").crash.reason == ate.CRASH_REASON_SANDBOX_LOST


def test_orphans_are_reaped_and_do_not_crash_the_actor(actor):
    orphan = actor.sh("(sleep 0.1 & echo $!)")
    until(lambda: actor.sh(f"ls -d /proc/{orphan} 2>/dev/null", check=False) == "", "the orphan to go")
    assert actor.state == "RUNNING"


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"command": ["/bin/sh", "-c", "echo bad flag; exit 3"]}, "3"),
        ({"command": ["/no/such/program"]}, "/no/such/program"),
        ({"wakeup_probe": probe(path="/absent", timeout_seconds=1)}, "probe"),
    ],
    ids=["exits", "missing", "unready"],
)
def test_a_failed_start_is_a_crash(space, fields, phrase):
    actor = space.cold_actor(space.shell(**fields))
    with refused("INTERNAL", phrase):
        actor.resume()
    assert actor.state == "CRASHED"
    assert phrase in actor.status.crash.message


def test_a_workload_that_stops_its_guest_cannot_replace_its_last_good_snapshot(actor):
    actor.mark("good")
    actor.suspend()
    actor.mark("bad")
    actor.sh("kill -STOP 1")
    with refused("INTERNAL", "PID 1"):
        actor.suspend()
    actor.revert()
    assert actor.marks() == ["good"] * 3
