"""1,000 short jobs, over 100 images."""

import os
from concurrent.futures import ThreadPoolExecutor

import hibernal

from .bench import Bench
from .steps import PROGRAM, expect, run, timed


def case(bench: Bench) -> None:
    count, tree, layouts = bench.scaled(1000), bench.scratch / "tree", []
    tree.mkdir()
    for number in range(bench.scaled(100)):
        (tree / "number").write_text(str(number))
        layouts.append(bench.with_layer(f"task-{number}", tree))
    with timed(f"`import image`: {len(layouts)} that share a base"):
        images = [run(PROGRAM, "import", "image", it, "--name", it.name).strip() for it in layouts]
    script = "exit $(cat /payload/number)"
    specs = [
        hibernal.LaunchSpec(image=images[n % len(images)], command=script, labels={"rollout": "1"})
        for n in range(count)
    ]
    with timed(f"{count:,} jobs over them, until each exit code is read"):
        for outcome in list(bench.client.launch_many(specs)):
            expect(outcome.result().wait(), outcome.index % len(images))
    with timed("Delete them"):
        expect(len(bench.client.delete_actors({"rollout": "1"})), count)
    with (
        bench.plain("exit") as plain,
        timed("Baseline: `runsc run` of a tenth as many, one on each core"),
        ThreadPoolExecutor(os.cpu_count()) as threads,
    ):
        list(threads.map(plain.run_another, range(max(count // 10, 1))))
