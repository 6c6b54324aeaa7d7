"""The programs and files under test, as `scripts/test` names them."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[3]
WORKLOADS = ROOT / "tests/workloads"
BINARY = Path(os.environ["HIBERNAL_BIN"])
SANDBOXD = BINARY.with_name("hibernal-sandboxd")
RUNSC = Path(os.environ["HIBERNAL_RUNSC"])
IMAGES = Path(os.environ["HIBERNAL_IMAGES"])
