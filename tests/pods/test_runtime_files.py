"""Files through `hibernal-sandboxd`, by the published SDK and by plain HTTP."""

import asyncio
import contextlib
import datetime
import hashlib
import http.client
import io
import os
import re
import socket
import subprocess
from pathlib import Path
from urllib.parse import quote

import grpc
import pytest
from k8s_agent_sandbox.exceptions import SandboxRequestError
from k8s_agent_sandbox.watcher._watcher_stubs import watcher_pb2, watcher_pb2_grpc

from rig.pod_runtime import LOOPBACK
from rig.waiting import PATIENCE, until

both_apis = pytest.mark.parametrize("api", ["legacy", "sandboxd"])
BINARY = os.urandom(1 << 20) + b"\r\n--\r\n"
NAMES = ["a b", "é漢🙂", "50%", "%2F", "a+b&c=d?e#f", "x:move", 'say "hi"; ok', "~", "-rf", "a\\b", "n" * 255]


def refused(status, call, *arguments, **options):
    """The message of the error that an SDK call must get."""
    with pytest.raises(SandboxRequestError) as refusal:
        call(*arguments, **options)
    assert refusal.value.status_code == status, refusal.value.response.text
    message = refusal.value.response.text
    assert "/proc/self" not in message
    return message


def as_it_is(runtime, port, method, target):
    """The status for a target whose dots no client has tidied."""
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, runtime.ports[port])) as connection:
        connection.request(method, target)
        return connection.getresponse().status


def watch(runtime, path, recursive=False):
    """Its events, once it is in place."""
    request = watcher_pb2.WatchDirRequest(path=path, recursive=recursive)
    events = watcher_pb2_grpc.FileWatcherServiceStub(runtime.channel).WatchDir(request, timeout=PATIENCE)
    events.initial_metadata()
    return events


@both_apis
def test_files_are_written_read_and_listed(runtime, api):
    files = runtime.sandbox(api).files
    for content in (b"", BINARY, b"short"):
        for source in (content, io.BytesIO(content)):
            files.write("deep/er/file", source)
            assert files.read("deep/er/file") == content
    assert runtime.sh("cat deep/er/file; touch -d @1700000000.5 deep/er/file") == "short"
    [entry] = files.list("deep/er")
    assert (entry.name, entry.size, entry.type) == ("file", 5, "file")
    assert entry.modified == datetime.datetime.fromtimestamp(1700000000.5, datetime.UTC)
    assert entry.mode == {"legacy": None, "sandboxd": "0644"}[api]
    for root in (".", "/", ""):
        assert [(it.name, it.type) for it in files.list(root)] == [("deep", "directory")]
    assert [files.exists(it) for it in ("deep", "deep/er/file", "no", "deep/er/file/no")] == [1, 1, 0, 0]
    assert f"{runtime.root}/no" in refused(404, files.read, "no")
    refused(404, files.list, "no")
    refused(409, files.write, "deep", BINARY * 8)
    refused(400, files.write, "deep/er/file/below", b"")


@both_apis
def test_odd_names_survive(runtime, api):
    files = runtime.sandbox(api).files
    for name in NAMES:
        files.write(name, name)
        assert files.read(name) == name.encode()
    assert [it.name for it in files.list(".")] == sorted(NAMES) == sorted(runtime.sh("ls").splitlines())
    refused(400, files.write, "n" * 256, b"")


@both_apis
def test_the_asyncio_sdk_works_too(runtime, api):
    async def use():
        async with runtime.async_sandbox(api) as sandbox:
            await asyncio.gather(*(sandbox.files.write(f"d/{name}", io.BytesIO(BINARY)) for name in NAMES))
            assert [it.name for it in await sandbox.files.list("d")] == sorted(NAMES)
            assert await sandbox.files.read("d/a b") == BINARY
            assert not await sandbox.files.exists("no")
            assert (await sandbox.commands.run("wc -c 'd/a b'")).stdout == f"{len(BINARY)} d/a b\n"
            if api == "sandboxd":
                async with await sandbox.commands.start("exec sleep 1000") as process:
                    await process.signal("SIGTERM")
                    assert [it.exit_code async for it in process.events()] == [-1]

    asyncio.run(use())


