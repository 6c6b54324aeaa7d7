"""The baseline."""

import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from .steps import run, timed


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

    def save_and_restore(self, check: Callable[[], None]) -> None:
        with timed("Baseline: `runsc checkpoint`, neither compressed nor synced"):
            self.save()
        self.close()
        with timed("Baseline: `runsc restore`, and run a command"):
            self.restore()
            self.sh("true")
        with timed("Baseline: read it all back"):
            check()
