"""One connection to the API: credentials, errors, and the rules for trying again."""

from __future__ import annotations

import re
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TypeVar

import grpc

from .. import _asyncio as io
from .. import _tracing, errors, proto
from .._config import Config
from ..proto.stubs import AsyncControlStub, AsyncHibernalStub, AsyncWorkspaceStub
from .gateway import AsyncGateway

Q = TypeVar("Q")
T = TypeVar("T")

CONNECT_SECONDS = 10
# A stream that lasted this long was established, even if it had nothing to say.
ESTABLISHED_SECONDS = 1
CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 256 << 20),
    # Calls have no deadline, as a command may rightly take long; pings notice a dead server.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Or a new client would inherit the back-off of one that failed.
    ("grpc.use_local_subchannel_pool", 1),
]
DISTRUST = re.compile("CERTIFICATE_VERIFY_FAILED|peer name|hostname verification", re.IGNORECASE)


def open_channel(config: Config, server_name: str, with_token: bool = False) -> io.Channel:
    certificate = config.certificate()
    credentials = grpc.ssl_channel_credentials(config.roots(), certificate, certificate)
    if with_token and config.token:
        token = grpc.access_token_call_credentials(config.token)
        credentials = grpc.composite_channel_credentials(credentials, token)
    options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", server_name)]
    return io.secure_channel(f"dns:///{config.api}", credentials, options)


def typed(error: grpc.RpcError) -> errors.HibernalError:
    return errors.from_status(error.code().value[0], error.details() or error.code().name)


class AsyncStubs:
    def __init__(self, channel: io.Channel) -> None:
        self.channel = channel
        self.control = AsyncControlStub(channel)
        self.hibernal = AsyncHibernalStub(channel)
        self.workspace = AsyncWorkspaceStub(channel)


class AsyncBackoff:
    """Its time begins at the first failure."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self._pause = 0.005

    async def pause(self, error: errors.HibernalError) -> None:
        if time.monotonic() + self._pause > self._end:
            raise error
        # The clock's low digits spread out the callers that failed together.
        await io.sleep(self._pause * (0.5 + time.monotonic_ns() // 1000 % 100 / 200))
        self._pause = min(2 * self._pause, 0.5)


class AsyncSession(AsyncStubs):
    caller: proto.SignInResponse
    gateway: AsyncGateway

    def __init__(self, config: Config, server_name: str, retry_for: float) -> None:
        super().__init__(open_channel(config, server_name))
        self.server_name = server_name
        self._retry_for = retry_for
        # Not call credentials, for which grpcio starts a thread at each call.
        self._headers = [("authorization", f"Bearer {config.token}")] if config.token else []
        if config.preview:
            self._headers.append(("ate-preview-allowed", "true"))
        self._is_closed = False

    @classmethod
    async def open(cls, config: Config, retry_for: float) -> AsyncSession:
        """The server shows its own certificate or the operator's by the name that is asked for."""
        for name in config.server_names:
            session = cls(config, name, retry_for)
            try:
                session.caller = await session.once(
                    session.hibernal.SignIn, proto.SignInRequest(), CONNECT_SECONDS
                )
                session.gateway = AsyncGateway(config, name, session.caller.gateway)
                return session
            except BaseException as error:
                await session.channel.close()
                if not isinstance(error, errors.Unavailable | errors.DeadlineExceeded):
                    raise
                if not DISTRUST.search(cause := error.message):
                    fix = "check that `hibernal up` is running there"
                    raise errors.Unavailable(
                        f"cannot reach the API at {config.api}: {cause}; {fix}"
                    ) from None
        fix = "check the address, and give its CA as ca_file"
        raise errors.ConfigError(f"cannot trust the server at {config.api}: {cause}; {fix}")

    async def close(self) -> None:
        self._is_closed = True
        await self.channel.close()
        await self.gateway.close()

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        if self._is_closed:
            raise errors.Cancelled("the client is closed")
        return (*self._headers, *_tracing.headers().items())

    async def once(self, method: io.Unary[Q, T], request: Q, timeout: float | None = None) -> T:
        try:
            return await method(request, metadata=self._metadata(), timeout=timeout)
        except grpc.RpcError as error:
            raise typed(error) from None

    async def call(self, method: io.Unary[Q, T], request: Q, *, repeatable: bool) -> T:
        return await self.retrying(lambda: self.once(method, request), repeatable=repeatable)

    async def retrying(self, attempt: Callable[[], io.Pending[T]], *, repeatable: bool) -> T:
        """After ABORTED nothing was done. After UNAVAILABLE nobody knows, so it must be `repeatable`."""
        backoff = None
        while True:
            try:
                return await attempt()
            except (errors.Aborted, errors.Unavailable) as error:
                if isinstance(error, errors.Unavailable) and not repeatable:
                    raise
                backoff = backoff or AsyncBackoff(self._retry_for)
                await backoff.pause(error)

    async def stream(
        self, method: io.Download[Q, T], request: Q, deadline: float | None = None
    ) -> AsyncGenerator[T, None]:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        call = method(request, metadata=self._metadata(), timeout=timeout)
        try:
            async for reply in call:
                yield reply
        except grpc.RpcError as error:
            raise typed(error) from None
        finally:
            call.cancel()

    async def collect(self, method: io.Download[Q, T], request: Q) -> list[T]:
        """All the replies to a request that can be repeated."""

        async def attempt() -> list[T]:
            return [reply async for reply in self.stream(method, request)]

        return await self.retrying(attempt, repeatable=True)

    async def resuming(
        self, attempt: Callable[[], AsyncGenerator[T, None]], *, may_be_quiet: bool = False
    ) -> AsyncGenerator[T, None]:
        """Joins attempts into one stream. Each must go on from where the last one broke."""
        backoff = None
        while True:
            began = time.monotonic()
            try:
                async with aclosing(attempt()) as items:
                    async for item in items:
                        backoff = None
                        yield item
                return
            except (errors.Aborted, errors.Unavailable) as error:
                if backoff and may_be_quiet and time.monotonic() - began > ESTABLISHED_SECONDS:
                    # This tells a new break from a slow failure to connect, which must not go on for ever.
                    await self.call(self.hibernal.SignIn, proto.SignInRequest(), repeatable=True)
                    backoff = None
                backoff = backoff or AsyncBackoff(self._retry_for)
                await backoff.pause(error)

    async def send(self, method: io.Upload[Q, T], requests: AsyncGenerator[Q, None]) -> T:
        """grpcio would hide an error in `requests`. The server refuses a file or archive that stops short."""
        failures: list[Exception] = []

        async def guarded() -> AsyncGenerator[Q, None]:
            try:
                async for request in requests:
                    yield request
            except Exception as failure:
                failures.append(failure)

        try:
            reply = await io.upload(method, guarded(), self._metadata())
        except grpc.RpcError as error:
            raise (failures[0] if failures else typed(error)) from None
        if failures:
            raise failures[0]
        return reply
