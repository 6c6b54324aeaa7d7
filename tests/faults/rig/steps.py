"""Stopping an unchanged server at a chosen step, by a library that it is made to load.

A step is the start of a database commit, a sync, a rename, a removal, or the start of a program. So the
server can be stopped just before each record is written, and just after, before it has acted on it.
"""

import ctypes
import mmap
import os
import subprocess
from pathlib import Path

from rig.waiting import until

SHARED_BYTES = 512
NEVER = 1 << 30


def build_library(directory):
    library = directory / "steps.so"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O", "-o", library, source, "-ldl"], check=True)
    return library


class Steps:
    def __init__(self, library, directory):
        file, self._armed = directory / "steps", directory / "steps.armed"
        file.write_bytes(bytes(SHARED_BYTES))
        with file.open("r+b") as opened:
            self._shared = mmap.mmap(opened.fileno(), SHARED_BYTES)
        self._left = ctypes.c_int.from_buffer(self._shared)
        self.env = {"LD_PRELOAD": str(library), "STEPS_FILE": str(file)}

    def count(self, operation):
        self._left.value = NEVER
        operation()
        return NEVER - self._left.value

    def stop_at(self, number, process, begin):
        """Calls `begin`, which returns a future. Returns that, and the step if the process stopped there."""
        self._armed.touch()
        self._left.value = number
        future = begin()
        until(lambda: future.done() or not self._armed.exists(), f"step {number}", interval=0.005)
        try:
            self._armed.unlink()
        except FileNotFoundError:
            until(
                lambda: os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG), "the stop", interval=0.005
            )
            return future, self._shared[ctypes.sizeof(self._left) :].partition(b"\0")[0].decode()
        return future, None
