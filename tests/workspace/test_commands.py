"""Running commands: what they are given, how they end, and how they are found again."""

import hashlib
import os
import random
import signal
import time

import pytest

from rig.access import outcome
from rig.api import refused
from rig.atespace import MIB, MOUNTS, unique
from rig.waiting import until
from rig.workspace import Reader, Workspace, command


def test_output_comes_in_order_by_stream_and_then_the_exit(box):
    script = "printf out; read go; printf error >&2; read go; printf more; exit 7"
    reader = box.exec(script, open_input=True).expect("out")
    box.feed(reader.pid, "\n")
    reader.step()
    assert (reader.stderr, reader.offset) == (b"error", 8)
    box.feed(reader.pid, "\n")
    reader.finish()
    assert (reader.stdout, reader.offset) == (b"outmore", 12)
    assert (reader.exit.code, reader.exit.signal, reader.exit.timed_out) == (7, 0, False)
    assert reader.process.command.argv[-1] == script.encode()
    assert reader.process.start_time.seconds == pytest.approx(time.time(), abs=60)


def test_arguments_and_variables_are_bytes_that_no_shell_sees(box):
    words = [b"$HOME *", b"", b"two\nlines", b"\xff\xfe"]
    assert box.exec(["printf", "%s|", *words]).finish().stdout == b"|".join(words) + b"|"
    assert b"ODD=\xff a=b\n" in box.exec(["env"], env={"ODD": b"\xff a=b"}).finish().stdout


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("", "0 0 root /root"),
        ("agent", "1000 1001 agent /home/agent"),
        ("1000", "1000 1001 agent /home/agent"),
        ("agent:staff", "1000 50 agent /home/agent"),
        ("agent:7", "1000 7 agent /home/agent"),
    ],
)
def test_a_command_runs_as_its_user(box, user, expected):
    assert box.run("echo $(id -u) $(id -g) $USER $HOME", user=user) == expected


def test_a_user_has_their_groups_and_none_of_roots_rights(box):
    assert set(box.run(["id", "-G"], user="agent").split()) == {"1001", "50"}
    assert box.run(["id", "-u"], user="4321") == "4321"
    assert b"Permission denied" in box.exec(["touch", "/etc/mine"], user="agent").finish().stderr


def test_a_command_runs_in_its_directory(box):
    for directory, expected in {"": "/", "/etc": "/etc", "usr/bin": "/usr/bin", "~": "/home/agent"}.items():
        assert box.run(["pwd"], directory=directory, user="agent") == expected


def test_the_program_is_found_on_the_commands_own_path(box, folder):
    box.write(f"{folder}/tool", "#!/bin/sh\necho found", mode=0o755)
    assert box.run(["tool"], env={"PATH": folder}) == "found"
    assert box.run(["./tool"], directory=folder) == "found"


def test_each_container_has_its_own_commands_files_and_environment(space):
    def container(name):
        env = [{"name": "WHO", "value": name}, {"name": "KEPT", "value": "yes"}]
        return space.guest(name=name, env=env, volume_mounts=MOUNTS)

    actor = space.cold_actor(container("first"), container("second"))
    second = actor.inside("second")
    assert [each.run("echo $WHO") for each in (actor, actor.inside("first"), second)] == [
        *("first", "first", "second")
    ]
    assert second.run("echo $WHO $KEPT", env={"WHO": "mine"}) == "mine yes"
    second.write("/tmp/own", "own")
    second.write("/data/shared", "shared")
    assert actor.run("ls /tmp; cat /data/shared") == "shared"
    with refused("INVALID_ARGUMENT", "container"):
        actor.inside("third").run("true")

    pid = second.spawn(["cat"], open_input=True, tag="only-here")
    assert "only-here" not in [process.command.tag for process in actor.processes().values()]
    actor.suspend_to("LOCAL")
    second.feed(pid, "still here", last=True)
    assert second.attach(pid).finish().stdout == b"still here"


@pytest.mark.parametrize(
    ("code", "phrase", "argv", "fields"),
    [
        ("NOT_FOUND", "no-such-program", ["no-such-program"], {}),
        ("NOT_FOUND", "stranger", ["true"], {"user": "stranger"}),
        ("NOT_FOUND", "/nowhere", ["true"], {"directory": "/nowhere"}),
        ("PERMISSION_DENIED", "/etc/passwd", ["/etc/passwd"], {}),
        ("INVALID_ARGUMENT", "argv", [], {}),
        ("INVALID_ARGUMENT", "", ["echo", "a\0b"], {}),
        ("INVALID_ARGUMENT", "env", ["true"], {"env": {"A=B": "c"}}),
        ("INVALID_ARGUMENT", "time_limit", ["true"], {"time_limit": -1}),
        ("INVALID_ARGUMENT", "use a file", ["echo", *["x" * 1024] * 256], {}),
        ("INVALID_ARGUMENT", "input", ["cat"], {"input": bytes(64 * 1024 + 1)}),
    ],
    ids=["program", "user", "directory", "not-executable", "no-argv", "nul", "env", "time", "size", "input"],
)
def test_a_command_that_cannot_start_says_why(box, code, phrase, argv, fields):
    with refused(code, phrase):
        box.exec(argv, **fields)


