"""One actor: its lifecycle, and the ways into it."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Literal

from .. import _asyncio as io
from .. import _launch, _values, errors, proto
from .._launch import Clone, Command, Policy
from .._models import STATES, TIERS, Event, LogLine, Result, State, Tier
from .._values import Duration, Fidelity, Size
from . import feeds
from .files import AsyncFiles
from .gateway import RequestOptions
from .process import MAX_OUTPUT_BYTES, AsyncProcess, CommandOptions, describe
from .session import AsyncSession

if TYPE_CHECKING:
    import httpx
    from typing_extensions import Self, Unpack

LOG_SOURCES = _values.words(dict(proto.LogSource.items()), "LOG_SOURCE_")
STATE_NUMBERS: dict[str, int] = {word: number for number, word in STATES.items()}


def durability(durable: bool) -> proto.DurabilityMode:
    return proto.DURABILITY_MODE_SYNCHRONOUS if durable else proto.DURABILITY_MODE_ASYNCHRONOUS


class AsyncActor:
    """Its properties are as of its last lifecycle call. A `with` block deletes one that was just made."""

    __slots__ = ("_is_own", "_session", "record")

    def __init__(self, session: AsyncSession, record: proto.Actor, *, is_own: bool = False) -> None:
        self._session, self._is_own = session, is_own
        self.record = record

    @property
    def name(self) -> str:
        return self.record.metadata.name

    @property
    def atespace(self) -> str:
        return self.record.metadata.atespace

    @property
    def uid(self) -> str:
        return self.record.metadata.uid

    @property
    def state(self) -> State:
        return STATES[self.record.status.state]

    @property
    def tier(self) -> Tier | None:
        """None if it has never run, or if the record came from a watch."""
        return TIERS.get(self.record.status.tier)

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.record.labels)

    @property
    def parameters(self) -> dict[str, str]:
        return dict(self.record.parameters)

    @property
    def annotations(self) -> dict[str, str]:
        return dict(self.record.annotations)

    @property
    def exit_code(self) -> int | None:
        """Of its job, once that has completed."""
        status = self.record.status
        return status.completion.exit_code if status.HasField("completion") else None

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self._session, self.ref)

    @property
    def ref(self) -> proto.ObjectRef:
        """For requests to the raw stubs."""
        metadata = self.record.metadata
        return proto.ObjectRef(atespace=metadata.atespace, name=metadata.name)

    def __str__(self) -> str:
        return f"{self.atespace}/{self.name}"

    def __repr__(self) -> str:
        return f"<Actor {self} {STATES.get(self.record.status.state)}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_own:
            await self.delete()

    # ---- Lifecycle ----

    def _take(self, record: proto.Actor) -> Self:
        if record.metadata.uid != self.uid:
            raise errors.NotFound(f"actor {self} was deleted, and another has its name")
        self.record = record
        return self

    async def refresh(self) -> Self:
        session, request = self._session, proto.GetActorRequest(actor=self.ref)
        return self._take(await session.call(session.control.GetActor, request, repeatable=True))

    async def suspend(self, *, durable: bool = False, fidelity: Fidelity | None = None) -> Self:
        """With `durable`, waits until the snapshot is in storage. It keeps no more than `fidelity`."""
        options = proto.SuspendOptions(mode=durability(durable), fidelity=_values.fidelity(fidelity))
        session, request = self._session, proto.SuspendActorRequest(actor=self.ref, options=options)
        return self._take((await session.call(session.control.SuspendActor, request, repeatable=True)).actor)

    async def resume(self) -> Self:
        session, request = self._session, proto.ResumeActorRequest(actor=self.ref)
        return self._take((await session.call(session.control.ResumeActor, request, repeatable=True)).actor)

    async def revert(self) -> Self:
        """Discards the sandbox. The next wake is from the newest snapshot."""
        session, request = self._session, proto.RevertActorRequest(actor=self.ref)
        return self._take((await session.call(session.control.RevertActor, request, repeatable=False)).actor)

    async def roll_back(self, generation: int) -> Self:
        """Discards the sandbox. The next wake is from that snapshot."""
        session, request = self._session, proto.RollBackActorRequest(actor=self.ref, generation=generation)
        return self._take(await session.call(session.hibernal.RollBackActor, request, repeatable=False))

    async def checkpoint(self, *, durable: bool = False) -> int:
        """Snapshots it while it runs, and returns the generation, for `roll_back`."""
        session, request = (
            self._session,
            proto.CheckpointActorRequest(actor=self.ref, mode=durability(durable)),
        )
        self._take(await session.call(session.hibernal.CheckpointActor, request, repeatable=False))
        return self.record.status.snapshots[-1].generation

    async def hold(self, duration: Duration, name: str = "sdk") -> Self:
        """Wakes it, and keeps its idle policy off for that long. 0 ends the hold."""
        request = proto.HoldActorRequest(actor=self.ref, name=name, duration=_values.duration(duration))
        return self._take(
            await self._session.call(self._session.hibernal.HoldActor, request, repeatable=True)
        )

    async def update(
        self,
        *,
        labels: Mapping[str, str | None] | None = None,
        parameters: Mapping[str, str | None] | None = None,
        annotations: Mapping[str, str | None] | None = None,
        policy: Policy | None = None,
    ) -> Self:
        """Merges the mappings, in which None removes a key, and replaces the policy."""
        is_stale = False

        async def attempt() -> proto.Actor:
            # The server refuses a stale record, so the one at hand is worth a try.
            nonlocal is_stale
            if is_stale:
                await self.refresh()
            is_stale = True
            request = proto.UpdateActorRequest(actor=self.record)
            request.actor.ClearField("status")
            for field, changes in (
                ("labels", labels),
                ("parameters", parameters),
                ("annotations", annotations),
            ):
                merged = {**getattr(self.record, field), **(changes or {})}
                kept = _values.strings(field, {key: it for key, it in merged.items() if it is not None})
                request.actor.ClearField(field)  # type: ignore[arg-type, unused-ignore]
                getattr(request.actor, field).update(kept)
            if policy:
                request.actor.policy.CopyFrom(policy.record())
            return await self._session.once(self._session.control.UpdateActor, request)

        return self._take(await self._session.retrying(attempt, repeatable=True))

    async def fork(self, clones: int | Iterable[str | Clone] = 1) -> list[AsyncActor]:
        """Makes suspended copies of it as it is now: all of them, or none."""
        request = proto.ForkActorRequest(actor=self.ref, clones=_launch.clones(clones, self.name))
        reply = await self._session.call(self._session.hibernal.ForkActor, request, repeatable=False)
        return [AsyncActor(self._session, record, is_own=True) for record in reply.actors]

    async def tag(self, name: str, *, published: bool = False) -> proto.Tag:
        """Names its present state, for `launch(tag=name)`. Other atespaces may use a published tag."""
        tag = proto.Tag(
            metadata=proto.ResourceMetadata(atespace=self.atespace, name=name),
            scope=proto.TAG_SCOPE_PUBLISHED if published else proto.TAG_SCOPE_ATESPACE,
            source_actor=self.ref,
        )
        request = proto.CreateTagRequest(tag=tag, live=True)
        return await self._session.call(self._session.control.CreateTag, request, repeatable=False)

    async def delete(self) -> None:
        """Does nothing if it is gone, even if another actor now has its name."""
        request = proto.DeleteActorRequest(actor=self.ref, options=proto.DeleteOptions(uid=self.uid))

        async def attempt() -> None:
            try:
                await self._session.once(self._session.control.DeleteActor, request)
            except errors.Aborted:
                # That is also the answer to a uid that does not match.
                await self.refresh()
                raise

        with suppress(errors.NotFound):
            await self._session.retrying(attempt, repeatable=True)

    # ---- Waiting ----

    async def wait_for(self, *states: State, timeout: Duration | None = None) -> Self:
        """Waits until it is in one of the states."""
        wanted = {_values.choice("state", it, STATE_NUMBERS) for it in states or [""]}
        await self.refresh()
        await self._until(lambda: self.record.status.state in wanted, f"be {' or '.join(states)}", timeout)
        return self

    async def wait(self, timeout: Duration | None = None) -> int:
        """Waits until its job completes, and returns the exit code."""
        if (await self.refresh()).exit_code is None:
            template = await self._template()
            if template and not any(it.runs_to_completion for it in template.containers):
                raise errors.FailedPrecondition(f"actor {self} has no container that runs to completion")
            await self._until(lambda: self.exit_code is not None, "complete", timeout)
        return self.record.status.completion.exit_code

    async def _until(self, is_reached: Callable[[], bool], goal: str, timeout: Duration | None) -> None:
        if is_reached():
            return
        deadline = None if timeout is None else time.monotonic() + _values.seconds(timeout)
        request = proto.WatchActorsRequest(atespace=self.atespace, name=self.name)
        is_there = False
        try:
            async with aclosing(feeds.changes(self._session, request, deadline)) as changes:
                async for change in changes:
                    if change.kind != proto.CHANGE_KIND_SYNCED:
                        is_there = change.kind != proto.CHANGE_KIND_DELETED
                        self._take(change.actor)
                    if not is_there:
                        raise errors.NotFound(f"actor {self} was deleted")
                    if is_reached():
                        return
                    if self.state == "crashed" and not await self._recovers():
                        crash = self.record.status.crash
                        raise errors.ActorCrashed(f"actor {self} crashed: {crash.message}", crash)
        except (errors.DeadlineExceeded, errors.Cancelled, errors.Unavailable):
            # The server keeps the deadline too, and calls it a cancellation.
            if deadline is None or time.monotonic() < deadline - 0.01:
                raise
            raise errors.DeadlineExceeded(
                f"actor {self} did not {goal} in time; it is {self.state}"
            ) from None

    async def _template(self) -> proto.ActorTemplate | None:
        """It may be deleted, or in an atespace that the caller cannot read."""
        request = proto.GetActorTemplateRequest(actor_template=self.record.actor_template)
        with suppress(errors.NotFound, errors.PermissionDenied):
            return await self._session.call(self._session.control.GetActorTemplate, request, repeatable=True)
        return None

    async def _recovers(self) -> bool:
        on_crash = self.record.policy.on_crash
        if not on_crash and (template := await self._template()):
            on_crash = template.policy.on_crash
        return on_crash == proto.ON_CRASH_RECOVER

    # ---- Commands ----

    async def exec(
        self,
        command: Command,
        *,
        check: bool = False,
        max_output: Size = MAX_OUTPUT_BYTES,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs a command to its end: a list as it is, or a string by /bin/sh. An interruption kills it."""
        limit = _values.size(max_output)
        process = await AsyncProcess._start(self._session, self.ref, describe(command, options), options)
        try:
            return await process.wait(check=check, max_output=limit)
        except io.Interrupted:
            await process._abandon()
            raise

    async def spawn(
        self,
        command: Command,
        *,
        tag: str | None = None,
        open_input: bool = False,
        terminal: tuple[int, int] | None = None,
        background: bool = False,
        **options: Unpack[CommandOptions],
    ) -> AsyncProcess:
        """Starts a command. As with a pipe, it waits once much of its output is unread.

        One in the `background` never waits for that, and does not keep the actor awake.
        """
        described = describe(command, options)
        size = proto.TerminalSize(columns=terminal[0], rows=terminal[1]) if terminal else None
        described.MergeFrom(
            proto.Command(tag=tag, open_input=open_input, terminal=size, background=background)
        )
        return await AsyncProcess._start(self._session, self.ref, described, options)

    async def attach(
        self, process: int | str, offset: int = 0, *, container: str | None = None
    ) -> AsyncProcess:
        """Follows a command, by its pid or tag. An offset below 0 means from now on."""
        ref = proto.ProcessRef(pid=process) if isinstance(process, int) else proto.ProcessRef(tag=process)
        target = proto.AttachRequest(actor=self.ref, container=container, process=ref, offset=offset)
        attached = AsyncProcess(self._session, target, None)
        await attached._next_event()
        return attached

    async def processes(self, *, container: str | None = None) -> list[proto.Process]:
        """The commands that run or have lately ended."""
        request = proto.ListProcessesRequest(actor=self.ref, container=container)
        return await self._session.collect(self._session.workspace.ListProcesses, request)

    # ---- Logs and events ----

    async def logs(
        self,
        *,
        follow: bool = False,
        container: str | None = None,
        source: Literal["containers", "lifecycle", "egress"] = "containers",
    ) -> AsyncGenerator[LogLine, None]:
        kind = _values.choice("source", source, LOG_SOURCES)
        request = proto.StreamLogsRequest(actor=self.ref, follow=follow, container=container, source=kind)
        async with aclosing(feeds.logs(self._session, request)) as batches:
            async for batch in batches:
                for line in batch:
                    yield LogLine(line)

    def events(self, after: int = 0, *, follow: bool = False) -> AsyncGenerator[Event, None]:
        """What it has emitted since the event with that id. With `follow`, until it is deleted."""
        return feeds.events(
            self._session, proto.StreamEventsRequest(actor=self.ref, after_id=after, follow=follow)
        )

    # ---- HTTP ----

    async def request(
        self, method: str, path: str = "/", **options: Unpack[RequestOptions]
    ) -> httpx.Response:
        """Sends a request through the gateway, which wakes the actor."""
        return await self._session.gateway.send(self.ref, method, path, options, is_streamed=False)

    @asynccontextmanager
    async def stream(
        self, method: str, path: str = "/", **options: Unpack[RequestOptions]
    ) -> AsyncIterator[httpx.Response]:
        """As `request`, with the body left to be read."""
        response = await self._session.gateway.send(self.ref, method, path, options, is_streamed=True)
        async with aclosing(response):
            yield response

    async def link(self, port: int = 80, path: str = "/", lifetime: Duration = "1h") -> str:
        """A URL by which a browser enters that port, with the caller's rights."""
        request = proto.CreateActorLinkRequest(
            actor=self.ref, port=port, path=path, lifetime=_values.duration(lifetime)
        )
        return (
            await self._session.call(self._session.hibernal.CreateActorLink, request, repeatable=True)
        ).link
