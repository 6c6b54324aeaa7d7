"""The Python SDK's calls, blocking and asyncio, on a real server."""
# ruff: noqa: F811

import asyncio
import contextlib
import io
import itertools
import os
import random
import signal
from datetime import UTC, datetime, timedelta

import hibernal
import httpx
import pytest
from hibernal import proto
from opentelemetry import trace
from python_sdk import box, client, connect, emit, guest, loop, shared_box  # noqa: F401

from rig.access import User, bind
from rig.atespace import unique
from rig.paths import IMAGES
from rig.waiting import PATIENCE, until

MIB = 1 << 20
BYTES = random.Random(1).randbytes(3 * MIB + 5)
# Answers with the request's headers, and sets a cookie.
MIRROR = r"""#!/bin/sh
printf 'Set-Cookie: who=me\r\n\r\n'; env; head -c "${CONTENT_LENGTH:-0}"
"""


def names(records):
    return [it.metadata.name for it in records]


def test_an_actor_from_an_image_lasts_as_long_as_its_block(connect, server):
    client = connect()
    with client.launch(image=server.image("static"), env={"WHO": "me"}, memory="200Mi", cpus=0.5) as box:
        assert box.exec("echo $WHO").stdout == "me\n"
        with client.get(box.name) as borrowed, borrowed.fork()[0] as clone:
            assert clone.state == "suspended"
        assert [it.name for it in client.actors() if it.name in (box.name, clone.name)] == [box.name]
        assert (box.atespace, box.state, box.tier) == ("default", "running", "running")
        limits = client.templates.get(box.record.actor_template.name).resources.limits
        assert (limits.cpu_millicores, limits.memory_bytes) == (500, 200 * MIB)
    with pytest.raises(hibernal.NotFound) as caught:
        client.get(box.name)
    assert caught.value.code == "NOT_FOUND"
    assert box.name in caught.value.message


def test_lifecycle(client, guest):
    policy = hibernal.Policy(keep_snapshots=5, suspend_after=timedelta(hours=1), delete_after="1d12h")
    actor = client.launch("one", template=guest, policy=policy, labels={"a": "1"}, parameters={"p": "é"})
    assert actor.record.policy.delete_after.seconds == 36 * 3600
    actor.files.write("/state", "first")
    generation = actor.checkpoint(durable=True)
    actor.files.write("/state", "second")
    assert actor.tag("kept").metadata.name == "kept"
    assert actor.suspend().state == "suspended"
    assert actor.resume().state == "running"
    assert [it.name for it in actor.hold("1m").record.status.holds] == ["sdk"]
    assert not actor.hold(0).record.status.holds

    named, changed = actor.fork(["two", hibernal.Clone(parameters={"q": "2"})])
    assert (named.name, named.state, named.labels) == ("two", "suspended", {"a": "1"})
    assert changed.parameters == {"p": "é", "q": "2"}
    assert changed.files.read_text("/state") == "second"
    assert len({it.name for it in actor.fork(2)}) == 2

    actor.files.write("/state", "unsaved")
    assert actor.revert().files.read_text("/state") == "second"
    assert actor.roll_back(generation).files.read_text("/state") == "first"
    assert client.launch(tag="kept").files.read_text("/state") == "second"
    assert names(client.tags.list()) == ["kept"]
    client.tags.delete("kept")
    client.tags.delete("kept", missing_ok=True)
    with pytest.raises(hibernal.NotFound):
        client.tags.delete("kept")


def test_a_stale_handle_merges_its_update_and_spares_a_namesake(client, space, server):
    space.actor(server.guest_template, "one", labels={"a": "1", "b": "2"})
    stale, fresh = client.get("one"), client.get("one")
    fresh.update(labels={"c": "3"}, policy=hibernal.Policy(on_crash="recover", on_node_loss="fail_over"))
    assert stale.update(labels={"a": None}, annotations={"n": "x"}).labels == {"b": "2", "c": "3"}
    assert (stale.annotations, stale.record.policy.on_crash) == ({"n": "x"}, proto.ON_CRASH_RECOVER)
    assert stale.record.policy.on_node_loss == proto.ON_NODE_LOSS_FAIL_OVER

    fresh.delete()
    space.actor(server.guest_template, "one")
    stale.delete()
    with pytest.raises(hibernal.NotFound, match="another has its name"):
        stale.update(labels={"d": "4"})
    assert client.get("one").labels == {}