def test_a_missing_actor_is_told_from_a_missing_file(server, space):
    with pytest.raises(Exception, match='details = "actor ') as caught:
        Workspace(server, space.named("missing")).stat("/")
    assert caught.value.code().name == "NOT_FOUND"


def test_a_crashed_actor_runs_nothing(actor):
    reader = actor.exec(["sleep", "600"])
    actor.send("exit 3")
    with refused("UNAVAILABLE"):
        reader.finish()
    actor.wait_for("CRASHED")
    with refused("FAILED_PRECONDITION"):
        actor.run("true")


# Input


def test_input_ends_after_its_first_part_unless_it_is_kept_open(box):
    assert box.run(["cat"]) == ""
    assert box.run(["wc", "-c"], input=bytes(64 * 1024)) == "65536"
    closed = box.spawn(["sleep", "600"])
    with refused("FAILED_PRECONDITION"):
        box.feed(closed, "late")
    box.signal(closed, signal.SIGKILL)

    reader = box.exec(["cat"], input="one ", open_input=True)
    box.feed(reader.pid, "two ")
    reader.expect("one two ")
    box.feed(reader.pid, "three", last=True)
    assert reader.finish().stdout == b"one two three"
    with refused("FAILED_PRECONDITION"):
        box.feed(reader.pid, "four")


def test_much_input_arrives_intact_in_the_largest_messages(box):
    data = random.Random(1).randbytes(4 * MIB)
    reader = box.exec(["md5sum"], open_input=True)
    box.call("SendInput", process={"pid": reader.pid}, then=[{"data": data}, {"data": data, "last": True}])
    assert reader.finish().stdout.split()[0].decode() == hashlib.md5(data * 2).hexdigest()


def test_a_command_that_does_not_read_its_input_holds_up_nothing_else(box, background):
    pid = box.spawn("head -c 1; sleep 600", open_input=True)
    feeding = background(box.feed, pid, bytes(4 * MIB))
    box.attach(pid).expect("\0")
    assert box.run("echo free") == "free"
    assert not feeding.done()
    box.signal(pid, signal.SIGKILL)
    with refused("FAILED_PRECONDITION"):
        feeding.result()


# Endings


def assert_gone(actor, pid):
    until(lambda: actor.exec(["kill", "-0", str(pid)]).finish().exit.code, f"process {pid} to go")


def test_a_signal_reaches_the_whole_process_group(box):
    reader = box.exec(
        "trap 'echo caught' USR1; (trap '' USR1; echo ready; exec sleep 600) & wait; echo $!; wait"
    )
    reader.expect("ready\n")
    box.signal(reader.pid, signal.SIGUSR1)
    until(lambda: reader.step() or reader.stdout.count(b"\n") == 3, "the child's pid")
    _, caught, child = reader.stdout.split()
    assert caught == b"caught"
    box.signal(reader.pid, signal.SIGTERM)
    assert (reader.finish().exit.code, reader.exit.signal) == (143, signal.SIGTERM)
    assert_gone(box, int(child))


def test_only_a_real_signal_goes_to_a_listed_command(box):
    pid = box.spawn(["sleep", "600"])
    for number in (0, 32):
        with refused("INVALID_ARGUMENT", "signal"):
            box.signal(pid, number)
    for process in ({}, {"pid": pid, "tag": "both"}):
        with refused("INVALID_ARGUMENT", "process"):
            box.call("Signal", process=process, signal=signal.SIGKILL)
    for process in ({"pid": 1}, {"pid": 2**32 - 1}, {"tag": "unknown"}):
        with refused("NOT_FOUND"):
            box.call("Signal", process=process, signal=signal.SIGKILL)
    assert not box.processes()[pid].HasField("exit")
    box.signal(pid, signal.SIGKILL)


def test_a_time_limit_kills_the_process_group(box):
    done = box.exec("trap '' TERM; sleep 600 & echo $!; wait", time_limit=1).finish()
    assert (done.exit.code, done.exit.signal, done.exit.timed_out) == (137, signal.SIGKILL, True)
    assert_gone(box, int(done.stdout))
    assert not box.exec(["true"], time_limit=600).finish().exit.timed_out


