"""What crosses between the control plane and a node in another process, and that process's own life."""

import contextlib
import hashlib
import random
import signal

import httpx
import pytest

from rig.api import ate, ref, refused
from rig.atespace import MIB, Atespace, probe
from rig.egress import EVERYTHING
from rig.leases import FAIL_OVER, move_expiry
from rig.waiting import PATIENCE, until
from rig.workspace import PIECE, Upload

DESK = "wget -qO- http://169.254.17.1"


@pytest.fixture(scope="module")
def shell(cluster):
    """One running actor, which tests leave running."""
    space = Atespace(cluster)
    yield space.launch(cluster.shell_template)
    space.empty()


def test_commands_and_files_cross_whole_and_refusals_as_they_are(shell):
    data = random.Random(7).randbytes(6 * MIB)
    shell.write("/data/large", data)
    assert shell.read("/data/large") == data
    with refused("NOT_FOUND", "/data/absent"):
        shell.read("/data/absent")
    with refused("INVALID_ARGUMENT", "it has main"):
        shell.inside("other").run("true")

    reader = shell.exec("md5sum; exit 3", input=b"first", open_input=True)
    shell.feed(reader.pid, data[:PIECE], last=True)
    assert reader.finish().stdout.split()[0].decode() == hashlib.md5(b"first" + data[:PIECE]).hexdigest()
    assert reader.exit.code == 3
    shell.call_each()


def test_an_upload_that_is_cut_short_leaves_no_file(shell):
    upload = Upload(shell, "/data/cut")
    upload.send(bytes(PIECE))
    upload.wait_until_begun()
    upload.call.cancel()
    # It is refused for as long as any call is open.
    shell.demote("FROZEN")
    assert "cut" not in shell.run("ls -a /data")


def test_callers_who_stall_hold_up_no_other_and_are_forgotten_when_they_go(shell):
    pid, sent = shell.spawn(["sleep", "600"], open_input=True), []

    def endless():
        for _ in range(256):
            sent.append(PIECE)
            yield {"data": bytes(PIECE)}

    first = {"actor": shell.ref, "process": {"pid": pid}}
    stalled = shell.server.api.SendInput(first, then=endless(), wait=False)
    until(lambda: len(sent) > 8, "the input to back up")
    assert shell.run("echo unhindered") == "unhindered"
    assert len(sent) < 64
    stalled.cancel()
    shell.demote("FROZEN")
    shell.signal(pid, signal.SIGKILL)


def test_logs_events_checkpoints_usage_and_holds(api, shell):
    shell.sh("echo first >&3")
    followed = shell.log_lines(follow=True)
    assert next(followed).text == b"first\n"
    shell.sh("echo second >&3")
    assert next(followed).text == b"second\n"
    followed.close()

    number = int(shell.sh(f"{DESK}/events --post-data halfway"))
    assert [(it.id, it.data) for it in api.StreamEvents(actor=shell.ref)] == [(number, "halfway")]
    assert int(shell.sh(f"{DESK}/checkpoint --post-data ''")) == shell.status.snapshots[-1].generation

    [usage] = api.ListUsage(**shell.ref).actors
    assert 0 < usage.memory_bytes < usage.limits.memory_bytes == 512 * MIB
    shell.hold(600, "deploy")
    assert [hold.name for hold in shell.status.holds] == ["deploy"]
    shell.hold(0, "deploy")
    assert not shell.status.holds


def test_a_fork_idles_wakes_and_reports_its_crash(actor):
    assert actor.count() == 1
    [fork] = actor.fork("fork")
    assert fork.count() == 2
    fork.set_policy(freeze_after=0.2)
    until(lambda: fork.tier == "FROZEN", "it to freeze")
    fork.set_policy(suspend_after=0.2)
    fork.wait_for("SUSPENDED")
    fork.set_policy()
    assert fork.count() == 3

    fork.send("echo last words >&3; exit 5")
    crash = fork.wait_for("CRASHED").crash
    assert (crash.reason, crash.exit_code) == (ate.CRASH_REASON_EXITED, 5)
    assert crash.last_log_lines[-1].strip() == "last words"


