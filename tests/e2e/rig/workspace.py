"""Commands and files in one container of an actor. Paths, arguments and data may be text or bytes."""

import itertools
import os
import queue
import signal
from dataclasses import dataclass
from datetime import timedelta

from rig.api import METHODS
from rig.waiting import PATIENCE, until

PIECE = 1 << 20
ODD_NAMES = [b"\xff\xfe", b"two\nlines", b" -rf *", b"back\\slash", "名前".encode(), b"\xe9" * 255]


def command(argv, env=None, directory="", time_limit=None, **fields):
    """A Command. One string is a script for /bin/sh, and `time_limit` is in seconds."""
    argv = ["/bin/sh", "-c", argv] if isinstance(argv, str | bytes) else argv
    return {
        "argv": [os.fsencode(word) for word in argv],
        "env": {name: os.fsencode(value) for name, value in (env or {}).items()},
        "directory": os.fsencode(directory),
        "time_limit": None if time_limit is None else timedelta(seconds=time_limit),
    } | fields


def pieces(data):
    data = os.fsencode(data)
    return [{"data": data[start : start + PIECE]} for start in range(0, len(data), PIECE)]


def sample_calls(pid):
    """Fields for each method, which succeed in this order given a terminal and a listener on port 7000."""
    process = {"process": {"pid": pid}}
    return {
        "Exec": {"command": {"argv": [b"true"]}},
        "Attach": process,
        "SendInput": process | {"data": b"\n"},
        "Signal": process | {"signal": signal.SIGCONT},
        "Resize": process | {"size": {"columns": 1, "rows": 1}},
        "ListProcesses": {},
        "WriteFile": {"path": b"/tmp/a", "data": b"a", "last": True},
        "ReadFile": {"path": b"/tmp/a"},
        "StatFile": {"path": b"/tmp/a"},
        "ListFiles": {"path": b"/tmp"},
        "MakeDirectory": {"path": b"/tmp/b"},
        "MoveFile": {"path": b"/tmp/a", "destination": b"/tmp/b/a"},
        "RemoveFile": {"path": b"/tmp/b/a"},
        "WatchFiles": {"path": b"/tmp"},
        "ReadArchive": {"path": b"/tmp"},
        "WriteArchive": {"path": b"/tmp", "data": bytes(1024)},
        "ForwardPort": {"port": 7000},
    }


@dataclass
class Reader:
    """Follows a command. It gathers output only as far as it is asked to."""

    stream: object
    stdout: bytes = b""
    stderr: bytes = b""
    offset: int = 0
    exit: object = None

    def __post_init__(self):
        first = next(self.stream)
        assert first.WhichOneof("event") == "started"
        self.process, self.pid = first.started, first.started.pid

    def step(self):
        assert self.exit is None, f"it ended with {self.exit}: {self.stdout[-500:]} {self.stderr[-500:]}"
        event = next(self.stream)
        if event.HasField("exit"):
            self.exit = event.exit
            assert list(self.stream) == []
            return
        self.offset = event.output.offset + len(event.output.data)
        if event.output.is_stderr:
            self.stderr += event.output.data
        else:
            self.stdout += event.output.data

    def expect(self, text):
        """Reads until the standard output holds this."""
        while os.fsencode(text) not in self.stdout:
            self.step()
        return self

    def finish(self):
        while self.exit is None:
            self.step()
        return self


class Workspace:
    def __init__(self, server, ref, container=""):
        self.server = server
        self.ref = ref
        self.container = container

    def inside(self, container):
        return Workspace(self.server, self.ref, container)

    def call(self, rpc, then=(), timeout=PATIENCE, **fields):
        """Any method of Workspace. `then` gives the requests that follow the first."""
        fields |= {name: os.fsencode(fields[name]) for name in {"path", "destination"} & fields.keys()}
        fields |= {"actor": self.ref, "container": self.container}
        send = getattr(self.server.api, rpc)
        if METHODS[rpc].client_streaming:
            return send(fields, then=then, timeout=timeout)
        return send(timeout=timeout, **fields)

    def exec(self, argv, input=b"", timeout=PATIENCE, **fields):
        """Starts a command. `fields` are those of `command` and of ExecRequest."""
        request = {it: fields.pop(it) for it in {"detach", "may_skip", "idempotency_key"} & fields.keys()}
        request |= {"command": command(argv, **fields), "input": os.fsencode(input)}
        return Reader(self.call("Exec", timeout=timeout, **request))

    def run(self, argv, **fields):
        """What a command prints, as stripped text. It must succeed."""
        done = self.exec(argv, **fields).finish()
        assert done.exit.code == 0, (done.exit, done.stdout, done.stderr)
        return os.fsdecode(done.stdout).strip()

    def spawn(self, argv, **fields):
        """Starts a command that nobody follows, and returns its pid."""
        return self.exec(argv, detach=True, **fields).pid

    def attach(self, pid, **fields):
        return Reader(self.call("Attach", process={"pid": pid}, **fields))

    def feed(self, pid, data, last=False):
        self.call("SendInput", process={"pid": pid}, data=os.fsencode(data), last=last)

    def signal(self, pid, number):
        self.call("Signal", process={"pid": pid}, signal=number)

    def processes(self):
        return {process.pid: process for process in self.call("ListProcesses")}

    def read(self, path, **fields):
        return b"".join(chunk.data for chunk in self.call("ReadFile", path=path, **fields))

    def write(self, path, data, **fields):
        return self.call("WriteFile", path=path, then=[*pieces(data), {"last": True}], **fields)

    def call_each(self, before=lambda: None):
        """Calls every method once, and takes its first reply."""
        pid = self.spawn(["cat"], terminal={"columns": 80, "rows": 24})
        self.spawn(["nc", "-ll", "-p", "7000", "-e", "cat"])
        self.wait_for_port(7000)
        for rpc, fields in sample_calls(pid).items():
            before()
            reply = self.call(rpc, **fields)
            if METHODS[rpc].server_streaming:
                next(reply)
                reply.cancel()

    def wait_for_port(self, port):
        until(lambda: f":{port} " in self.run(["netstat", "-ltn"]), f"a listener on {port}")

    def stat(self, path, **fields):
        return self.call("StatFile", path=path, **fields)

    def files(self, path, **fields):
        """By absolute path, in bytes."""
        return {
            file.path: file for each in self.call("ListFiles", path=path, **fields) for file in each.files
        }


class Upload:
    """A WriteFile that stays open until the test ends it. Nothing else may write in the actor meanwhile."""

    def __init__(self, actor, path):
        self.actor = actor
        self._disk_before = self._disk_used()
        self._parts = queue.SimpleQueue()
        first = {"actor": actor.ref, "path": os.fsencode(path)}
        rest = itertools.chain.from_iterable(iter(self._parts.get, None))
        self.call = actor.server.api.WriteFile(first, then=rest, wait=False)
        self.call.add_done_callback(lambda _: self._parts.put(None))

    def _disk_used(self):
        return int(self.actor.run(["df", "-P", "/data"]).split()[-4])

    def send(self, data):
        self._parts.put(pieces(data))

    def keep_sending(self, data, times=1000):
        self._parts.put(itertools.repeat({"data": data}, times))

    def wait_until_begun(self):
        until(lambda: self._disk_used() > self._disk_before + 512, "half a mebibyte to reach the disk")

    def finish(self):
        self._parts.put([{"last": True}])
        self._parts.put(None)
        return self.call.result()
