"""For code that runs in a Hibernal actor. It is one file, and imports only the standard library.

gVisor tells a sandbox nothing when the node rewrites its files, so wakes are found by polling them. That is
quicker than it sounds: clocks jump by the time asleep, so a sleep that spans a wake ends with it.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

__all__ = [
    "Checkpoint",
    "Error",
    "Hold",
    "Identity",
    "Wake",
    "checkpoint",
    "checkpoint_async",
    "emit",
    "emit_async",
    "hold_awake",
    "identity",
    "is_inside",
    "labels",
    "on_wake",
    "parameters",
    "reseed",
    "suspend",
    "suspend_async",
    "wait_for_assignment",
    "wait_for_assignment_async",
]

_FILES = "/.hibernal/actor"
_NODE = ("169.254.17.1", 80)
# Only a golden build polls this often, and a spare until it is frozen.
_ASSIGNMENT_POLL_SECONDS = 0.025
_WAKE_POLL_SECONDS = 0.1
# A hold outlasts a process that was killed by no more than this.
_HOLD_SECONDS = 30
_REPLY_SECONDS = 600
# Counted, since a deadline would pass while the actor is suspended. Enough for the server to restart.
_ATTEMPTS, _LONGEST_PAUSE_SECONDS = 40, 1.0

# An actor's uid and generation, which together change at each wake. A fork may have its source's generation.
_Mark = tuple[str, int]
_Callback = TypeVar("_Callback", bound="Callable[[Wake], object]")


class Error(Exception):
    """This is not an actor, or its node refused or could not be reached."""


class Identity(NamedTuple):
    name: str
    atespace: str
    uid: str
    #: Grows with each wake and revert.
    generation: int
    labels: dict[str, str]
    parameters: dict[str, str]

    @property
    def is_assigned(self) -> bool:
        """False while the golden snapshot is built."""
        return self.generation > 0


class Wake(NamedTuple):
    identity: Identity
    #: This memory last ran as another actor: a golden build, or the source of a fork or tag.
    is_new_actor: bool


class Checkpoint(NamedTuple):
    #: The snapshot's, which the copy that is restored from it is not told.
    generation: int | None
    restored: bool


# ---- Who this is ----


def is_inside() -> bool:
    return os.path.exists(f"{_FILES}/generation")


def _read(name: str) -> bytes:
    """With as few system calls as there can be, for each is slow in gVisor."""
    try:
        descriptor = os.open(f"{_FILES}/{name}", os.O_RDONLY)
    except FileNotFoundError:
        raise Error(f"this is not a Hibernal actor: there is no {_FILES}/{name}") from None
    try:
        data = os.read(descriptor, 4096)
        if len(data) == 4096:
            data += b"".join(iter(lambda: os.read(descriptor, 1 << 18), b""))
        return data
    finally:
        os.close(descriptor)


def _read_strings(name: str) -> dict[str, str]:
    try:
        strings: dict[str, str] = json.loads(_read(name))
    except ValueError:
        # A read that a snapshot interrupts goes on in the new contents.
        strings = json.loads(_read(name))
    return strings


def _mark() -> _Mark:
    return _read("uid").decode(), int(_read("generation"))


def labels() -> dict[str, str]:
    return _read_strings("labels.json")


def parameters() -> dict[str, str]:
    return _read_strings("parameters.json")


def identity() -> Identity:
    """Reads it afresh. Keep none from before a snapshot: the copies are other actors."""
    while True:
        uid, generation = _mark()
        found = Identity(
            _read("name").decode(), _read("atespace").decode(), uid, generation, labels(), parameters()
        )
        if _read("uid").decode() == uid:
            return found


def _pauses_until_assigned(timeout: float | None) -> Iterator[float]:
    # Counted, since the clock jumps by the age of the golden snapshot.
    waited = 0.0
    while _read("generation") == b"0":
        if timeout is not None and waited >= timeout:
            raise TimeoutError("this is still the golden build")
        yield _ASSIGNMENT_POLL_SECONDS
        waited += _ASSIGNMENT_POLL_SECONDS


def _assigned(has_waited: bool) -> Identity:
    found = identity()
    if has_waited:
        _reseed_once((found.uid, found.generation))
    return found


def wait_for_assignment(timeout: float | None = None) -> Identity:
    """Blocks while the golden snapshot is built, and returns in each actor that is made from it."""
    has_waited = False
    for pause in _pauses_until_assigned(timeout):
        time.sleep(pause)
        has_waited = True
    return _assigned(has_waited)


async def wait_for_assignment_async(timeout: float | None = None) -> Identity:
    import asyncio

    has_waited = False
    for pause in _pauses_until_assigned(timeout):
        await asyncio.sleep(pause)
        has_waited = True
    return _assigned(has_waited)


# ---- Wakes ----


class _State:
    """A child of `fork` begins with a new one, as it has none of the threads."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.callbacks: list[Callable[[Wake], object]] = []
        self.reseeded_at: _Mark | None = None
        # Kept while the node is asked, so apart from the other.
        self.holds_lock = threading.Lock()
        self.holds: dict[str, _Lease] = {}
        self.hold_name = f"python-{os.urandom(4).hex()}"


