"""The streams that outlast a broken connection, with no gap or repeat."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import dropwhile

from .. import errors, proto
from .._models import Event
from .session import AsyncSession

# The furthest that a log's clock may step back with no line repeated after a reconnection.
CLOCK_STEP_NANOS = 60 * 10**9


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
        self._newest = self._last = self._seen_at_last = self._to_skip = 0
        self._is_at_start = True
        self._last_lines: list[proto.LogLine] = []

    def rewind(self) -> None:
        self._to_skip, self._is_at_start = self._seen_at_last, True
        self._newest = max([self._newest, *(line.time.ToNanoseconds() for line in self._last_lines)])

    def unseen(self, batch: proto.LogBatch) -> list[proto.LogLine]:
        lines = list(batch.lines)
        if self._to_skip:
            lines = list(dropwhile(self._was_seen, lines))
        if lines:
            # Only the batch's end is looked at, as reading every line's time would triple the cost.
            last = lines[-1].time.ToNanoseconds()
            begin = bisect_left(lines, True, key=lambda line: line.time.ToNanoseconds() == last)
            self._seen_at_last = len(lines) - begin + (self._seen_at_last if last == self._last else 0)
            self._last, self._newest, self._last_lines = last, max(last, self._newest), lines
        return lines

    def _was_seen(self, line: proto.LogLine) -> bool:
        time = line.time.ToNanoseconds()
        # Then the place itself is no longer kept.
        if time > self._newest + (0 if self._is_at_start else CLOCK_STEP_NANOS):
            self._to_skip = 0
        self._is_at_start = False
        if not self._to_skip:
            return False
        self._to_skip -= time == self._last
        return True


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
