"""What every case is given."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import hibernal
from hibernal import proto

from .plain import Plain
from .steps import run, timed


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
