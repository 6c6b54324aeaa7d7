"""What every runtime does alike."""

import functools
import random
import time

import pytest

from rig import footprint
from rig.api import ate
from rig.atespace import MIB, MOUNTS, VOLUMES, Atespace
from rig.egress import Agent, http
from rig.microvm import SMALL
from rig.waiting import until

MARKS = {"ROOTFS": ["", "kept", "kept"], "VOLUMES": ["", "", "kept"]}


def test_actors_start_as_the_golden_left_off_and_know_who_they_are(space, runtime):
    setup = "born=$(head -c 9 /dev/urandom | base64); echo $born >/root/born"
    template = space.template(space.shell(setup), limits=SMALL)
    first, second = space.actor(template), space.actor(template)
    assert first.state == "SUSPENDED"
    assert first.sh("echo $born") == second.sh("echo $born") == second.sh("cat /root/born") != ""
    # The golden's build leaves a spare.
    assert first.status.last_wake.tier == ate.WAKE_TIER_SPARE
    for actor in (first, second):
        assert actor.state == "RUNNING"
        assert actor.sh("cat /run/ate/name; echo; cat /.hibernal/actor/uid").split() == [
            actor.name,
            actor.uid,
        ]
    assert "Read-only" in first.sh("touch /run/ate/new", check=False)
    first.suspend()
    saved_under = first.status.snapshots[-1].sandbox_runtime.sandbox_class
    assert saved_under == ("gvisor" if runtime == "gvisor" else "microvm")


def test_a_request_wakes_memory_and_files_from_every_tier(actor):
    actor.mark("kept")
    actor.fill(2)
    ballast = actor.ballast()
    actor.sh("count=0")
    rests = [
        lambda: actor.demote("FROZEN"),
        actor.checkpoint,
        actor.suspend,
        *(functools.partial(actor.suspend_to, tier) for tier in ("LOCAL", "PACKED", "REMOTE")),
    ]
    for count, rest in enumerate(rests, start=1):
        rest()
        assert actor.count() == count
        assert actor.marks() == ["kept"] * 3
    assert actor.ballast() == ballast
    assert actor.status.last_wake.fidelity == ate.SNAPSHOT_FIDELITY_MEMORY


@pytest.mark.parametrize("fidelity", MARKS)
def test_a_lower_fidelity_keeps_its_layers(space, fidelity):
    actor = space.cold_actor(fidelity=fidelity, limits=SMALL)
    actor.mark("kept")
    actor.suspend_to("LOCAL")
    assert actor.marks() == MARKS[fidelity]


def test_files_behave_and_open_ones_outlast_a_restore(actor):
    actor.sh("""
        cd /root
        echo one >a; ln a hard; ln -s a soft; echo two >>hard; mkfifo fifo
        mkdir -p old/deep; echo moved >old/deep/file; exec 6>>old/deep/file; mv old new
        printf 'first\nsecond\n' >gone; exec 7<gone 8>>gone; read -r line <&7; rm gone
        chown 12:34 a; chmod 4750 a; touch -d '2001-02-03 04:05:06' a; truncate -s 1G /data/sparse
        rm /etc/nginx/nginx.conf; mkdir many; (cd many; seq 300 | xargs touch)
    """)
    for _ in range(2):
        actor.suspend_to("PACKED")
        assert actor.sh("stat -c '%u:%g %a %h %y' hard")[:32] == "12:34 4750 2 2001-02-03 04:05:06"
    assert actor.sh("echo third >&8; cat <&7").split() == ["second", "third"]
    assert actor.sh("echo more >&6; cat new/deep/file").split() == ["moved", "more"]
    assert actor.sh("echo three >>a; cat soft hard").split() == ["one", "two", "three"] * 2
    assert actor.sh("echo x >fifo & cat fifo; stat -c %s /data/sparse").split() == ["x", str(1 << 30)]
    listed = actor.sh("ls many | wc -l; rm -r many; ls -A /etc/nginx; ls -A")
    assert listed.split() == ["300", "a", "fifo", "hard", "new", "soft"]


def test_a_bound_socket_outlasts_a_restore(actor):
    actor.sh("ln -s /root/socket /dev/log; syslogd -n -O /root/heard &")
    until(lambda: "socket" in actor.sh("ls /root"), "the socket")
    actor.suspend_to("PACKED")
    actor.sh("test -S /root/socket && logger hello")
    until(lambda: "hello" in actor.sh("cat /root/heard"), "the message")


def test_forks_go_their_own_ways_with_their_own_randomness(actor):
    actor.mark("parent")
    # Each draws as soon as it runs under its own name.
    actor.sh(
        """
        (until read -r name </run/ate/name; [ "$name" != "$(cat /root/parent)" ]; do sleep 0.05; done
        head -c 16 /dev/urandom | xxd -p >/root/drawn) &
    """.replace("$(cat /root/parent)", actor.name)
    )
    forks = actor.fork("left", "right")
    for fork in forks:
        assert fork.marks() == ["parent"] * 3
        fork.mark(fork.name)
    draws = {until(functools.partial(it.sh, "cat /root/drawn 2>&-", check=False), "a draw") for it in forks}
    assert len(draws) == 2
    assert [it.marks()[0] for it in (actor, *forks)] == ["parent", "left", "right"]