def test_absolute_paths_name_the_root_for_sandboxd_and_start_at_it_for_legacy(runtime):
    new, old = runtime.sandbox().files, runtime.sandbox("legacy").files
    new.write(f"{runtime.root}/a", b"1")
    old.write("/b", b"2")
    assert (new.read(f"{runtime.root}/b"), old.read("/a"), old.exists("/a")) == (b"2", b"1", True)
    refused(403, new.read, "/etc/passwd")
    refused(403, new.write, f"{runtime.root}-sibling/a", b"")


def test_nothing_outside_the_root_is_reached(runtime):
    runtime.sh("""
        mkdir -p ../outside in && echo secret >../outside/file && echo own >in/file
        ln -s ../outside up && ln -s "$(realpath ../outside)" absolute && ln -s ../outside/file file
        ln -s ../outside/new dangling && ln -s up chain && ln -s /proc/self/root magic
    """)
    new, old = runtime.sandbox().files, runtime.sandbox("legacy").files
    for path in ("up/file", "absolute/file", "file", "dangling", "chain/a/b", "magic/etc/passwd"):
        for files in (new, old):
            assert "leads out of" in refused(403, files.write, path, b"changed")
            for call in (files.read, files.list, files.exists):
                refused(403, call, path)
        refused(403, new.write, path, b"changed", append=True)
        refused(403, new.mkdir, path, parents=True)
        refused(403, new.copy, path, "copy")
    for path in ("up/file", "absolute/new"):
        refused(403, new.delete, path)
        refused(403, new.move, path, "moved")
        refused(403, new.move, "in/file", path, overwrite=True)
    for path in ("../outside/file", "in/../../outside/file", "missing/../../outside/file"):
        refused(403, new.copy, "in/file", path, overwrite=True)
        refused(403, old.write, path, b"changed", allow_unsafe_paths=True)
        for spelling in (path, quote(path, safe=""), path.replace(".", "%2e")):
            assert as_it_is(runtime, "legacy", "GET", f"/download/{spelling}") == 403
            for method in ("GET", "HEAD", "PUT", "DELETE"):
                assert as_it_is(runtime, "rest", method, f"/v1/files/{spelling}") == 403
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        next(watch(runtime, "up"))

    links = ["absolute", "chain", "dangling", "file", "magic", "up"]
    assert [(it.name, it.type, it.size) for it in new.list(".") if it.name != "in"] == [
        (name, "file", 0) for name in links
    ]
    for name in links:
        new.delete(name, recursive=True)
    assert runtime.sh("ls -A . ../outside; cat ../outside/file") == ".:\nin\n\n../outside:\nfile\nsecret\n"


def test_links_that_stay_inside_are_followed(runtime):
    runtime.sh(
        'mkdir -p a/b && ln -s "$PWD/a" absolute && ln -s ../../absolute/new a/b/link && ln -s loop loop'
    )
    files = runtime.sandbox().files
    files.write("absolute/b/link", b"1")
    assert runtime.sh("cat a/new; test -L a/b/link") == "1"
    assert [it.type for it in files.list(".")] == ["directory", "directory", "file"]
    refused(400, files.read, "loop")


def test_a_directory_swapped_for_a_link_during_an_upload_redirects_nothing(runtime):
    def body():
        yield b"first"
        until(lambda: runtime.sh("ls -A in"), "the upload to begin")
        runtime.sh("mkdir -p ../elsewhere && mv in moved && ln -s ../elsewhere in")
        yield b" second"

    runtime.sh("mkdir in")
    assert runtime.rest.put("/v1/files/in/file", content=body()).status_code == 204
    assert runtime.sh("cat moved/file; ls -A ../elsewhere") == "first second"


def test_an_upload_that_is_cut_leaves_the_old_file(runtime):
    runtime.sh("printf old >file")
    with socket.create_connection((LOOPBACK, runtime.ports["rest"])) as connection:
        connection.sendall(b"PUT /v1/files/file HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nnew")
        until(lambda: runtime.sh("ls -A") != "file\n", "the upload to begin")
    until(lambda: runtime.sh("ls -A") == "file\n", "the upload to be dropped")
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="file"\r\n\r\nnew and cut'
    reply = runtime.legacy.post(
        "/upload", content=form, headers={"content-type": "multipart/form-data; boundary=b"}
    )
    assert (reply.status_code, reply.json()["message"]) == (400, "the form ends early")
    assert runtime.sh("cat file") == "old"


