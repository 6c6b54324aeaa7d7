"""Times each call of the SDK in turn with the same RPC made by plain grpcio, and prints the medians.

It needs a running server, named by $HIBERNAL_CONFIG, and an image with busybox and a web server on port 80.
It works in an atespace of its own, which it removes.
"""

import argparse
import asyncio
import contextlib
import inspect
import io
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import AsyncIterable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import httpx
from google.protobuf.duration_pb2 import Duration

import hibernal
from hibernal import proto
from hibernal.proto import stubs

MIB = 1 << 20
CONFIG = json.loads(Path(os.environ["HIBERNAL_CONFIG"]).read_text())
TOKEN = Path(CONFIG["token_file"]).read_text().strip()
NAMES = (f"n{number}" for number in itertools.count())


@dataclass
class Scale:
    seconds: float
    rest_seconds: float
    samples: int
    big_mib: int
    actors: int
    files: int
    lines: int
    batch: int


FULL = Scale(
    seconds=0.2, rest_seconds=1, samples=5, big_mib=256, actors=2000, files=1000, lines=30_000, batch=4
)
TINY = Scale(seconds=0, rest_seconds=0, samples=1, big_mib=4, actors=4, files=4, lines=10, batch=1)


@dataclass
class Case:
    """Each side gives a result, an awaitable or an iterator, or a generator of such steps."""

    name: str
    sdk: Callable[[], object]
    raw: Callable[[], object]
    #: Not timed.
    before: Callable[[], object] = lambda: None


class Steps:
    """A generator that yields calls and is sent their results, so that one serves both kinds of client."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator


async def settle(value: Any) -> Any:
    if isinstance(value, Steps):
        result = None
        with contextlib.suppress(StopIteration):
            while True:
                result = await settle(value.generator.send(result))
        return result
    if inspect.isawaitable(value):
        return await value
    if isinstance(value, AsyncIterable):
        return [item async for item in value]
    return list(value) if isinstance(value, Iterator) else value


class Raw:
    """`raw.GetActor(actor=...)`, on a channel with grpcio's defaults."""

    def __init__(self, is_async: bool) -> None:
        credentials = grpc.ssl_channel_credentials(Path(CONFIG["ca_file"]).read_bytes())
        options = [("grpc.ssl_target_name_override", "api.ate-system.svc"), ("grpc.enable_http_proxy", 0)]
        options.append(("grpc.use_local_subchannel_pool", 1))
        self.channel: Any = (grpc.aio if is_async else grpc).secure_channel(
            CONFIG["api"], credentials, options
        )
        for service in ("Control", "Hibernal", "Workspace"):
            stub = getattr(stubs, f"{'Async' * is_async}{service}Stub")(self.channel)
            for name, method in vars(stub).items():
                setattr(self, name, self._caller(method, getattr(proto, f"{name}Request")))

    @staticmethod
    def _caller(method: Any, request: Any) -> Any:
        metadata = (("authorization", f"Bearer {TOKEN}"),)
        return lambda stream=None, /, **fields: method(stream or request(**fields), metadata=metadata)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


