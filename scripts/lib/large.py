"""The cases of scripts/bench-large. Each step is timed once, and its result is checked."""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hibernal
from hibernal import proto

MIB = 1 << 20
PROGRAM = os.environ["HIBERNAL_BIN"]
#: Holds random bytes, and gives their checksum whenever it is asked.
HOLDER = """
import os, sys, zlib
held = [os.urandom(1 << 20) for _ in range(int(sys.argv[1]))]
while True:
    open("/tmp/ask").read()
    with open("/tmp/sum", "w") as out:
        print(sum(map(zlib.crc32, held)), file=out)
"""
WORK = {
    "`pip install` of numpy and pandas": "pip install -q --no-index -f /wheels -t site pandas 2>&1",
    "`git add` and `commit` of them": "git init -q site && git -C site add . && git -C site commit -qm all",
    "`git status`, the second time": "git -C site status --short",
    "`gcc -O2` of 100 small files": """for n in $(seq 100); do
        printf '#include <stdio.h>\\nint f%s(void) { return puts("a"); }' $n >$n.c
    done; gcc -O2 -shared -fPIC *.c""",
    "`rm -r` of the packages": "rm -r site",
}


def run(*words: object) -> str:
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True).stdout


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise SystemExit(f"error: got {found!r}, and not {wanted!r}")


@contextlib.contextmanager
def timed(step: str) -> Iterator[None]:
    os.sync()
    started = time.perf_counter()
    yield
    print(f"| {step} | {time.perf_counter() - started:.2f} |", flush=True)


