"""Reading, writing, listing, moving, removing and watching files."""

import itertools
import os
import random
import time
import zlib

import pytest

from rig.api import refused, workspace
from rig.atespace import MIB
from rig.layouts import derive
from rig.memory import MemoryWatch
from rig.waiting import until
from rig.workspace import ODD_NAMES, Upload

LARGE_MIB = int(os.environ.get("HIBERNAL_LARGE_FILE_MIB", "512"))
FILE, DIRECTORY, OTHER = workspace.FILE_KIND_FILE, workspace.FILE_KIND_DIRECTORY, workspace.FILE_KIND_OTHER


def listed(box, folder, **fields):
    return sorted(os.path.relpath(os.fsdecode(path), folder) for path in box.files(folder, **fields))


@pytest.mark.parametrize("size", [0, 1, 256 * 1024, 3 * MIB + 1])
def test_what_is_written_is_what_commands_and_reads_see(box, folder, size):
    data, path = random.Random(size).randbytes(size), f"{folder}/new/parents/file"
    info = box.write(path, data)
    assert (info.path, info.kind, info.size, info.mode) == (path.encode(), FILE, size, 0o644)
    assert (info.uid, info.gid, info.owner, info.group) == (0, 0, "root", "root")
    assert info.modify_time.seconds == pytest.approx(time.time(), abs=60)
    assert box.stat(path) == info
    assert box.exec(["cat", path]).finish().stdout == data
    chunks = [chunk.data for chunk in box.call("ReadFile", path=path)]
    assert b"".join(chunks) == data
    assert all(len(chunk) < 256 * 1024 for chunk in chunks)


def test_one_message_can_write_four_mebibytes(box, folder):
    data = random.Random(1).randbytes(4 * MIB)
    box.call("WriteFile", path=f"{folder}/file", data=data, last=True)
    assert box.read(f"{folder}/file") == data


def test_a_part_can_be_read(box, folder):
    box.write(path := f"{folder}/file", "0123456789")
    parts = {(3, 0): b"3456789", (3, 2): b"34", (8, 50): b"89", (50, 0): b""}
    assert {at: box.read(path, offset=at[0], length=at[1]) for at in parts} == parts
    for field in ("offset", "length"):
        with refused("INVALID_ARGUMENT", field):
            box.read(path, **{field: -1})
    assert box.read("/proc/version").startswith(b"Linux")


def test_a_write_keeps_the_mode_unless_it_gives_one(box, folder):
    path = f"{folder}/file"
    assert [box.write(path, "text", mode=mode).mode for mode in (0o777, 0, 0o600)] == [0o777, 0o777, 0o600]
    with refused("INVALID_ARGUMENT", "mode"):
        box.write(path, "", mode=0o100644)


def test_attributes_are_replaced_together_and_kept_by_snapshots(space):
    actor = space.launch()
    for path in ("/root/file", "/data/file"):
        actor.write(path, "", attributes={"old": b"gone"})
        assert actor.write(path, "", attributes={"a": b"\xff", "b": b""}).attributes == {
            "a": b"\xff",
            "b": b"",
        }
    with refused("INVALID_ARGUMENT", "attributes"):
        actor.write("/root/file", "", attributes={"a": bytes(4097)})
    # Within the limit, and yet more than ext4 has room for.
    with refused("RESOURCE_EXHAUSTED"):
        actor.write("/root/file", "new", attributes={"c": bytes(4095)})
    assert actor.read("/root/file") == b""
    [clone] = actor.fork("clone")
    for path in ("/root/file", "/data/file"):
        assert clone.stat(path).attributes == {"a": b"\xff", "b": b""}


def test_what_a_call_creates_belongs_to_its_user(box, folder):
    box.write(f"{folder}/a/file", "", user="agent")
    box.call("MakeDirectory", path=f"{folder}/b/inner", user="agent")
    owners = {(it.uid, it.gid, it.owner, it.group) for it in box.files(folder, depth=2).values()}
    assert owners == {(1000, 1001, "agent", "agents")}
    assert box.stat(folder).owner == "root"
    nameless = box.write(f"{folder}/secret", "read as root", user="7:8", mode=0o600)
    assert (nameless.uid, nameless.gid, nameless.owner, nameless.group) == (7, 8, "", "")
    assert box.read(f"{folder}/secret", user="agent") == b"read as root"
    assert box.write("~/note", "", user="agent").path == b"/home/agent/note"
    with refused("NOT_FOUND", "stranger"):
        box.write(f"{folder}/file", "", user="stranger")


