"""`exec`, `attach`, `get processes`, `kill` and `port-forward`, through the real program."""

import contextlib
import fcntl
import json
import os
import pty
import random
import select
import shlex
import signal
import socket
import struct
import subprocess
import termios

import pytest

from rig.atespace import MIB, Atespace
from rig.cli import assert_failed, started, table
from rig.waiting import PATIENCE, until

NOISE = random.Random(0).randbytes(3 * MIB)
ECHO, LATE, GREETER, FLOOD, CLOSED = range(7001, 7006)
SERVERS = f"""
import socket, threading
def echo(peer):
    while data := peer.recv(65536):
        peer.sendall(data)
def late(peer):
    peer.sendall(b"%d" % len(peer.makefile("rb").read()))
def greeter(peer):
    peer.sendall(b"hello")
    peer.shutdown(socket.SHUT_WR)
    open("/tmp/heard", "wb", 0).write(peer.makefile("rb").read())
def flood(peer):
    for _ in range(256):
        peer.sendall(bytes(1 << 20))
def handle(serve, peer):
    with peer:
        serve(peer)
def accept(listener, serve):
    while True:
        threading.Thread(target=handle, args=(serve, listener.accept()[0])).start()
for port, serve in enumerate([echo, late, greeter, flood], {ECHO}):
    threading.Thread(target=accept, args=(socket.create_server(("127.0.0.1", port)), serve)).start()
print("ready", flush=True)
"""


@pytest.fixture(scope="module")
def box(server):
    space = Atespace(server)
    containers = space.guest("python"), space.guest(name="side")
    actor = space.launch(space.template(*containers, golden=False))
    actor.exec(["python3", "-c", SERVERS], background=True).expect("ready").stream.cancel()
    yield actor
    space.empty()


def words(box, line, script=None):
    verb, *rest = shlex.split(line)
    command = ["--", "sh", "-c", script] if script else []
    return [verb, box.name, "-a", box.ref["atespace"], *rest, *command]


def cli(box, line, script=None, **options):
    return box.server.cli(*words(box, line, script), **{"check": False} | options)


def running(box, line, script=None, **options):
    return started(box.server, *words(box, line, script), **{"stderr": subprocess.PIPE} | options)


def processes(box, *flags):
    return box.server.cli("get", "processes", box.name, "-a", box.ref["atespace"], *flags)


def outcome(done):
    return done.returncode, done.stdout, done.stderr


def test_streams_and_status_are_the_commands(box):
    assert outcome(cli(box, "exec", "echo out; echo err >&2; cat; exit 3", input="unread")) == (
        3,
        "out\n",
        "err\n",
    )
    assert outcome(cli(box, "exec", "kill -KILL $$")) == (137, "", "")
    assert outcome(cli(box, "exec -i -- cat", input=NOISE, text=False)) == (0, NOISE, b"")
    assert outcome(cli(box, "exec -i -- head -c 3", input=NOISE, text=False)) == (0, NOISE[:3], b"")


def test_user_directory_variables_and_container(box):
    env = box.server.env | {"PASSED": "on"}
    done = cli(box, "exec -u agent -w /tmp -e A=b=c -e PASSED", "echo $(id -un) $PWD $A $PASSED", env=env)
    assert done.stdout == "agent /tmp b=c on\n"
    assert cli(box, "exec -e A=\udcff", 'printf %s "$A" \udcfe', text=False).stdout == b"\xff\xfe"
    assert [cli(box, f"exec {flag} -- test -e /bin/busybox").returncode for flag in ("", "-c side")] == [1, 0]


def test_our_own_failures_have_statuses_of_their_own(box):
    assert_failed(cli(box, "exec -- no-such-program"), "no-such-program", status=125)
    assert_failed(cli(box, "exec -e NOT_SET_HERE -- true"), "NOT_SET_HERE is not set", status=125)
    assert_failed(cli(box, "exec -i --token-file - -- true"), "must name a file", status=125)
    assert_failed(cli(box, "exec --timeout 100ms -- sleep 600"), "time limit", status=124)
    assert_failed(cli(box, "attach nobody"), "cannot attach", status=125)
    assert_failed(cli(box, "kill nobody"), "cannot signal")


@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_signals_are_passed_on(box, name):
    with running(box, "exec", f"trap 'echo caught; exit 9' {name}; echo ready; sleep 600 & wait") as verb:
        assert verb.stdout.readline() == "ready\n"
        verb.send_signal(signal.Signals[f"SIG{name}"])
        assert (verb.wait(PATIENCE), verb.stdout.read()) == (9, "caught\n")


def test_a_reader_that_leaves_ends_the_command(box):
    with running(box, "exec --tag endless -- yes") as verb:
        assert verb.stdout.readline() == "y\n"
        verb.stdout.close()
        assert (verb.wait(PATIENCE), verb.stderr.read()) == (141, "")
    assert cli(box, "attach endless --from-now").returncode == 141


class Terminal:
    """A pseudo-terminal, from the side of the person at it."""

    def __init__(self):
        self.keys, self.device = pty.openpty()
        self.screen = b""

    def resize(self, rows, columns):
        fcntl.ioctl(self.keys, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, text):
        while text not in self.screen:
            assert select.select([self.keys], [], [], PATIENCE)[0], self.screen
            self.screen += os.read(self.keys, 4096)

    def close(self):
        os.close(self.keys)
        os.close(self.device)


