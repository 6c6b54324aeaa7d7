"""The local side of uploads and downloads. All of it blocks."""

import contextlib
import os
import shutil
import stat
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from .errors import DataLoss, InvalidArgument

CHUNK_BYTES = 1 << 20
_LAYOUT_MARKS = ("oci-layout", "index.json", "manifest.json")


def slices(data: bytes | bytearray | memoryview) -> Iterator[bytes]:
    view = memoryview(data).cast("B")
    return (bytes(view[start : start + CHUNK_BYTES]) for start in range(0, len(view), CHUNK_BYTES))


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk


def read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from chunks_of(file)


def pack_tree(root: Path) -> Iterator[bytes]:
    """A tar archive of a directory's contents."""
    return _gathered(_entries(root, _walk(root), follow_links=False))


def pack_image(path: Path) -> Iterator[bytes]:
    if not path.is_dir():
        yield from read(path)
    elif any((path / it).is_file() for it in _LAYOUT_MARKS):
        # Smallest first, so that the index and manifests arrive ahead of the layers they describe.
        files = sorted(
            (it for it in _walk(path) if (path / it).is_file()), key=lambda it: (path / it).stat().st_size
        )
        yield from _gathered(_entries(path, files, follow_links=True))
    else:
        raise InvalidArgument(f"{path} is not an OCI layout; give the directory that holds index.json")


def _walk(root: Path) -> Iterator[str]:
    pending = [""]
    while pending:
        directory = pending.pop()
        with os.scandir(root / directory) as entries:
            for entry in entries:
                yield directory + entry.name
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{directory}{entry.name}/")


def _entries(root: Path, names: Iterable[str], follow_links: bool) -> Iterator[bytes]:
    """`tarfile` can only push an archive into a file, and a call pulls."""
    for name in names:
        path, entry = os.path.join(root, name), tarfile.TarInfo(name)
        status = os.stat(path, follow_symlinks=follow_links)
        entry.mode, entry.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            entry.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(status.st_mode):
            entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            entry.size = status.st_size
        else:
            continue
        yield entry.tobuf(tarfile.GNU_FORMAT, "utf-8")
        if left := entry.size:
            with open(path, "rb", buffering=0) as file:
                while left:
                    if not (chunk := file.read(min(left, CHUNK_BYTES))):
                        raise DataLoss(f"{path} shrank while it was being read")
                    left -= len(chunk)
                    yield chunk
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _gathered(pieces: Iterable[bytes]) -> Iterator[bytes]:
    held: list[bytes] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= CHUNK_BYTES:
            yield b"".join(held)
            held, size = [], 0
    if held:
        yield b"".join(held)


def unpack(archive: IO[bytes], destination: Path) -> list[str]:
    """Unpacks what an actor may have forged. Returns the names of the links that it left out."""
    root, left_out = destination.resolve(), []
    # Those known to be real directories. None is ever replaced, so nothing is written through a link.
    directories: set[tuple[str, ...]] = {()}
    files: set[tuple[str, ...]] = set()

    def make_directory(parts: tuple[str, ...]) -> None:
        for depth in range(1, len(parts) + 1):
            if parts[:depth] not in directories:
                path = root.joinpath(*parts[:depth])
                if path.is_symlink():
                    raise DataLoss(f"the download would write through the link {path}")
                path.mkdir(exist_ok=True)
                directories.add(parts[:depth])

    try:
        with tarfile.open(fileobj=archive, mode="r:", encoding="utf-8") as entries:
            while entry := entries.next():
                # It would keep every header until the end.
                entries.members.clear()  # type: ignore[attr-defined]
                parts = _parts(entry.name)
                make_directory(parts if entry.isdir() else parts[:-1])
                if entry.isdir():
                    continue
                if entry.issym() and not _stays_inside(entry.linkname, len(parts) - 1):
                    left_out.append("/".join(parts))
                    continue
                path = os.path.join(root, *parts)
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
                files.discard(parts)
                if entry.issym():
                    os.symlink(entry.linkname, path)
                    continue
                if entry.islnk() and (original := _parts(entry.linkname)) in files:
                    os.link(root.joinpath(*original), path)
                elif entry.isreg() and (contents := entries.extractfile(entry)):
                    with create(path, entry.mode) as file:
                        shutil.copyfileobj(contents, file, CHUNK_BYTES)
                    os.utime(path, (entry.mtime, entry.mtime))
                else:
                    raise DataLoss(f"the actor's archive has an entry that is no file: {entry.name!r}")
                files.add(parts)
    except (tarfile.TarError, OverflowError) as error:
        raise DataLoss(f"the actor's archive is damaged: {error}") from None
    return left_out


def create(path: str | Path, mode: int) -> IO[bytes]:
    """A new file, under the umask, and without the set-id bits that an actor may have given it."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode & 0o777))


def _parts(name: str) -> tuple[str, ...]:
    path = PurePosixPath(name)
    # Windows takes the last two for a separator and a drive.
    if path.is_absolute() or ".." in path.parts or (os.name == "nt" and ("\\" in name or ":" in name)):
        raise DataLoss(f"the actor's archive has an entry outside the directory: {name!r}")
    return path.parts


def _stays_inside(target: str, depth: int) -> bool:
    """A `..` after a name is refused, since that name may be another link."""
    path = PurePosixPath(target)
    ups = path.parts.count("..")
    return not path.is_absolute() and ups <= depth and ".." not in path.parts[ups:]
