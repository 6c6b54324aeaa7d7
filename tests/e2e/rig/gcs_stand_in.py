"""A stand-in for Google Cloud Storage: one bucket in memory, and the XML API's calls on single objects.

It follows https://cloud.google.com/storage/docs/xml-api/overview, and proves nothing about Google's own
service. fake-gcs-server cannot be used, as it refuses an XML PUT unless its URL is signed.
"""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

TOKEN = "only-for-tests"


class GcsStandIn(ThreadingHTTPServer):
    url = "gs://snapshots"
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), XmlApi)
        self.address = self.server_address
        self.objects = {}
        self.read, self.write = self.objects.__getitem__, self.objects.__setitem__
        self.remove = self.objects.pop
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def env(self, endpoint):
        return {"GOOGLE_BASE_URL": endpoint, "GOOGLE_BEARER_TOKEN": TOKEN}

    def sizes(self, prefix):
        return {key: len(content) for key, content in self.objects.copy().items() if key.startswith(prefix)}

    def close(self):
        self.shutdown()
        self.server_close()


class XmlApi(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        length = int(self.headers.get("content-length", 0))
        body = self.rfile.read(length)
        bucket, _, key = unquote(self.path).removeprefix("/").partition("/")
        objects = self.server.objects
        if len(body) < length:
            self.close_connection = True
        elif self.headers["authorization"] != f"Bearer {TOKEN}":
            self.refuse(401, "AuthenticationRequired")
        elif bucket != "snapshots":
            self.refuse(404, "NoSuchBucket")
        elif "?" in self.path or not key:
            self.refuse(501, "NotImplemented")
        elif self.command == "PUT":
            objects[key] = body
            self.reply(200, b"", self.describe(body))
        elif (content := objects.get(key)) is None:
            self.refuse(404, "NoSuchKey")
        elif self.command == "DELETE":
            objects.pop(key, None)
            self.reply(204, b"", {})
        else:
            self.download(content)

    do_PUT = do_GET = do_HEAD = do_DELETE = serve

    def download(self, content):
        headers = self.describe(content) | {"last-modified": self.date_time_string()}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("range", ""))):
            return self.reply(200, content, headers)
        first = int(wanted[1])
        if not (part := content[first : int(wanted[2] or len(content)) + 1]):
            return self.refuse(416, "InvalidRange")
        headers["content-range"] = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        return self.reply(206, part, headers)

    def describe(self, content):
        return {"etag": f'"{hashlib.md5(content).hexdigest()}"'}

    def refuse(self, status, code):
        self.reply(
            status, f"<Error><Code>{code}</Code></Error>".encode(), {"content-type": "application/xml"}
        )

    def reply(self, status, body, headers):
        self.send_response_only(status)
        for name, value in (headers | {"content-length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
