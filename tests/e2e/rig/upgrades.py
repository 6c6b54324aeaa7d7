"""Programs that differ from those under test, as a later release's would."""

import os
import shutil
from pathlib import Path

from rig.paths import BINARY, RUNSC


def other_runsc(directory):
    """The same revision linked with other flags, where `scripts/test` could have that for a relink.

    Elsewhere a copy with one more byte stands in for it.
    """
    if not (runsc := os.environ.get("HIBERNAL_RUNSC_RELINKED")):
        runsc = shutil.copy(RUNSC, directory / "runsc-stand-in")
        with open(runsc, "ab") as file:
            file.write(b"\0")
    return runsc


def with_other_guest(data_dir, directory):
    """A stand-in for a new release: this program, with a byte of padding changed in its guest's header."""
    [guest] = (path.read_bytes() for path in data_dir.glob("runtimes/guest-*/guest"))
    binary = Path(shutil.copy(BINARY, directory / "hibernal-stand-in"))
    binary.write_bytes(BINARY.read_bytes().replace(guest, guest[:15] + b"\1" + guest[16:]))
    return binary
