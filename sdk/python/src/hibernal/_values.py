"""Turns the values that callers write into those of the API."""

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Literal, TypeVar

from google.protobuf import duration_pb2

from . import proto
from .errors import InvalidArgument

T = TypeVar("T")

Duration = float | timedelta | str
Size = int | str
AnyPath = str | bytes | os.PathLike[str]
LocalPath = str | os.PathLike[str]
Fidelity = Literal["memory", "rootfs", "volumes"]

_NUMBER = r"(\d+(?:\.\d+)?)"
_TIME_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TIME_PART = re.compile(f"{_NUMBER}({'|'.join(_TIME_UNITS)})")
_LONGEST_SECONDS = 10_000 * 365 * 86400
_SIZE_UNITS = {"": 1} | {
    unit: base**power
    for base, units in ((1000, "k M G T P"), (1024, "Ki Mi Gi Ti Pi"))
    for power, unit in enumerate(units.split(), start=1)
}


def seconds(value: Duration) -> float:
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif not isinstance(value, str):
        total = value
    elif value and not _TIME_PART.sub("", value):
        total = sum(float(number) * _TIME_UNITS[unit] for number, unit in _TIME_PART.findall(value))
    else:
        raise InvalidArgument(f"{value!r} is not a duration; write it as 500ms, 30s, 1h30m or 7d")
    if not 0 <= total <= _LONGEST_SECONDS:
        raise InvalidArgument(f"{value!r} is not a duration from 0 to 10,000 years")
    return total


def duration(value: Duration | None) -> duration_pb2.Duration | None:
    if value is None:
        return None
    whole, nanos = divmod(round(seconds(value) * 1e9), 10**9)
    return duration_pb2.Duration(seconds=whole, nanos=nanos)


def size(value: Size) -> int:
    if isinstance(value, int) and value >= 0:
        return value
    match = re.fullmatch(f"{_NUMBER}([A-Za-z]*)", str(value))
    if not match or match[2] not in _SIZE_UNITS:
        raise InvalidArgument(f"{value!r} is not a size; write it as a number of bytes, 512Mi or 2G")
    return round(float(match[1]) * _SIZE_UNITS[match[2]])


def choice(what: str, value: str, choices: Mapping[str, T]) -> T:
    if value not in choices:
        raise InvalidArgument(f"{what} is {value!r}; it must be one of {', '.join(choices)}")
    return choices[value]


def words(values: Mapping[str, int], prefix: str) -> dict[str, str]:
    """An enum's names, by the lower-case word that callers use for each."""
    return {name.removeprefix(prefix).lower(): name for name, number in values.items() if number}


def fidelity(value: Fidelity | None) -> str | None:
    choices = words(dict(proto.SnapshotFidelity.items()), "SNAPSHOT_FIDELITY_")
    return None if value is None else choice("fidelity", value, choices)


def strings(what: str, mapping: Mapping[str, str] | None) -> Mapping[str, str]:
    for key, value in (mapping or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise InvalidArgument(f"{what}[{key!r}]: keys and values must be strings")
    return mapping or {}


def several(what: str, values: T) -> T:
    """A string is iterable too, and would be taken letter by letter."""
    if isinstance(values, str | bytes):
        raise InvalidArgument(f"{what} takes a list; write [{values!r}]")
    return values


def encode(text: AnyPath) -> bytes:
    """As Linux has it, whatever this machine's locale."""
    plain = os.fspath(text)
    return plain if isinstance(plain, bytes) else plain.encode("utf-8", "surrogateescape")


def decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def reference(name: str, atespace: str) -> proto.ObjectRef:
    """NAME, or ATESPACE/NAME."""
    other, _, name = name.rpartition("/")
    return proto.ObjectRef(atespace=other or atespace, name=name)


def metadata(ref: proto.ObjectRef) -> proto.ResourceMetadata:
    return proto.ResourceMetadata(atespace=ref.atespace, name=ref.name)


def selector(labels: Mapping[str, str] | None) -> proto.Selector | None:
    return proto.Selector(match_labels=strings("labels", labels)) if labels else None


def random_key() -> str:
    """Not from `random`, which a program may have seeded."""
    return os.urandom(16).hex()
