"""ForwardPort: TCP to an actor's loopback."""

import queue
import random

import pytest

from rig.api import refused
from rig.atespace import MIB
from rig.waiting import until
from rig.workspace import pieces

END = {"data": b""}


def serve(actor, port, *argv):
    """Runs a program for each connection."""
    actor.spawn(["nc", "-ll", "-p", str(port), "-e", *argv], background=True)
    actor.wait_for_port(port)


def connect(actor, port, requests):
    replies = actor.call("ForwardPort", port=port, then=requests)
    assert next(replies).data == b""
    return replies


@pytest.fixture(scope="module")
def echo(box):
    serve(box, 7, "cat")
    return 7


def test_connections_carry_bulk_both_ways_at_once(box, echo, background):
    def round_trip(seed):
        data = random.Random(seed).randbytes(6 * MIB)
        chunks = [chunk.data for chunk in connect(box, echo, [*pieces(data), END])]
        return b"".join(chunks) == data and chunks.index(b"") == len(chunks) - 1

    assert all(call.result() for call in [background(round_trip, seed) for seed in range(3)])


def test_a_reply_comes_after_the_clients_direction_has_ended(box):
    serve(box, 8, "wc", "-c")
    assert b"".join(chunk.data for chunk in connect(box, 8, [{"data": b"12345"}, END])) == b"5\n"


def test_a_port_on_loopback_alone_is_reached(box):
    box.write("/tmp/site/index.html", "private")
    box.spawn(["busybox", "httpd", "-f", "-p", "127.0.0.1:81", "-h", "/tmp/site"], background=True)
    box.wait_for_port(81)
    replies = connect(box, 81, [{"data": b"GET / HTTP/1.0\r\n\r\n"}, END])
    assert b"".join(chunk.data for chunk in replies).endswith(b"\r\n\r\nprivate")


def test_a_wrong_port_is_refused(box):
    for port, code in {9: "UNAVAILABLE", 0: "INVALID_ARGUMENT", 65536: "INVALID_ARGUMENT"}.items():
        with refused(code, "port"):
            connect(box, port, [])


def test_a_connection_outlasts_a_checkpoint_and_ends_with_a_suspend(box, echo):
    requests = queue.SimpleQueue()
    replies = connect(box, echo, iter(requests.get, None))
    try:
        box.checkpoint()
        requests.put({"data": b"after"})
        assert next(replies).data == b"after"
        box.suspend_to("LOCAL")
        with refused("UNAVAILABLE"):
            next(replies)
    finally:
        requests.put(None)
    assert next(connect(box, echo, [{"data": b"again"}, END])).data == b"again"
    until(lambda: "ESTABLISHED" not in box.run(["netstat", "-tn"]), "the cut connection to be closed inside")