def test_modes_appending_and_creating_only(runtime):
    files = runtime.sandbox().files
    assert runtime.rest.put("/v1/files/a?mode=0757", files={"file": ("ignored", b"1")}).status_code == 204
    files.write("a", b"2", append=True)
    assert runtime.sh("cat a; stat -c ' %a' a") == "12 757\n"
    runtime.sandbox("legacy").files.write("a", b"3")
    assert runtime.sh("cat a; stat -c ' %a' a") == "3 757\n"
    files.write("a", b"4")
    files.write("new/b", b"5", append=True)
    files.write("c", b"6", create_only=True)
    refused(412, files.write, "c", BINARY, create_only=True)
    assert runtime.sh("cat a new/b c; stat -c %a a new/b c") == "456644\n644\n644\n"
    assert runtime.rest.head("/v1/files/a").headers["content-length"] == "1"


def test_of_two_that_create_a_file_the_later_to_finish_loses(runtime):
    def body():
        yield b"slow"
        until(lambda: runtime.sh("ls -A"), "the upload to begin")
        runtime.sh("printf quick >file")

    assert (
        runtime.rest.put("/v1/files/file", content=body(), headers={"if-none-match": "*"}).status_code == 412
    )
    assert runtime.sh("ls -A; cat file") == "file\nquick"


def test_directories_are_made_copied_moved_and_deleted(runtime):
    files = runtime.sandbox().files
    refused(404, files.mkdir, "a/b")
    for parents in (True, True, False):
        files.mkdir("a/b", parents=parents)
    runtime.sh("echo 1 >a/b/f && chmod 750 a/b/f && ln -s /etc a/link && chmod 555 a/b && echo 2 >g")
    refused(409, files.mkdir, "g")

    files.copy("a", "new/x:y")
    files.move("new/x:y", "c")
    assert runtime.sh("cat c/b/f; stat -c %a c/b c/b/f; readlink c/link; ls -A new") == "1\n555\n750\n/etc\n"
    for transfer in (files.move, files.copy):
        refused(404, transfer, "no", "x")
        refused(409, transfer, "g", "a/b/f")
        refused(409, transfer, "g", "new", overwrite=True)
        refused(409, transfer, "a", "g", overwrite=True)
        refused(400, transfer, "a", "a/inside/deep")
    files.copy("a/b/f", "g", overwrite=True)
    files.write("h", b"replaced")
    files.move("g", "h", overwrite=True)
    assert runtime.sh("cat h; chmod -R u+w .") == "1\n"

    assert "CONFLICT" in refused(409, files.delete, "a")
    for name, recursive in [("a", True), ("c", True), ("new", False), ("h", False)]:
        files.delete(name, recursive=recursive)
    refused(404, files.delete, "a")
    assert files.list(".") == []


def test_what_cannot_be_read_is_refused_at_once(runtime):
    runtime.sh("mkfifo pipe; mkdir d; touch d/shut; chmod 0 d/shut")
    files = runtime.sandbox().files
    assert "not a regular file" in refused(400, files.read, "pipe")
    refused(409, files.write, "pipe", b"", append=True)
    assert f"{runtime.root}/d/shut" in refused(403, files.read, "d/shut")
    assert f"{runtime.root}/d/shut" in refused(403, files.copy, "d", "e")
    refused(404, runtime.sandbox("legacy").files.read, "d")
    assert runtime.sh("ls -A") == "d\npipe\n"


