"""Commands inside an actor."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import TypedDict

from .. import _archive, _launch, _values, errors, proto
from .. import _asyncio as io
from .._models import Output, Result
from .session import AsyncSession

FIRST_INPUT_BYTES = 64 << 10
MAX_OUTPUT_BYTES = 64 << 20
# Linux's number, whatever this machine's is.
SIGKILL = 9
LAST_WORD_SECONDS = 5
# After a revert, a pid may come to be another command's. A random tag never does.
OWN_TAG = "hibernal-sdk-"


class CommandOptions(TypedDict, total=False):
    input: str | bytes | None
    env: Mapping[str, str] | None
    cwd: _values.AnyPath | None
    user: str | None
    container: str | None
    #: Then it is killed. Time spent suspended counts.
    timeout: _values.Duration | None


def describe(command: _launch.Command, options: CommandOptions) -> proto.Command:
    if unknown := options.keys() - CommandOptions.__optional_keys__:
        raise errors.InvalidArgument(f"a command has no argument {min(unknown)!r}")
    return proto.Command(
        argv=_launch.argv(command),
        env={name: _values.encode(it) for name, it in _values.strings("env", options.get("env")).items()},
        user=options.get("user"),
        directory=_values.encode(options.get("cwd") or ""),
        time_limit=_values.duration(options.get("timeout")),
    )


class Tail:
    """The last bytes of a stream."""

    def __init__(self) -> None:
        self._pieces: deque[bytes] = deque()
        self.total = self._held = 0

    def add(self, data: bytes, limit: int) -> None:
        self._pieces.append(data)
        self.total += len(data)
        self._held += len(data)
        while self._pieces and self._held - len(self._pieces[0]) >= limit:
            self._held -= len(self._pieces.popleft())

    def last(self, limit: int) -> bytes:
        return b"".join(self._pieces)[max(self._held - limit, 0) :]


class AsyncCursor:
    """A place in a command's output. Its streams do not refer to the process, so dropping that ends them."""

    def __init__(self, session: AsyncSession, target: proto.AttachRequest, launch: proto.ExecRequest | None):
        self._session, self.target, self._launch = session, target, launch
        self.started: proto.Process | None = None

    async def attempt(self) -> AsyncGenerator[proto.ProcessEvent, None]:
        workspace = self._session.workspace
        # Until the pid is known, the idempotency key finds a command that did start.
        if self._launch and not self.started:
            events = self._session.stream(workspace.Exec, self._launch)
        else:
            events = self._session.stream(workspace.Attach, self.target)
        async with aclosing(events):
            async for event in events:
                if event.HasField("started"):
                    if self.started and event.started.start_time != self.started.start_time:
                        raise errors.NotFound(
                            f"command {self.started.pid} is gone: the actor went back in time"
                        )
                    self.started = event.started
                    pid, tag = event.started.pid, event.started.command.tag
                    ref = proto.ProcessRef(tag=tag) if tag.startswith(OWN_TAG) else proto.ProcessRef(pid=pid)
                    self.target.process.CopyFrom(ref)
                yield event

    async def confirm(self) -> None:
        """Raises NotFound if the pid by which the command is named is now another's."""
        if self.target.process.pid:
            probe = AsyncCursor(self._session, proto.AttachRequest(), None)
            probe.started = self.started
            probe.target.CopyFrom(self.target)
            probe.target.offset, probe.target.may_skip = -1, True
            async with aclosing(self._session.resuming(probe.attempt)) as events:
                await anext(events)


