"""A 5 GiB image."""

import random
import shutil

from .bench import Bench
from .steps import MIB, PROGRAM, expect, run, timed


def case(bench: Bench) -> None:
    mebibytes, tree, draws = bench.scaled(5120), bench.scratch / "tree", random.Random(1)
    tree.mkdir()
    for number in range(mebibytes // 2):
        (tree / str(number)).write_bytes(draws.randbytes(MIB).hex().encode())
    layout = bench.with_layer("large", tree)
    shutil.rmtree(tree)
    with timed(f"`import image`: {mebibytes} MiB in one gzip layer"):
        reference = run(PROGRAM, "import", "image", layout, "--name", "large").strip()
    with timed("Baseline: `umoci unpack`"):
        run("umoci", "unpack", "--image", f"{layout}:latest", bench.scratch / "unpacked")
    with timed("Launch from it, and run a command"), bench.client.launch(image=reference) as actor:
        expect(int(actor.exec("ls /payload | wc -l").stdout), mebibytes // 2)