class Bench:
    """What the cases work on. `client` sets them up, and is never timed."""

    def __init__(
        self, client: hibernal.Client, atespace: str, image: str, scale: Scale, scratch: Path
    ) -> None:
        self.client, self.atespace, self.image, self.scale, self.scratch = (
            client,
            atespace,
            image,
            scale,
            scratch,
        )
        self.template = client.templates.create(self.manifest("web"))
        client.launch("box", template="web")
        client.launch("life", template="web", policy=hibernal.Policy(keep_snapshots=1))
        self.box, self.life = client.get("box"), client.get("life")
        for start in range(0, scale.actors, 1000):
            self.life.fork([hibernal.Clone(labels={"crowd": "1"})] * min(1000, scale.actors - start))
        post = "wget -qO- --post-data $n http://169.254.17.1/events >/dev/null"
        self.job = client.launch(
            "job", image=image, command=f"seq {scale.lines}; for n in 1 2 3; do {post}; done"
        )
        self.job.wait()
        self.big = os.urandom(MIB) * scale.big_mib
        self.quarter = self.big[: len(self.big) // 4]
        (scratch / "file").write_bytes(self.quarter)
        (scratch / "tree").mkdir()
        for number in range(scale.files):
            (scratch / f"tree/{number}").write_bytes(self.big[:1024])

    def manifest(self, name: str) -> dict[str, Any]:
        return {
            "metadata": self.ref(name),
            "containers": [{"name": "main", "image": self.image, "wakeup_probe": {"http_get": {"port": 80}}}],
            "resources": {"limits": {"cpu_millicores": 2000, "memory_bytes": 1024 * MIB}},
        }

    def ref(self, name: str) -> dict[str, str]:
        return {"atespace": self.atespace, "name": name}

    def sweep(self) -> object:
        return self.client.delete_actors({"spent": "1"})

    def rest(self) -> None:
        """Lets the node make spares, so that neither side is left without one."""
        self.sweep()
        time.sleep(self.scale.rest_seconds)


def pieces(request: Any, data: bytes, first: dict[str, Any], **last: Any) -> Iterator[Any]:
    for start in range(0, len(data), MIB):
        ends = last if start + MIB >= len(data) else {}
        yield request(data=data[start : start + MIB], **({} if start else first), **ends)


def control_cases(bench: Bench, client: Any, raw: Raw, life: Any, job: Any) -> Iterator[Case]:
    space, ref, mine = bench.atespace, bench.ref("life"), bench.life
    spent: dict[str, Any] = {"template": "web", "labels": {"spent": "1"}}
    new = {"metadata": {"atespace": space}, "actor_template": bench.ref("web"), "labels": {"spent": "1"}}
    count, crowd = bench.scale.batch, {"crowd": "1"}

    def pages() -> Any:
        token = None
        while token != "":
            page = yield raw.ListActors(atespace=space, options={"page_token": token})
            token = page.next_page_token

    def until_synced(stream: Any, is_synced: Callable[[Any], bool], end: Callable[[], object]) -> Any:
        async def read() -> None:
            async for item in stream:
                if is_synced(item):
                    break
            await settle(end())

        return read() if isinstance(stream, AsyncIterable) else (next(filter(is_synced, stream)), end())

    def sdk_watch() -> Any:
        watch = client.watch(labels=crowd)
        return until_synced(
            watch, lambda it: it.kind == "synced", getattr(watch, "aclose", None) or watch.close
        )

    def raw_watch() -> Any:
        watch = raw.WatchActors(atespace=space, selector={"match_labels": crowd})
        return until_synced(watch, lambda it: it.kind == proto.CHANGE_KIND_SYNCED, watch.cancel)

    def raw_update() -> Any:
        request = proto.Actor()
        request.CopyFrom(life.record)
        request.ClearField("status")
        request.annotations["a"] = next(NAMES)
        return raw.UpdateActor(actor=request)

    def raw_logs() -> Any:
        batches = yield raw.StreamLogs(actor=job.ref)
        yield [line for batch in batches for line in batch.lines]

    def freshen() -> None:
        life.record = mine.refresh().record

    def doom() -> None:
        [doomed] = mine.suspend().fork(1)
        victim.record = doomed.record

    victim = type(life)(life._session, life.record)
    yield Case("whoami", client.whoami, raw.SignIn)
    yield Case("get", lambda: client.get("life"), lambda: raw.GetActor(actor=ref))
    yield Case(f"actors, {bench.scale.actors:,}", client.actors, lambda: Steps(pages()))
    yield Case(f"watch, {bench.scale.actors:,} present", sdk_watch, raw_watch)
    yield Case("launch", lambda: client.launch(**spent), lambda: raw.LaunchActor(actor=new), bench.rest)
    yield Case(
        f"launch_many, {count}",
        lambda: client.launch_many([spent] * count),
        lambda: raw.LaunchActors(actors=[{"actor": new}] * count),
        bench.rest,
    )
    yield Case(
        f"delete_actors, {count}",
        lambda: client.delete_actors({"spent": "1"}),
        lambda: raw.DeleteActors(atespace=space, selector={"match_labels": {"spent": "1"}}),
        lambda: (bench.sweep(), mine.suspend().fork([hibernal.Clone(labels={"spent": "1"})] * count)),
    )
    yield Case("delete", victim.delete, lambda: raw.DeleteActor(actor=victim.ref), doom)
    yield Case(
        "fork",
        lambda: life.fork([hibernal.Clone(labels={"spent": "1"})]),
        lambda: raw.ForkActor(actor=ref, clones=[{"name": next(NAMES), "labels": {"spent": "1"}}]),
    )
    yield Case(
        "tag",
        lambda: life.tag(next(NAMES)),
        lambda: raw.CreateTag(
            tag={"metadata": bench.ref(next(NAMES)), "source_actor": ref, "scope": 1}, live=True
        ),
    )
    yield Case("update", lambda: life.update(annotations={"a": next(NAMES)}), raw_update, freshen)
    yield Case("suspend", life.suspend, lambda: raw.SuspendActor(actor=ref, options={"mode": 2}), mine.resume)
    yield Case("resume", life.resume, lambda: raw.ResumeActor(actor=ref), mine.suspend)
    yield Case("checkpoint", life.checkpoint, lambda: raw.CheckpointActor(actor=ref), mine.resume)
    yield Case(
        "hold",
        lambda: life.hold(9),
        lambda: raw.HoldActor(actor=ref, name="sdk", duration=Duration(seconds=9)),
    )
    yield Case("revert", life.revert, lambda: raw.RevertActor(actor=ref), mine.resume)
    yield Case(
        "roll_back",
        lambda: life.roll_back(mine.record.status.snapshots[-1].generation),
        lambda: raw.RollBackActor(actor=ref, generation=mine.record.status.snapshots[-1].generation),
        mine.resume,
    )
    yield Case("wait, ended", job.wait, lambda: raw.GetActor(actor=job.ref))
    yield Case(f"logs, {bench.scale.lines:,} lines", job.logs, lambda: Steps(raw_logs()))
    yield Case("events", job.events, lambda: raw.StreamEvents(actor=job.ref))
    yield Case("wait_for, already so", lambda: job.wait_for("suspended"), lambda: raw.GetActor(actor=job.ref))
    yield Case("link", life.link, lambda: raw.CreateActorLink(actor=ref))


def resource_cases(bench: Bench, client: Any, raw: Raw) -> Iterator[Case]:
    def cold() -> dict[str, Any]:
        return bench.manifest(next(NAMES)) | {"snapshot_config": {"golden_snapshot_config": {"mode": 2}}}

    bench.client.secrets.set("key", "value")
    yield Case(
        "templates.create",
        lambda: client.templates.create(cold()),
        lambda: raw.CreateActorTemplate(actor_template=cold()),
    )
    yield Case(
        "templates.get",
        lambda: client.templates.get("web"),
        lambda: raw.GetActorTemplate(actor_template=bench.ref("web")),
    )

    def atespace_calls(create: Any, delete: Any) -> Any:
        yield create(name := f"{bench.atespace}-{next(NAMES)}")
        yield delete(name)

    yield Case(
        "atespaces.create and delete",
        lambda: Steps(atespace_calls(client.atespaces.create, client.atespaces.delete)),
        lambda: Steps(
            atespace_calls(
                lambda name: raw.CreateAtespace(atespace={"metadata": {"name": name}}),
                lambda name: raw.DeleteAtespace(atespace={"name": name}),
            )
        ),
    )
    yield Case("tags.list", client.tags.list, lambda: raw.ListTags(atespace=bench.atespace))
    yield Case(
        "images.pull", lambda: client.images.pull(bench.image), lambda: raw.PullImage(reference=bench.image)
    )
    yield Case(
        "secrets.set, new",
        lambda: client.secrets.set(next(NAMES), "value"),
        lambda: raw.CreateSecret(secret={"metadata": bench.ref(next(NAMES))}, value=b"value"),
    )
    yield Case(
        "secrets.set, again",
        lambda: client.secrets.set("key", "value"),
        lambda: raw.UpdateSecret(secret={"metadata": bench.ref("key")}, value=b"value"),
    )
    yield Case(
        "secrets.delete",
        lambda: client.secrets.delete("key"),
        lambda: raw.DeleteSecret(secret=bench.ref("key")),
        lambda: bench.client.secrets.set("key", "value"),
    )


def command_cases(bench: Bench, raw: Raw, box: Any, cat: Any) -> Iterator[Case]:
    ref, size = bench.ref("box"), len(bench.quarter)
    flood, process = (
        ["dd", "if=/dev/zero", "bs=1M", f"count={size // MIB}"],
        {"actor": ref, "process": {"pid": cat.pid}},
    )

    def raw_exec(argv: list[str], **fields: Any) -> Any:
        return raw.Exec(actor=ref, command={"argv": [it.encode() for it in argv]}, **fields)

    def raw_collected() -> Any:
        events = yield raw_exec(flood)
        b"".join(it.output.data for it in events)

    def streamed() -> Any:
        yield (yield box.spawn(flood)).output()

    def attached(pid: int) -> Any:
        yield (yield box.attach(pid)).wait()

    def raw_streamed() -> Any:
        for event in (yield raw_exec(flood)):
            len(event.output.data)

    yield Case("exec", lambda: box.exec(["true"]), lambda: raw_exec(["true"]))
    yield Case(f"exec, {size // MIB} MiB out", lambda: box.exec(flood), lambda: Steps(raw_collected()))
    yield Case(f"output, {size // MIB} MiB", lambda: Steps(streamed()), lambda: Steps(raw_streamed()))
    yield Case("spawn", lambda: box.spawn(["true"], background=True), lambda: raw_exec(["true"], detach=True))
    ended = bench.box.spawn(["true"])
    ended.wait()
    yield Case(
        "attach and wait",
        lambda: Steps(attached(ended.pid)),
        lambda: raw.Attach(actor=ref, process={"pid": ended.pid}),
    )
    yield Case("processes", box.processes, lambda: raw.ListProcesses(actor=ref))
    yield Case("process.signal", lambda: cat.signal(18), lambda: raw.Signal(**process, signal=18))
    for label, data in (("1 byte", b"x"), (f"{size // MIB} MiB", bench.quarter)):
        yield Case(
            f"process.write, {label}",
            lambda data=data: cat.write(data),  # type: ignore[misc]
            lambda data=data: raw.SendInput(pieces(proto.SendInputRequest, data, process)),  # type: ignore[misc]
        )


def file_cases(bench: Bench, raw: Raw, files: Any) -> Iterator[Case]:
    scratch, ref, count = bench.scratch, bench.ref("box"), f"{bench.scale.files:,} files"

    def at(path: str) -> dict[str, Any]:
        return {"actor": ref, "path": path.encode()}

    def raw_write(path: str, data: bytes) -> Any:
        return raw.WriteFile(pieces(proto.WriteFileRequest, data, at(path), last=True))

    def raw_read(path: str, then: Callable[[bytes], object] = len) -> Any:
        then(b"".join(it.data for it in (yield raw.ReadFile(**at(path)))))

    def raw_upload() -> Any:
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            tar.add(scratch / "tree", ".")
        return raw.WriteArchive(pieces(proto.WriteArchiveRequest, archive.getvalue(), at("/tree")))

    def raw_download() -> Any:
        archive = b"".join(it.data for it in (yield raw.ReadArchive(**at("/tree/."))))
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(scratch / next(NAMES))

    def both_ways(label: str, data: bytes) -> Iterator[Case]:
        yield Case(f"files.write, {label}", lambda: files.write("/f", data), lambda: raw_write("/f", data))
        yield Case(f"files.read, {label}", lambda: files.read("/f"), lambda: Steps(raw_read("/f")))

    def restore() -> None:
        bench.box.files.write("/f", "x")

    yield from both_ways("1 KiB", bench.big[:1024])
    yield from both_ways(f"{bench.scale.big_mib} MiB", bench.big)
    label = f"{len(bench.quarter) // MIB} MiB"
    yield Case(
        f"files.upload, {label}",
        lambda: files.upload(scratch / "file", "/f"),
        lambda: raw_write("/f", (scratch / "file").read_bytes()),
    )
    yield Case(
        f"files.download, {label}",
        lambda: files.download("/f", scratch / "copy"),
        lambda: Steps(raw_read("/f", (scratch / "copy").write_bytes)),
        lambda: (scratch / "copy").unlink(missing_ok=True),
    )
    yield Case(f"files.upload, {count}", lambda: files.upload(scratch / "tree", "/tree"), raw_upload)
    yield Case(
        f"files.download, {count}",
        lambda: files.download("/tree", scratch / next(NAMES)),
        lambda: Steps(raw_download()),
    )
    yield Case(f"files.list, {count}", lambda: files.list("/tree"), lambda: raw.ListFiles(**at("/tree")))
    yield Case("files.stat", lambda: files.stat("/f"), lambda: raw.StatFile(**at("/f")))
    yield Case("files.mkdir", lambda: files.mkdir(next(NAMES)), lambda: raw.MakeDirectory(**at(next(NAMES))))
    yield Case(
        "files.move",
        lambda: files.move("/f", "/g"),
        lambda: raw.MoveFile(**at("/f"), destination=b"/g"),
        restore,
    )
    yield Case("files.remove", lambda: files.remove("/f"), lambda: raw.RemoveFile(**at("/f")), restore)


def start_cases(is_async: bool) -> Iterator[Case]:
    kind: Any = hibernal.AsyncClient if is_async else hibernal.Client

    def python(code: str) -> Callable[[], object]:
        # With bytecode, as an installed package has.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        return lambda: subprocess.run([sys.executable, "-c", code], check=True, env=env)

    def sdk_connect() -> Any:
        client = kind()
        yield client.whoami()
        yield client.close()

    def raw_connect() -> Any:
        raw = Raw(is_async)
        yield raw.SignIn()
        yield raw.channel.close()

    yield Case(
        "start Python and import",
        python(f"from hibernal import {kind.__name__}"),
        python("import hibernal.proto.stubs"),
    )
    yield Case("connect and call", lambda: Steps(sdk_connect()), lambda: Steps(raw_connect()))


def cpu_time() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


async def measure(case: Case, scale: Scale, clock: Callable[[], float]) -> tuple[float, float]:
    sides: list[tuple[Callable[[], object], list[float]]] = [(case.sdk, []), (case.raw, [])]
    end = time.monotonic() + scale.seconds
    while len(sides[0][1]) < scale.samples or time.monotonic() < end:
        for call, times in sides if len(sides[0][1]) % 2 else reversed(sides):
            case.before()
            began = clock()
            await settle(call())
            times.append(clock() - began)
    return statistics.median(sides[0][1]), statistics.median(sides[1][1])


async def run(bench: Bench, is_async: bool, clock: Callable[[], float]) -> dict[str, tuple[float, float]]:
    client: Any = (hibernal.AsyncClient if is_async else hibernal.Client)(bench.atespace)
    raw = Raw(is_async)
    await settle(raw.SignIn())
    box, life, job = [await settle(client.get(name)) for name in ("box", "life", "job")]
    cat = await settle(box.spawn("exec cat >/dev/null", open_input=True, background=True))
    headers = {"hibernal-token": TOKEN, "ate-target-actor": f"{bench.atespace}/box"}
    http: Any = (httpx.AsyncClient if is_async else httpx.Client)(headers=headers, trust_env=False)
    cases = itertools.chain(
        start_cases(is_async),
        control_cases(bench, client, raw, life, job),
        resource_cases(bench, client, raw),
        command_cases(bench, raw, box, cat),
        file_cases(bench, raw, box.files),
        [Case("request, against httpx", lambda: box.request("GET"), lambda: http.get(CONFIG["gateway"]))],
    )
    results = {case.name: await measure(case, bench.scale, clock) for case in cases}
    bench.sweep()
    for close in (client.close, raw.channel.close, http.aclose if is_async else http.close):
        await settle(close())
    return results


def remove(client: hibernal.Client, atespace: str) -> None:
    client.delete_actors({"crowd": "1"})
    for actor in list(client.actors()):
        actor.delete()
    kinds: list[Any] = [client.templates, client.tags, client.secrets]
    for kind in kinds:
        for record in list(kind.list()):
            kind.delete(record.metadata.name, missing_ok=True)
    client.atespaces.delete(atespace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="NAME@sha256:...")
    parser.add_argument("--tiny", action="store_true", help="only show that it works")
    parser.add_argument(
        "--cpu", action="store_true", help="report this process's CPU time, not the time taken"
    )
    arguments = parser.parse_args()
    clock = cpu_time if arguments.cpu else time.perf_counter
    atespace = f"bench-{os.urandom(4).hex()}"
    with hibernal.Client(atespace) as client, tempfile.TemporaryDirectory() as scratch:
        client.atespaces.create(atespace)
        try:
            bench = Bench(client, atespace, arguments.image, TINY if arguments.tiny else FULL, Path(scratch))
            results = [asyncio.run(run(bench, is_async, clock)) for is_async in (False, True)]
        finally:
            remove(client, atespace)
    print(
        "| Call, p50 in ms | SDK | grpcio | Ratio | asyncio SDK | grpc.aio | Ratio |\n|---" + "|--:" * 6 + "|"
    )
    for name in results[0]:
        cells = (
            f"{sdk * 1e3:.2f} | {raw * 1e3:.2f} | {sdk / raw:.2f}"
            for sdk, raw in (it[name] for it in results)
        )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