_state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(_state=_State()))


def reseed() -> None:
    """Gives new seeds to the shared generators of `random` and `numpy.random`, if they are loaded."""
    for name in ("random", "numpy.random"):
        if seed := getattr(sys.modules.get(name), "seed", None):
            seed()


def _reseed_once(mark: _Mark) -> None:
    """The guest does this too, by a signal, but the code that waits for a wake may run before that comes."""
    with _state.lock:
        if _state.reseeded_at != mark and os.environ.get("HIBERNAL_RESEED") != "0":
            reseed()
        _state.reseeded_at = mark


def _reseed_if_clone(before: _Mark, now: _Mark) -> None:
    """A plain resume adds one to the generation, and leaves a seeded sequence alone. A revert adds more."""
    if now != (before[0], before[1] + 1):
        _reseed_once(now)


def on_wake(callback: _Callback) -> _Callback:
    """Has a thread call it at each wake from now on. Unlike a wake hook, it holds up no request."""
    mark = _mark()
    with _state.lock:
        _state.callbacks.append(callback)
        if len(_state.callbacks) == 1:
            threading.Thread(target=_watch, args=[mark], name="hibernal-wakes", daemon=True).start()
    return callback


def _watch(mark: _Mark) -> None:
    while True:
        time.sleep(_WAKE_POLL_SECONDS)
        if _mark() == mark:
            continue
        found, before = identity(), mark
        mark = (found.uid, found.generation)
        _reseed_if_clone(before, mark)
        for callback in list(_state.callbacks):
            try:
                callback(Wake(found, is_new_actor=found.uid != before[0]))
            except Exception:
                sys.excepthook(*sys.exc_info())


# ---- Asking the node ----


def _exchange(method: str, target: str, body: bytes) -> tuple[int, str]:
    """Not by `http.client`, which takes longer to import than an actor takes to start."""
    with socket.socket() as node:
        node.settimeout(_REPLY_SECONDS)
        node.connect(_NODE)
        head = f"{method} {target} HTTP/1.1\r\nHost: {_NODE[0]}\r\nConnection: close\r\n"
        node.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        reply = b"".join(iter(lambda: node.recv(4096), b""))
    status, is_whole, text = reply.decode(errors="replace").partition("\r\n\r\n")
    if not is_whole:
        raise ConnectionResetError("the node gave no answer")
    return int(status.split()[1]), text.strip()


def _ask(method: str, target: str, body: bytes = b"", until_wake_from: _Mark | None = None) -> str | None:
    """Asks until the node answers. With a mark, it gives up and returns None if a wake broke the call."""
    if until_wake_from is None and not is_inside():
        raise Error(f"this is not a Hibernal actor: there is no {_FILES}")
    for attempt in range(_ATTEMPTS):
        try:
            status, text = _exchange(method, target, body)
        except OSError as error:
            status, text = 503, str(error)
        if status < 300:
            return text
        if until_wake_from and _mark() != until_wake_from:
            return None
        if status != 503:
            break
        time.sleep(min(0.005 * 2**attempt, _LONGEST_PAUSE_SECONDS))
    raise Error(f"{method} {target} failed: {text}")


