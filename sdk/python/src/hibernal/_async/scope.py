"""A connection that is made at the first call, and the atespace in which calls work."""

from __future__ import annotations

from contextlib import suppress

from .. import _asyncio as io
from .. import errors, proto
from .._config import Config
from .session import AsyncSession, AsyncStubs, open_channel

DEFAULT_ATESPACE = "default"


class AsyncConnection:
    def __init__(self, config: Config, retry_for: float) -> None:
        self.config = config
        self._retry_for = retry_for
        self._opening = io.Lock()
        self._session: AsyncSession | None = None
        self._raw: AsyncStubs | None = None
        self._is_closed = False

    async def session(self) -> AsyncSession:
        if self._session is None:
            async with self._opening:
                if self._is_closed:
                    raise errors.Cancelled("the client is closed")
                self._session = self._session or await AsyncSession.open(self.config, self._retry_for)
        return self._session

    def raw(self) -> AsyncStubs:
        """On a channel of their own, which adds the token by itself."""
        if self._raw is None:
            name = self._session.server_name if self._session else self.config.server_names[0]
            self._raw = AsyncStubs(open_channel(self.config, name, with_token=True))
        return self._raw

    async def close(self) -> None:
        async with self._opening:
            self._is_closed = True
        if self._session:
            await self._session.close()
        if self._raw:
            await self._raw.channel.close()


class AsyncScope:
    def __init__(self, connection: AsyncConnection, atespace: str | None) -> None:
        if atespace == "":
            raise errors.InvalidArgument("atespace is empty; give a name, or None for your own")
        self.connection = connection
        self._atespace = atespace
        self._is_there = False

    async def open(self, *, to_create: bool = False) -> tuple[AsyncSession, str]:
        session = await self.connection.session()
        atespace = self._atespace or session.caller.atespace or DEFAULT_ATESPACE
        if to_create and atespace == DEFAULT_ATESPACE and not self._is_there:
            await ensure_atespace(session, atespace)
            self._is_there = True
        return session, atespace


async def create_atespace(session: AsyncSession, name: str, *, repeatable: bool) -> proto.Atespace:
    request = proto.CreateAtespaceRequest(atespace=proto.Atespace(metadata=proto.ResourceMetadata(name=name)))
    return await session.call(session.control.CreateAtespace, request, repeatable=repeatable)


async def ensure_atespace(session: AsyncSession, name: str) -> proto.Atespace:
    request = proto.GetAtespaceRequest(atespace=proto.ObjectRef(name=name))
    # Asked first, since a user may have an atespace and no right to create one.
    with suppress(errors.NotFound):
        return await session.call(session.control.GetAtespace, request, repeatable=True)
    with suppress(errors.AlreadyExists):
        return await create_atespace(session, name, repeatable=True)
    return await session.call(session.control.GetAtespace, request, repeatable=True)
