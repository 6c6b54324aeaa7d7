"""Usage: python3 -c "$(cat draws.py)" PORT

Answers with a value from each generator, and knows nothing of snapshots. On PORT a thread serves while the
main one waits for a signal. On the next port a forked child serves, with no threads.
"""

import json
import os
import random
import signal
import ssl
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from random import random as imported_early

import numpy
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey


def draw():
    return {
        "random": random.getrandbits(64),
        "from random import": imported_early(),
        "numpy": numpy.random.random(),
        "ssl": ssl.RAND_bytes(16).hex(),
        "cryptography": X25519PrivateKey.generate().private_bytes_raw().hex(),
        "uuid4": str(uuid.uuid4()),
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/seed":
            random.seed(7)
        body = json.dumps(draw() if self.path == "/" else {}).encode()
        self.send_response(200)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)


def serve(port, when_ready):
    # Generators seed themselves at their first use, OpenSSL's in each thread.
    draw()
    server = HTTPServer(("", port), Handler)
    when_ready()
    server.serve_forever(poll_interval=None)


port = int(sys.argv[1])
child_is_ready, tell_parent = os.pipe()
draw()
if os.fork() == 0:
    serve(port + 1, lambda: os.write(tell_parent, b"."))
os.read(child_is_ready, 1)
threading.Thread(target=serve, args=[port, lambda: print("ready", flush=True)], daemon=True).start()
signal.pause()
