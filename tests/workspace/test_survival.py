"""Commands and transfers across suspends, checkpoints, forks and the death of the server."""

import io
import random
import signal
import tarfile
import time

import pytest

from rig.access import outcome
from rig.api import ate, methods_of, refused, unless_aborted, workspace
from rig.atespace import MIB
from rig.waiting import until
from rig.workspace import Upload

TALLY = "while read word; do echo $$ $((count += 1)) $word; done"
DATA = random.Random(1).randbytes(24 * MIB)
# Closing the rig's channel may come before the client has seen the server go.
CUT = ("UNAVAILABLE", "CANCELLED")


def lines(pid, *words):
    return "".join(f"{pid} {count} {word}\n" for count, word in enumerate(words, start=1)).encode()


def tally(actor):
    return actor.exec(TALLY, input="first\n", open_input=True, tag="tally").expect("first\n")


def finish_tally(actor, pid, word):
    assert actor.processes()[pid].command.tag == "tally"
    actor.feed(pid, f"{word}\n", last=True)
    return actor.attach(pid).finish().stdout


@pytest.mark.parametrize("tier", ["RESIDENT", "LOCAL", "REMOTE"])
def test_a_command_keeps_its_pid_input_and_output_across_suspends(space, tier):
    actor = space.launch()
    ended = actor.exec("echo over; exit 3").finish()
    reader = tally(actor)
    for word in ("second", "third"):
        actor.suspend() if tier == "RESIDENT" else actor.suspend_to(tier)
        with refused("UNAVAILABLE"):
            reader.finish()
        reader = actor.attach(reader.pid, offset=reader.offset)
        assert (actor.status.last_wake.tier == ate.WAKE_TIER_RESIDENT) == (tier == "RESIDENT")
        actor.feed(reader.pid, f"{word}\n")
        assert reader.expect(f"{word}\n").stdout.count(b"\n") == 1
    assert finish_tally(actor, reader.pid, "last") == lines(reader.pid, "first", "second", "third", "last")
    again = actor.attach(ended.pid).finish()
    assert (again.stdout, again.exit.code) == (b"over\n", 3)


def test_a_fork_copies_commands_and_cuts_no_reader(space):
    source = space.launch()
    reader = tally(source)
    for actor in [*source.fork("one", "two"), source]:
        assert finish_tally(actor, reader.pid, actor.name) == lines(reader.pid, "first", actor.name)
    assert reader.finish().stdout == lines(reader.pid, "first", source.name)


def test_a_revert_takes_commands_back_to_the_snapshot(space):
    actor = space.launch()
    reader = tally(actor)
    actor.checkpoint()
    actor.feed(reader.pid, "undone\n")
    reader.expect("undone")
    actor.revert()
    with refused("UNAVAILABLE"):
        reader.finish()
    assert finish_tally(actor, reader.pid, "instead") == lines(reader.pid, "first", "instead")


def test_a_suspend_that_keeps_no_memory_keeps_files_but_no_commands(api, space):
    actor = space.launch()
    for fidelity, files in {"ROOTFS": "/data/file\n/root/file", "VOLUMES": "/data/file"}.items():
        actor.run("touch /root/file /data/file")
        actor.spawn(["sleep", "600"])
        api.SuspendActor(actor=actor.ref, options={"fidelity": f"SNAPSHOT_FIDELITY_{fidelity}"})
        assert actor.processes() == {}
        assert actor.run("find /data /root -type f") == files


def test_time_spent_suspended_counts_against_a_time_limit(space):
    actor = space.launch()
    pid = actor.spawn("read go; sleep 1.5", open_input=True, time_limit=2)
    deadline = time.monotonic() + 2
    actor.suspend_to("LOCAL")
    time.sleep(max(0, deadline - time.monotonic()))
    outcome(actor.feed, pid, "\n")
    assert actor.attach(pid).finish().exit.timed_out


def test_every_call_wakes_the_actor(space):
    actor = space.launch()
    actor.call_each(before=actor.suspend)
    assert actor.status.wake_generation == 1 + len(methods_of(workspace.DESCRIPTOR))
    actor.demote("FROZEN")
    assert actor.run("echo thawed") == "thawed"


def test_files_are_served_throughout_a_loop_of_suspends(space, background):
    actor = space.launch()

    def suspend_often():
        for turn in range(6):
            until(lambda: actor.state == "RUNNING", "a call to wake it")
            until(lambda: unless_aborted(actor.suspend), "a suspend")
            if turn % 2:
                outcome(actor.demote, "LOCAL")

    suspends, count = background(suspend_often), 0
    while not suspends.done():
        count += 1
        actor.write("/tmp/count", str(count))
        assert actor.read("/tmp/count") == str(count).encode()
    suspends.result()


