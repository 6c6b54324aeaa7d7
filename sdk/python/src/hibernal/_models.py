"""What calls return, where the API's own message would be awkward to use."""

from __future__ import annotations

import json
import posixpath
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, Generic, Literal, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from . import proto
from ._values import decode
from .errors import HibernalError

A = TypeVar("A")

State = Literal["resuming", "running", "suspending", "suspended", "crashed", "deleting", "reverting"]
Tier = Literal["running", "frozen", "resident", "local", "packed", "remote"]


def _words(enum: Any, prefix: str) -> dict[int, Any]:
    return {number: name.removeprefix(prefix).lower() for name, number in enum.items() if number}


STATES: dict[int, State] = _words(proto.ActorState, "ACTOR_STATE_")
TIERS: dict[int, Tier] = _words(proto.Tier, "TIER_")
CHANGE_KINDS = _words(proto.ChangeKind, "CHANGE_KIND_")
FILE_CHANGE_KINDS = _words(proto.FileChangeKind, "FILE_CHANGE_KIND_")


def _time(stamp: Timestamp) -> datetime:
    return datetime.fromtimestamp(stamp.seconds + stamp.nanos // 1000 / 1e6, timezone.utc)


@dataclass(frozen=True, slots=True)
class Result:
    """How a command ended, and what it printed."""

    #: 128 plus the signal's number if a signal ended it.
    exit_code: int
    signal: int | None
    timed_out: bool
    stdout_bytes: bytes
    stderr_bytes: bytes
    #: Some of its output is missing.
    truncated: bool

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class Output:
    """A piece of what a command printed."""

    data: bytes
    #: A character that is split between two pieces is in the text of the second.
    text: str
    is_stderr: bool
    #: How many bytes of both streams came before.
    offset: int
    #: How many bytes just before it were lost.
    skipped: int


@dataclass(frozen=True, slots=True)
class Outcome(Generic[A]):
    """What came of one actor in a call about many."""

    index: int
    name: str
    error: HibernalError | None
    _actor: A = field(repr=False)

    def result(self) -> A:
        if self.error:
            raise self.error
        return self._actor


@dataclass(frozen=True, slots=True)
class Change(Generic[A]):
    kind: Literal["present", "synced", "created", "updated", "deleted"]
    #: To give to `watch` as `after`. It is 0 until the first "synced".
    revision: int
    actor: A | None


@dataclass(frozen=True, slots=True)
class FileChange:
    #: Relative to the watched directory.
    name: str
    kind: Literal["create", "write", "remove", "rename", "attributes"]


@dataclass(frozen=True, slots=True)
class Event:
    id: int
    time: datetime
    type: str
    data: str

    @classmethod
    def of(cls, record: proto.Event) -> Event:
        return cls(record.id, _time(record.time), record.type, record.data)

    def json(self) -> Any:
        return json.loads(self.data)


# The next two come by the thousand, so they convert only the fields that are read.


@dataclass(slots=True, repr=False)
class LogLine:
    record: proto.LogLine

    @property
    def time(self) -> datetime:
        return _time(self.record.time)

    @property
    def container(self) -> str:
        return self.record.container

    @property
    def data(self) -> bytes:
        """With its newline, if it had one."""
        return self.record.text

    @property
    def text(self) -> str:
        """With its newline, if it had one."""
        return self.record.text.decode(errors="replace")

    def __repr__(self) -> str:
        return f"<LogLine {self.container} {self.text!r}>"


@dataclass(slots=True, repr=False)
class FileInfo:
    """Of a symbolic link: its own path and target, and the rest from what it leads to."""

    record: proto.FileInfo

    @property
    def path(self) -> str:
        return decode(self.record.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_file(self) -> bool:
        return self.record.kind == proto.FILE_KIND_FILE

    @property
    def is_dir(self) -> bool:
        return self.record.kind == proto.FILE_KIND_DIRECTORY

    @property
    def size(self) -> int:
        return self.record.size

    @property
    def mode(self) -> int:
        return self.record.mode

    @property
    def modified(self) -> datetime:
        return _time(self.record.modify_time)

    @property
    def owner(self) -> str:
        return self.record.owner or str(self.record.uid)

    @property
    def group(self) -> str:
        return self.record.group or str(self.record.gid)

    @property
    def link_target(self) -> str | None:
        return decode(self.record.link_target) or None

    def __repr__(self) -> str:
        return f"<FileInfo {self.path!r}>"