def test_many_actors(client, guest):
    specs = [{"template": guest, "labels": {"run": "7"}, "parameters": {"n": str(n)}} for n in range(3)]
    specs[1]["template"] = "missing"
    outcomes = sorted(client.launch_many(specs), key=lambda it: it.index)
    assert [outcomes[n].result().parameters for n in (0, 2)] == [{"n": "0"}, {"n": "2"}]
    with pytest.raises(hibernal.HibernalError, match="missing"):
        outcomes[1].result()
    with pytest.raises(hibernal.InvalidArgument, match="exactly one"):
        list(client.launch_many([{"template": guest}, {}]))
    launched = sorted(outcomes[n].name for n in (0, 2))
    assert [it.name for it in client.actors()] == launched
    assert [(it.name, it.error) for it in client.delete_actors({"run": "7"})] == [
        (it, None) for it in launched
    ]
    assert list(client.actors()) == []


def test_a_list_goes_over_pages(client, space, server):
    # A page holds about 3 MiB.
    made = [
        space.actor(
            server.guest_template, f"a{n:02}", labels={"odd": str(n % 2)}, annotations={"a": "x" * 250_000}
        )
        for n in range(16)
    ]
    assert server.api.ListActors(atespace=space.name).next_page_token
    assert [it.name for it in client.actors()] == [it.name for it in made]
    assert [it.name for it in client.actors({"odd": "1"})] == [it.name for it in made[1::2]]


def test_a_job_is_awaited_and_leaves_its_logs_and_events(client, server):
    script = f"""echo héllo; {emit('{"n": 1}')} >/dev/null; {emit("two")} >/dev/null
        until [ -e /go ]; do sleep 0.02; done; exit 3"""
    job = client.launch(image=server.image("static"), command=script)
    following = job.events(follow=True)
    first = next(following)
    assert (first.id, first.type, first.json()) == (1, "note", {"n": 1})
    assert abs(first.time - datetime.now(UTC)) < timedelta(hours=1)
    with pytest.raises(TimeoutError, match="did not complete in time; it is running"):
        job.wait(timeout=0.05)
    job.spawn("touch /go", background=True)
    assert job.wait() == job.exit_code == 3
    assert job.wait_for("suspended", "crashed").state == "suspended"
    assert [line.text for line in job.logs()] == ["héllo\n"]
    assert any("woke" in line.text for line in job.logs(source="lifecycle"))
    assert [event.data for event in job.events(after=1)] == ["two"]
    job.delete()
    assert [event.id for event in following] == [2]


def test_a_wait_ends_with_a_crash_or_a_deletion(client, server, background):
    actor = client.launch(template=f"shared/{server.shell_template.metadata.name}")
    with pytest.raises(hibernal.FailedPrecondition, match="no container that runs to completion"):
        actor.wait()
    waiting = background(client.get(actor.name).wait_for, "suspended")
    with contextlib.suppress(hibernal.Unavailable):
        actor.request("POST", "/cgi-bin/sh", content="exit 9")
    with pytest.raises(hibernal.ActorCrashed) as caught:
        waiting.result(PATIENCE)
    assert caught.value.crash.exit_code == 9

    waiting = background(client.get(actor.revert().name).wait_for, "running")
    actor.delete()
    with pytest.raises(hibernal.NotFound):
        waiting.result(PATIENCE)


def test_a_watch_lists_and_then_follows(client, space, server):
    space.actor(server.guest_template, "old", labels={"k": "v"})
    watch = client.watch(labels={"k": "v"})
    present, synced = next(watch), next(watch)
    assert (present.kind, present.actor.name, synced.kind, synced.actor) == ("present", "old", "synced", None)
    space.actor(server.guest_template, "other")
    space.actor(server.guest_template, "new", labels={"k": "v"})
    for each in (watch, client.watch("new", after=synced.revision)):
        change = next(it for it in each if it.actor)
        assert (change.kind, change.actor.name) == ("created", "new")
        each.close()


