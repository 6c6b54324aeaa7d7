"""A file of 1 GiB, and 256 MiB of a command's output, through each SDK."""

import hashlib
import random

import hibernal
from e2b import Sandbox

from . import sandboxes, typescript
from .bench import Bench
from .steps import MIB, expect, run, timed


def case(bench: Bench) -> None:
    with bench.client.launch(image=bench.toolchain, cpus=2, memory="4Gi") as actor:
        sandbox = sandboxes.adopt(actor)
        one_file(bench, actor, sandbox)
        output(bench, actor, sandbox)


def one_file(bench: Bench, actor: hibernal.Actor, sandbox: Sandbox) -> None:
    mebibytes, source, back = bench.scaled(1024), bench.scratch / "source", bench.scratch / "back"
    draws = random.Random(1)
    with source.open("wb") as file:
        file.writelines(draws.randbytes(MIB) for _ in range(mebibytes))
    write, read = f"Write a file of {mebibytes} MiB", "Read it"

    def check_and_remove() -> None:
        run("cmp", source, back)
        back.unlink()
        actor.files.remove("/large")

    with timed(f"{write} in Python"):
        actor.files.upload(source, "/large")
    with timed(f"{read} in Python"):
        actor.files.download("/large", back)
    check_and_remove()

    typescript.timed(f"{write} in TypeScript", "upload", actor, source, "/large")
    typescript.timed(f"{read} in TypeScript", "download", actor, "/large", back)
    check_and_remove()

    with timed(f"{write} in E2B"), source.open("rb") as original:
        sandbox.files.write("/large", original)
    with timed(f"{read} in E2B"), back.open("wb") as copy:
        copy.writelines(sandbox.files.read("/large", format="stream"))
    check_and_remove()


def output(bench: Bench, actor: hibernal.Actor, sandbox: Sandbox) -> None:
    # Text, since E2B's SDK decodes it. No two lines are alike, so a piece out of place changes the digest.
    mebibytes = bench.scaled(256)
    size, command, step = mebibytes * MIB, "cat /text", f"{mebibytes} MiB of output"
    make = f"seq inf | head -c {size} | tee /text | sha256sum"
    wanted = actor.exec(make, check=True).stdout.split()[0]

    with timed(f"{step} in Python"):
        printed = actor.exec(command, check=True, max_output=size).stdout_bytes
    expect(hashlib.sha256(printed).hexdigest(), wanted)

    expect(typescript.timed(f"{step} in TypeScript", "exec", actor, command, size), wanted)

    with timed(f"{step} in E2B"):
        text = sandbox.commands.run(command, timeout=sandboxes.PATIENCE_SECONDS).stdout
    expect(hashlib.sha256(text.encode()).hexdigest(), wanted)