def test_bad_requests_name_their_fault(start_runtime):
    runtime = start_runtime()
    rest, legacy = runtime.rest, runtime.legacy
    for reply, status, phrase in [
        (rest.put("/v1/files/a?mode=4755"), 400, "mode"),
        (rest.put("/v1/files/a?mode=rw"), 400, "mode"),
        (rest.put("/v1/files/a?append=maybe"), 400, "append"),
        (rest.put("/v1/files/a?type=link"), 400, "type"),
        (rest.put("/v1/files/a", headers={"if-none-match": '"tag"'}), 400, "If-None-Match"),
        (rest.put("/v1/files/a", files={"other": b""}), 400, "no part named `file`"),
        (rest.put("/v1/files/a%00b"), 400, "a\\0b"),
        (rest.get("/v1/files/" + "a/" * 2100), 400, "4096"),
        (rest.delete("/v1/files/?recursive=true"), 400, "root"),
        (rest.post("/v1/files/a:link"), 400, ":move"),
        (rest.post("/v1/files/a:move"), 400, "destination"),
        (rest.patch("/v1/files/a"), 405, "PATCH"),
        (rest.get("/v2"), 404, "/v2"),
        (legacy.post("/upload", content=b"raw"), 400, "boundary"),
        (legacy.post("/upload", files={"file": (None, b"")}), 400, "no file name"),
        (legacy.post("/execute", content=b"{"), 400, "cannot read"),
        (legacy.post("/execute", json={}), 400, "command"),
        (legacy.post("/execute", json={"command": "true", "timeout_seconds": 0}), 400, "timeout_seconds"),
        (legacy.post("/execute", json={"command": "x" * (9 << 20)}), 400, "8 MiB"),
        (legacy.get("/execute"), 405, "GET"),
    ]:
        assert reply.status_code == status, reply.url
        assert phrase in reply.json()["message"]
        assert re.fullmatch("[A-Z_]+", reply.json()["code"])
    assert list(runtime.root.iterdir()) == []


def test_a_move_crosses_volumes_and_a_full_one_loses_nothing(start_runtime):
    runtime = start_runtime()
    files, volume = runtime.sandbox().files, runtime.root / "volume"
    volume.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", volume], check=True)
    try:
        files.write("tree/file", b"old")
        files.move("tree", "volume/tree")
        refused(507, files.write, "volume/tree/file", BINARY)
        assert runtime.sh("find -type f; cat volume/tree/file") == "./volume/tree/file\nold"
    finally:
        subprocess.run(["umount", "--lazy", volume], check=True)


@both_apis
def test_a_large_file_streams_both_ways(start_runtime, tmp_path, api):
    runtime, original, copy = start_runtime(), tmp_path / "original", tmp_path / "copy"
    original.write_bytes(BINARY * 100)
    files = runtime.sandbox(api).files
    with original.open("rb") as source, copy.open("wb") as destination:
        files.write("large", source)
        files.read_to("large", destination)
    assert len({hashlib.sha1(it.read_bytes()).digest() for it in (original, copy)}) == 1
    peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{runtime.process.pid}/status").read_text())
    assert int(peak[1]) < 50_000


def test_a_watch_tells_of_each_kind_of_change_and_of_its_end(runtime):
    def expect(*wanted):
        """Others may come between."""
        for kind, path in wanted:
            number = watcher_pb2.FileEventType.Value(f"FILE_EVENT_TYPE_{kind}")
            found = next(it for it in events if (it.type, it.path) == (number, path))
        return found

    runtime.sh("mkdir -p top/old; touch file")
    events = watch(runtime, "top", recursive=True)
    runtime.sandbox().files.write("top/upload", b"")
    assert next(events).path == "top/upload"
    runtime.sh("cd top/old; echo 1 >a; chmod 600 a; mv a b; rm b; mkdir -p ../new/deep; touch ../new/deep/c")
    expect(*((kind, "top/old/a") for kind in ("CREATE", "WRITE", "CHMOD", "RENAME")))
    expect(("CREATE", "top/old/b"), ("REMOVE", "top/old/b"), ("CREATE", "top/new/deep/c"))
    runtime.sh("rm -r top")
    assert "removed" in expect(("ERROR", "top")).error
    assert list(events) == []
    for path, code in [("no", "NOT_FOUND"), ("file", "INVALID_ARGUMENT")]:
        with pytest.raises(grpc.RpcError, match=code):
            next(watch(runtime, path))


def test_the_sdk_watches(runtime, background):
    runtime.sh("mkdir below")
    with contextlib.closing(runtime.sandbox().watcher.watch()) as events:
        first = background(next, events)
        until(lambda: runtime.sh("touch below/unseen seen; rm seen") or first.done(), "an event")
        assert first.result().path == "seen"
