"""Files inside an actor."""

from __future__ import annotations

import builtins
import stat
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from operator import attrgetter
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypedDict, cast

from .. import _archive, _values, errors, proto
from .. import _asyncio as io
from .._models import FILE_CHANGE_KINDS, FileChange, FileInfo
from .._values import AnyPath, LocalPath
from .session import AsyncSession

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Where(TypedDict, total=False):
    #: Owns what the call creates. By default the image's.
    user: str | None
    #: By default the template's first.
    container: str | None


class AsyncFiles:
    """A relative path starts at the image's working directory, and `~` at the user's home."""

    def __init__(self, session: AsyncSession, actor: proto.ObjectRef) -> None:
        self._session, self._actor = session, actor
        self._workspace = session.workspace

    def _at(self, path: AnyPath, where: Where) -> dict[str, Any]:
        return {"actor": self._actor, "path": _values.encode(path), **where}

    async def stream(
        self, path: AnyPath, offset: int = 0, length: int | None = None, **where: Unpack[Where]
    ) -> AsyncGenerator[bytes, None]:
        """A break after the first piece is not mended, since the rest might come from another file."""
        chunks = self._chunks(path, offset, length, where)

        async def begin() -> bytes | None:
            nonlocal chunks
            chunks = self._chunks(path, offset, length, where)
            return await anext(chunks, None)

        first = await self._session.retrying(begin, repeatable=True)
        async with aclosing(chunks):
            if first is not None:
                yield first
            async for chunk in chunks:
                yield chunk

    async def _chunks(
        self, path: AnyPath, offset: int, length: int | None, where: Where
    ) -> AsyncGenerator[bytes, None]:
        # To the API, 0 means all of it.
        if length != 0:
            request = proto.ReadFileRequest(**self._at(path, where), offset=offset, length=length)
            async with aclosing(self._session.stream(self._workspace.ReadFile, request)) as chunks:
                async for chunk in chunks:
                    yield chunk.data

    async def read(
        self, path: AnyPath, offset: int = 0, length: int | None = None, **where: Unpack[Where]
    ) -> bytes:
        async def attempt() -> bytes:
            return b"".join([chunk async for chunk in self._chunks(path, offset, length, where)])

        return await self._session.retrying(attempt, repeatable=True)

    async def read_text(self, path: AnyPath, **where: Unpack[Where]) -> str:
        return (await self.read(path, **where)).decode()

    async def write(
        self,
        path: AnyPath,
        data: str | bytes | bytearray | memoryview | IO[bytes] | io.Pieces,
        mode: int | None = None,
        **where: Unpack[Where],
    ) -> FileInfo:
        """Makes missing parents. A failure leaves the old contents."""
        first = proto.WriteFileRequest(**self._at(path, where), mode=mode)
        if isinstance(data, str | bytes | bytearray | memoryview):
            whole = _values.encode(data) if isinstance(data, str) else data

            async def slices() -> AsyncGenerator[bytes, None]:
                for piece in _archive.slices(whole):
                    yield piece

            return await self._session.retrying(lambda: self._write(first, slices()), repeatable=True)
        # These can be read only once.
        pieces = _archive.chunks_of(cast(IO[bytes], data)) if hasattr(data, "read") else data
        return await self._write(first, io.pull(pieces))

    async def _write(self, first: proto.WriteFileRequest, pieces: AsyncIterator[bytes]) -> FileInfo:
        async def requests() -> AsyncGenerator[proto.WriteFileRequest, None]:
            # Each is held until the next is known, so that a small file takes one message.
            request, is_full = proto.WriteFileRequest(), False
            request.CopyFrom(first)
            async for piece in pieces:
                for part in _archive.slices(piece):
                    if is_full:
                        yield request
                        request = proto.WriteFileRequest()
                    request.data, is_full = part, True
            request.last = True
            yield request

        return FileInfo(await self._session.send(self._workspace.WriteFile, requests()))

    async def stat(self, path: AnyPath, **where: Unpack[Where]) -> FileInfo:
        request = proto.StatFileRequest(**self._at(path, where))
        return FileInfo(await self._session.call(self._workspace.StatFile, request, repeatable=True))

    async def exists(self, path: AnyPath, **where: Unpack[Where]) -> bool:
        try:
            await self.stat(path, **where)
        except errors.NotFound as error:
            if error.message.startswith("actor "):
                raise
            return False
        return True

    async def list(self, path: AnyPath, depth: int = 1, **where: Unpack[Where]) -> builtins.list[FileInfo]:
        request = proto.ListFilesRequest(**self._at(path, where), depth=depth)
        pages = await self._session.collect(self._workspace.ListFiles, request)
        return [*map(FileInfo, sorted((it for page in pages for it in page.files), key=attrgetter("path")))]

    async def mkdir(self, path: AnyPath, **where: Unpack[Where]) -> FileInfo:
        """Makes missing parents, and accepts a directory that exists."""
        request = proto.MakeDirectoryRequest(**self._at(path, where))
        try:
            return FileInfo(await self._session.call(self._workspace.MakeDirectory, request, repeatable=True))
        except errors.AlreadyExists:
            if (found := await self.stat(path, **where)).is_dir:
                return found
            raise

    async def move(self, path: AnyPath, destination: AnyPath, **where: Unpack[Where]) -> FileInfo:
        request = proto.MoveFileRequest(**self._at(path, where), destination=_values.encode(destination))
        return FileInfo(await self._session.call(self._workspace.MoveFile, request, repeatable=False))

    async def remove(self, path: AnyPath, recursive: bool = False, **where: Unpack[Where]) -> None:
        request = proto.RemoveFileRequest(**self._at(path, where), recursive=recursive)
        await self._session.call(self._workspace.RemoveFile, request, repeatable=False)

    async def upload(self, local: LocalPath, path: AnyPath, **where: Unpack[Where]) -> None:
        """Copies a file to that name, or a directory's contents into that directory."""
        source, status = Path(local), Path(local).stat()

        async def tree() -> AsyncGenerator[proto.WriteArchiveRequest, None]:
            first = self._at(path, where)
            async for piece in io.pull(_archive.pack_tree(source)):
                yield proto.WriteArchiveRequest(**first, data=piece)
                first = {}

        async def attempt() -> None:
            if stat.S_ISDIR(status.st_mode):
                await self._session.send(self._workspace.WriteArchive, tree())
            else:
                await self.write(path, _archive.read(source), stat.S_IMODE(status.st_mode), **where)

        # A pipe would go on from where the failure left it.
        await self._session.retrying(attempt, repeatable=source.is_dir() or source.is_file())

    async def download(self, path: AnyPath, local: LocalPath, **where: Unpack[Where]) -> builtins.list[str]:
        """Copies a file to that name, or a directory's contents into that directory.

        Returns the names of the links that were left out because they may lead outside the directory.
        """
        found, destination = await self.stat(path, **where), Path(local)
        if found.is_dir:
            request = proto.ReadArchiveRequest(**self._at(_values.encode(path) + b"/.", where))
            destination.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=destination) as archive:
                await self._save(lambda: self._session.stream(self._workspace.ReadArchive, request), archive)
                archive.seek(0)
                return await io.run_blocking(_archive.unpack, archive, destination)

        file_request = proto.ReadFileRequest(**self._at(path, where))
        destination.parent.mkdir(parents=True, exist_ok=True)
        staged = destination.parent / f".hibernal-{_values.random_key()}"
        try:
            with _archive.create(staged, found.mode) as file:
                await self._save(lambda: self._session.stream(self._workspace.ReadFile, file_request), file)
            staged.replace(destination)
        finally:
            staged.unlink(missing_ok=True)
        return []

    async def _save(self, read: Callable[[], AsyncGenerator[proto.Chunk, None]], file: IO[bytes]) -> None:
        async def attempt() -> None:
            file.seek(0)
            file.truncate()
            # Chunks are small, and each passage to another thread has a cost.
            held: builtins.list[bytes] = []
            async with aclosing(read()) as chunks:
                async for chunk in chunks:
                    held.append(chunk.data)
                    if len(held) == 16:
                        await io.run_blocking(file.writelines, held)
                        held = []
            await io.run_blocking(file.writelines, held)

        await self._session.retrying(attempt, repeatable=True)

    @asynccontextmanager
    async def watch(
        self, path: AnyPath, recursive: bool = False, **where: Unpack[Where]
    ) -> AsyncIterator[AsyncIterator[FileChange]]:
        """The watch is in place once this is entered. A suspend ends it with Unavailable."""
        request = proto.WatchFilesRequest(**self._at(path, where), recursive=recursive)

        async def begin() -> AsyncGenerator[proto.FileChanges, None]:
            batches = self._session.stream(self._workspace.WatchFiles, request)
            await anext(batches, None)
            return batches

        async with aclosing(await self._session.retrying(begin, repeatable=True)) as batches:
            yield (
                FileChange(_values.decode(change.name), FILE_CHANGE_KINDS[change.kind])
                async for batch in batches
                for change in batch.changes
            )
