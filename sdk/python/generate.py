"""Writes the parts of the package that are not committed. A build runs it; so can you, to import `src`.

hibernal/proto  the API's messages and typed stubs, from the protos
hibernal/_sync  the blocking client, which is hibernal/_async without its `async` and `await`
"""

import importlib.resources
import io
import os
import re
import tempfile
import tokenize
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet, ServiceDescriptorProto
from grpc_tools import protoc  # type: ignore[import-untyped]

HERE = Path(__file__).resolve().parent
PACKAGE = HERE / "src/hibernal"
# An sdist has a copy of its own.
PROTO_ROOT = HERE / "proto" if (HERE / "PKG-INFO").exists() else HERE.parent.parent / "crates/api/proto"
PROTO_FILES = [
    "substrate/ateapi/v1/ateapi.proto",
    "hibernal/v1/hibernal.proto",
    "hibernal/v1/workspace.proto",
]
NOTICE = "# Written by generate.py. Do not edit.\n"

# Besides these, AsyncThing becomes Thing.
BLOCKING_NAMES = {
    "__aenter__": "__enter__",
    "__aexit__": "__exit__",
    "_asyncio": "_blocking",
    "aclose": "close",
    "aclosing": "closing",
    "anext": "next",
    "aread": "read",
    "asynccontextmanager": "contextmanager",
    "handle_async_request": "handle_request",
}


def blocking(source: str) -> str:
    """Changes only names and keywords, and keeps each line's number."""
    lines = source.splitlines(keepends=True)
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(source).readline))):
        if token.type == tokenize.NAME:
            (row, start), (_, end) = token.start, token.end
            before, after = lines[row - 1][:start], lines[row - 1][end:]
            if token.string in ("async", "await"):
                lines[row - 1] = before + after.lstrip(" ")
            else:
                name = BLOCKING_NAMES.get(token.string) or re.sub("Async(?=[A-Z])", "", token.string)
                lines[row - 1] = before + name + after
    return "".join(lines)


def relocated(source: str) -> str:
    """Moves protoc's module into hibernal.proto."""
    source = re.sub(r"from (substrate\.ateapi|hibernal)\.v1 import", "from . import", source)
    source = re.sub(r"'(substrate\.ateapi|hibernal)\.v1\.(\w+_pb2)'", r"'hibernal.proto.\2'", source)
    # A strict type checker refuses the bare Mapping.
    source = source.replace("_Mapping]", "_Mapping[str, _Any]]")
    source = source.replace("from typing import ", "from typing import Any as _Any, ")
    # It would demand a runtime as new as the build's protoc, though these protos use nothing recent.
    return re.sub(r"_runtime_version\.ValidateProtobufRuntimeVersion\(.*?\)\n", "", source, flags=re.DOTALL)


def exports(files: list[FileDescriptorProto]) -> Iterator[str]:
    yield '"""The messages and enums of the API."""'
    for file in files:
        names = [it.name for it in file.message_type] + [it.name for it in file.enum_type]
        names += [value.name for enum in file.enum_type for value in enum.value]
        yield f"from .{Path(file.name).stem}_pb2 import ("
        yield from (f"    {name} as {name}," for name in names)
        yield ")"


def stub(package: str, service: ServiceDescriptorProto, prefix: str, module: str) -> Iterator[str]:
    yield f"class {prefix}{service.name}Stub:"
    yield f"    def __init__(self, channel: {module}.Channel) -> None:"
    for method in service.method:
        request, reply = (
            "Empty" if name == ".google.protobuf.Empty" else f"proto.{name.rpartition('.')[2]}"
            for name in (method.input_type, method.output_type)
        )
        takes, gives = (
            "Stream" if it else "Unary" for it in (method.client_streaming, method.server_streaming)
        )
        yield (
            f"        self.{method.name}: {module}.{takes}{gives}MultiCallable[{request}, {reply}] = "
            f"channel.{takes.lower()}_{gives.lower()}('/{package}.{service.name}/{method.name}', "
            f"{request}.SerializeToString, {reply}.FromString)"
        )


def stubs(files: list[FileDescriptorProto]) -> Iterator[str]:
    """grpcio's own generator gives no types, and none for asyncio."""
    yield "from __future__ import annotations"
    yield "import grpc"
    yield "from google.protobuf.empty_pb2 import Empty"
    yield "from .. import proto"
    for file in files:
        for service in file.service:
            yield from stub(file.package, service, "", "grpc")
            yield from stub(file.package, service, "Async", "grpc.aio")


def proto_modules() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        includes = [f"-I{PROTO_ROOT}", f"-I{importlib.resources.files('grpc_tools') / '_proto'}"]
        outputs = [f"--python_out={scratch}", f"--pyi_out={scratch}", f"--descriptor_set_out={scratch}/set"]
        if protoc.main(["protoc", *includes, *outputs, *PROTO_FILES]):
            raise SystemExit(f"cannot compile the protos in {PROTO_ROOT}")
        files = list(FileDescriptorSet.FromString(Path(scratch, "set").read_bytes()).file)
        modules = {it.name: relocated(it.read_text("utf-8")) for it in Path(scratch).rglob("*_pb2.py*")}
    written = {"__init__.py": exports(files), "stubs.py": stubs(files)}
    return modules | {name: NOTICE + "\n".join(lines) + "\n" for name, lines in written.items()}


def replace(directory: Path, modules: dict[str, str]) -> None:
    """Another process may be importing them meanwhile."""
    directory.mkdir(exist_ok=True)
    for name, source in modules.items():
        path, staged = directory / name, directory / f".{os.getpid()}"
        if not path.exists() or path.read_text("utf-8") != source:
            staged.write_text(source, "utf-8")
            staged.replace(path)
    for path in directory.glob("*.py*"):
        if path.name not in modules:
            path.unlink()


def generate() -> None:
    replace(PACKAGE / "proto", proto_modules())
    sources = (PACKAGE / "_async").glob("*.py")
    replace(PACKAGE / "_sync", {it.name: blocking(it.read_text("utf-8")) + NOTICE for it in sources})


if __name__ == "__main__":
    generate()