def more_output(reader, at_least):
    """What comes next, which must have no gap in its offsets."""
    outputs = [next(reader.stream).output]
    while outputs[-1].offset - outputs[0].offset < at_least:
        outputs.append(next(reader.stream).output)
        assert outputs[-1].offset == outputs[-2].offset + len(outputs[-2].data)
    return b"".join(output.data for output in outputs)


def assert_counts(output):
    numbers = [int(line) for line in output.split(b"\n")[1:-1]]
    assert numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def test_checkpoints_and_forks_in_the_middle_of_endless_output_corrupt_nothing(space, background):
    actor = space.launch()
    reader = actor.exec(["seq", "1000000000"])
    snapshots = background(lambda: [actor.checkpoint(), actor.checkpoint(), *actor.fork("clone")])
    output = bytearray()
    while not snapshots.done():
        output += more_output(reader, 100_000)
    output += more_output(reader, 2 * MIB)
    actor.signal(reader.pid, signal.SIGKILL)
    assert_counts(output)

    # The clone's command must not wait for the reader that its source had.
    clone = snapshots.result()[-1]
    assert_counts(more_output(clone.attach(reader.pid, offset=-1), 2 * MIB))


def test_checkpoints_and_forks_in_the_middle_of_transfers_corrupt_nothing(space, background):
    actor = space.launch()
    actor.write("/data/source", DATA)
    actor.write("/data/target", "old")
    download, archive = (actor.call(rpc, path="/data/source") for rpc in ("ReadFile", "ReadArchive"))
    downloaded, archived = next(download).data, next(archive).data
    upload = Upload(actor, "/data/target")
    upload.send(DATA[: 8 * MIB])

    snapshots = background(lambda: [actor.checkpoint(), *actor.fork("clone")])
    sent = 8 * MIB
    while not snapshots.done() and sent < len(DATA):
        upload.send(DATA[sent : (sent := sent + 100_000)])
        downloaded += getattr(next(download, None), "data", b"")
        time.sleep(0.005)
    clone = snapshots.result()[-1]
    upload.send(DATA[sent:])
    assert upload.finish().size == len(DATA)
    assert downloaded + b"".join(chunk.data for chunk in download) == DATA
    with tarfile.open(fileobj=io.BytesIO(archived + b"".join(chunk.data for chunk in archive))) as tar:
        assert tar.extractfile("source").read() == DATA
    assert actor.read("/data/target") == DATA

    assert (clone.read("/data/target"), clone.read("/data/source") == DATA) == (b"old", True)
    until(lambda: len(clone.files("/data")) == 2, "the clone to drop the unfinished write")


def test_a_suspend_cuts_a_stalled_transfer_and_leaves_the_old_file(apart):
    actor = apart.launch()
    actor.write("/data/stalled", "old")
    stalled = Upload(actor, "/data/stalled")
    stalled.send(DATA[: 8 * MIB])
    stalled.wait_until_begun()
    actor.suspend_to("LOCAL")
    with refused("UNAVAILABLE"):
        stalled.finish()
    assert actor.read("/data/stalled") == b"old"
    until(lambda: len(actor.files("/data")) == 1, "the unfinished write to go")


def test_a_suspend_waits_for_a_transfer(space, background):
    actor = space.launch()
    upload = Upload(actor, "/data/file")
    upload.send(DATA[:MIB])
    upload.wait_until_begun()
    suspend = background(actor.suspend)
    actor.wait_for("SUSPENDING")
    upload.finish()
    suspend.result()
    assert actor.read("/data/file") == DATA[:MIB]


def test_a_kill_of_the_server_in_the_middle_of_everything_loses_nothing(apart):
    actor, server = apart.launch(), apart.server
    reader = tally(actor)
    actor.write("/data/source", DATA)
    actor.write("/data/target", "old")
    alone = actor.spawn(
        "until [ -e /data/go ]; do sleep 0.02; done; echo meanwhile; touch /data/gone; exit 6"
    )
    endless = actor.exec(["seq", "1000000000"])

    for _ in range(2):
        download = actor.call("ReadFile", path="/data/source")
        received = next(download).data
        upload = Upload(actor, "/data/target")
        upload.keep_sending(DATA[:MIB])
        upload.wait_until_begun()
        server.kill()
        with refused(CUT):
            upload.finish()
        assert actor.from_outside("touch go")
        until(lambda: actor.from_outside("test -e gone"), "the command to go on without a server")
        server.start()
        assert actor.read("/data/target") == b"old"
        assert received + actor.read("/data/source", offset=len(received)) == DATA

    assert_counts(more_output(actor.attach(endless.pid, offset=-1), MIB))
    actor.signal(endless.pid, signal.SIGKILL)
    done = actor.attach(alone).finish()
    assert (done.stdout, done.exit.code) == (b"meanwhile\n", 6)
    until(lambda: len(actor.files("/data")) == 4, "the unfinished writes to go")

    server.restart()
    assert finish_tally(actor, reader.pid, "last") == lines(reader.pid, "first", "last")
