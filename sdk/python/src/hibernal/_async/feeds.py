"""The streams that outlast a broken connection, with no gap or repeat."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing

from .. import errors, proto
from .._models import Event
from .session import AsyncSession


def events(session: AsyncSession, request: proto.StreamEventsRequest) -> AsyncGenerator[Event, None]:
    async def attempt() -> AsyncGenerator[Event, None]:
        async with aclosing(session.stream(session.hibernal.StreamEvents, request)) as records:
            async for record in records:
                request.after_id = record.id
                yield Event.of(record)

    return session.resuming(attempt, may_be_quiet=True)


class LogPlace:
    """The API sends a log from its start, so the reader finds its own place by the lines' times.

    The lines of one write share a time. Times may also step back, as a clock can.
    """

    def __init__(self) -> None:
        self._newest = self._last = (0, 0)
        self._seen_at_last = self._to_skip = 0

    def rewind(self) -> None:
        self._to_skip = self._seen_at_last

    def unseen(self, batch: proto.LogBatch) -> list[proto.LogLine]:
        lines = []
        for line in batch.lines:
            stamp = line.time
            time = (stamp.seconds, stamp.nanos)
            # A time beyond all that were seen means that the place itself is no longer kept.
            if self._to_skip and time <= self._newest:
                self._to_skip -= time == self._last
                continue
            if time != self._last:
                self._last, self._newest = time, max(time, self._newest)
                self._seen_at_last = self._to_skip = 0
            self._seen_at_last += 1
            lines.append(line)
        return lines


def logs(
    session: AsyncSession, request: proto.StreamLogsRequest
) -> AsyncGenerator[list[proto.LogLine], None]:
    place = LogPlace()

    async def attempt() -> AsyncGenerator[list[proto.LogLine], None]:
        place.rewind()
        async with aclosing(session.stream(session.hibernal.StreamLogs, request)) as batches:
            async for batch in batches:
                yield place.unseen(batch)

    return session.resuming(attempt, may_be_quiet=True)


def changes(
    session: AsyncSession, request: proto.WatchActorsRequest, deadline: float | None = None
) -> AsyncGenerator[proto.ActorChange, None]:
    # A change that is made while the watch begins comes again after the listing.
    listed_versions: dict[str, int] = {}

    async def attempt() -> AsyncGenerator[proto.ActorChange, None]:
        # Half a listing cannot be resumed, so none of it is given out until it is whole.
        listing = []
        async with aclosing(session.stream(session.hibernal.WatchActors, request, deadline)) as records:
            async for change in records:
                if change.kind == proto.CHANGE_KIND_PRESENT:
                    listing.append(change)
                    continue
                request.after_revision = change.revision
                for present in listing:
                    listed_versions[present.actor.metadata.uid] = present.actor.metadata.version
                    yield present
                listing = []
                metadata = change.actor.metadata
                is_write = change.kind in (proto.CHANGE_KIND_CREATED, proto.CHANGE_KIND_UPDATED)
                if not is_write or metadata.version > listed_versions.get(metadata.uid, -1):
                    listed_versions.pop(metadata.uid, None)
                    yield change
        raise errors.Unavailable("the server ended the watch")

    return session.resuming(attempt, may_be_quiet=True)
