"""A TCP relay, for a test to cut."""

import contextlib
import select
import socket
import socketserver
import threading
import time

DELAY = 0.2


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, origin, host="127.0.0.1"):
        super().__init__((host, 0), Connection)
        self.origin = origin
        self.url = f"http://{host}:{self.server_address[1]}"
        self.fault = None
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    @contextlib.contextmanager
    def faulty(self, fault):
        """`cut` closes every connection that is used. `mute` passes requests on and holds their replies.

        `slow` holds up each piece of a request or a reply.
        """
        self.fault = fault
        try:
            yield
        finally:
            self.fault = None

    def close(self):
        self.shutdown()
        self.server_close()


class Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        with contextlib.suppress(OSError), socket.create_connection(relay.origin) as origin:
            for each in (client, origin):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([client, origin], [], [], 0.05)[0]:
                    if source is origin and relay.fault == "mute":
                        select.select([client], [], [], 0.05)
                    elif relay.fault == "cut" or not (data := source.recv(1 << 20)):
                        return
                    else:
                        time.sleep(DELAY if relay.fault == "slow" else 0)
                        (client if source is origin else origin).sendall(data)
