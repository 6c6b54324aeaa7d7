"""Runs the chosen cases of scripts/bench-large, and prints a Markdown table."""

import argparse
import tempfile
from pathlib import Path

import hibernal

from . import files, image, listing, memory, rollouts, streams, work
from .bench import Bench

CASES = {
    "work": work.case,
    "rollouts": rollouts.case,
    "files": files.case,
    "streams": streams.case,
    "memory": memory.case,
    "image": image.case,
    # Last, because it leaves its actors.
    "list": listing.case,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-large", description=__doc__)
    parser.add_argument("layout", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_intermixed_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case is named {', '.join(unknown)}: choose from {', '.join(CASES)}")
    print("| Step | Seconds |\n|---|---|")
    with hibernal.Client() as client:
        for name in sorted(options.cases or CASES, key=list(CASES).index):
            print(f"| **{name}** | |", flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                CASES[name](Bench(client, options.layout, Path(scratch), options.tiny))


if __name__ == "__main__":
    main()