def test_exec(box):
    result = box.exec(
        ["sh", "-c", r"cat; pwd; id -u; printf '\377' >&2; exit 2"], input="é ", cwd="/tmp", user="7"
    )
    assert (result.exit_code, result.stdout, result.stderr_bytes) == (2, "é /tmp\n7\n", b"\xff")
    assert (result.signal, result.timed_out, result.truncated) == (None, False, False)
    assert box.exec(["echo", "$HOME; *", b"\xfe"]).stdout_bytes == b"$HOME; * \xfe\n"
    assert box.exec("cat", input=BYTES).stdout_bytes == BYTES
    assert box.exec("head -c 3", input=BYTES).stdout_bytes == BYTES[:3]
    tail = box.exec("cat", input=BYTES, max_output="1Ki")
    assert (tail.stdout_bytes, tail.truncated) == (BYTES[-1024:], True)
    with pytest.raises(hibernal.CommandFailed, match="exited with status 1: oh no") as caught:
        box.exec("echo $WHY >&2; false", env={"WHY": "oh no"}, check=True)
    assert caught.value.result.exit_code == 1
    late = box.exec(["sleep", "600"], timeout="50ms")
    assert (late.timed_out, late.signal) == (True, signal.SIGKILL)
    with pytest.raises(hibernal.NotFound, match="no-such-program"):
        box.exec(["no-such-program"])


def test_a_process_takes_input_and_signals_across_a_suspend(box):
    tag = unique("cat")
    process = box.spawn(["cat"], open_input=True, tag=tag, input=b"a\xc3")
    output = process.output()
    assert next(output).text == "a"
    box.suspend()
    process.write(b"\xa9b")
    piece = next(output)
    assert (piece.text, piece.offset, piece.skipped, process.offset) == ("éb", 2, 0, 4)
    output.close()
    process.write("rest")
    process.close_input()
    assert process.wait(check=True).stdout == "rest"
    process.kill()
    assert box.attach(tag, offset=3).wait().stdout == "brest"
    assert process.pid in [it.pid for it in box.processes() if it.command.tag == tag]

    shell = box.spawn("stty size; read _; stty size; exec sleep 600", terminal=(80, 24))
    printed = itertools.accumulate(it.text for it in shell.output())
    next(it for it in printed if "24 80" in it)
    shell.resize(100, 30)
    shell.write("\n")
    next(it for it in printed if "30 100" in it)
    shell.signal(signal.SIGTERM)
    assert shell.wait().signal == signal.SIGTERM


def test_output_is_whole_or_said_to_be_missing(box):
    command = "dd if=/dev/zero bs=1M count=3 2>/dev/null"
    assert sum(len(it.data) for it in box.spawn(command).output()) == 3 * MIB
    unread = box.spawn(command, background=True)
    until(lambda: any(it.pid == unread.pid and it.HasField("exit") for it in box.processes()), "its end")
    pieces = list(box.attach(unread.pid).output())
    assert pieces[0].skipped > 0
    assert sum(it.skipped + len(it.data) for it in pieces) == 3 * MIB
    assert unread.wait().truncated


def test_a_process_is_not_mistaken_for_a_later_one_with_its_pid(client, guest):
    actor = client.launch(template=guest)
    actor.checkpoint()
    lost = [actor.spawn(["cat"], open_input=True, tag=tag) for tag in (None, "mine")]
    actor.revert()
    later = [actor.spawn(["cat"], open_input=True) for _ in range(4)]
    assert {it.pid for it in lost} & {it.pid for it in later}
    for process in lost:
        process.kill()
        for call in (process.wait, process.close_input):
            with pytest.raises(hibernal.NotFound):
                call()
    assert not any(it.HasField("exit") for it in actor.processes())


def test_files(box):
    files, folder = box.files, f"/tmp/{unique('folder')}"
    for data in (BYTES, io.BytesIO(BYTES), iter([BYTES[:9], b"", BYTES[9:]])):
        assert files.write(f"{folder}/big", data).size == len(BYTES)
        assert files.read(f"{folder}/big") == BYTES
    assert b"".join(files.stream(f"{folder}/big", offset=7)) == BYTES[7:]
    assert (files.read(f"{folder}/big", 2, 3), files.read(f"{folder}/big", length=0)) == (BYTES[2:5], b"")

    def failing():
        yield BYTES
        raise OSError("the source broke")

    with pytest.raises(OSError, match="the source broke"):
        files.write(f"{folder}/big", failing())
    assert files.stat(f"{folder}/big").size == len(BYTES)
    # The refusal comes while most of the data is still to be sent.
    for data in [BYTES * 8] * 10:
        with pytest.raises(hibernal.PermissionDenied, match="Read-only"):
            files.write("/.hibernal/actor/name", data)

    odd = f"{folder}/sub/\udcff é"
    with files.watch(folder) as changes:
        assert files.mkdir(f"{folder}/sub").is_dir
        assert next(changes) == hibernal.FileChange("sub", "create")
    assert files.mkdir(f"{folder}/sub").is_dir
    files.write(f"{folder}/empty", "", mode=0o600, user="7")
    moved = files.move(f"{folder}/empty", odd)
    assert (moved.name, moved.is_file, moved.mode, moved.owner) == ("\udcff é", True, 0o600, "7")
    assert [it.path for it in files.list(folder, depth=2)] == [f"{folder}/big", f"{folder}/sub", odd]
    with pytest.raises(hibernal.FailedPrecondition):
        files.remove(folder)
    files.remove(folder, recursive=True)
    assert (files.exists(folder), files.exists("/tmp")) == (False, True)