class Plain:
    """A sandbox of plain `runsc`, with every flag at its default but the network's."""

    def __init__(self, layout: Path, scratch: Path, first: str) -> None:
        self.bundle, self.name = scratch / "bundle", f"hibernal-bench-{os.getpid()}"
        self.runsc = [os.environ["HIBERNAL_RUNSC"], "--network=none", f"--root={scratch}/runsc"]
        run("umoci", "unpack", "--image", f"{layout}:latest", self.bundle)
        spec = json.loads((self.bundle / "config.json").read_text())
        spec["process"] |= {"terminal": False, "args": ["sh", "-c", f"{first}\nexec sleep infinity"]}
        (self.bundle / "config.json").write_text(json.dumps(spec))
        self.start("run")

    def start(self, *verb: str) -> None:
        # Not a pipe, because the sandbox keeps it open.
        with open(self.bundle / "log", "a") as log:
            words = [*self.runsc, *verb, "--detach", f"--bundle={self.bundle}", self.name]
            subprocess.run(words, check=True, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def run_another(self, number: int) -> None:
        run(*self.runsc, "run", f"--bundle={self.bundle}", f"{self.name}-{number}")

    def sh(self, script: str) -> str:
        return run(*self.runsc, "exec", self.name, "sh", "-ec", script)

    def save(self) -> None:
        run(*self.runsc, "checkpoint", f"--image-path={self.bundle}/checkpoint", self.name)

    def restore(self) -> None:
        self.start("restore", "--background", f"--image-path={self.bundle}/checkpoint")

    def close(self) -> None:
        run(*self.runsc, "delete", "--force", self.name)


class Bench:
    def __init__(self, client: hibernal.Client, layout: Path, scratch: Path, is_tiny: bool) -> None:
        self.client, self.layout, self.scratch, self.is_tiny = client, layout, scratch, is_tiny
        [self.toolchain] = client.images.load(layout, name="toolchain")

    def scaled(self, count: int) -> int:
        return max(count // 1000, 2) if self.is_tiny else count

    def plain(self, first: str = "") -> contextlib.closing[Plain]:
        """`first` is run by its PID 1, since a restore ends whatever `runsc exec` started."""
        return contextlib.closing(Plain(self.layout, self.scratch, first))

    def with_layer(self, name: str, tree: Path) -> Path:
        """The toolchain image, with one more layer."""
        base, layout = self.scratch / "base", self.scratch / name
        if not base.exists():
            shutil.copytree(self.layout, base)
        shutil.copytree(base, layout, copy_function=os.link)
        run("umoci", "insert", "--image", f"{layout}:latest", tree, "/payload")
        return layout

    def suspend_and_wake(self, actor: hibernal.Actor, check: Callable[[], None]) -> None:
        for nth in ("first", "second"):
            with timed(f"Suspend to storage, the {nth} time"):
                actor.suspend(durable=True)
            with timed(f"Wake, {actor.refresh().tier}, and run a command"):
                actor.exec(["true"], check=True)
        actor.suspend(durable=True)
        self.client.raw.hibernal.DemoteActor(proto.DemoteActorRequest(actor=actor.ref, tier="TIER_REMOTE"))
        with timed("Wake from storage, and run a command"):
            actor.exec(["true"], check=True)
        with timed("Read it all back"):
            check()

    def image(self) -> None:
        mebibytes, tree, draws = self.scaled(5120), self.scratch / "tree", random.Random(1)
        tree.mkdir()
        for number in range(mebibytes // 2):
            (tree / str(number)).write_bytes(draws.randbytes(MIB).hex().encode())
        layout = self.with_layer("large", tree)
        shutil.rmtree(tree)
        with timed(f"`import image`: {mebibytes} MiB in one gzip layer"):
            reference = run(PROGRAM, "import", "image", layout, "--name", "large").strip()
        with timed("Baseline: `umoci unpack`"):
            run("umoci", "unpack", "--image", f"{layout}:latest", self.scratch / "unpacked")
        with timed("Launch from it, and run a command"), self.client.launch(image=reference) as actor:
            expect(int(actor.exec("ls /payload | wc -l").stdout), mebibytes // 2)

    def files(self) -> None:
        count, tree, draws = self.scaled(200_000), self.scratch / "tree", random.Random(1)
        for number in range(count):
            path = tree / str(number // 100) / str(number)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(draws.randbytes(500).hex().encode())
        total = "find /tree -type f -exec cat {} + | wc -c"
        with self.client.launch(image=self.toolchain, cpus=2, memory="4Gi") as actor:
            with timed(f"`cp` in: {count:,} files of 1 kB"):
                run(PROGRAM, "cp", tree, f"{actor.name}:/tree", "-a", actor.atespace)
            with timed("`files.list` in Python"):
                expect(sum(it.is_file for it in actor.files.list("/tree/0")), min(count, 100))
            self.suspend_and_wake(actor, lambda: expect(int(actor.exec(total).stdout), count * 1000))
            with timed("`cp` out"):
                run(PROGRAM, "cp", f"{actor.name}:/tree", self.scratch / "back", "-a", actor.atespace)
            run("diff", "-r", tree, self.scratch / "back")
            with timed("Delete"):
                actor.delete()
        with self.plain() as plain:
            with timed("Baseline: `tar` in, through `runsc exec`"):
                into = " ".join([*plain.runsc, "exec", plain.name])
                run("sh", "-c", f"tar -cb 2048 -C {self.scratch} tree | {into} tar -xBb 2048 -C /")
            self.save_and_restore(plain, lambda: expect(int(plain.sh(total)), count * 1000))

    def memory(self) -> None:
        mebibytes = self.scaled(4096)
        hold = f"mkfifo /tmp/ask /tmp/sum; python3 -c '{HOLDER}' {mebibytes} </dev/null >/dev/null 2>&1 &"
        read = "until [ -p /tmp/sum ]; do sleep 0.1; done; echo >/tmp/ask; cat /tmp/sum"
        with self.client.launch(image=self.toolchain, cpus=2, memory="5Gi") as actor:
            with timed(f"Fill {mebibytes} MiB with random bytes"):
                checksum = actor.exec(f"{hold} {read}", check=True).stdout
            self.suspend_and_wake(actor, lambda: expect(actor.exec(read).stdout, checksum))
        with self.plain(hold) as plain:
            with timed("Baseline: fill it"):
                checksum = plain.sh(read)
            self.save_and_restore(plain, lambda: expect(plain.sh(read), checksum))

    def save_and_restore(self, plain: Plain, check: Callable[[], None]) -> None:
        with timed("Baseline: `runsc checkpoint`, neither compressed nor synced"):
            plain.save()
        plain.close()
        with timed("Baseline: `runsc restore`, and run a command"):
            plain.restore()
            plain.sh("true")
        with timed("Baseline: read it all back"):
            check()

    def listing(self) -> None:
        count, client = self.scaled(100_000), self.client.within("crowd")
        client.atespaces.create("crowd")
        source = client.launch(image=self.toolchain).suspend(durable=True)
        with timed(f"Fork {count:,} suspended actors"):
            for start in range(0, count, 1000):
                source.fork([hibernal.Clone(labels={"batch": str(start)})] * min(1000, count - start))
        source.delete()
        with timed("List them in Python"):
            expect(sum(1 for _ in client.actors()), count)
        with timed("`get actors`"):
            expect(run(PROGRAM, "get", "actors", "-a", "crowd").count("\n"), count + 1)
        with timed("`get actors -o json`"):
            printed = run(PROGRAM, "get", "actors", "-a", "crowd", "-o", "json")
        expect(len(json.loads(printed)["actors"]), count)
        with timed("List one batch, by its label"):
            expect(sum(1 for _ in client.actors({"batch": "0"})), min(count, 1000))
        with timed("Watch, until synced"), contextlib.closing(client.watch()) as watch:
            next(it for it in watch if it.kind == "synced")
        with timed("Launch one more, and run a command"), client.launch(image=self.toolchain) as actor:
            actor.exec(["true"], check=True)
        with timed("Delete one batch"):
            expect(sum(not it.error for it in client.delete_actors({"batch": "0"})), min(count, 1000))

    def rollouts(self) -> None:
        count, tree, layouts = self.scaled(1000), self.scratch / "tree", []
        tree.mkdir()
        for number in range(self.scaled(100)):
            (tree / "number").write_text(str(number))
            layouts.append(self.with_layer(f"task-{number}", tree))
        with timed(f"`import image`: {len(layouts)} that share a base"):
            images = [run(PROGRAM, "import", "image", it, "--name", it.name).strip() for it in layouts]
        script = "exit $(cat /payload/number)"
        specs = [
            hibernal.LaunchSpec(image=images[n % len(images)], command=script, labels={"rollout": "1"})
            for n in range(count)
        ]
        with timed(f"{count:,} jobs over them, until each exit code is read"):
            for outcome in list(self.client.launch_many(specs)):
                expect(outcome.result().wait(), outcome.index % len(images))
        with timed("Delete them"):
            expect(len(self.client.delete_actors({"rollout": "1"})), count)
        with (
            self.plain("exit") as plain,
            timed("Baseline: `runsc run` of a tenth as many, one on each core"),
            ThreadPoolExecutor(os.cpu_count()) as threads,
        ):
            list(threads.map(plain.run_another, range(max(count // 10, 1))))

    def work(self) -> None:
        with self.client.launch(image=self.toolchain, cpus=2, memory="4Gi") as actor, self.plain() as plain:
            start = "mkdir -p /w; cd /w; export EMAIL=bench@localhost GIT_AUTHOR_NAME=b GIT_COMMITTER_NAME=b"
            sides: dict[str, Callable[[str], object]] = {
                "": lambda script: actor.exec(["sh", "-ec", script], check=True),
                "Baseline: ": plain.sh,
            }
            for step, script in WORK.items():
                for side, sh in sides.items():
                    if "second" in step:
                        sh(f"{start}; {script}")
                    with timed(side + step):
                        sh(f"{start}; {script}")


CASES = {
    "work": Bench.work,
    "rollouts": Bench.rollouts,
    "files": Bench.files,
    "memory": Bench.memory,
    "image": Bench.image,
    "list": Bench.listing,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_intermixed_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case is named {', '.join(unknown)}: choose from {', '.join(CASES)}")
    print("| Step | Seconds |\n|---|---|")
    with hibernal.Client() as client:
        for name in options.cases or CASES:
            print(f"| **{name}** | |", flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                CASES[name](Bench(client, options.layout, Path(scratch), options.tiny))


if __name__ == "__main__":
    main()