def test_no_code_runs_at_the_time_of_the_suspend(actor):
    tell = "read -r generation </.hibernal/actor/generation; echo $generation $(date +%s)"
    actor.sh(f"(while :; do {tell}; done) >/dev/shm/times &")
    for rest in (actor.suspend, lambda: actor.suspend_to("LOCAL")):
        rest()
        time.sleep(3)
        before = int(time.time())
        generation = actor.sh("cat /.hibernal/actor/generation")
        first = until(
            functools.partial(actor.sh, f"grep -m 1 '^{generation} ' /dev/shm/times", check=False), "a line"
        )
        assert before <= int(first.split()[1]) <= time.time() + 1


def test_commands_and_files_work_across_a_suspend(actor):
    done = actor.exec("tr a-z A-Z; echo oops >&2; exit 3", input="hello").finish()
    assert (done.stdout, done.stderr, done.exit.code) == (b"HELLO", b"oops\n", 3)
    assert actor.run("stty size", terminal={"columns": 80, "rows": 24}) == "24 80"
    assert (
        actor.run("id -u; touch /tmp/own; stat -c %u /tmp/own; ! touch /etc/x 2>&-", user="7").split()
        == ["7"] * 2
    )

    data = random.randbytes(3 * MIB)
    actor.write("/data/upload", data)
    pid = actor.spawn("read -r word; echo heard $word", open_input=True)
    actor.suspend_to("PACKED")
    actor.feed(pid, "this\n")
    assert actor.attach(pid).finish().stdout == b"heard this\n"
    assert actor.read("/data/upload") == data


def test_egress_follows_the_policy(actor, internet):
    agent, allowed, other = Agent.of(actor), internet.site(), internet.site()
    assert "bad address" in agent.wget(f"http://{allowed.name}/")
    agent.allow(http(allowed))
    for path in ("/before", "/after"):
        agent.wget(f"http://{allowed.name}{path}")
        assert allowed.last.path == path
        assert "bad address" in agent.wget(f"http://{other.name}/")
        assert "403" in agent.wget(f"http://{other.address}/")
        agent.suspend_to("LOCAL")
    assert not other.requests


def test_containers_share_loopback_and_volumes_and_one_ends_all(server, space):
    tools = {"name": "tools", "image": {"reference": server.image("static")}}
    side = space.shell(
        "me=side", 81, name="side", volume_mounts=[*MOUNTS, {"name": "tools", "mount_path": "/tools"}]
    )
    actor = space.cold_actor(
        space.shell(), side, volumes=[*VOLUMES, tools], limits=SMALL | {"cpu_millicores": 2000}
    )
    actor.sh("echo main >/root/me; echo shared >/data/note; sleep 1000 &")
    actor.suspend_to("PACKED")
    assert actor.sh("wget -qO- --post-data 'echo $me' http://127.0.0.1:81/cgi-bin/sh") == "side"
    assert actor.sh("ls /root; pidof sleep; cat /data/note; ls /tools/etc/nginx", port=81).split() == [
        "shared",
        "nginx.conf",
    ]
    assert actor.inside("side").run("hostname") == "actor"

    actor.send("echo last words >&3; exit 9", port=81)
    crash = actor.wait_for("CRASHED").crash
    assert (crash.reason, crash.container, crash.exit_code) == (ate.CRASH_REASON_EXITED, "side", 9)
    assert "last words" in crash.last_log_lines


def test_limits_bind(space):
    limits = SMALL | {"cpu_millicores": 500, "disk_bytes": 16 * MIB, "processes": 24}
    actor = space.cold_actor(limits=limits)
    assert "No space left" in actor.sh("dd if=/dev/zero of=/root/fill bs=1M count=32", check=False)
    actor.sh("rm /root/fill; echo room >/data/again")

    spawn = "for n in $(seq 100); do sleep 600 & echo $! >>/tmp/pids; done"
    assert "can't fork" in actor.sh(f"sh -c '{spawn}'; while read pid; do kill $pid; done </tmp/pids")
    assert 10 < int(actor.sh("wc -l </tmp/pids")) < 24

    used = functools.partial(footprint.cpu_statistic, space.server.data_dir, "usage_usec", actor.sandbox.name)
    started, before = time.monotonic(), used()
    actor.sh("timeout 2 sh -c 'while :; do :; done'", check=False)
    assert (used() - before) / 1e6 / (time.monotonic() - started) < 0.6


def test_passing_the_memory_limit_is_a_crash_that_says_so(actor):
    actor.sh("dd if=/dev/zero of=/dev/null bs=1G count=1 &")
    crash = actor.wait_for("CRASHED").crash
    assert crash.reason == ate.CRASH_REASON_OUT_OF_MEMORY
    assert "192 MiB" in crash.message


def test_a_program_that_cannot_run_is_told(space):
    template = space.template(space.shell(command=["/absent"]), limits=SMALL, wait=False)
    assert 'cannot run "/absent"' in space.golden(template).error_message


def test_a_restarted_server_adopts_it_and_it_moves_between_classes(start_server, flags, runtime):
    server = start_server(*flags)
    space = Atespace(server)
    actor = space.cold_actor(limits=SMALL)
    actor.mark("kept")
    server.kill()
    server.start()
    assert actor.marks() == ["kept"] * 3
    assert actor.run("cat /root/file") == "kept"

    if runtime != "gvisor":
        for server.flags, saver in [(["--pool-memory", "0"], "microvm"), (flags, "gvisor")]:
            actor.suspend()
            server.restart()
            assert actor.marks() == MARKS["ROOTFS"]
            assert f"saved under {saver}" in actor.status.last_wake.reason
            assert ("gVisor" in actor.sh("dmesg", check=False)) == (saver == "microvm")
            actor.mark("kept")
    space.empty()
