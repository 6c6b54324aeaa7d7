"""Stopping a server, or killing it, and starting another on its data directory."""

import os
import signal

import pytest

from rig.api import ate, ref
from rig.waiting import until


def assert_only_running_actors_hold_sandboxes(server):
    """For a server without pools."""
    running = [a for a in server.api.ListActors().actors if a.status.state == ate.ACTOR_STATE_RUNNING]
    until(lambda: len(server.sandboxes()) == len(running), "stray sandboxes to go")
    assert server.api.GetWorker(worker={"name": "local"}).status.allocated.actors == len(running)


def let_go(actor):
    """Makes /data/go, and waits for the workload to answer with /data/gone."""
    assert actor.from_outside("touch go")
    until(lambda: actor.from_outside("test -e gone"), "the workload to go on without a server")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_a_stopped_server_keeps_its_actors_and_credentials(start_server, how):
    server = start_server()
    running, new = server.shared.actor(), server.shared.actor()
    running.sh("count=41; echo kept >/root/file; echo before >&3")
    credentials = server.ca, server.token
    server.stop(how)
    server.assert_left_nothing()

    server.start()
    assert (server.ca, server.token) == credentials
    assert running.state == "SUSPENDED"
    assert (running.count(), running.sh("cat /root/file"), running.logs()) == (42, "kept", "before\n")
    assert new.count() == 1
    assert new.status.last_wake.fidelity == ate.SNAPSHOT_FIDELITY_MEMORY


def test_memory_that_is_still_loading_from_packs_survives_a_kill(start_server):
    server = start_server()
    actor = server.shared.actor()
    actor.fill(48)
    before = actor.ballast()
    actor.suspend_to("PACKED")
    snapshot = actor.resume().actor.status.snapshots[-1].uuid
    server.kill()
    assert not (server.data_dir / f"cache/plain/{snapshot}.memory").exists(), "the image was written out"
    server.start()
    assert actor.ballast() == before


def test_running_actors_are_adopted_after_a_kill(start_server):
    server = start_server()
    space = server.shared
    actor = space.actor(space.template(space.shell(), space.shell(port=81, name="side")))
    actor.sh("count=41; echo kept >/root/file; echo before >&3; me=main")
    actor.sh("me=side", port=81)
    actor.wait_for_log("before")
    actor.sh("(until [ -e /data/go ]; do sleep 0.05; done; echo meanwhile >&3; touch /data/gone) &")
    pid = actor.kernel_pid

    server.kill()
    let_go(actor)
    server.start()
    server.kill()
    server.start()

    assert (actor.state, actor.kernel_pid) == ("RUNNING", pid)
    assert actor.count() == 42
    actor.sh("echo after >&3")
    actor.suspend()
    assert actor.logs() == "before\nmeanwhile\nafter\n"
    assert (actor.count(), actor.sh("cat /root/file"), actor.sh("echo $me", port=81)) == (43, "kept", "side")


def test_what_ended_while_no_server_ran_is_found_crashed(start_server):
    server = start_server("--pool-memory", "0")
    lost, exited, later = (server.shared.actor() for _ in range(3))
    lost.count()
    lost.suspend()
    lost.count()
    later.resume()
    exited.sh("trap 'echo last words >&3; touch /data/gone; exit 5' USR1")
    exited.sh("(until [ -e /data/go ]; do sleep 0.05; done; kill -USR1 $$) &")

    server.kill()
    os.kill(lost.kernel_pid, signal.SIGKILL)
    let_go(exited)
    server.start()

    assert lost.wait_for("CRASHED").crash.reason == ate.CRASH_REASON_SANDBOX_LOST
    report = exited.wait_for("CRASHED").crash
    assert (report.reason, report.exit_code) == (ate.CRASH_REASON_EXITED, 5)
    assert report.last_log_lines[-1].strip() == "last words"
    later.send("exit 6")
    assert later.wait_for("CRASHED").crash.exit_code == 6
    assert_only_running_actors_hold_sandboxes(server)
    lost.revert()
    assert lost.count() == 2


@pytest.mark.parametrize("gate", ["after-pause", "before-checkpoint", "after-checkpoint"])
def test_a_kill_during_a_suspend_loses_nothing(gated, runsc, background, gate):
    actor = gated.shared.actor()
    actor.sh("count=41; echo kept >/data/file")
    with runsc.gate(gate) as reached:
        background(actor.suspend)
        reached()
        gated.kill()
    gated.start()

    actor.wait_for("RUNNING", "SUSPENDED")
    assert (actor.count(), actor.sh("cat /data/file")) == (42, "kept")
    assert_only_running_actors_hold_sandboxes(gated)
    actor.suspend()
    assert actor.count() == 43
    actor.wait_for_upload()
    until(lambda: len(actor.manifests()) == 1 and not gated.outbox(), "the unfinished snapshot to go")


@pytest.mark.parametrize("gate", ["after-create", "before-restore"])
def test_a_kill_during_a_resume_loses_nothing(gated, runsc, background, gate):
    actor = gated.shared.actor()
    assert actor.count() == 1
    actor.suspend()
    with runsc.gate(gate) as reached:
        background(actor.resume)
        reached()
        gated.kill()
    gated.start()

    actor.wait_for("RUNNING", "SUSPENDED")
    assert_only_running_actors_hold_sandboxes(gated)
    assert actor.count() == 2


@pytest.mark.parametrize("gate", ["after-start", "after-checkpoint", "before-restore"])
def test_a_kill_during_a_golden_build_only_delays_it(gated, runsc, gate):
    space = gated.shared
    with runsc.gate(gate) as reached:
        template = space.template(wait=False)
        reached()
        gated.kill()
    gated.start()

    assert space.golden(template).error_message == ""
    assert not gated.api.ListActors().actors
    assert_only_running_actors_hold_sandboxes(gated)
    actor = space.actor(template)
    assert actor.resume().actor.status.last_wake.fidelity == ate.SNAPSHOT_FIDELITY_MEMORY
    actor.delete()
    gated.api.DeleteActorTemplate(actor_template=ref(template))
    until(lambda: not list(gated.data_dir.glob("storage/atespaces/*/*/*")), "storage to empty")


def test_a_stop_does_not_wait_for_a_golden_build(start_server):
    server = start_server()
    server.shared.template(server.shared.shell("sleep 1000"), wait=False)
    until(server.sandboxes, "the build to start")
    server.stop()
    server.assert_left_nothing()
