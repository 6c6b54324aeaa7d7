"""Sends what no ordinary client would, from inside an actor. Text stands for bytes, as Latin-1."""

import contextlib
import json  # noqa: F401 (for the line that the test appends)
import resource
import select
import socket
import struct
import time

RESOLVER = ("169.254.17.1", 53)


def exchange(host, port, text="", tls=False, sni=None, half_close=False, quiet=None):
    """All that comes back until the connection ends, or is `quiet` so long; or why the handshake failed."""
    stream = socket.create_connection((host, port), timeout=20)
    if tls:
        import ssl  # Slow to load.

        context = ssl.create_default_context()
        context.check_hostname = False
        try:
            stream = context.wrap_socket(stream, server_hostname=sni)
        except (ssl.SSLError, ConnectionError) as error:
            return f"handshake failed: {error}"
    received = b""
    with contextlib.suppress(ConnectionError):
        stream.sendall(text.encode("latin-1"))
        if half_close:
            stream.shutdown(socket.SHUT_WR)
        while data := stream.recv(1 << 16):
            received += data
            if quiet and not select.select([stream], [], [], quiet)[0]:
                break
    return received.decode("latin-1")


def question(name, kind=1):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)


def resolve(transport, *questions):
    """For each name and record type: the reply's code, and its address if it has one."""
    over_tcp = transport == "tcp"
    resolver = socket.socket(type=socket.SOCK_STREAM if over_tcp else socket.SOCK_DGRAM)
    resolver.settimeout(20)
    resolver.connect(RESOLVER)
    answers, replies = [], resolver.makefile("rb")
    for name, kind in questions:
        query = question(name, kind)
        resolver.send(struct.pack("!H", len(query)) + query if over_tcp else query)
        reply = replies.read(int.from_bytes(replies.read(2))) if over_tcp else resolver.recv(512)
        answers.append([reply[3] & 15, socket.inet_ntoa(reply[-4:]) if reply[7] else None])
    return answers


def answering(*targets):
    """Which of these [host, port] answer a DNS query over UDP within a second; port 0 means a ping."""
    sockets = []
    for host, port in targets:
        protocol = socket.IPPROTO_UDP if port else socket.IPPROTO_ICMP
        sockets.append(each := socket.socket(type=socket.SOCK_DGRAM, proto=protocol))
        each.sendto(question("example.com") if port else b"\x08" + bytes(15), (host, port))
    time.sleep(1)
    answered = []
    for target, each in zip(targets, sockets, strict=True):
        with contextlib.suppress(OSError):
            each.recv(512, socket.MSG_DONTWAIT)
            answered.append(target)
    return answered


def crowd(host, port, count):
    """How many of so many connections, all open at once, are greeted by the origin."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * count, 2 * count))
    address, held, greeted = socket.gethostbyname(host), [], 0
    for _ in range(count):
        with contextlib.suppress(OSError):
            held.append(socket.create_connection((address, port), timeout=1))
            greeted += bool(held[-1].recv(1))
    return greeted
