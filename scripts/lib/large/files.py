"""200,000 small files."""

import random
from pathlib import Path

import hibernal
from e2b import FileType
from e2b.sandbox.filesystem.filesystem import WriteEntry

from . import sandboxes, typescript
from .bench import Bench
from .steps import PROGRAM, expect, run, timed

#: The most that one upload through E2B may hold.
BATCH = 10_000


def case(bench: Bench) -> None:
    count, tree, draws = bench.scaled(200_000), bench.scratch / "tree", random.Random(1)
    for number in range(count):
        path = tree / str(number // 100) / str(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(draws.randbytes(500).hex().encode())
    total = "find /tree -type f -exec cat {} + | wc -c"
    with bench.client.launch(image=bench.toolchain, cpus=2, memory="4Gi") as actor:
        with timed(f"`cp` in: {count:,} files of 1 kB"):
            run(PROGRAM, "cp", tree, f"{actor.name}:/tree", "-a", actor.atespace)
        with timed("`files.list` in Python"):
            expect(sum(it.is_file for it in actor.files.list("/tree/0")), min(count, 100))
        bench.suspend_and_wake(actor, lambda: expect(int(actor.exec(total).stdout), count * 1000))
        with timed("`cp` out"):
            run(PROGRAM, "cp", f"{actor.name}:/tree", bench.scratch / "back", "-a", actor.atespace)
        run("diff", "-r", tree, bench.scratch / "back")
        through_sdks(bench, actor, tree)
        through_e2b(bench, actor, tree)
        with timed("Delete"):
            actor.delete()
    with bench.plain() as plain:
        with timed("Baseline: `tar` in, through `runsc exec`"):
            into = " ".join([*plain.runsc, "exec", plain.name])
            run("sh", "-c", f"tar -cb 2048 -C {bench.scratch} tree | {into} tar -xBb 2048 -C /")
        plain.save_and_restore(lambda: expect(int(plain.sh(total)), count * 1000))


def through_sdks(bench: Bench, actor: hibernal.Actor, tree: Path) -> None:
    with timed("`files.download` in Python"):
        actor.files.download("/tree", bench.scratch / "python")
    run("diff", "-r", tree, bench.scratch / "python")
    typescript.timed("`files.download` in TypeScript", "download", actor, "/tree", bench.scratch / "node")
    run("diff", "-r", tree, bench.scratch / "node")


def through_e2b(bench: Bench, actor: hibernal.Actor, tree: Path) -> None:
    sandbox = sandboxes.adopt(actor)
    # The whole tree is over the 32 MiB that the server holds for one list.
    actor.exec("mkdir /half; mv /tree/*[02468] /half", check=True)
    half = sorted(str(it.relative_to(tree)) for it in tree.glob("*[02468]/*"))
    with timed(f"`files.list` in E2B: {len(half):,} of them, two levels deep"):
        entries = sandbox.files.list("/half", depth=2)
    expect([it.path.removeprefix("/half/") for it in entries if it.type == FileType.FILE], half)

    batch = {f"/batch/{name}": (tree / name).read_text() for name in half[: bench.scaled(BATCH)]}
    with timed(f"`files.write_files` in E2B: {len(batch):,} more"):
        written = sandbox.files.write_files([WriteEntry(path=path, data=it) for path, it in batch.items()])
    expect([it.path for it in written], list(batch))
    expect(actor.exec("xargs cat", input="\n".join(batch), check=True).stdout, "".join(batch.values()))
    # So that the step which deletes the actor has the tree alone.
    actor.files.remove("/batch", recursive=True)