def test_deleting_a_template_calls_off_the_wake_of_its_build(cluster, api, space):
    def is_booting():
        logs = (file for node in cluster.nodes for file in node.data_dir.glob("logs/*/*"))
        with contextlib.suppress(FileNotFoundError):
            return any(space.name.encode() in file.read_bytes() for file in logs)

    never_ready = space.shell(f"echo {space.name}", wakeup_probe=probe(81, timeout_seconds=600))
    template = space.template(never_ready, wait=False)
    until(is_booting, "its build to boot")
    api.DeleteActorTemplate(actor_template=ref(template))
    until(lambda: not is_booting(), "its build to be removed")


@pytest.fixture(scope="module")
def node(cluster):
    """One sandbox makes it short of memory. Its actors may reach every host of the site."""
    flags = ["--cpu", "2500m", "--memory", "600Mi", "--memory-reserve", "595Mi", "--overcommit", "2"]
    node = cluster.add_node(*flags, "--egress-allow-private", "10.0.0.0/8", "--drain-timeout", "60s")
    yield node
    cluster.remove(node)


def test_it_goes_by_the_memory_that_it_offers(space, node):
    capacity = node.worker.status.capacity
    assert (capacity.cpu_millicores, capacity.memory_bytes) == (2500, 600 * MIB)
    actor = space.launch(worker_selector=node.selector)
    actor.demote("FROZEN")
    actor.wait_for("SUSPENDED")


def test_actors_reach_neither_its_ports_nor_the_control_planes(cluster, space, node):
    actor = space.launch(worker_selector=node.selector, egress_policy={"rules": [EVERYTHING]})
    assert actor.exec(f"wget -qO- {cluster.gateways[0].health_url}/healthz").finish().exit.code == 0
    closed = [f"{node.address}:{port}" for port in (8444, 8445, 8081)] + [cluster.controls[0].api_address]
    for address in closed:
        assert actor.exec(f"wget -qO- http://{address}").finish().exit.code != 0

    def denied():
        lines = actor.logs(source="LOG_SOURCE_EGRESS").splitlines()
        return all(any(f"deny tcp {it}" in line and "never" in line for line in lines) for it in closed)

    until(denied, "each refusal to be logged")


def readiness(node):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{node.health_url}/readyz").status_code


def test_after_a_restart_what_may_fail_over_is_frozen_until_the_control_plane_speaks(cluster, space, node):
    actors = fenced, other = [space.actor(worker_selector=node.selector, policy=it) for it in (FAIL_OVER, {})]
    assert [actor.count() for actor in actors] == [1, 1]
    node.cut_off(*cluster.controls)
    node.kill()
    move_expiry(node, 3600)
    node.launch()
    until(lambda: node.view(fenced).is_kernel_stopped, "it to be adopted")
    assert (node.view(other).is_kernel_stopped, readiness(node)) == (False, 503)
    node.heal()
    node.wait_until_ready()
    assert readiness(node) == 200
    assert [actor.count() for actor in actors] == [2, 2]


def test_a_second_signal_ends_a_drain_and_loses_nothing(space, node):
    actor = space.actor(worker_selector=node.selector)
    assert actor.count() == 1
    upload = Upload(actor, "/data/endless")
    upload.send(bytes(PIECE))
    upload.wait_until_begun()
    node.process.send_signal(signal.SIGTERM)
    actor.wait_for("SUSPENDING")
    assert readiness(node) == 503
    node.process.send_signal(signal.SIGTERM)
    assert node.process.wait(PATIENCE) == 1
    assert "still running; the next start adopts them" in node.log()

    node.start()
    node.wait_for("ACTIVE")
    assert actor.count() == 2