class AsyncProcess:
    """A command that was started in an actor. One thread or task at a time may read its output."""

    def __init__(self, session: AsyncSession, target: proto.AttachRequest, launch: proto.ExecRequest | None):
        self._session, self._target = session, target
        self._cursor = AsyncCursor(session, target, launch)
        self._events: AsyncGenerator[proto.ProcessEvent, None] | None = None
        self._exit: proto.Exit | None = None
        self._input_failure: errors.HibernalError | None = None
        self._tails = (Tail(), Tail())
        self._skipped = 0
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in self._tails]

    @classmethod
    async def _start(
        cls, session: AsyncSession, actor: proto.ObjectRef, command: proto.Command, options: CommandOptions
    ) -> AsyncProcess:
        data, container = _values.encode(options.get("input") or b""), options.get("container")
        rest, keeps_input = data[FIRST_INPUT_BYTES:], command.open_input or command.HasField("terminal")
        if rest and keeps_input:
            raise errors.InvalidArgument(
                "input that stays open may begin with 64 KiB; send the rest by write"
            )
        command.open_input = command.open_input or bool(rest)
        key = _values.random_key()
        command.tag = command.tag or OWN_TAG + key
        launch = proto.ExecRequest(
            actor=actor,
            container=container,
            command=command,
            input=data[:FIRST_INPUT_BYTES],
            # An open call would keep the actor awake.
            detach=command.background,
            idempotency_key=key,
        )
        # Until the pid is known, only the SDK's own tag is sure to name no other command.
        ref = proto.ProcessRef(tag=OWN_TAG + key)
        process = cls(session, proto.AttachRequest(actor=actor, container=container, process=ref), launch)
        try:
            await process._next_event()
        except io.Interrupted:
            await process._abandon()
            raise
        if launch.detach:
            await process._next_event()
        if rest:
            # It may not read on until its output is read.
            io.start(lambda: process._feed(rest))
        return process

    @property
    def pid(self) -> int:
        assert self._cursor.started
        return self._cursor.started.pid

    @property
    def offset(self) -> int:
        """How much of its output has been read, to give to `attach`."""
        return self._target.offset

    def __repr__(self) -> str:
        return f"<Process {self.pid} in {self._target.actor.atespace}/{self._target.actor.name}>"

    async def _next_event(self) -> proto.ProcessEvent | None:
        events = self._events or self._session.resuming(self._cursor.attempt)
        # An error or a cancellation ends the stream, and the next read then attaches anew.
        self._events = None
        event = await anext(events, None)
        self._events = None if event is None else events
        return event

    async def _next_output(self) -> tuple[proto.Output, bytes, int] | None:
        """With its data, of which each read makes a copy, and the count of bytes lost before it."""
        while self._exit is None:
            event = await self._next_event()
            if event is None:
                raise errors.Unavailable(f"the output of command {self.pid} ended before the command did")
            if event.HasField("output"):
                output = event.output
                data, skipped = output.data, 0 if self.offset < 0 else max(output.offset - self.offset, 0)
                self._target.offset = output.offset + len(data)
                return output, data, skipped
            if event.HasField("exit"):
                self._exit = event.exit
                await self.detach()
        if self._input_failure:
            raise self._input_failure
        return None

    async def output(self) -> AsyncGenerator[Output, None]:
        """What it prints, from `offset` until it ends."""
        while piece := await self._next_output():
            output, data, skipped = piece
            text = self._decoders[output.is_stderr].decode(data)
            yield Output(data, text, output.is_stderr, output.offset, skipped)

    async def wait(self, *, check: bool = False, max_output: _values.Size = MAX_OUTPUT_BYTES) -> Result:
        """Waits for its end. The result has the last `max_output` bytes of each stream that were unread."""
        limit = _values.size(max_output)
        while piece := await self._next_output():
            output, data, skipped = piece
            self._tails[output.is_stderr].add(data, limit)
            self._skipped += skipped
        assert self._exit
        assert self._cursor.started
        end, (stdout, stderr) = self._exit, self._tails
        is_truncated = bool(self._skipped) or max(stdout.total, stderr.total) > limit
        result = Result(
            end.code, end.signal or None, end.timed_out, stdout.last(limit), stderr.last(limit), is_truncated
        )
        if check and result.exit_code:
            program = _values.decode(self._cursor.started.command.argv[0])
            how = "timed out" if result.timed_out else f"exited with status {result.exit_code}"
            last_words = result.stderr_bytes[-1000:].decode(errors="replace").strip()
            raise errors.CommandFailed(f"{program} {how}: {last_words}".removesuffix(": "), result)
        return result

    async def detach(self) -> None:
        """Stops following it, so that it never waits for this reader. A later read attaches again."""
        events, self._events = self._events, None
        if events and self._exit:
            # The call is about to end by itself, which costs the server less than a cancellation.
            with suppress(errors.HibernalError):
                await anext(events, None)
        if events:
            await events.aclose()

    async def write(self, data: str | bytes) -> None:
        await self._send_input(_values.encode(data), last=False)

    async def close_input(self) -> None:
        await self._send_input(b"", last=True)

    async def _send_input(self, data: bytes, last: bool) -> None:
        async def requests() -> AsyncGenerator[proto.SendInputRequest, None]:
            target = self._target
            request = proto.SendInputRequest(
                actor=target.actor, container=target.container, process=target.process
            )
            for piece in _archive.slices(data):
                if request.data:
                    yield request
                    request = proto.SendInputRequest()
                request.data = piece
            request.last = last
            yield request

        await self._cursor.confirm()
        method = self._session.workspace.SendInput
        await self._session.retrying(lambda: self._session.send(method, requests()), repeatable=False)

    async def _feed(self, data: bytes) -> None:
        try:
            await self._send_input(data, last=True)
        except (errors.FailedPrecondition, errors.NotFound):
            # It has closed its input, or ended.
            pass
        except errors.HibernalError as error:
            # Nobody knows how much arrived, and it would wait for the rest for ever.
            self._input_failure = type(error)(f"command {self.pid} lost its input, and was killed: {error}")
            with suppress(errors.HibernalError):
                await self.kill()

    def _signal_request(self, number: int) -> proto.SignalRequest:
        it = self._target
        return proto.SignalRequest(actor=it.actor, container=it.container, process=it.process, signal=number)

    async def signal(self, number: int) -> None:
        """Sends one of Linux's signals to its process group."""
        await self._cursor.confirm()
        request = self._signal_request(number)
        await self._session.call(self._session.workspace.Signal, request, repeatable=number == SIGKILL)

    async def kill(self) -> None:
        """Does nothing if it has ended."""
        with suppress(errors.NotFound):
            await self.signal(SIGKILL)

    async def _abandon(self) -> None:
        """For a caller that is being cancelled, and so must not be kept long."""
        with suppress(errors.HibernalError):
            await self._session.once(
                self._session.workspace.Signal, self._signal_request(SIGKILL), LAST_WORD_SECONDS
            )

    async def resize(self, columns: int, rows: int) -> None:
        await self._cursor.confirm()
        it, size = self._target, proto.TerminalSize(columns=columns, rows=rows)
        request = proto.ResizeRequest(actor=it.actor, container=it.container, process=it.process, size=size)
        await self._session.call(self._session.workspace.Resize, request, repeatable=True)