def test_trees_go_up_and_come_back(box, tmp_path):
    source, copy, folder = tmp_path / "source", tmp_path / "copy", f"/tmp/{unique('folder')}"
    (source / "empty").mkdir(parents=True)
    contents = {"big": BYTES, "none": b"", f"deep/{'é' * 90}": b"x", "\udcff": b"y", "run": b"echo ran"}
    for name, data in contents.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(data)
    (source / "run").chmod(0o4755)
    (source / "deep/link").symlink_to("../run")
    (source / "out").symlink_to(tmp_path)
    os.mkfifo(source / "fifo")

    box.files.upload(source, folder)
    assert box.exec("ln run hard; test -x run && sh deep/link; readlink out", cwd=folder).stdout == (
        f"ran\n{tmp_path}\n"
    )
    for _ in range(2):
        assert box.files.download(folder, copy) == ["out"]
    assert {name: (copy / name).read_bytes() for name in contents} == contents
    assert sorted(os.listdir(copy)) == ["big", "deep", "empty", "hard", "none", "run", "\udcff"]
    assert (os.readlink(copy / "deep/link"), (copy / "hard").stat().st_mode & 0o4100) == ("../run", 0o100)

    box.files.upload(source / "big", f"{folder}/one")
    box.files.download(f"{folder}/one", copy / "new/one")
    assert [it.read_bytes() for it in (copy / "new").iterdir()] == [BYTES]
    with pytest.raises(FileNotFoundError):
        box.files.upload(source / "missing", folder)


def test_requests_wake_an_actor_and_carry_the_trace_but_no_token(client, guest, server):
    actor = client.launch(template=guest)
    actor.files.write("/site/cgi-bin/mirror", MIRROR, mode=0o755)
    actor.files.write("/site/big", BYTES)
    actor.exec("httpd -p 8000 -h /site", check=True)
    until(lambda: actor.request("HEAD", "/big", port=8000).is_success, "httpd")
    actor.suspend()
    span = trace.SpanContext(0xABC, 0xDEF, False, trace.TraceFlags(1))
    with trace.use_span(trace.NonRecordingSpan(span)):
        reply = actor.request("POST", "/cgi-bin/mirror", port=8000, params={"a": "b"}, json=[1])
    assert reply.raise_for_status().text.endswith("[1]")
    assert "QUERY_STRING=a=b" in reply.text
    assert f"HTTP_TRACEPARENT=00-{0xABC:032x}-" in reply.text
    assert server.token not in reply.text
    assert "who=me" not in actor.request("GET", "/cgi-bin/mirror", port=8000).text
    with actor.stream("GET", "/big", port=8000) as streamed:
        assert (streamed.is_stream_consumed, streamed.headers["content-length"]) == (False, str(len(BYTES)))
    actor.files.write("/site/cgi-bin/slow", "#!/bin/sh\nsleep 600", mode=0o755)
    with pytest.raises(hibernal.DeadlineExceeded):
        actor.request("GET", "/cgi-bin/slow", port=8000, timeout=0.05)
    with pytest.raises(hibernal.InvalidArgument, match="must begin with /"):
        actor.request("GET", "@localhost/")

    link = httpx.URL(actor.link(port=8000, path="/big", lifetime=60))
    entered = httpx.get(link.copy_with(host="127.0.0.1"), headers={"host": link.netloc}, trust_env=False)
    assert entered.headers["location"] == "/big"


