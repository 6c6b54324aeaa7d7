"""The client, and its calls about more than one actor."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING

from .. import _config, _launch, _values, errors, proto
from .._launch import LaunchOptions, LaunchSpec
from .._models import CHANGE_KINDS, Change, Outcome
from .._values import Duration, LocalPath
from . import feeds
from .actor import AsyncActor
from .resources import AsyncAtespaces, AsyncImages, AsyncSecrets, AsyncTags, AsyncTemplates, pages
from .scope import AsyncConnection, AsyncScope
from .session import AsyncSession, AsyncStubs

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


def outcome(session: AsyncSession, index: int, result: proto.ActorResult) -> Outcome[AsyncActor]:
    error = errors.from_status(result.code, result.message) if result.code else None
    return Outcome(
        index, result.actor.metadata.name, error, AsyncActor(session, result.actor, is_own=not error)
    )


class AsyncClient:
    """Finds the server as the command line does, and connects at the first call.

    Args:
        atespace: Where every call works. By default the one made for the user at sign-in, or `default`.
        config: The path of a client.json.
        endpoint, token, ca_file, cert_file: Override that file.
        retry_for: How long a call is tried again, and a broken stream reconnects.
        preview: Agrees to use the fields that are in preview.
    """

    def __init__(
        self,
        atespace: str | None = None,
        *,
        config: LocalPath | None = None,
        endpoint: str | None = None,
        token: str | None = None,
        ca_file: LocalPath | None = None,
        cert_file: LocalPath | None = None,
        retry_for: Duration = 30,
        preview: bool = False,
    ) -> None:
        found = dataclasses.replace(
            _config.find(config, endpoint, token, ca_file, cert_file), preview=preview
        )
        self._scope = AsyncScope(AsyncConnection(found, _values.seconds(retry_for)), atespace)
        self._owns_connection = True

    def within(self, atespace: str) -> Self:
        """A client for another atespace. It uses this one's connection, and closing it leaves that open."""
        other = copy.copy(self)
        other._scope, other._owns_connection = AsyncScope(self._scope.connection, atespace), False
        return other

    async def close(self) -> None:
        if self._owns_connection:
            await self._scope.connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def atespaces(self) -> AsyncAtespaces:
        return AsyncAtespaces(self._scope)

    @property
    def images(self) -> AsyncImages:
        return AsyncImages(self._scope)

    @property
    def secrets(self) -> AsyncSecrets:
        return AsyncSecrets(self._scope)

    @property
    def tags(self) -> AsyncTags:
        return AsyncTags(self._scope)

    @property
    def templates(self) -> AsyncTemplates:
        return AsyncTemplates(self._scope)

    @property
    def raw(self) -> AsyncStubs:
        """The generated stubs `control`, `hibernal` and `workspace`, with this client's credentials."""
        return self._scope.connection.raw()

    async def whoami(self) -> proto.SignInResponse:
        session, _ = await self._scope.open()
        return await session.call(session.hibernal.SignIn, proto.SignInRequest(), repeatable=True)

    async def launch(self, name: str | None = None, **options: Unpack[LaunchOptions]) -> AsyncActor:
        """Creates an actor from one of `template`, `tag` and `image`, and returns it running."""
        session, atespace = await self._scope.open(to_create=True)
        request = _launch.request({"name": name, **options}, atespace)
        record = await session.call(session.hibernal.LaunchActor, request, repeatable=True)
        return AsyncActor(session, record, is_own=True)

    async def launch_many(self, specs: Iterable[LaunchSpec]) -> AsyncGenerator[Outcome[AsyncActor], None]:
        """Launches each as there is room for it. Closing the iterator drops those that have not begun."""
        session, atespace = await self._scope.open(to_create=True)

        async def attempt(
            pending: dict[int, proto.LaunchActorRequest],
        ) -> AsyncGenerator[Outcome[AsyncActor], None]:
            if indexes := list(pending):
                request = proto.LaunchActorsRequest(actors=pending.values())
                async with aclosing(session.stream(session.hibernal.LaunchActors, request)) as results:
                    async for result in results:
                        del pending[indexes[result.index]]
                        yield outcome(session, indexes[result.index], result)
            if pending:
                raise errors.Unavailable(f"the server left {len(pending)} launches unanswered")

        # All are made first, so that a mistake in one launches none.
        for batch in _launch.batches([_launch.request(spec, atespace) for spec in specs]):
            async with aclosing(session.resuming(partial(attempt, batch))) as outcomes:
                async for each in outcomes:
                    yield each

    async def get(self, name: str) -> AsyncActor:
        """It wakes nothing."""
        session, atespace = await self._scope.open()
        request = proto.GetActorRequest(actor=_values.reference(name, atespace))
        return AsyncActor(session, await session.call(session.control.GetActor, request, repeatable=True))

    async def actors(self, labels: Mapping[str, str] | None = None) -> AsyncGenerator[AsyncActor, None]:
        """Those of the atespace that have all the labels, by name."""
        session, atespace = await self._scope.open()
        request = proto.ListActorsRequest(atespace=atespace, selector=_values.selector(labels))
        async for page in pages(session, session.control.ListActors, request):
            for record in page.actors:
                yield AsyncActor(session, record)

    async def delete_actors(self, labels: Mapping[str, str]) -> list[Outcome[AsyncActor]]:
        """Deletes those that have all the labels. It needs at least one."""
        session, atespace = await self._scope.open()
        request = proto.DeleteActorsRequest(atespace=atespace, selector=_values.selector(labels))
        results = {
            result.actor.metadata.name: result
            async for result in session.resuming(
                partial(session.stream, session.hibernal.DeleteActors, request)
            )
        }
        return [outcome(session, index, results[name]) for index, name in enumerate(sorted(results))]

    async def watch(
        self, name: str | None = None, labels: Mapping[str, str] | None = None, after: int = 0
    ) -> AsyncGenerator[Change[AsyncActor], None]:
        """Each change to actors since that revision, without end. From 0, those that exist come first."""
        session, atespace = await self._scope.open()
        selector = _values.selector(labels)
        request = proto.WatchActorsRequest(
            atespace=atespace, name=name, selector=selector, after_revision=after
        )
        async with aclosing(feeds.changes(session, request)) as changes:
            async for change in changes:
                actor = AsyncActor(session, change.actor) if change.HasField("actor") else None
                yield Change(CHANGE_KINDS[change.kind], change.revision, actor)
