"""Following a command's output: late, again, slowly, and side by side."""

import random
import signal

from rig.atespace import MIB
from rig.memory import MemoryWatch
from rig.waiting import until


def test_a_lost_client_ends_nothing_and_goes_on_where_it_was(box):
    reader = box.exec(["cat"], input="before ", open_input=True).expect("before ")
    reader.stream.cancel()
    box.feed(reader.pid, "meanwhile ")
    box.attach(reader.pid).expect("meanwhile ").stream.cancel()
    readers = [box.attach(reader.pid, offset=offset) for offset in (0, 3, reader.offset, -1)]
    box.feed(reader.pid, "after", last=True)
    assert [each.finish().stdout for each in readers] == [
        *(b"before meanwhile after", b"ore meanwhile after", b"meanwhile after", b"after")
    ]


def test_with_no_reader_a_command_runs_on_and_its_last_mebibyte_is_kept(box):
    expected = "".join(f"{number}\n" for number in range(1, 400_001)).encode()
    pid = box.spawn("seq 400000 | cat")
    until(lambda: box.processes()[pid].HasField("exit"), "the command to end")
    late = box.attach(pid).finish()
    assert late.offset == len(expected)
    assert expected.endswith(late.stdout)
    assert 0.9 * MIB <= len(late.stdout) <= 1.1 * MIB


class Flood:
    """A command that prints far more than buffers hold, and a check of what a reader gets of it."""

    BLOCK = random.Random(1).randbytes(MIB + 7)
    COUNT = 96
    SIZE = COUNT * len(BLOCK)

    def __init__(self, actor, **fields):
        actor.write("/tmp/block", self.BLOCK)
        self.actor = actor
        self.reader = actor.exec("read go; cat" + " /tmp/block" * self.COUNT, open_input=True, **fields)
        self.pid = self.reader.pid

    def start(self):
        self.actor.feed(self.pid, "\n")

    def has_ended(self):
        return self.actor.processes()[self.pid].HasField("exit")

    def received(self, reader):
        """How many bytes the reader gets. Each must be the right one for its offset."""
        *outputs, last = reader.stream
        twice, end = self.BLOCK * 2, 0
        for output in (event.output for event in outputs):
            start = output.offset % len(self.BLOCK)
            assert output.offset >= end
            assert len(output.data) < 256 * 1024
            assert twice.startswith(output.data, start), f"wrong bytes at {output.offset}"
            end = output.offset + len(output.data)
        assert (end, last.WhichOneof("event"), last.exit.code) == (self.SIZE, "exit", 0)
        return sum(len(event.output.data) for event in outputs)


def test_a_stalled_reader_does_not_hold_up_another(box):
    flood = Flood(box)
    eager = box.attach(flood.pid)
    flood.start()
    assert flood.received(eager) == Flood.SIZE
    assert flood.received(flood.reader) < Flood.SIZE


def test_a_command_waits_in_bounded_memory_for_a_stalled_sole_reader_unless_it_may_skip(space):
    actor = space.launch()
    exact, skipping = Flood(actor), Flood(actor, may_skip=True)
    with MemoryWatch(actor) as growth:
        exact.start()
        skipping.start()
        until(skipping.has_ended, "the reader that may skip to be passed over", interval=0.2)
    assert not exact.has_ended()
    assert growth.server < 32 * MIB
    assert growth.sandbox < 32 * MIB
    assert exact.received(exact.reader) == Flood.SIZE
    assert skipping.received(skipping.reader) < Flood.SIZE


def test_output_without_end_takes_bounded_memory_and_holds_up_no_other_call(space):
    actor = space.launch()
    with MemoryWatch(actor) as growth:
        actor.write("/tmp/rounds", "")
        pid = actor.spawn("while dd if=/dev/zero bs=1M count=32; do echo >>/tmp/rounds; done")
        until(lambda: actor.stat("/tmp/rounds").size >= 6, "much output", interval=0.1)
        assert actor.run("echo free") == "free"
    assert max(growth.server, growth.sandbox) < 32 * MIB
    actor.signal(pid, signal.SIGKILL)
    done = actor.attach(pid).finish()
    assert (done.exit.signal, done.offset >= 192 * MIB) == (signal.SIGKILL, True)