def test_templates_and_images(client, space, tmp_path):
    name = f"localhost/{unique('image')}"
    [image] = client.images.load(IMAGES / "static", name)
    assert client.images.pull(name) == image
    with pytest.raises(hibernal.InvalidArgument, match="not an OCI layout"):
        client.images.load(tmp_path)
    manifest = f"""\ufeffmetadata: {{name: web}}
        containers:
        - {{name: main, image: {name}, env: [{{name: V, value: 3.10}}],
           wakeupProbe: {{httpGet: {{port: 80}}}}}}
        resources: {{limits: {{cpuMillicores: 500m, memory_bytes: 128Mi}}}}
        """
    (tmp_path / "web.yaml").write_text(manifest.replace("\n        ", "\r\n"))
    template = client.templates.create(tmp_path / "web.yaml")
    assert template.status.golden_snapshot_status.HasField("golden_tag")
    assert (template.containers[0].image, template.containers[0].env[0].value) == (image, "3.10")
    assert client.launch(template="web").request("GET").text == "ok\n"
    assert client.templates.create(template, exist_ok=True).metadata.uid == template.metadata.uid
    with pytest.raises(hibernal.AlreadyExists):
        client.templates.create(template)

    def failing(name, **container):
        container |= {"name": "main", "image": image, "command": ["false"]}
        limits = {"cpuMillicores": 500, "memoryBytes": "128Mi"}
        return {"metadata": {"name": name}, "containers": [container], "resources": {"limits": limits}}

    client.templates.create(failing("job", runsToCompletion=True), timeout=PATIENCE)
    client.templates.create(failing("bad"), wait=False)
    with pytest.raises(hibernal.GoldenFailed, match="exit"):
        client.templates.wait("bad")
    client.templates.delete("bad")
    assert names(client.templates.list()) == ["job", "web"]


def test_atespaces_secrets_rights_and_raw_stubs(connect, client, space, server):
    name = unique("made")
    made = client.atespaces.create(name)
    assert client.atespaces.create(name, exist_ok=True) == client.atespaces.get(name) == made
    assert name in names(client.atespaces.list())
    with client.within(name) as other:
        first = other.secrets.set("key", "one", grant=[space.name])
        second = other.secrets.set("key", b"two")
        assert (second.metadata.uid, second.granted_atespaces) == (first.metadata.uid, [space.name])
        assert other.secrets.set("key", "three", grant=[]).granted_atespaces == []
        assert (names(other.secrets.list()), names(client.secrets.list())) == (["key"], [])
        with pytest.raises(hibernal.InvalidArgument, match="empty"):
            other.secrets.set("key", "")
        other.secrets.delete("key")
    client.atespaces.delete(name)

    user = User(server)
    bind(space, viewer=[user.name])
    viewer = connect(space.name, token=user.bearer)
    assert viewer.whoami().user == user.name
    with pytest.raises(hibernal.PermissionDenied):
        viewer.secrets.set("key", "value")
    with pytest.raises(hibernal.Unauthenticated):
        connect(token="wrong").whoami()
    viewer.close()
    with pytest.raises(hibernal.Cancelled, match="closed"):
        viewer.whoami()


def test_raw_stubs_have_the_credentials(server):
    async def workers():
        async with hibernal.AsyncClient(config=server.config_file) as client:
            return await client.raw.control.ListWorkers(proto.ListWorkersRequest())

    with hibernal.Client(config=server.config_file) as client:
        assert names(client.raw.control.ListWorkers(proto.ListWorkersRequest()).workers) == ["local"]
    assert names(asyncio.run(workers()).workers) == ["local"]


def test_tasks_share_a_client_and_a_cancelled_exec_kills_its_command(server, shared_box):
    # Made outside the loop, as at the top of a module.
    client = hibernal.AsyncClient(config=server.config_file)

    async def echo(number):
        return int((await (await client.get(shared_box)).exec(f"echo {number}")).stdout)

    async def pieces():
        yield b"a"
        yield b"b"

    async def main():
        async with client:
            assert await asyncio.gather(*map(echo, range(20))) == list(range(20))
            box = await client.get(shared_box)
            assert (await box.files.write("/tmp/pieces", pieces())).size == 2

            reader = await box.spawn("echo early; cat", open_input=True)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(reader.wait(), 0.1)
            await reader.close_input()
            assert (await reader.wait()).stdout == "early\n"

            running = asyncio.create_task(box.exec(["sleep", "777"]))
            while not (found := [it for it in await box.processes() if b"777" in it.command.argv]):
                await asyncio.sleep(0.01)
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running
            assert (await (await box.attach(found[0].pid)).wait()).signal == signal.SIGKILL

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
