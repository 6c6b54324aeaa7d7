"""Origin servers that record what reaches them."""

import contextlib
import json
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler
from urllib.parse import urlsplit

import grpc
from anyio.from_thread import start_blocking_portal
from cryptography import x509
from websockets.asyncio.server import serve as websocket_server


class Site:
    """One host. `connections` holds the port of each that it accepted, and `requests` what it `Received`.

    A request goes to the function that `routes` has for its path, else to `app` if that is set, else to
    the files in `directory` if that is set. Otherwise the answer is the site's name: it echoes nothing.
    """

    def __init__(self, name, address, leaf, inside):
        """`inside` makes a call in the network namespace that has the address."""
        self.name, self.address, self.leaf = name, address, leaf
        self.http, self.https = f"http://{name}", f"https://{name}"
        self.tls = leaf.server_context()
        self.tls.sni_callback = lambda connection, name, _: setattr(connection, "sni", name)
        self.connections, self.requests, self.routes = [], [], {}
        self.app = self.directory = None
        self._inside = inside
        self._cleanup = contextlib.ExitStack()
        self.serve_http(80)
        self.serve_http(443, tls=True)

    @property
    def last(self):
        return self.requests[-1]

    def ask_for_certificate(self, roots):
        self.tls.verify_mode = ssl.CERT_OPTIONAL
        self.tls.load_verify_locations(cadata=roots)

    def serve(self, port, handle):
        """Calls `handle(socket)` on a thread for each connection. Returns the port, as 0 picks one."""
        listener = self._listen(port)
        port = listener.getsockname()[1]
        self._cleanup.callback(listener.shutdown, socket.SHUT_RDWR)

        def run(connection):
            with contextlib.suppress(OSError), connection:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                handle(connection)

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    connection, _ = listener.accept()
                    self.connections.append(port)
                    threading.Thread(target=run, args=[connection], daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()
        return port

    def serve_http(self, port, tls=False):
        def handle(connection):
            with self.tls.wrap_socket(connection, server_side=True) if tls else connection as stream:
                Request(stream, stream.getpeername(), self, directory=self.directory)

        return self.serve(port, handle)

    def serve_echo(self, port, greeting=b""):
        """Raw TCP. It says `bye` once the client has closed its half."""

        def echo(connection):
            connection.sendall(greeting)
            while data := connection.recv(1 << 16):
                connection.sendall(data)
            connection.sendall(b"bye")

        return self.serve(port, echo)

    def serve_websocket(self, port, tls=False):
        """Sends each message back reversed. Its requests are those of the `websockets` library."""

        async def reverse(websocket):
            self.requests.append(websocket.request)
            async for message in websocket:
                await websocket.send(message[::-1])

        # Not its threaded server, which reads and writes one TLS socket from two threads.
        portal = self._cleanup.enter_context(start_blocking_portal())
        listener, context = self._listen(port).dup(), self.tls if tls else None

        @contextlib.asynccontextmanager
        async def serving():
            async with websocket_server(reverse, sock=listener, ssl=context, close_timeout=0.1):
                yield

        self._cleanup.enter_context(portal.wrap_async_context_manager(serving()))

    def serve_grpc(self, port, service, methods, tls=False, client_roots=None):
        server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler(service, methods)])
        address = f"{self.address}:{port}"
        if tls:
            pair = (self.leaf.key_pem, self.leaf.pem)
            credentials = grpc.ssl_server_credentials([pair], client_roots, client_roots is not None)
            self._inside(server.add_secure_port, address, credentials)
        else:
            self._inside(server.add_insecure_port, address)
        server.start()
        self._cleanup.callback(server.stop, None)

    def close(self):
        self._cleanup.close()

    def _listen(self, port):
        listener = self._inside(socket.create_server, (self.address, port), backlog=2048)
        return self._cleanup.enter_context(listener)


class Received:
    """What a site keeps of a request."""

    def __init__(self, request):
        stream = request.connection
        self.method, self.path, self.headers = request.command, request.path, request.headers
        self.body = request.body
        self.port = stream.getsockname()[1]
        self.sni = getattr(stream, "sni", None)
        shown = isinstance(stream, ssl.SSLSocket) and stream.getpeercert(binary_form=True)
        self.certificate = x509.load_der_x509_certificate(shown) if shown else None

    def __repr__(self):
        return f"{self.method} {self.path} {self.headers.items()} {self.body[:200]}"


class Request(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def serve(self):
        site = self.server
        self.body = self._read_body()
        site.requests.append(Received(self))
        if route := site.routes.get(urlsplit(self.path).path, site.app):
            route(self)
        elif site.directory:
            super().do_GET()
        else:
            self.reply(200, site.name)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_OPTIONS = do_TRACE = do_CONNECT = serve

    def reply(self, status, body="", headers=None):
        """The body is bytes, text, or else made into JSON."""
        headers = headers or {}
        if not isinstance(body, bytes | str):
            body, headers = json.dumps(body), {"content-type": "application/json"} | headers
        body = body.encode() if isinstance(body, str) else body
        self._send_head(status, headers | {"content-length": len(body)})
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, chunks, content_type="text/event-stream"):
        self._send_head(200, {"content-type": content_type, "transfer-encoding": "chunked"})
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass

    def _send_head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _read_body(self):
        # The length wins here, against RFC 9112, as it does at the origins that smuggling works on.
        if "content-length" in self.headers or "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline() or b"0", 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)
