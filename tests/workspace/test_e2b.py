"""E2B's published Python SDK, synchronous and asynchronous, through each call that is served."""

import io
import random
from datetime import UTC, datetime, timedelta

import e2b
import httpx
import pytest
from e2b import FilesystemEventType as Change
from e2b import FileType, PtySize, SandboxQuery, SandboxState

from rig.atespace import unique
from rig.e2b import Blocking, every, serving
from rig.waiting import until

LARGE = random.Random(5).randbytes(5 << 20)
HOME = "/home/user"


@pytest.fixture(scope="module")
def default(server):
    with serving(server, "python") as space:
        yield space


@pytest.fixture(scope="module", params=["sync", "async"])
def sdk(request, default):
    """The class of sandboxes."""
    if request.param == "sync":
        yield e2b.Sandbox
    else:
        with Blocking.sandbox_class() as blocking:
            yield blocking


@pytest.fixture(scope="module")
def shared(sdk):
    """Its container has the user `user`, as E2B's own does. Tests must leave it running."""
    sandbox = sdk.create(timeout=900, envs={"FROM_SANDBOX": "a", "OVERRIDDEN": "a"})
    sandbox.commands.run("/usr/sbin/useradd --create-home user", user="root")
    until(lambda: said(sandbox, "whoami") == "user", "the new user to be noticed", interval=0.5)
    yield sandbox
    sandbox.kill()


@pytest.fixture
def create(sdk):
    made = []

    def create(*template, **options):
        made.append(sdk.create(*template, **options))
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.kill()


@pytest.fixture
def directory(shared):
    name = unique("directory")
    assert shared.files.make_dir(name)
    return f"{HOME}/{name}"


def is_async(sandbox):
    return isinstance(sandbox, Blocking)