def _label(what: str, text: str) -> str:
    if not text or text.strip("abcdefghijklmnopqrstuvwxyz0123456789-"):
        raise Error(f"{what} is {text!r}; it may have only a-z, 0-9 and '-'")
    return text


def emit(data: object, type: str = "") -> int:
    """Posts an event of up to 64 KiB, and returns its id. Data other than a string is sent as JSON."""
    body = (data if isinstance(data, str) else json.dumps(data, allow_nan=False)).encode()
    if len(body) > 64 << 10:
        raise Error(f"an event has up to 64 KiB, and this has {len(body)} bytes")
    return int(_ask("POST", f"/events?type={_label('type', type)}" if type else "/events", body) or 0)


def checkpoint() -> Checkpoint:
    """Snapshots this actor. Like `fork`, it returns twice: now, and in any copy that is restored from it."""
    before = _mark()
    generation = _ask("POST", "/checkpoint", until_wake_from=before)
    if generation is not None:
        return Checkpoint(int(generation), restored=False)
    _reseed_if_clone(before, _mark())
    return Checkpoint(None, restored=True)


def suspend() -> None:
    """Asks to be suspended once open requests have drained. It does not wait for that."""
    _ask("POST", "/suspend", until_wake_from=_mark())


async def emit_async(data: object, type: str = "") -> int:
    import asyncio

    return await asyncio.to_thread(emit, data, type)


async def checkpoint_async() -> Checkpoint:
    import asyncio

    return await asyncio.to_thread(checkpoint)


async def suspend_async() -> None:
    import asyncio

    await asyncio.to_thread(suspend)


# ---- Holds ----


class _Lease:
    """One hold on the node, shared by all the blocks of this process that use its name."""

    def __init__(self, name: str) -> None:
        self.target, self.users, self.ended = f"/holds/{name}", 0, threading.Event()
        self._renew()
        threading.Thread(target=self._keep, name="hibernal-hold", daemon=True).start()

    def _renew(self) -> None:
        mark = _mark()
        _ask("PUT", f"{self.target}?seconds={_HOLD_SECONDS}")
        self._mark, self._due = mark, time.monotonic() + _HOLD_SECONDS / 3

    def _keep(self) -> None:
        while not self.ended.wait(_WAKE_POLL_SECONDS):
            # A suspend ends every hold.
            if time.monotonic() >= self._due or _mark() != self._mark:
                try:
                    with _state.holds_lock:
                        if not self.ended.is_set():
                            self._renew()
                except Error as error:
                    print(f"hibernal: cannot renew a hold: {error}", file=sys.stderr)
                    self.ended.wait(_LONGEST_PAUSE_SECONDS)


class Hold:
    """What `hold_awake` returns."""

    def __init__(self, name: str) -> None:
        self.name = _label("name", name)

    def __enter__(self) -> Hold:
        with _state.holds_lock:
            if self.name not in _state.holds:
                _state.holds[self.name] = _Lease(self.name)
            _state.holds[self.name].users += 1
        return self

    def __exit__(self, *_: object) -> None:
        with _state.holds_lock:
            # A child of `fork` leaves the hold to its parent.
            if lease := _state.holds.get(self.name):
                lease.users -= 1
                if not lease.users:
                    _state.holds.pop(self.name).ended.set()
                    _ask("DELETE", lease.target)

    async def __aenter__(self) -> Hold:
        import asyncio

        loop = asyncio.get_running_loop()
        entering = loop.run_in_executor(None, self.__enter__)
        try:
            return await asyncio.shield(entering)
        except asyncio.CancelledError:
            # The thread goes on, and would leave a hold that is renewed for ever.
            entering.add_done_callback(lambda it: it.exception() or loop.run_in_executor(None, self.__exit__))
            raise

    async def __aexit__(self, *_: object) -> None:
        import asyncio

        await asyncio.shield(asyncio.to_thread(self.__exit__))


def hold_awake(name: str | None = None) -> Hold:
    """Keeps the idle policy off for the length of a `with` or `async with` block."""
    return Hold(name or _state.hold_name)