def test_a_link_is_described_and_written_through(box, folder):
    box.run(
        "echo text >file; ln -s file link; ln -s . here; ln -s gone broken; mkfifo fifo", directory=folder
    )
    expected = {
        "file": (FILE, b""),
        "link": (FILE, b"file"),
        "here": (DIRECTORY, b"."),
        "broken": (workspace.FILE_KIND_UNSPECIFIED, b"gone"),
        "fifo": (OTHER, b""),
    }
    found = {name: box.stat(f"{folder}/{name}") for name in expected}
    assert {name: (it.kind, it.link_target) for name, it in found.items()} == expected
    assert box.files(folder, depth=5) == {it.path: it for it in found.values()}
    assert (found["link"].path, found["link"].size) == (f"{folder}/link".encode(), 5)

    box.write(f"{folder}/link", "new")
    assert (box.read(f"{folder}/file"), box.stat(f"{folder}/link").link_target) == (b"new", b"file")
    box.call("RemoveFile", path=f"{folder}/here", recursive=True)
    assert listed(box, folder) == ["broken", "fifo", "file", "link"]


def test_a_listing_goes_as_deep_as_it_is_asked(box, folder):
    assert listed(box, folder) == []
    box.write(f"{folder}/a/b/c", "")
    assert [listed(box, folder, depth=depth) for depth in (0, 1, 2, 9)] == [
        *(["a"], ["a"], ["a", "a/b"], ["a", "a/b", "a/b/c"])
    ]


def test_a_long_listing_comes_in_parts(box, folder):
    names = [f"{number:0200}" for number in range(1500)]
    box.run("seq 0 1499 | xargs printf '%0200d\n' | xargs touch", directory=folder)
    parts = list(box.call("ListFiles", path=folder))
    assert len(parts) > 1
    assert sorted(os.path.basename(it.path).decode() for part in parts for it in part.files) == names


def test_a_move_replaces_makes_parents_and_crosses_volumes(box, folder):
    box.write(f"{folder}/a", "first")
    box.write(f"{folder}/b", "second", mode=0o751, user="agent")
    assert box.call("MoveFile", path=f"{folder}/b", destination=f"{folder}/a").size == 6
    moved = box.call("MoveFile", path=f"{folder}/a", destination=f"{folder}/tree/inner/a")
    assert moved.path == f"{folder}/tree/inner/a".encode()
    box.run(["ln", "-s", "inner/a", f"{folder}/tree/link"])

    assert box.call("MoveFile", path=f"{folder}/tree", destination=f"/data{folder}").kind == DIRECTORY
    link = box.stat(f"/data{folder}/link")
    assert (link.link_target, link.mode, link.owner) == (b"inner/a", 0o751, "agent")
    assert listed(box, folder) == []
    box.call("MoveFile", path=f"/data{folder}/inner/a", destination=f"{folder}/back")
    assert (box.read(f"{folder}/back"), listed(box, f"/data{folder}/inner")) == (b"second", [])


def test_a_directory_of_the_image_can_be_moved(space):
    actor = space.launch()
    config = actor.read("/etc/nginx/nginx.conf")
    actor.call("MoveFile", path="/etc/nginx", destination="/etc/moved")
    actor.suspend_to("LOCAL")
    assert actor.read("/etc/moved/nginx.conf") == config
    assert b"/etc/nginx" not in actor.files("/etc")


def test_a_full_directory_is_removed_only_on_request(box, folder):
    box.write(f"{folder}/full/inner/file", "")
    assert box.call("MakeDirectory", path=f"{folder}/empty").kind == DIRECTORY
    box.call("RemoveFile", path=f"{folder}/empty")
    with refused("FAILED_PRECONDITION"):
        box.call("RemoveFile", path=f"{folder}/full")
    assert listed(box, folder) == ["full"]
    box.call("RemoveFile", path=f"{folder}/full", recursive=True)
    assert listed(box, folder) == []


