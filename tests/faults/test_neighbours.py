"""One actor does its worst, within small limits of its own, and another on the same server goes on."""

import contextlib
import resource
import socket
import subprocess
import threading

import grpc
import pytest

from rig.api import ate, refused
from rig.atespace import MIB, Atespace, probe
from rig.egress import EVERYTHING, Agent
from rig.memory import MemoryWatch
from rig.neighbour import Neighbour
from rig.waiting import until

SMALL = {"cpu_millicores": 1000, "memory_bytes": 256 * MIB, "disk_bytes": 16 * MIB, "processes": 48}
# Reserved for documentation, and given to the tests' own loopback below.
ORIGIN = "192.0.2.2"
GREETING = bytes(64 << 10)


@pytest.fixture
def neighbour(actor):
    return Neighbour(actor)


@pytest.fixture(scope="module")
def small_template(server):
    old_files = "mkdir /etc/old; for n in $(seq 50); do true >/etc/old/$n; done"
    return server.shared.template(server.shared.shell(old_files), limits=SMALL)


@pytest.fixture
def hog(space, small_template):
    return space.actor(small_template)


def test_forking_without_end(space, neighbour):
    # Its web server would need a process to answer a probe with.
    hog = space.cold_actor(space.shell(wakeup_probe={"tcp_socket": {"port": 80}}), limits=SMALL)

    def cannot_start_more():
        try:
            hog.run(["true"])
        except grpc.RpcError as error:
            return error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED

    # `command` keeps a shell alive when it cannot fork.
    hog.spawn("exec 2>&-; bomb() { while :; do command eval 'bomb &'; done; }; bomb")
    until(cannot_start_more, "its processes to run out")
    neighbour.assert_healthy()
    hog.suspend_to("PACKED")
    until(cannot_start_more, "its processes to be restored")
    neighbour.assert_answers()


@pytest.mark.parametrize(
    "fill",
    [
        "cat /dev/zero >/dev/shm/fill; dd if=/dev/zero of=/dev/null bs=512M count=1",
        # These pages are gVisor's own, and no process's.
        pytest.param(
            "while :; do mkdir -p /dev/shm/$((n += 1))/$(seq -s / 1000); done", marks=pytest.mark.full
        ),
    ],
    ids=["pages", "kernel objects"],
)
def test_filling_memory(space, neighbour, fill):
    hog = space.cold_actor(limits={"memory_bytes": 64 * MIB})
    hog.resume()
    # It may die before it answers.
    hog.send(f"({fill}) &")
    neighbour.assert_healthy()
    assert hog.wait_for("CRASHED").crash.reason == ate.CRASH_REASON_OUT_OF_MEMORY
    neighbour.assert_answers()