def test_a_terminal_is_raw_follows_its_size_and_is_put_back(box):
    script = """
        trap 'stty size' WINCH; trap 'exit 7' INT
        stty size; read -r line; echo "got $line"; while :; do sleep 0.05; done
    """
    with contextlib.closing(Terminal()) as terminal:
        terminal.resize(30, 100)
        before = termios.tcgetattr(terminal.device)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
        session = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
        with running(box, "exec -it", script, **streams, **session) as verb:
            terminal.expect(b"30 100\r\n")
            local_modes = termios.tcgetattr(terminal.device)[3]
            assert not local_modes & (termios.ICANON | termios.ECHO | termios.ISIG)
            os.write(terminal.keys, b"hello\r")
            terminal.expect(b"hello\r\ngot hello\r\n")
            terminal.resize(41, 132)
            terminal.expect(b"41 132")
            os.write(terminal.keys, b"\x03")
            assert verb.wait(PATIENCE) == 7
        assert termios.tcgetattr(terminal.device) == before
    assert cli(box, "exec -t -- stty size", stdin=subprocess.DEVNULL, text=False).stdout == b"24 80\r\n"


def test_a_detached_command_is_listed_watched_and_killed(box):
    def row():
        [row] = [row for row in table(processes(box)) if row["TAG"] == "web"]
        return row["PID"], row["STATE"], row["EXIT CODE"]

    pid = cli(box, "exec -d --background --tag web", "echo up; exec sleep 600").stdout.strip()
    with running(box, "attach web") as watcher:
        assert watcher.stdout.readline() == "up\n"
        watcher.terminate()
        assert watcher.wait(PATIENCE) == -signal.SIGTERM
    assert row() == (pid, "BACKGROUND", "<none>")
    assert outcome(cli(box, f"kill {pid} -s usr1")) == (0, "", "")
    assert outcome(cli(box, f"attach {pid}")) == (138, "up\n", "")
    assert row() == (pid, "EXITED", "138")
    assert int(pid) in [json.loads(line)["pid"] for line in processes(box, "-ojson").stdout.splitlines()]


def test_a_detached_command_may_keep_its_input_for_later(box):
    cli(box, "exec -di --tag counter -- wc -c")
    assert outcome(cli(box, "attach counter -i", input="four")) == (0, "4\n", "")


def test_a_broken_stream_says_how_to_go_on(box):
    with running(box, "exec -i", "echo before; cat; exit 5", stdin=subprocess.PIPE) as verb:
        assert verb.stdout.readline() == "before\n"
        box.suspend()
        assert verb.wait(PATIENCE) == 125
        hint = verb.stderr.read().partition("To reattach: hibernal ")[2]
    assert outcome(box.server.cli(*hint.split(), input="after\n", check=False)) == (5, "after\n", "")


def test_skipped_output_is_told_and_fails(box):
    pid = box.exec(f"head -c {3 * MIB} /dev/zero").finish().pid
    done = cli(box, f"attach {pid} --offset 0")
    assert done.returncode == 125
    assert f"{3 * MIB - len(done.stdout)} bytes of output were skipped" in done.stderr
    assert outcome(cli(box, f"attach {pid}")) == (0, done.stdout, "")


@contextlib.contextmanager
def forwarded(box, *ports):
    """The verb, and a function that connects to one of the actor's ports."""
    with running(box, "port-forward " + " ".join(f"0:{port}" for port in ports)) as verb:
        local = {}
        for port in ports:
            address, remote = verb.stdout.readline().removeprefix("Forwarding from 127.0.0.1:").split(" -> ")
            assert int(remote) == port
            local[port] = int(address)
        yield verb, lambda port: socket.create_connection(("127.0.0.1", local[port]), PATIENCE)


def read_all(peer):
    with peer.makefile("rb") as stream:
        return stream.read()


def test_many_connections_pass_beside_those_that_stall(box):
    with forwarded(box, ECHO, FLOOD) as (_, connect), contextlib.ExitStack() as peers:
        for _ in range(5):
            assert peers.enter_context(connect(FLOOD)).recv(1) == b"\0"
        echoes = [peers.enter_context(connect(ECHO)) for _ in range(20)]
        for number, peer in enumerate(echoes):
            peer.sendall(b"%d" % number)
            peer.shutdown(socket.SHUT_WR)
        assert [int(read_all(peer)) for peer in echoes] == list(range(20))


def test_either_direction_may_close_first(box):
    with forwarded(box, LATE, GREETER) as (_, connect):
        with connect(LATE) as peer:
            peer.sendall(NOISE)
            peer.shutdown(socket.SHUT_WR)
            assert int(read_all(peer)) == len(NOISE)
        with connect(GREETER) as peer:
            assert read_all(peer) == b"hello"
            peer.sendall(b"still here")
        until(lambda: box.run("cat /tmp/heard || true") == "still here", "the last words")


def test_a_refusal_or_a_suspend_resets_and_the_next_connection_wakes(box):
    with forwarded(box, ECHO, CLOSED) as (verb, connect):
        with pytest.raises(ConnectionResetError), connect(CLOSED) as peer:
            peer.recv(1)
        assert f"cannot forward to port {CLOSED}" in verb.stderr.readline()
        for _ in range(2):
            with connect(ECHO) as peer:
                peer.sendall(b"x")
                assert peer.recv(1) == b"x"
                box.suspend()
                with pytest.raises(ConnectionResetError):
                    peer.recv(1)


def test_stdio_carries_one_connection(box):
    assert outcome(cli(box, f"port-forward {ECHO} --stdio", input=NOISE, text=False)) == (0, NOISE, b"")
    assert_failed(cli(box, f"port-forward {CLOSED} --stdio", input=""), f"port {CLOSED}")
    with running(box, f"port-forward {GREETER} --stdio", stdin=subprocess.PIPE) as verb:
        assert verb.stdout.read() == "hello"
        verb.stdin.close()
        assert verb.wait(PATIENCE) == 0