def test_the_exit_is_told_though_a_child_keeps_writing(box, folder):
    child = f"while [ -d {folder} ]; do echo child; echo >>{folder}/ticks; sleep 0.02; done"
    done = box.exec(f"({child}) & echo parent; exit 4").finish()
    assert (done.exit.code, b"parent\n" in done.stdout) == (4, True)
    box.write(f"{folder}/ticks", "")
    until(lambda: box.stat(f"{folder}/ticks").size > 3, "the child to go on")
    box.call("MoveFile", path=folder, destination=f"{folder}-done")


def test_a_fork_bomb_can_still_be_killed(space):
    actor = space.cold_actor(space.guest(), limits={"processes": 24, "cpu_millicores": 1000})
    # `command` keeps each shell alive when a fork fails.
    bomb = "bomb() { while :; do command eval 'bomb &' 2>&- || echo >/tmp/full; done; }; bomb"
    actor.write("/tmp/full", "")
    pid = actor.spawn(bomb)
    until(lambda: actor.stat("/tmp/full").size, "the limit to be reached")
    with refused("RESOURCE_EXHAUSTED"):
        actor.run("true")
    actor.signal(pid, signal.SIGKILL)
    assert actor.attach(pid).finish().exit.signal == signal.SIGKILL

    def others():
        return [path for path in actor.files("/proc") if os.path.basename(path).isdigit()][1:]

    until(lambda: not others(), "every process but the guest to go")
    assert actor.run("echo calm") == "calm"


# Finding them again


def test_a_tag_names_one_running_command(box):
    tag = unique("tag")
    pid = box.spawn(["cat"], open_input=True, tag=tag)
    with refused("ALREADY_EXISTS", tag):
        box.spawn(["true"], tag=tag)
    box.call("SendInput", process={"tag": tag}, data=b"by tag", last=True)
    first = Reader(box.call("Attach", process={"tag": tag})).finish()
    assert (first.pid, first.stdout) == (pid, b"by tag")

    box.run("echo second", tag=tag)
    assert Reader(box.call("Attach", process={"tag": tag})).finish().stdout == b"second\n"


def test_a_detached_call_ends_once_the_command_has_started(box):
    [event] = box.call("Exec", command=command(["sleep", "600"], background=True, user="agent"), detach=True)
    assert box.processes()[event.started.pid] == event.started
    assert (event.started.command.background, event.started.command.user) == (True, "agent")
    assert box.run(f"cat /proc/{event.started.pid}/comm") == "sleep"
    box.signal(event.started.pid, signal.SIGKILL)
    box.attach(event.started.pid).finish()
    assert box.processes()[event.started.pid].exit.code == 137


def test_calls_with_one_idempotency_key_share_one_command(box, folder, background):
    def start(key):
        done = box.exec(f"echo ran >>{folder}/runs; echo $$", idempotency_key=key).finish()
        return done.pid, int(done.stdout)

    [(pid, printed)] = {call.result() for call in [background(start, folder) for _ in range(8)]}
    assert (printed, start(folder)) == (pid, (pid, pid))
    assert box.read(f"{folder}/runs") == b"ran\n"
    with refused("ALREADY_EXISTS", "key"):
        box.exec(["true"], idempotency_key=folder)
    assert start(f"{folder}-other")[0] != pid


def test_the_last_256_ended_commands_stay_listed_beside_those_that_run(space):
    actor = space.launch()
    running = actor.spawn(["sleep", "600"])
    ended = [actor.exec(["echo", str(number)]).finish().pid for number in range(258)]
    assert actor.processes().keys() == {running, *ended[2:]}
    assert actor.attach(ended[2]).finish().stdout == b"2\n"
    with refused("NOT_FOUND"):
        actor.attach(ended[1])

    # The one that started first is the last to have ended.
    actor.signal(running, signal.SIGKILL)
    until(lambda: ended[2] not in actor.processes(), "its end")
    assert actor.attach(running).finish().exit.code == 137


def test_a_container_takes_256_calls_at_once(space):
    actor = space.launch()
    pid = actor.spawn(["sleep", "600"])
    readers = []
    with refused("RESOURCE_EXHAUSTED", "256"):
        readers.extend(actor.attach(pid) for _ in range(257))
    assert len(readers) == 256
    actor.checkpoint()
    for reader in readers:
        reader.stream.cancel()
    until(lambda: outcome(actor.stat, "/") == "OK", "room for a call")
