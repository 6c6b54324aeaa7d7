"""Debian's docker-registry, behind a relay that counts downloads and can hold them."""

import json
import re
import subprocess
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rig.waiting import PATIENCE, until


class Registry:
    def __init__(self, directory):
        config, log = directory / "config.yml", directory / "log"
        storage = {"filesystem": {"rootdirectory": str(directory)}}
        config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": "127.0.0.1:0"}}))
        with log.open("w") as output:
            self._process = subprocess.Popen(
                ["docker-registry", "serve", config], stdout=output, stderr=output
            )
        self.origin = until(lambda: re.search(r"listening on ([\d.:]+)", log.read_text()), "the registry")[1]

        self.blobs_asked = []
        self.flowing = threading.Event()
        self.flowing.set()
        self._relay = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
        self._relay.registry = self
        self.address = f"127.0.0.1:{self._relay.server_port}"
        threading.Thread(target=self._relay.serve_forever, args=[0.02]).start()

    def push(self, layout, name):
        """Returns the reference by which to pull it, with its digest."""
        digest = layout.with_suffix(".digest")
        copy = ["skopeo", "--insecure-policy", "copy", "--dest-tls-verify=false", "--digestfile", digest]
        subprocess.run([*copy, f"oci:{layout}:latest", f"docker://{self.origin}/{name}:latest"], check=True)
        return f"{self.address}/{name}@{digest.read_text()}"

    def close(self):
        self.flowing.set()
        self._relay.shutdown()
        self._relay.server_close()
        self._process.kill()
        self._process.wait()


class Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        registry = self.server.registry
        if "/blobs/" in self.path:
            registry.blobs_asked.append(self.path)
            registry.flowing.wait(PATIENCE)
        origin = HTTPConnection(registry.origin)
        origin.request(self.command, self.path, headers=self.headers)
        reply = origin.getresponse()
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.read())
        origin.close()

    do_HEAD = do_GET

    def handle(self):
        # Clients try TLS first, and its greeting may hold no end of line for a request to end with.
        if self.rfile.peek(1)[:1].isalpha():
            super().handle()
        else:
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
