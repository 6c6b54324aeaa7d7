"""Commands on terminals."""

import signal

from rig.api import refused

SIZE = {"columns": 100, "rows": 30}


def shell(actor, **fields):
    return actor.exec(["sh", "-i"], terminal=SIZE, env={"PS1": "ready> "}, **fields).expect("ready> ")


def test_a_terminal_is_the_commands_own_and_carries_both_streams(box):
    script = "[ -t 0 -a -t 1 -a -t 2 ] && stty size; echo error >&2; echo controlling >/dev/tty; exit 3"
    done = box.exec(script, terminal=SIZE).finish()
    assert (done.stdout, done.stderr, done.exit.code) == (b"30 100\r\nerror\r\ncontrolling\r\n", b"", 3)


def test_term_is_set_only_on_a_terminal(box):
    assert box.run("echo $TERM", terminal=SIZE).startswith("xterm")
    assert box.run("echo $TERM", terminal=SIZE, env={"TERM": "vt100"}) == "vt100"
    assert box.run("echo $TERM; [ ! -t 0 ]") == ""


def test_a_user_can_open_their_terminal_by_name(box):
    assert box.run("echo mine >$(tty)", terminal=SIZE, user="agent") == "mine"


def test_a_resize_is_signalled(box):
    script = "trap 'stty size; exit' WINCH; echo ready; while :; do sleep 0.02; done"
    reader = box.exec(script, terminal=SIZE).expect("ready")
    with refused("INVALID_ARGUMENT", "size"):
        box.call("Resize", process={"pid": reader.pid}, size={"columns": 1 << 16, "rows": 1})
    box.call("Resize", process={"pid": reader.pid}, size={"columns": 132, "rows": 43})
    assert reader.finish().stdout == b"ready\r\n43 132\r\n"


def test_only_a_terminal_can_be_resized(box):
    pid = box.spawn(["sleep", "600"])
    with refused("FAILED_PRECONDITION", "terminal"):
        box.call("Resize", process={"pid": pid}, size=SIZE)
    box.signal(pid, signal.SIGKILL)


def test_control_c_ends_the_foreground_job_and_not_the_shell(box):
    reader = shell(box)
    box.feed(reader.pid, "sh -c 'echo job-$((1 + 1)); exec sleep 600'\n")
    reader.expect("job-2").stdout = b""
    box.feed(reader.pid, "\x03")
    reader.expect("ready> ")
    box.feed(reader.pid, "exit $?\n")
    assert reader.finish().exit.code == 130


def test_the_last_input_types_the_end_of_file(box):
    reader = box.exec(["wc", "-l"], terminal=SIZE, input="one\n")
    box.feed(reader.pid, "two\n", last=True)
    assert reader.finish().stdout.split() == [b"one", b"two", b"2"]


def test_all_the_output_comes_before_the_exit(box):
    lines = box.run(["seq", "20000"], terminal=SIZE).split("\r\n")
    assert lines == [str(number) for number in range(1, 20001)]


def test_a_shell_outlives_its_client_a_suspend_and_a_fork(space):
    actor = space.launch()
    reader = shell(actor)
    actor.feed(reader.pid, "word=kept; echo set-$word\n")
    reader.expect("set-kept").stream.cancel()
    actor.suspend_to("LOCAL")
    for each, rows in zip([*actor.fork("clone"), actor], (41, 42), strict=True):
        again = each.attach(reader.pid, offset=reader.offset)
        each.call("Resize", process={"pid": reader.pid}, size={"columns": 90, "rows": rows})
        each.feed(reader.pid, "echo $word $$ $(stty size)\n")
        assert b"set-kept" not in again.expect(f"kept {reader.pid} {rows} 90").stdout
        each.feed(reader.pid, "exit 5\n")
        assert again.finish().exit.code == 5
