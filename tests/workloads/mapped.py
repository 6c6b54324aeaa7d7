"""Writes what is POSTed to two files through shared mappings, which need not change their times."""

import mmap
import os
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

FILES = [Path("/root/mapped"), Path("/data/mapped")]


def map_file(path):
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    os.ftruncate(descriptor, mmap.PAGESIZE)
    return mmap.mmap(descriptor, mmap.PAGESIZE)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(b" ".join(path.read_bytes().rstrip(b"\0") for path in FILES))

    def do_POST(self):
        content = self.rfile.read(int(self.headers["content-length"]))
        for mapping in mappings:
            mapping[:] = content.ljust(mmap.PAGESIZE, b"\0")
        self.send_response_only(204)
        self.end_headers()


mappings = [map_file(path) for path in FILES]
HTTPServer(("0.0.0.0", 80), Handler).serve_forever()
