"""What a workload finds inside its sandbox, and what it cannot do there."""

import functools
import select
import socket
import subprocess
import time

import pytest

from rig import footprint
from rig.api import ate
from rig.atespace import MIB, MOUNTS, SHELL, VOLUMES
from rig.waiting import until

CHOWN, KILL, NET_RAW, SYS_ADMIN = (1 << bit for bit in (0, 5, 13, 21))
# Reserved for documentation, and given to the tests' own loopback below.
OUTSIDE = "192.0.2.1"


def capabilities(actor):
    return int(actor.sh("awk '/CapEff/ { print $2 }' /proc/$$/status"), 16)


def test_the_workload_runs_in_gvisor_under_the_guest(actor):
    assert "gVisor" in actor.sh("dmesg")
    assert actor.sh("echo $PPID") == "1"
    assert "169.254.17.2" in actor.sh("ip address")


def test_system_info_is_read_only_and_has_no_newline(actor):
    assert actor.send("cat /run/ate/name").text == actor.name
    for attempt in ("echo x >/run/ate/name", "touch /run/ate/new"):
        assert actor.send(attempt).headers["exit-status"] != "0"
    actor.suspend_to("PACKED")
    assert actor.sh("cat /run/ate/uid") == actor.uid


def test_a_durable_directory_starts_empty_and_open_to_all(actor):
    assert actor.sh("ls -A /data; stat -c %a /data") == "777"


def test_two_containers_share_loopback_and_volumes_but_not_roots(space):
    actor = space.actor(space.template(space.shell("me=main"), space.shell("me=side", 81, name="side")))
    ask_side = "wget -qO- --post-data 'echo $me $((n += 1))' http://127.0.0.1:81/cgi-bin/sh"
    actor.sh("echo main >/root/me; echo shared >/data/note")
    actor.sh("! test -e /root/me && echo side >/root/me", port=81)
    for count in (1, 2, 3):
        assert actor.sh(ask_side) == f"side {count}"
        assert actor.sh("cat /root/me /data/note", port=81).split() == ["side", "shared"]
        assert actor.sh("cat /root/me") == "main"
        actor.suspend_to("PACKED")

    actor.send("exit 9", port=81)
    report = actor.wait_for("CRASHED").crash
    assert (report.reason, report.container, report.exit_code) == (ate.CRASH_REASON_EXITED, "side", 9)


def test_default_capabilities_are_modest(actor):
    assert capabilities(actor) & (CHOWN | KILL | NET_RAW | SYS_ADMIN) == CHOWN | KILL


def test_capabilities_are_dropped_then_added(space):
    changes = {"drop": ["ALL"], "add": ["KILL", "NET_RAW"]}
    actor = space.actor(space.template(space.shell(security_context={"capabilities": changes})))
    assert capabilities(actor) == KILL | NET_RAW
    assert "not permitted" in actor.sh("touch /tmp/file; chown 1 /tmp/file", check=False)


def test_root_can_install_packages_with_tools_from_an_image_volume(server, space):
    # Debian's own shell and dpkg. Only the web server is busybox, from the volume.
    container = space.shell(
        image=server.image("python"),
        command=["/bin/sh", "-c", SHELL, "shell", "PATH=$PATH:/tools/bin"],
        volume_mounts=[*MOUNTS, {"name": "tools", "mount_path": "/tools"}],
    )
    tools = {"name": "tools", "image": {"reference": server.image("static")}}
    actor = space.cold_actor(container, volumes=[*VOLUMES, tools])
    assert "Read-only" in actor.sh("touch /tools/new", check=False)
    actor.sh(r"""(
        set -e
        mkdir -p /tmp/package/DEBIAN /tmp/package/usr/bin
        cd /tmp/package
        printf '%s\n' 'Package: whoami' 'Version: 1' 'Architecture: all' 'Maintainer: a' 'Description: a' \
            >DEBIAN/control
        printf '%s\n' '#!/bin/sh -e' 'useradd service' 'chown -R service /data' >DEBIAN/postinst
        chmod 755 DEBIAN/postinst
        install --mode 4755 /usr/bin/id usr/bin/id-as-root
        dpkg-deb -Znone --build . /tmp/whoami.deb
        dpkg --install /tmp/whoami.deb
    )""")
    actor.suspend_to("PACKED")
    assert actor.sh("dpkg-query --show --showformat '${Status}' whoami") == "install ok installed"
    assert actor.sh("stat -c %U /data") == "service"
    assert actor.sh("su service -c 'id -un; id-as-root -un'").split() == ["service", "root"]
    assert actor.sh("ls /tools/etc/nginx") == "nginx.conf"


