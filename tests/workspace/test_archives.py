"""Trees in and out as tar archives, which Python's tarfile makes and reads."""

import gzip
import io
import os
import random
import tarfile

import pytest

from rig.api import refused
from rig.atespace import MIB
from rig.workspace import ODD_NAMES, pieces

TIME = 1_600_000_000


def entry(name, data=b"", **fields):
    info = tarfile.TarInfo(os.fsdecode(name))
    for field, value in ({"size": len(data), "mtime": TIME} | fields).items():
        setattr(info, field, value)
    return info, io.BytesIO(data)


def pack(*entries, form=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=form) as tar:
        for info, data in entries:
            tar.addfile(info, data)
    return buffer.getvalue()


def put(actor, path, archive, **fields):
    actor.call("WriteArchive", path=path, then=pieces(archive), **fields)


def get(actor, path):
    data = b"".join(chunk.data for chunk in actor.call("ReadArchive", path=path))
    return tarfile.open(fileobj=io.BytesIO(data))


def described(info):
    return info.type, info.mode, info.uid, info.gid, info.linkname, info.size, info.mtime


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT], ids=["pax", "gnu"])
def test_a_tree_comes_out_as_it_went_in(box, folder, form):
    large = random.Random(1).randbytes(3 * MIB + 1)
    entries = [
        entry("tree", type=tarfile.DIRTYPE, mode=0o750, uid=7, gid=8),
        entry("tree/empty", type=tarfile.DIRTYPE, mode=0o500),
        entry("tree/large", large, mode=0o755, uid=1000, gid=50),
        entry("tree/link", type=tarfile.SYMTYPE, mode=0o777, linkname="/" + "far/" * 50 + "away"),
        *(entry(b"tree/" + name, name) for name in ODD_NAMES),
    ]
    put(box, f"{folder}/new", pack(*entries, form=form), keep_owners=True)
    assert box.run("stat -c '%a %u %g %Y' new/tree/large", directory=folder) == f"755 1000 50 {TIME}"
    assert all(box.read(os.fsencode(f"{folder}/new/tree/") + name) == name for name in ODD_NAMES)

    tar = get(box, f"{folder}/new/tree")
    assert {it.name: described(it) for it in tar} == {it.name: described(it) for it, _ in entries}
    assert tar.extractfile("tree/large").read() == large


def test_entries_are_named_from_the_last_part_of_the_path(box, folder):
    box.write(f"{folder}/tree/file", "text")

    def names(path):
        return {os.path.normpath(name) for name in get(box, f"{folder}/{path}").getnames()} - {"."}

    assert names("tree") == names("tree/") == {"tree", "tree/file"}
    assert names("tree/.") == names("tree/file") == {"file"}


def test_an_archive_merges_into_a_directory_and_belongs_to_the_user(box, folder):
    box.write(f"{folder}/kept", "kept")
    box.write(f"{folder}/replaced", "old")
    hard = entry("hard", type=tarfile.LNKTYPE, linkname="replaced")
    put(box, folder, pack(entry("replaced", b"new", uid=7), entry("a/b", b"b", uid=7), hard), user="agent")
    owners = {os.path.basename(path): it.owner for path, it in box.files(folder, depth=2).items()}
    assert owners == {b"kept": "root"} | dict.fromkeys([b"replaced", b"a", b"b", b"hard"], "agent")
    assert box.run("cat kept replaced hard; stat -c ' %h' hard", directory=folder) == "keptnewnew 2"


def test_an_archives_names_stay_under_its_directory(box, folder):
    with refused("INVALID_ARGUMENT", ".."):
        put(box, f"{folder}/inside", pack(entry("../up", b"x")))
    put(box, f"{folder}/inside", pack(entry(f"{folder}/absolute", b"x")))
    assert box.read(f"{folder}/inside{folder}/absolute") == b"x"
    assert list(box.files(folder)) == [f"{folder}/inside".encode()]


def test_a_damaged_archive_is_refused(box, folder):
    whole = pack(entry("file", bytes(5000)))
    for damaged in (b"not an archive" * 100, whole[:2000], whole[: 512 + 5120], b"", gzip.compress(whole)):
        with refused("INVALID_ARGUMENT"):
            put(box, folder, damaged)
    with refused("INVALID_ARGUMENT", "/etc/passwd"):
        put(box, "/etc/passwd", whole)
