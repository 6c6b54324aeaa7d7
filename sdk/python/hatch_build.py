"""Runs generate.py for a wheel, and gives an sdist the files that it needs from the repository."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Generate(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        generator = runpy.run_path(str(Path(self.root, "generate.py")))
        if self.target_name == "sdist":
            for name in generator["PROTO_FILES"]:
                build_data["force_include"][str(generator["PROTO_ROOT"] / name)] = f"proto/{name}"
        else:
            generator["generate"]()
