"""What the asyncio client does differently. `_blocking` has the same names."""

from __future__ import annotations

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
)
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import grpc

Q = TypeVar("Q")
T = TypeVar("T")

Pending: TypeAlias = Awaitable[T]
Pieces: TypeAlias = Iterable[bytes] | AsyncIterable[bytes]
Channel: TypeAlias = grpc.aio.Channel
if TYPE_CHECKING:
    Unary: TypeAlias = grpc.aio.UnaryUnaryMultiCallable[Q, T]
    Download: TypeAlias = grpc.aio.UnaryStreamMultiCallable[Q, T]
    Upload: TypeAlias = grpc.aio.StreamUnaryMultiCallable[Q, T]

Interrupted = asyncio.CancelledError
Lock = asyncio.Lock
secure_channel = grpc.aio.secure_channel
sleep = asyncio.sleep
run_blocking = asyncio.to_thread

# The loop itself holds tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


def start(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    task = asyncio.create_task(work())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)


async def pull(pieces: Pieces) -> AsyncGenerator[bytes, None]:
    """An ordinary iterator may block, so it runs on another thread."""
    if isinstance(pieces, AsyncIterable):
        async for piece in pieces:
            yield piece
    else:
        iterator = iter(pieces)
        while (drawn := await asyncio.to_thread(next, iterator, None)) is not None:
            yield drawn


async def upload(
    method: Upload[Q, T], requests: AsyncIterator[Q], metadata: tuple[tuple[str, str], ...]
) -> T:
    """When the server refuses early, a write under way replaces its status with INTERNAL (grpc/grpc#36066).

    So the status is noted as it arrives, which is when callbacks run.
    """
    call = method(requests, metadata=metadata)
    noted: list[tuple[grpc.StatusCode, str]] = []
    call.add_done_callback(lambda done: noted.append((_at_once(done.code()), _at_once(done.details()))))
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.INTERNAL and noted and noted[0][0] != grpc.StatusCode.OK:
            code, details = noted[0]
            raise grpc.aio.AioRpcError(
                code, grpc.aio.Metadata(), grpc.aio.Metadata(), details, None
            ) from None
        raise


def _at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of one that has nothing to wait for."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise RuntimeError("the call has not ended")
