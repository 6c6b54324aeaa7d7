"""Running, timing and checking a step."""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator

MIB = 1 << 20
PROGRAM = os.environ["HIBERNAL_BIN"]


def run(*words: object) -> str:
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True).stdout


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise SystemExit(f"error: got {found!r:.200}, and not {wanted!r:.200}")


def report(step: str, seconds: float) -> None:
    print(f"| {step} | {seconds:.2f} |", flush=True)


@contextlib.contextmanager
def timed(step: str) -> Iterator[None]:
    os.sync()
    started = time.perf_counter()
    yield
    report(step, time.perf_counter() - started)
