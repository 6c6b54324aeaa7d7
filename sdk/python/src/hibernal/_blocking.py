"""What the blocking client does differently. `_asyncio` has the same names."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, ParamSpec, TypeAlias, TypeVar

import grpc

P = ParamSpec("P")
Q = TypeVar("Q")
T = TypeVar("T")

Pending: TypeAlias = Annotated[T, "already there"]
Pieces: TypeAlias = Iterable[bytes]
Channel: TypeAlias = grpc.Channel
if TYPE_CHECKING:
    Unary: TypeAlias = grpc.UnaryUnaryMultiCallable[Q, T]
    Download: TypeAlias = grpc.UnaryStreamMultiCallable[Q, T]
    Upload: TypeAlias = grpc.StreamUnaryMultiCallable[Q, T]

Interrupted = KeyboardInterrupt
Lock = threading.Lock
secure_channel = grpc.secure_channel
sleep = time.sleep


def run_blocking(work: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    return work(*arguments, **keywords)


def start(work: Callable[[], None]) -> None:
    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()


def pull(pieces: Pieces) -> Generator[bytes, None, None]:
    yield from pieces


def upload(method: Upload[Q, T], requests: Iterator[Q], metadata: tuple[tuple[str, str], ...]) -> T:
    return method(requests, metadata=metadata)