@pytest.mark.parametrize(
    ("rpc", "path", "code"),
    [
        *((rpc, "/missing", "NOT_FOUND") for rpc in ("ReadFile", "StatFile", "ListFiles", "RemoveFile")),
        *((rpc, "/missing", "NOT_FOUND") for rpc in ("MoveFile", "WatchFiles", "ReadArchive")),
        *((rpc, "/etc", "INVALID_ARGUMENT") for rpc in ("ReadFile", "WriteFile")),
        *((rpc, "/dev/zero", "INVALID_ARGUMENT") for rpc in ("ReadFile", "WriteFile")),
        *((rpc, "/etc/passwd", "INVALID_ARGUMENT") for rpc in ("ListFiles", "WatchFiles", "MakeDirectory")),
        ("MakeDirectory", "/etc", "ALREADY_EXISTS"),
        *((rpc, "/.hibernal/actor/name", "PERMISSION_DENIED") for rpc in ("WriteFile", "RemoveFile")),
    ],
)
def test_a_refusal_names_the_path(box, rpc, path, code):
    fields = {"WriteFile": {"last": True}, "MoveFile": {"destination": "/tmp/moved"}}.get(rpc, {})
    with refused(code, path):
        list(box.call(rpc, path=path, **fields))


def test_a_path_that_cannot_be_one_is_invalid(box, folder):
    box.run("mkfifo fifo; ln -s loop loop", directory=folder)
    for path in ("", "/a\0b", "/" + "x" * 256, "/x" * 3000, f"{folder}/fifo", f"{folder}/loop"):
        with refused("INVALID_ARGUMENT"):
            box.read(path)
    with refused("INVALID_ARGUMENT", "/etc/passwd", "not a directory"):
        box.write("/etc/passwd/below", "")


def test_odd_names_stay_as_they_are(box, folder):
    paths = {os.fsencode(folder) + b"/" + name: name for name in ODD_NAMES}
    for path, name in paths.items():
        assert box.write(path, name).path == path
    assert {path: box.read(path) for path in box.files(folder)} == paths
    for path, name in paths.items():
        assert box.exec(["cat", path]).finish().stdout == name
        assert box.call("MoveFile", path=path, destination=path[:-1] + b"\xfd").size == len(name)
        box.call("RemoveFile", path=path[:-1] + b"\xfd")
    assert listed(box, folder) == []
    with refused("NOT_FOUND"):
        box.stat(b"/missing-\xff\n")


def test_a_write_that_is_cancelled_or_unfinished_leaves_the_old_file(box, folder):
    box.write(path := f"{folder}/file", "old")
    upload = Upload(box, path)
    upload.send(bytes(2 * MIB))
    upload.wait_until_begun()
    assert box.read(path) == b"old"
    upload.call.cancel()
    for target in (path, f"{folder}/new"):
        with refused("INVALID_ARGUMENT", "last"):
            box.call("WriteFile", path=target, data=b"new")
    until(lambda: listed(box, folder) == ["file"], "the unfinished writes to go")
    assert box.read(path) == b"old"


def test_of_writes_at_once_one_wins_whole(box, folder, background):
    versions = [bytes([number]) * (MIB + number) for number in range(8)]
    for write in [background(box.write, f"{folder}/new/file", data) for data in versions]:
        write.result()
    assert box.read(f"{folder}/new/file") in versions
    assert listed(box, f"{folder}/new") == ["file"]


def test_a_full_disk_fails_the_write_and_nothing_else(space):
    actor = space.cold_actor(space.guest(), limits={"disk_bytes": 16 * MIB})
    for path in ("/root/file", "/data/file"):
        actor.write(path, "old")
        with refused("RESOURCE_EXHAUSTED", path):
            actor.write(path, b"x" * (32 * MIB))
        assert (actor.read(path), listed(actor, os.path.dirname(path))) == (b"old", ["file"])

    assert b"No space left" in actor.exec("cat /dev/urandom >/data/ballast").finish().stderr
    assert actor.run("cat /data/file") == "old"
    actor.call("RemoveFile", path="/data/ballast")
    assert actor.write("/data/file", b"x" * (4 * MIB)).size == 4 * MIB


def test_an_image_with_no_shell_needs_none_and_gives_the_defaults(server, space, tmp_path):
    # What is left is one program, which prints ids, and no /etc/passwd.
    bare = "mv bin/busybox id && find . -mindepth 1 ! -path ./id -delete"
    layout = derive(tmp_path / "bare", ["user=1000:1001", "workingdir=/work"], bare)
    actor = space.launch(image={"reference": server.image(layout)})
    with refused("NOT_FOUND", "/bin/sh"):
        actor.run("true")
    assert actor.run(["/id", "-u"]) == "1000"
    info = actor.write("a/file", "text")
    assert (info.path, info.uid, info.gid) == (b"/work/a/file", 1000, 1001)
    actor.suspend_to("LOCAL")
    actor.call(
        "WriteArchive", path="/copy", then=({"data": it.data} for it in actor.call("ReadArchive", path="a"))
    )
    actor.call("MoveFile", path="/copy/a", destination="b")
    actor.call("RemoveFile", path="a", recursive=True)
    assert (listed(actor, "/work", depth=2), actor.read("b/file")) == (["b", "b/file"], b"text")


