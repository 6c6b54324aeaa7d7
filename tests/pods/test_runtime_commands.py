"""Commands through `hibernal-sandboxd`, by the published SDK and by its gRPC stubs."""

import datetime
import json
import os
import shlex
import socket

import grpc
import pytest
from k8s_agent_sandbox.commands._process_stubs import process_pb2 as pb
from k8s_agent_sandbox.models import PtySize

from rig.pod_runtime import LOOPBACK, shell
from rig.waiting import PATIENCE, until

# Its child's pid is in a file by the time that it waits.
PARENT = "sleep 1000 & echo $! >pid.new; mv pid.new pid; wait"


def fails(code, call, request):
    with pytest.raises(grpc.RpcError) as failure:
        call(request, timeout=PATIENCE)
    assert failure.value.code().name == code, failure.value.details()
    return failure.value.details()


def until_printed(events, wanted):
    printed = b""
    while wanted not in printed:
        printed += next(events).data


def child_of_parent(runtime):
    return until(lambda: runtime.sh("cat pid || true"), "the child to start")


def has_ended(runtime, pid):
    """Whoever adopts it may be slow to reap it."""
    return not runtime.sh(f"grep -s '^State:.[^Z]' /proc/{int(pid)}/status || true")


@pytest.mark.parametrize("api", ["legacy", "sandboxd"])
def test_a_command_gives_its_output_and_exit_code(runtime, api):
    run = runtime.sandbox(api).commands.run
    result = run(r"""sh -c 'pwd; cat; printf "\377é" >&2; exit 3'""")
    assert (result.stdout, result.stderr, result.exit_code) == (f"{runtime.root}\n", "\ufffdé", 3)
    assert not result.timed_out
    assert run("seq 300000").stdout == "".join(f"{it + 1}\n" for it in range(300000))
    killed = {"legacy": ("sh -c 'kill -9 $$'", -9), "sandboxd": ("kill -9 $$", -1)}[api]
    assert run(killed[0]).exit_code == killed[1]
    result = run("sleep 1000", command_timeout=0.1)
    assert (result.timed_out, result.exit_code) == (True, 124)


def test_the_legacy_api_splits_words_as_python_does_and_runs_no_shell(start_runtime):
    run = start_runtime().sandbox("legacy").commands.run
    for words in [
        "a  'b c' \"d e\"\tf\\ g",
        "$HOME * > x; #y | `z`",
        r"""'' "" a''b "\$ \" \\ \n" '\' é""",
        "a\\\nb",
    ]:
        assert run(f"printf '%s\\0' {words}").stdout.split("\0")[:-1] == shlex.split(words)
    for command, phrase in [
        ("missing", '"missing"'),
        ("echo 'a", "quote"),
        ("echo \\", "backslash"),
        (" ", "empty"),
    ]:
        result = run(command)
        assert result.exit_code == 1
        assert phrase in result.stderr


def test_variables_and_the_directory_are_the_callers_to_choose(runtime):
    runtime.sh("mkdir in; ln -s .. out; touch file")
    run = runtime.sandbox().commands.run
    for cwd in ("in", f"{runtime.root}/in"):
        assert run('echo "$A $HOME"; pwd', env={"A": "é=1", "HOME": "/h"}, cwd=cwd).stdout == (
            f"é=1 /h\n{runtime.root}/in\n"
        )
    for config, code in [
        *((shell("true", cwd=it), "PERMISSION_DENIED") for it in ("..", "/", "out")),
        (shell("true", cwd="no"), "NOT_FOUND"),
        (shell("true", cwd="file"), "INVALID_ARGUMENT"),
        (shell("true", env_vars={"A=B": ""}), "INVALID_ARGUMENT"),
        (shell("\0"), "INVALID_ARGUMENT"),
        (shell("#" * 300_000), "INVALID_ARGUMENT"),
        (None, "INVALID_ARGUMENT"),
        (pb.ProcessConfig(command=["missing"]), "NOT_FOUND"),
        (pb.ProcessConfig(command=["./file"]), "PERMISSION_DENIED"),
    ]:
        fails(code, runtime.processes.Execute, pb.ExecuteRequest(config=config))


def test_a_root_that_is_removed_is_made_again(runtime):
    runtime.sh('rmdir "$PWD"')
    assert runtime.sh("pwd") == f"{runtime.root}\n"


def test_a_command_inherits_no_descriptor_and_no_blocked_signal(runtime):
    assert runtime.sh("ls /proc/$$/fd; true").split() == ["0", "1", "2"]
    assert runtime.sh("trap 'echo caught' USR1; kill -USR1 $$; yes 2>&1 | head -1") == "caught\ny\n"


def test_input_streams_in_and_output_out(runtime):
    data, write = os.urandom(1 << 19), runtime.processes.WriteStdin
    with runtime.sandbox().commands.start("cat; echo closed >&2; exec sleep 1000") as process:
        pid, events = process.process_id, process.events()
        write(pb.WriteStdinRequest(process_id=pid, input=data))
        printed = b""
        while len(printed) < len(data):
            printed += next(events).data
        assert printed == data
        write(pb.WriteStdinRequest(process_id=pid, eof={}))
        assert next(events).model_dump() == {"type": "stderr", "data": b"closed\n"}
        assert "closed" in fails(
            "FAILED_PRECONDITION", write, pb.WriteStdinRequest(process_id=pid, input=b"x")
        )
        fails("INVALID_ARGUMENT", write, pb.WriteStdinRequest(process_id=pid))
        fails("INVALID_ARGUMENT", runtime.processes.SendSignal, pb.SendSignalRequest(process_id=pid))
        fails(
            "FAILED_PRECONDITION",
            runtime.processes.ResizeTTY,
            pb.ResizeTTYRequest(process_id=pid, cols=1, rows=1),
        )
        process.signal("SIGKILL")
        assert [it.exit_code for it in events] == [-1]
    for other in (pid, 0, 1, -1):
        fails("NOT_FOUND", write, pb.WriteStdinRequest(process_id=other, eof={}))
        fails("NOT_FOUND", runtime.processes.SendSignal, pb.SendSignalRequest(process_id=other, signal=15))
        fails("NOT_FOUND", runtime.processes.ResizeTTY, pb.ResizeTTYRequest(process_id=other, cols=1, rows=1))


