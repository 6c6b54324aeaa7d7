"""How far the memory of a server and of one of its sandboxes grows while a block runs."""

import re
import threading
from pathlib import Path


class MemoryWatch:
    """In bytes. The server's peak is the kernel's own record; the sandbox's is sampled."""

    def __init__(self, actor):
        self.actor = actor
        self.process = Path(f"/proc/{actor.server.process.pid}")
        self.sandbox = 0
        self._done = threading.Event()

    def _server_peak(self):
        return int(re.search(r"VmHWM:\s+(\d+)", (self.process / "status").read_text())[1]) << 10

    def _sandbox_now(self):
        # A suspended one is not listed.
        return sum(it.memory_bytes for it in self.actor.server.api.ListUsage(**self.actor.ref).actors)

    def _sample(self):
        self.sandbox = max(self.sandbox, self._sandbox_now() - self._sandbox_before)

    def _keep_sampling(self):
        while not self._done.wait(0.2):
            self._sample()

    def __enter__(self):
        # This sets the peak to the present size.
        (self.process / "clear_refs").write_text("5")
        self._server_before, self._sandbox_before = self._server_peak(), self._sandbox_now()
        self._thread = threading.Thread(target=self._keep_sampling)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        self._sample()
        self.server_peak = self._server_peak()
        self.server = self.server_peak - self._server_before