@pytest.mark.timeout(240 + LARGE_MIB // 4)
def test_a_large_file_goes_in_and_out_in_bounded_memory(space):
    size, timeout = LARGE_MIB * MIB, 60 + LARGE_MIB // 8
    actor = space.cold_actor(space.guest(), limits={"memory_bytes": 128 * MIB, "disk_bytes": 2 * size})
    actor.resume()
    block, sent, received = random.Random(1).randbytes(MIB - 8), 0, 0

    def pieces():
        nonlocal sent
        for number in range(LARGE_MIB):
            sent = zlib.crc32(data := number.to_bytes(8) + block, sent)
            yield {"data": data, "last": number == LARGE_MIB - 1}

    with MemoryWatch(actor) as growth:
        assert actor.call("WriteFile", path="/data/large", then=pieces(), timeout=timeout).size == size
        for chunk in actor.call("ReadFile", path="/data/large", timeout=timeout):
            received = zlib.crc32(chunk.data, received)
    print(f"server's peak {growth.server_peak}, up by {growth.server}; sandbox up by {growth.sandbox}")
    assert received == sent
    assert actor.read("/data/large", offset=size - MIB, length=8) == (LARGE_MIB - 1).to_bytes(8)
    assert max(growth.server, growth.sandbox) < 48 * MIB


# Watching


class Watch:
    def __init__(self, actor, path, **fields):
        self.stream = actor.call("WatchFiles", path=path, **fields)
        assert not next(self.stream).changes
        self.changes = itertools.chain.from_iterable(each.changes for each in self.stream)

    def up_to(self, kind, name):
        """The changes that come before this one, without repeats. It is left in `last`."""
        seen = []
        for each in self.changes:
            self.last = each
            change = workspace.FileChangeKind.Name(self.last.kind).rpartition("_")[2], self.last.name
            if change == (kind, name):
                return [it for it, _ in itertools.groupby(seen)]
            seen.append(change)
        raise AssertionError(f"the watch ended after {seen}")


def test_a_watch_tells_each_kind_of_change(box, folder):
    box.call("MakeDirectory", path=f"{folder}/below")
    watch = Watch(box, folder)
    box.run("echo a >a; chmod 600 a; mv a b; rm b; echo >below/unseen; mkdir end", directory=folder)
    assert watch.up_to("CREATE", b"end") == [
        *(("CREATE", b"a"), ("WRITE", b"a"), ("ATTRIBUTES", b"a")),
        *(("RENAME", b"a"), ("CREATE", b"b"), ("REMOVE", b"b")),
    ]
    assert not watch.last.HasField("info")
    watch.stream.cancel()


def test_a_watch_sees_a_write_by_its_own_name_only(box, folder):
    watch = Watch(box, folder, include_info=True)
    box.write(os.fsencode(folder) + b"/odd\xff\n", "text")
    assert {name for _, name in watch.up_to("WRITE", b"odd\xff\n")} <= {b"odd\xff\n"}
    assert watch.last.info.size == 4
    watch.stream.cancel()


def test_a_recursive_watch_follows_new_and_moved_directories(box, folder):
    box.call("MakeDirectory", path=f"{folder}/old/inner")
    watch = Watch(box, folder, recursive=True)
    box.run("echo >old/inner/a; mkdir -p new/inner; echo >new/inner/b", directory=folder)
    assert ("WRITE", b"old/inner/a") in watch.up_to("CREATE", b"new/inner/b")
    box.run("mv old moved", directory=folder)
    watch.up_to("CREATE", b"moved")
    box.run("rm moved/inner/a", directory=folder)
    watch.up_to("REMOVE", b"moved/inner/a")
    watch.stream.cancel()


def test_a_watch_outlasts_a_checkpoint_and_ends_with_a_suspend(space):
    actor = space.launch()
    watch = Watch(actor, "/data")
    actor.checkpoint()
    actor.run("mkdir /data/after")
    assert watch.up_to("CREATE", b"after") == []
    actor.suspend()
    with refused("UNAVAILABLE"):
        list(watch.changes)
