"""A place for one server's snapshots, which a test can look into, damage and put out of order.

Objects are named by their URIs.
"""

import contextlib
import subprocess
from pathlib import Path
from urllib.parse import urlparse

from rig.atespace import unique
from rig.relay import Relay
from rig.snapshots import file_sizes


class Directory:
    def __init__(self, path):
        self.path = path
        self.url = path.as_uri()
        self.env = {}

    def sizes(self, under=""):
        sizes = {f"file://{file}": size for file, size in file_sizes(self.path).items()}
        return {uri: size for uri, size in sizes.items() if uri.startswith(under)}

    def read(self, uri):
        return Path(urlparse(uri).path).read_bytes()

    def write(self, uri, content):
        Path(urlparse(uri).path).write_bytes(content)

    def remove(self, uri):
        Path(urlparse(uri).path).unlink()

    @contextlib.contextmanager
    def outage(self):
        """It can only be read."""
        subprocess.run(["mount", "--bind", "--read-only", self.path, self.path], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", self.path], check=True)

    def stall(self):
        """Nothing holds a write to a directory up, so a test must give it enough to do."""
        return contextlib.nullcontext()

    def close(self):
        pass


class Bucket:
    """A prefix in the bucket of a `SeaweedFs` or a `GcsStandIn`. Only the server goes through the relay."""

    def __init__(self, service, host="127.0.0.1"):
        self._service = service
        self._relay = Relay(service.address, host)
        self._prefix = unique("store") + "-root"
        self.url = f"{service.url}/{self._prefix}"
        self.env = service.env(self._relay.url)

    def sizes(self, under=""):
        sizes = {
            f"{self._service.url}/{key}": size for key, size in self._service.sizes(self._prefix).items()
        }
        return {uri: size for uri, size in sizes.items() if uri.startswith(under)}

    def read(self, uri):
        return self._service.read(urlparse(uri).path[1:])

    def write(self, uri, content):
        self._service.write(urlparse(uri).path[1:], content)

    def remove(self, uri):
        self._service.remove(urlparse(uri).path[1:])

    def outage(self):
        return self._relay.faulty("cut")

    def stall(self):
        """Objects are stored, but the server is not told so."""
        return self._relay.faulty("mute")

    def slowness(self):
        return self._relay.faulty("slow")

    def close(self):
        self._relay.close()