@pytest.mark.parametrize("directory", ["/root", pytest.param("/data", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "fill",
    [
        "cat /dev/urandom >1",
        "n=0; while true >$((n += 1)); do :; done",
        pytest.param("n=0; while true >$((n += 1)); do :; done; cat /dev/urandom >1", marks=pytest.mark.full),
    ],
    ids=["bytes", "inodes", "both"],
)
def test_filling_its_disk(hog, neighbour, directory, fill):
    # These leave whiteouts, which take one inode between them.
    hog.sh("rm /etc/old/*")
    assert "No space left" in hog.sh(f"(cd {directory}; {fill})", check=False)
    listing = f"(cd {directory}; stat -c '%n %s' * | md5sum)"
    full = hog.sh(listing)
    neighbour.assert_healthy()
    # On new disks, which have no more room than the old, and then on one that was kept.
    for tier in ("PACKED", "PACKED", "LOCAL"):
        hog.suspend_to(tier)
        assert hog.sh(listing) == full
        hog.sh(
            f"(cd {directory}; cat /dev/urandom >>1; while true >more$((m += 1)); do :; done)", check=False
        )
        full = hog.sh(listing)
    assert hog.sh("ls /etc/old") == ""
    hog.sh(f"rm {directory}/* && echo room >{directory}/again")


@pytest.mark.parametrize(
    "flood",
    ["cat /dev/zero", pytest.param("yes ''", marks=pytest.mark.full)],
    ids=["one line", "empty lines"],
)
def test_flooding_its_log(server, hog, neighbour, flood):
    hog.sh("echo oldest >&3")
    hog.wait_for_log("oldest")
    logs = server.data_dir / "logs" / hog.uid
    with MemoryWatch(hog) as grown:
        hog.sh(f"{flood} >&3 &")
        until(lambda: not next(hog.log_lines()).text.startswith(b"oldest"), "the log to wrap")
        neighbour.assert_healthy()
        hog.checkpoint()
    hog.suspend()
    assert sum(file.stat().st_size for file in logs.iterdir()) <= 9 * MIB
    assert grown.server < 256 * MIB


@pytest.fixture
def origin():
    """The port of a server that greets each connection at length, and then holds it open."""
    subprocess.run(["ip", "address", "add", ORIGIN, "dev", "lo"], check=True)
    with contextlib.ExitStack() as sockets:
        listener = sockets.enter_context(socket.create_server((ORIGIN, 0), backlog=1024))

        def greet():
            with contextlib.suppress(OSError):
                while True:
                    connection = sockets.enter_context(listener.accept()[0])
                    with contextlib.suppress(ConnectionError):
                        connection.sendall(GREETING)

        thread = threading.Thread(target=greet)
        thread.start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()
    subprocess.run(["ip", "address", "delete", f"{ORIGIN}/32", "dev", "lo"], check=True)


def test_flooding_connections_when_the_server_has_few_descriptors(start_server, origin):
    server = start_server("--egress-allow-private", f"{ORIGIN}/32", "--pool-memory", "0")
    space = Atespace(server)
    template = space.template(golden=False)
    hog, other = (Agent.of(space.actor(template)) for _ in range(2))
    hog.allow(EVERYTHING)
    other.allow(EVERYTHING)
    neighbour = Neighbour(other)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (512, 512))

    # Each takes two sockets and a pipe, so together they would take more than there are.
    connect = f"nc {ORIGIN} {origin} <>/tmp/silence"
    hog.sh(f"mkfifo /tmp/silence; for n in $(seq 140); do {connect} >/dev/null & done")
    until(lambda: "short of file descriptors" in "".join(hog.audit()), "a refusal")
    neighbour.assert_healthy()
    other.sh(f"mkfifo /tmp/silence; {connect} >/tmp/greeting &")
    until(lambda: other.sh("wc -c </tmp/greeting", check=False) == str(len(GREETING)), "its own connection")


def test_links_devices_and_huge_sparse_files(server, hog, neighbour, tmp_path):
    (secret := tmp_path / "secret").write_text("the host's")
    before = secret.stat()
    hog.sh(f"""(
        set -e
        for directory in /root /data /dev/shm; do
            cd $directory
            ln -s {secret} absolute; ln -s ../../../../../../../../../..{tmp_path} relative; ln -s loop loop
            ln absolute twin
            echo start >huge; echo end | dd of=huge bs=1M seek=1000000
        done
        rm -r /etc/nginx; ln -s {tmp_path} /etc/nginx
    )""")
    for directory in ("/root", "/data"):
        assert "not permitted" in hog.sh(f"mknod {directory}/disk b 240 0", check=False)
    # No workload can make these on its disk, unless it has taken gVisor over.
    assert hog.from_outside("mknod block b 240 0 && mknod character c 240 0 && mkfifo fifo")
    listing = """for directory in /root /data /dev/shm; do (
        cd $directory; stat -c '%N %s %h' absolute relative loop twin huge; head -c 5 huge; tail -c 4 huge
    ); done; readlink /etc/nginx"""
    left = hog.sh(listing)
    assert "huge 1048576000004 1" in left

    for tier in ("PACKED", "REMOTE"):
        hog.suspend_to(tier)
        assert hog.sh(listing) == left
    assert hog.sh("ls /data").split() == ["absolute", "fifo", "huge", "loop", "relative", "twin"]
    assert "the host's" not in hog.sh("cat /*/absolute /*/relative/secret /etc/nginx/secret", check=False)
    assert (secret.stat(), list(tmp_path.iterdir())) == (before, [secret])
    assert sum(size for file, size in server.stored().items() if hog.uid in file.parts) < 16 * MIB
    neighbour.assert_healthy()


def test_a_tree_too_deep_to_save(hog, neighbour):
    # Moving it down a level at a time needs no long path.
    hog.sh("""(
        set -e; cd /data; mkdir tree; name=$(printf %0250d 0)
        for n in $(seq 17); do mkdir top; mv tree top/$name; mv top tree; done
    )""")
    for mode in ("ASYNCHRONOUS", "SYNCHRONOUS"):
        with refused("FAILED_PRECONDITION", "4095 bytes", "still running"):
            hog.suspend(mode)
    assert hog.state == "RUNNING"
    neighbour.assert_healthy()
    hog.sh("mv /data/tree/0*/0*/0* /data/shorter")
    hog.suspend_to("PACKED")
    hog.sh("test -d /data/shorter")


@pytest.mark.full
@pytest.mark.parametrize(
    "make",
    [
        "mkdir -p $(yes d | head -n 2000 | tr '\\n' /)",
        "true >file; mkdir 0; ln file 0; for n in $(seq 14); do cp -al 0 copy; mv copy 0/$n; done",
        "for n in $(seq 2000); do echo $n | dd of=holes bs=1M seek=$((n * 500)) conv=notrunc 2>&-; done",
    ],
    ids=["2000 levels", "16,384 hard links", "2000 holes"],
)
def test_trees_that_are_costly_to_walk(space, neighbour, make, background):
    setup = f"(set -e; cd /root; {make})"
    # A golden snapshot's root is unpacked on the host's own disk, and an actor's on the actor's.
    hog = space.actor(space.template(space.shell(setup, wakeup_probe=probe(timeout_seconds=60))))
    hog.sh(setup.replace("/root", "/data"))
    listing = "(cd {}; du -s .; find . | wc -l)"
    left = hog.sh(listing.format("/data")).split()
    assert hog.sh(listing.format("/root")).split()[-1] == left[-1]
    with MemoryWatch(hog) as grown:
        suspend = background(hog.suspend_to, "PACKED")
        neighbour.assert_healthy()
        suspend.result()
        hog.resume()
    assert hog.sh(listing.format("/data")).split()[-1] == left[-1]
    assert grown.server < 256 * MIB