def said(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def as_stream(sandbox, chunks):
    async def asynchronous():
        for chunk in chunks:
            yield chunk

    return asynchronous() if is_async(sandbox) else iter(chunks)


def stream_input(module, pid, chunks):
    if not is_async(module):
        return module.stream_input(pid, chunks)

    async def send():
        async with module.inner.stream_input(pid) as handle:
            for chunk in chunks:
                await handle.send(chunk)

    Blocking(send, module.loop)()


def pids(sandbox):
    return [process.pid for process in sandbox.commands.list()]


def start_sleeper(sandbox):
    handle = sandbox.commands.run("sleep 900", background=True, timeout=0)
    handle.disconnect()
    return handle.pid


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_a_command_has_its_output_status_user_directory_and_variables(shared):
    out, err = [], []
    with pytest.raises(e2b.CommandExitException) as failed:
        shared.commands.run("echo é; echo no >&2; exit 3", on_stdout=out.append, on_stderr=err.append)
    assert (failed.value.exit_code, failed.value.stdout, failed.value.stderr) == (3, "é\n", "no\n")
    assert ("".join(out), "".join(err)) == ("é\n", "no\n")

    assert said(shared, "echo $USER $HOME $PWD") == f"user {HOME} {HOME}"
    assert said(shared, "echo $(whoami) $PWD", user="agent", cwd="..") == "agent /home"
    assert said(shared, "echo $FROM_SANDBOX $OVERRIDDEN", envs={"OVERRIDDEN": "b"}) == "a b"
    assert said(shared, "cat") == ""
    assert said(shared, "seq 400000").split() == [str(number) for number in range(1, 400001)]
    with pytest.raises(e2b.AuthenticationException, match="nobody-here"):
        shared.commands.run("true", user="nobody-here")
    with pytest.raises(e2b.InvalidArgumentException, match="/nowhere"):
        shared.commands.run("true", cwd="/nowhere")


def test_a_background_command_is_listed_fed_reattached_and_killed(shared):
    first = shared.commands.run("cat", background=True, stdin=True, cwd="/tmp", envs={"A": "b"})
    [listed] = [process for process in shared.commands.list() if process.pid == first.pid]
    assert (listed.cmd, listed.args, listed.cwd) == ("/bin/bash", ["-l", "-c", "cat"], "/tmp")
    assert listed.envs["A"] == "b"
    first.disconnect()

    second = shared.commands.connect(first.pid)
    shared.commands.send_stdin(first.pid, "one ")
    stream_input(shared.commands, first.pid, ["two ", b"three"])
    shared.commands.close_stdin(first.pid)
    assert second.wait().stdout == "one two three"
    assert first.pid not in pids(shared)
    assert not shared.commands.kill(first.pid)

    doomed = shared.commands.run("sleep 900", background=True)
    assert doomed.kill()
    with pytest.raises(e2b.CommandExitException) as killed:
        doomed.wait()
    assert killed.value.exit_code == -1
    assert not shared.commands.kill(999999)
    with pytest.raises(e2b.NotFoundException):
        shared.commands.connect(999999)


def test_a_command_ends_at_its_time_limit(shared):
    with pytest.raises(e2b.TimeoutException):
        shared.commands.run("sleep 901", timeout=0.5)
    until(lambda: all("sleep 901" not in it.args for it in shared.commands.list()), "it to be killed")


def test_a_terminal_is_typed_into_resized_reattached_and_killed(shared):
    seen = bytearray()
    callback = {"on_data": seen.extend} if is_async(shared) else {}
    first = shared.pty.create(PtySize(rows=24, cols=80), **callback)
    first.disconnect()
    second = shared.pty.connect(first.pid, **callback)
    shared.pty.resize(first.pid, PtySize(rows=31, cols=99))
    shared.pty.send_stdin(first.pid, b"echo $(stty size) $TERM\n")
    stream_input(shared.pty, first.pid, [b"ex", b"it\n"])
    assert second.wait(**{} if callback else {"on_pty": seen.extend}).exit_code == 0
    assert b"31 99 xterm-256color" in seen

    other = shared.pty.create(PtySize(rows=24, cols=80), **callback)
    assert shared.pty.kill(other.pid)
    with pytest.raises(e2b.CommandExitException):
        other.wait()


@pytest.mark.parametrize("how", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_a_file_comes_back_as_it_was_written(shared, directory, how):
    for data in (LARGE, bytes(3 << 20), b""):
        written = shared.files.write(f"{directory}/new/file", data, **how)
        assert (written.name, written.path, written.type) == ("file", f"{directory}/new/file", FileType.FILE)
        assert shared.files.read(written.path, format="bytes", gzip="gzip" in how) == data


def test_files_are_written_from_streams_and_many_at_once(shared, directory):
    names = ["plain", "in/deep", 'é "quoted"; a\\b', "two\nlines"]
    written = shared.files.write_files([{"path": f"{directory}/{name}", "data": name} for name in names])
    assert [shared.files.read(file.path) for file in written] == names
    assert [file.path for file in written] == [f"{directory}/{name}" for name in names]

    shared.files.write(f"{directory}/plain", as_stream(shared, [b"a", b"b"]))
    assert shared.files.read(f"{directory}/plain") == "ab"
    shared.files.write(f"{directory}/plain", io.BytesIO(LARGE))
    reader = shared.files.read(f"{directory}/plain", format="stream")

    async def gather():
        return [chunk async for chunk in reader]

    assert b"".join(Blocking(gather, shared.loop)() if is_async(shared) else reader) == LARGE


def test_files_are_described_listed_moved_and_removed(shared, directory):
    files, relative = shared.files, directory.removeprefix(f"{HOME}/")
    assert files.write(f"{relative}/a/file", "text", metadata={"Kind": "note"}).metadata == {"kind": "note"}
    info = files.get_info(f"~/{relative}/a/file")
    assert (info.path, info.size, info.metadata) == (f"{directory}/a/file", 4, {"kind": "note"})
    assert (info.owner, info.group, info.mode, info.permissions) == ("user", "user", 0o644, "-rw-r--r--")
    assert abs(info.modified_time - datetime.now(UTC)) < timedelta(minutes=10)
    assert files.get_info(files.write(unique("file"), "", user="agent").path).owner == "agent"

    shared.commands.run("ln -s a link; ln -s nowhere broken", cwd=directory)
    assert [
        (it.name, it.type, it.symlink_target, it.symlink_target_type) for it in files.list(directory, 2)
    ] == [
        ("a", FileType.DIR, None, None),
        ("file", FileType.FILE, None, None),
        ("broken", FileType.SYMLINK, "nowhere", None),
        ("link", FileType.SYMLINK, "a", FileType.DIR),
    ]
    assert [it.name for it in files.list(directory)] == ["a", "broken", "link"]

    assert not files.make_dir(directory)
    assert files.rename(f"{relative}/a", f"{relative}/b/c").path == f"{directory}/b/c"
    assert (files.exists(f"{directory}/a"), files.exists(f"{directory}/b/c/file")) == (False, True)
    for call in (files.read, files.get_info, files.list):
        with pytest.raises(e2b.FileNotFoundException):
            call(f"{directory}/a")
    for call, path in (
        (files.read, directory),
        (files.make_dir, f"{directory}/b/c/file"),
        (files.remove, ""),
    ):
        with pytest.raises(e2b.InvalidArgumentException):
            call(path)
    with pytest.raises(e2b.InvalidArgumentException):
        files.write(directory, LARGE)
    files.remove(directory)
    files.remove(directory)
    assert not files.exists(directory)


def test_a_watch_reports_changes(shared, directory):
    events = []
    callback = {"on_event": events.append} if is_async(shared) else {}
    shared.files.make_dir(f"{directory}/in")
    watch = shared.files.watch_dir(directory, recursive=True, include_entry=True, **callback)

    def reported(kind, name):
        events.extend([] if callback else watch.get_new_events())
        return [event for event in events if (event.type, event.name) == (kind, name)]

    shared.files.write(f"{directory}/in/a", "text")
    assert until(lambda: reported(Change.CREATE, "in/a"), "its making")[0].entry.path == f"{directory}/in/a"
    shared.commands.run("echo more >>a; chmod 600 a; mv a b; rm b", cwd=f"{directory}/in")
    until(lambda: reported(Change.REMOVE, "in/b"), "its removal")
    assert all(reported(kind, "in/a") for kind in (Change.WRITE, Change.CHMOD, Change.RENAME))
    watch.stop()
    with pytest.raises(e2b.FileNotFoundException):
        shared.files.watch_dir("/nowhere", **callback)


def test_signed_urls_move_a_file_with_no_header(shared, directory):
    path = f"{directory}/a b+c"
    with httpx.Client(trust_env=False) as client:
        client.post(shared.upload_url(path), files={"file": ("ignored", b"text")}).raise_for_status()
        assert client.get(shared.download_url(path, "root", use_signature_expiration=600)).text == "text"


def test_metrics_show_what_it_uses(shared):
    busy = shared.commands.run("while :; do :; done", background=True)
    [sample] = until(lambda: [it for it in shared.get_metrics() if it.cpu_used_pct > 1], "it to use the CPU")
    busy.kill()
    assert (sample.cpu_count, sample.mem_total, sample.disk_total) == (2, 1 << 30, 10 << 30)
    assert 0 < sample.mem_used < sample.mem_total
    assert 0 < sample.disk_used < sample.disk_total
    assert shared.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []


def test_a_sandbox_is_described_extended_and_killed(sdk, create):
    sandbox = create(timeout=1000, metadata={"a": "b"}, cpu_count=2, memory_mb=1024)
    info = sandbox.get_info()
    assert (info.template_id, info.state, info.metadata) == ("base", SandboxState.RUNNING, {"a": "b"})
    assert (info.cpu_count, info.memory_mb, info.lifecycle["on_timeout"]) == (2, 1024, "kill")
    assert said(sandbox, "whoami") == "root", "the image has no `user`"

    sdk.connect(sandbox.sandbox_id, timeout=500)
    assert 800 < seconds_left(sandbox) <= 1000
    sandbox.connect(timeout=2000)
    assert 1800 < seconds_left(sandbox) <= 2000
    sandbox.set_timeout(500)
    assert 300 < seconds_left(sandbox) <= 500
    sandbox.update_network({"allow_internet_access": False})
    assert sandbox.get_info().allow_internet_access is False

    running = sandbox.commands.run("sleep 900", background=True)
    assert (sandbox.is_running(), sandbox.kill()) == (True, True)
    assert (sandbox.is_running(), sandbox.kill()) == (False, False)
    for call in (running.wait, sandbox.commands.list, lambda: sandbox.files.read("/etc/passwd")):
        with pytest.raises(e2b.SandboxNotRunningException):
            call()
    for call in (sandbox.get_info, sandbox.connect, sandbox.pause, sandbox.fork):
        with pytest.raises(e2b.SandboxNotFoundException):
            call()


def test_sandboxes_are_listed_by_page_filter_and_order(sdk, create):
    group = {"a b&=%": unique("é &=%20+")}
    first, second = create(metadata=group), create(metadata=group | {"n": "2"})
    first.pause()

    def listed(order=None, metadata=group, **query):
        found = every(sdk.list(SandboxQuery(metadata=metadata, **query), limit=1, order=order))
        return [{first.sandbox_id: 1, second.sandbox_id: 2}[it.sandbox_id] for it in found]

    assert (listed(), listed("asc"), listed(metadata=group | {"n": "2"})) == ([2, 1], [1, 2], [2])
    assert (listed(state=[SandboxState.PAUSED]), listed(state=[SandboxState.RUNNING])) == ([1], [2])
    assert (listed(template="base"), listed(template="other")) == ([2, 1], [])
    assert listed(started_after=second.get_info().started_at) == [2]


def test_a_repeated_create_gives_the_same_sandbox(create):
    key = unique("idempotency-key")
    assert create(idempotency_key=key).sandbox_id == create(idempotency_key=key).sandbox_id
    with pytest.raises(e2b.SandboxException, match="409"):
        create(idempotency_key=key, metadata={"another": "request"})


def test_a_pause_keeps_processes_unless_it_keeps_only_files(sdk, create, default):
    sandbox = create()
    sandbox.files.write("kept", "text")
    pid = start_sleeper(sandbox)
    assert (sandbox.pause(strict=True), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    with pytest.raises(e2b.SandboxNotRunningException):
        sandbox.commands.run("true")
    assert (sandbox.get_info().state, default.actor_of(sandbox).state) == (SandboxState.PAUSED, "SUSPENDED")
    assert sandbox.get_metrics() == []
    assert pids(sdk.connect(sandbox.sandbox_id)) == [pid]

    for pausing, resuming in (({"mode": "filesystem"}, {}), ({}, {"on_resume": "reboot"})):
        start_sleeper(sandbox)
        sandbox.pause(**pausing)
        sandbox.connect(**resuming)
        assert (pids(sandbox), sandbox.files.read("kept")) == ([], "text")


def test_the_deadline_kills_or_pauses_and_retention_deletes(sdk, create, default):
    killed = create()
    paused = create(lifecycle={"on_timeout": "pause", "auto_resume": True, "paused_retention": 3600})
    pid = start_sleeper(paused)
    killed.set_timeout(0)
    paused.set_timeout(0)

    def states():
        return {it.sandbox_id: it.state for it in every(sdk.list())}

    until(lambda: killed.sandbox_id not in states(), "its deletion")
    default.actor_of(paused).wait_for("SUSPENDED")
    until(lambda: states()[paused.sandbox_id] == SandboxState.PAUSED, "its pause")
    info = paused.get_info()
    assert abs(info.paused_expires_at - info.end_at - timedelta(hours=1)) < timedelta(minutes=5)
    assert (paused.is_running(), pids(paused), paused.is_running()) == (False, [pid], True)
    assert paused.get_info().paused_expires_at is None

    paused.pause()
    paused.set_paused_retention(None)
    assert paused.get_info().paused_expires_at is None
    paused.set_paused_retention(1)
    until(lambda: paused.sandbox_id not in states(), "its retention to end")


def test_snapshots_outlive_their_source_and_start_new_sandboxes(sdk, create):
    source, name = create(), unique("named")
    pid = start_sleeper(source)
    source.files.write("version", "1")
    whole = source.create_snapshot()
    source.create_snapshot(name)
    source.files.write("version", "2")
    named = source.create_snapshot(name, mode="filesystem")
    assert (whole.names, named.names, pids(source)) == ([], [f"{name}:default"], [pid])
    source.kill()
    assert every(source.list_snapshots(limit=1)) == [named, whole]
    assert every(source.list_snapshots(name=name)) == [named]

    restored, rebooted = create(whole.snapshot_id), create(name)
    assert (pids(restored), restored.files.read("version")) == ([pid], "1")
    assert (pids(rebooted), rebooted.files.read("version")) == ([], "2")
    assert every(restored.list_snapshots()) == []
    assert [sdk.delete_snapshot(it.snapshot_id) for it in (whole, named, named)] == [True, True, False]
    with pytest.raises(e2b.SandboxException, match="no template or snapshot"):
        create(whole.snapshot_id)


def test_forks_start_alike_and_go_their_own_ways(create):
    source = create(metadata={"a": "b"}, envs={"A": "b"})
    pid = start_sleeper(source)
    source.files.write("log", "before ")
    forks = source.fork(count=2, timeout=900)
    for sandbox in (source, *forks):
        sandbox.commands.run(f"echo -n $A {sandbox.sandbox_id} >>log")
    for sandbox in (source, *forks):
        assert (pids(sandbox), sandbox.files.read("log")) == ([pid], f"before b {sandbox.sandbox_id}")
    assert [fork.get_info().metadata for fork in forks] == [{"a": "b"}] * 2
    assert seconds_left(source) <= 300 < seconds_left(forks[0])
    assert [fork.kill() for fork in forks] == [True, True]