def test_a_terminal_has_a_size_and_an_end_of_file(runtime):
    script = "stty size >&2; read a; stty size; cat; exit 7"
    with runtime.sandbox().commands.start(script, pty=PtySize(cols=100, rows=30)) as process:
        pid, events = process.process_id, process.events()
        until_printed(events, b"30 100\r\n")
        fails(
            "INVALID_ARGUMENT",
            runtime.processes.ResizeTTY,
            pb.ResizeTTYRequest(process_id=pid, cols=65536, rows=1),
        )
        runtime.processes.ResizeTTY(pb.ResizeTTYRequest(process_id=pid, cols=132, rows=43))
        runtime.processes.WriteStdin(pb.WriteStdinRequest(process_id=pid, input=b"\n"))
        until_printed(events, b"43 132\r\n")
        runtime.processes.WriteStdin(pb.WriteStdinRequest(process_id=pid, eof={}))
        assert list(events)[-1].exit_code == 7


def test_a_signal_reaches_the_whole_group(runtime):
    with runtime.sandbox().commands.start(f"trap 'exit 5' TERM; {PARENT}") as process:
        child = child_of_parent(runtime)
        process.signal("SIGTERM")
        assert list(process.events())[-1].exit_code == 5
    until(lambda: has_ended(runtime, child), "the child to end")


@pytest.mark.parametrize("call", ["Start", "Execute", "legacy"])
def test_a_call_that_ends_early_kills_its_command(runtime, call):
    if call == "Start":
        end = runtime.sandbox().commands.start(PARENT).close
    elif call == "Execute":
        end = runtime.processes.Execute.future(pb.ExecuteRequest(config=shell(PARENT))).cancel
    else:
        connection = socket.create_connection((LOOPBACK, runtime.ports["legacy"]))
        body, end = json.dumps({"command": shlex.join(["sh", "-c", PARENT])}), connection.close
        connection.sendall(
            f"POST /execute HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
    child = child_of_parent(runtime)
    assert not has_ended(runtime, child)
    end()
    until(lambda: has_ended(runtime, child), "the child to end")


def test_what_a_command_leaves_in_the_background_goes_on(runtime):
    runtime.sh("mkfifo go; (read a <go; echo unheard; touch done) &")
    runtime.sh("echo >go")
    until(lambda: "done" in runtime.sh("ls"), "the child to finish")


def test_limits_cut_output_and_time(runtime):
    def execute(script, **limits):
        return runtime.processes.ExecuteWithLimits(
            pb.ExecuteWithLimitsRequest(config=shell(script), **limits)
        )

    reply = execute(
        "head -c 3000000 /dev/zero; printf abc >&2; exit 2", stdout_limit_bytes=2, stderr_limit_bytes=3
    )
    assert (reply.stdout, reply.stderr, reply.exit_code) == (b"\0\0", b"abc", 2)
    assert (reply.stdout_truncated, reply.stderr_truncated) == (True, False)
    assert reply.termination_reason == pb.EXECUTE_TERMINATION_REASON_EXITED
    limit = datetime.timedelta(milliseconds=100)
    reply = execute("yes", stdout_limit_bytes=0, time_limit=limit)
    assert (reply.stdout, reply.exit_code) == (b"", -1)
    assert reply.termination_reason == pb.EXECUTE_TERMINATION_REASON_TIME_LIMIT_EXCEEDED
    assert reply.elapsed_duration.ToTimedelta() >= limit
    for unfit in (limit * 0, -limit):
        request = pb.ExecuteWithLimitsRequest(config=shell("true"), time_limit=unfit)
        fails("INVALID_ARGUMENT", runtime.processes.ExecuteWithLimits, request)


def test_the_servers_own_limits_hold(start_runtime):
    runtime = start_runtime("--output-limit=4")
    for api in ("legacy", "sandboxd"):
        result = runtime.sandbox(api).commands.run("seq 1000")
        assert (result.stdout, result.exit_code) == ("1\n2\n", 0)
        assert "stdout was cut at 4 bytes" in result.stderr
    request = pb.ExecuteWithLimitsRequest(config=shell("seq 1000"), stdout_limit_bytes=2**64 - 1)
    assert runtime.processes.ExecuteWithLimits(request).stdout == b"1\n2\n"
    run = start_runtime("--legacy-time-limit=50ms").sandbox("legacy").commands.run
    assert run("sleep 1000").timed_out
    assert run("sleep 1000", command_timeout=1000).timed_out


def test_many_commands_at_once_keep_their_own_output(runtime):
    requests = [pb.ExecuteRequest(config=shell(f"echo {it}; exit {it}")) for it in range(32)]
    replies = [runtime.processes.Execute.future(it, timeout=PATIENCE) for it in requests]
    assert [(int(it.result().stdout), it.result().exit_code) for it in replies] == [
        (it, it) for it in range(32)
    ]