def test_cpu_is_limited(space):
    actor = space.actor(space.template(limits={"cpu_millicores": 100}))
    actor.resume()
    statistic = functools.partial(footprint.cpu_statistic, space.server.data_dir, sandbox=actor.sandbox.name)
    started, used = time.monotonic(), statistic("usage_usec")
    actor.sh("timeout 2 sh -c 'while :; do :; done'", check=False)
    share = (statistic("usage_usec") - used) / 1e6 / (time.monotonic() - started)
    assert share < 0.15
    assert statistic("nr_throttled") > 0


def test_the_workload_is_told_its_memory_limit(actor):
    assert int(actor.sh("awk '/MemTotal/ { print $2 }' /proc/meminfo")) << 10 == 512 * MIB


def test_processes_are_limited(space):
    actor = space.actor(space.template(limits={"processes": 24}))
    spawn = "for n in $(seq 100); do sleep 60 & echo $! >>/tmp/pids; done"
    # `kill` and `read` are built in, so this shell cleans up without a process to spare.
    output = actor.sh(f"sh -c '{spawn}'; while read pid; do kill $pid; done </tmp/pids")
    assert "can't fork" in output
    assert 10 < int(actor.sh("wc -l </tmp/pids")) < 24


@pytest.mark.parametrize("directory", ["/root", "/tmp", "/data"])
def test_disk_is_limited(space, directory):
    actor = space.cold_actor(limits={"disk_bytes": 32 * MIB})
    fill = f"dd if=/dev/zero of={directory}/fill bs=1M count=64"
    assert "No space left" in actor.sh(fill, check=False)
    size = int(actor.sh(f"stat -c %s {directory}/fill"))
    assert 16 * MIB < size <= 32 * MIB

    actor.suspend_to("PACKED")
    assert int(actor.sh(f"stat -c %s {directory}/fill")) == size
    assert "No space left" in actor.sh(fill, check=False)
    actor.sh(f"rm {directory}/fill && echo room >{directory}/again")


@pytest.fixture
def outside():
    """A TCP and a UDP socket on one port, at an address of the namespace that the server runs in."""
    subprocess.run(["ip", "address", "add", OUTSIDE, "dev", "lo"], check=True)
    with socket.create_server((OUTSIDE, 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(tcp.getsockname())
        yield tcp, udp
    subprocess.run(["ip", "address", "delete", f"{OUTSIDE}/32", "dev", "lo"], check=True)


def test_nothing_gets_out_without_a_policy(actor, outside):
    port = outside[0].getsockname()[1]
    for put_away in (actor.suspend, lambda: actor.suspend_to("LOCAL"), actor.suspend):
        # The egress gateway accepts it, and closes it with no data.
        assert actor.sh(f"echo hello | nc -w 5 {OUTSIDE} {port} 2>&-", check=False) == ""
        actor.sh(f"timeout 0.3 tftp -g -r hello -l /dev/null {OUTSIDE} {port}", check=False)
        put_away()
    assert select.select(outside, [], [], 0)[0] == []
    until(lambda: f"deny tcp {OUTSIDE}:{port}" in actor.logs(source="LOG_SOURCE_EGRESS"), "the audit line")

    # The same sockets do hear a sender that is not in a sandbox.
    with socket.create_connection((OUTSIDE, port)), socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(b"hello", (OUTSIDE, port))
        assert all(select.select([each], [], [], 5)[0] for each in outside)


def test_the_check_for_leftovers_sees_a_running_sandbox(server, actor):
    actor.resume()
    found = footprint.find(server.data_dir)
    assert found.keys() == {"processes", "mounts", "cgroups", "loop devices"}
    assert str(actor.kernel_pid) in found["processes"]
