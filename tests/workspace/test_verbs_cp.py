"""`cp`, through the real program. Crafted archives are tested beside the unpacker."""

import io
import os
import random
import signal
import stat
import subprocess
import tarfile
from pathlib import Path

import pytest

from rig.atespace import MIB, Atespace, unique
from rig.cli import assert_failed, started
from rig.paths import BINARY
from rig.waiting import PATIENCE, until

ODD_NAMES = ["new\nline", "\udcff\udcfe", "\udcff" * 200, "-dash", "co:lon", "x" * 255]


@pytest.fixture(scope="module")
def box(server):
    space = Atespace(server)
    yield space.launch(name="box")
    space.empty()


@pytest.fixture
def there(box):
    """A new directory in the actor."""
    path = f"/root/{unique('copy')}"
    box.call("MakeDirectory", path=path)
    return path


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def cp(box, *words, **options):
    return box.server.cli("cp", "-a", box.ref["atespace"], *words, **options)


def describe(root):
    def one(path):
        found = path.lstat()
        if path.is_symlink():
            return os.readlink(path)
        contents = (found.st_nlink, path.read_bytes()) if path.is_file() else None
        return stat.filemode(found.st_mode), int(found.st_mtime), contents

    return {str(path.relative_to(root)): one(path) for path in Path(root).rglob("*")}


def test_a_tree_comes_back_as_it_went(box, there):
    deep = Path("tree", "d" * 120, "e" * 120)
    deep.mkdir(parents=True)
    for name in ODD_NAMES:
        Path("tree", name).write_bytes(os.fsencode(name))
    (deep / "big").write_bytes(random.Random(0).randbytes(5 * MIB + 1))
    (deep / "big").chmod(0o750)
    Path("tree/empty").touch()
    Path("tree/hard").hardlink_to(deep / "big")
    os.symlink("/no//where/.", "tree/soft")
    os.symlink("\udcff/" * 100, "tree/long")
    Path("tree/closed").mkdir(0o500)
    for path in (deep, deep / "big", "tree/closed"):
        os.utime(path, (1e9, 1e9))

    cp(box, "tree", f"box:{there}")
    assert box.read(f"{there}/tree/new\nline") == b"new\nline"
    cp(box, f"box:{there}/tree", "back")
    assert describe("back") == describe("tree")
    cp(box, f"box:{there}/tree/.", "contents")
    assert describe("contents") == describe("tree")


# Each side has the file `f`, the directory `d` with `x` in it, and the link `l` to `f`.
RULES = [
    ("f", "new", {"new": "f"}),
    ("f", "old", {"old": "f"}),
    ("f", "dir", {"dir/f": "f"}),
    ("d", "new", {"new/x": "x"}),
    ("d/.", "new/", {"new/x": "x"}),
    ("d/", "dir", {"dir/d/x": "x"}),
    ("d/.", "dir", {"dir/x": "x"}),
    ("l", "dir", {"dir/l": "-> f"}),
    ("-L l", "dir", {"dir/l": "f"}),
    ("-L to-d", "dir", {"dir/to-d/x": "x"}),
    ("to-d/.", "dir", {"dir/x": "x"}),
    ("f", "new/", "not an existing directory"),
    ("f", "missing/new", "no directory"),
    ("d", "old", "cannot replace a file"),
    ("absent", "new", "o such file"),
]


def lay_out(root):
    for name in ("from/f", "from/d/x", "to/old", "to/dir/kept"):
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(Path(name).name)
    Path(root, "from/l").symlink_to("f")
    Path(root, "from/to-d").symlink_to("d")


@pytest.mark.parametrize("direction", ["in", "out"])
@pytest.mark.parametrize(("source", "destination", "expected"), RULES)
def test_the_rules_are_dockers(box, there, direction, source, destination, expected):
    lay_out(".")
    cp(box, ".", f"box:{there}")
    *flags, source = source.split()
    sides = ("", f"box:{there}/") if direction == "in" else (f"box:{there}/", "")
    done = cp(box, *flags, f"{sides[0]}from/{source}", f"{sides[1]}to/{destination}", check=False)
    if isinstance(expected, str):
        assert_failed(done, expected)
        expected = {}
    else:
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")

    if direction == "in":
        files = box.files(f"{there}/to", depth=9).items()
        found = {
            os.path.relpath(path.decode(), f"{there}/to"): (
                b"-> " + info.link_target if info.link_target else box.read(path)
            ).decode()
            for path, info in files
            if not any(other.startswith(path + b"/") for other, _ in files)
        }
    else:
        found = {
            str(path.relative_to("to")): f"-> {path.readlink()}" if path.is_symlink() else path.read_text()
            for path in Path("to").rglob("*")
            if not path.is_dir()
        }
    assert found == {"old": "old", "dir/kept": "kept"} | expected


def test_a_dash_is_a_tar_archive(box, there):
    box.write(f"{there}/d/x", "text")
    archive = cp(box, f"box:{there}/d", "-", text=False).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert tar.extractfile("d/x").read() == b"text"
    cp(box, "-", f"box:{there}/d", input=archive, text=False)
    assert box.read(f"{there}/d/d/x") == b"text"
    assert_failed(cp(box, "-", f"box:{there}/absent", input="", check=False), "no directory")

    box.write(f"{there}/d/x", "newer")
    cut = cp(box, "-", f"box:{there}", input=archive[: archive.index(b"text") + 2], text=False, check=False)
    assert (cut.returncode, box.read(f"{there}/d/x")) == (1, b"newer")


def test_owners_go_in_but_no_privilege_comes_out(box, there):
    Path("f").touch()
    os.chown("f", 1234, 1235)
    for flags, owner in [((), (0, 0)), (("-u", "7:8"), (7, 8)), (("--archive",), (1234, 1235))]:
        cp(box, *flags, "f", f"box:{there}")
        info = box.stat(f"{there}/f")
        assert (info.uid, info.gid) == owner
    box.run(f"chmod 6777 {there}/f; mkfifo {there}/fifo")
    assert "left out" in cp(box, f"box:{there}", "out").stderr
    [copy] = Path("out").iterdir()
    assert (copy.stat().st_uid, stat.filemode(copy.stat().st_mode)) == (0, "-rwxr-xr-x")


def test_a_link_from_one_copy_does_not_steer_the_next(box, there):
    Path("outside").mkdir()
    box.run(["ln", "-s", Path("outside").absolute(), f"{there}/result"])
    cp(box, f"box:{there}/result", ".")
    box.run(f"rm {there}/result; mkdir {there}/result; touch {there}/result/planted")
    assert_failed(cp(box, f"box:{there}/result", ".", check=False), "is a link")
    assert_failed(cp(box, f"box:{there}/result", "result", check=False), "end it with /")
    assert os.listdir("outside") == []
    cp(box, f"box:{there}/result/planted", "result/")
    assert os.listdir("outside") == ["planted"]


@pytest.mark.parametrize("how", ["interrupt", "shrink"])
def test_a_copy_that_is_cut_leaves_the_old_file(box, there, how):
    box.run(f"truncate -s 8G {there}/huge")
    Path("old").write_text("old")
    words = "cp", "-a", box.ref["atespace"], f"box:{there}/huge", "old"
    with started(box.server, *words, stderr=subprocess.PIPE) as verb:
        until(lambda: len(os.listdir()) == 2, "the copy to begin")
        if how == "interrupt":
            verb.send_signal(signal.SIGINT)
        else:
            box.run(f"truncate -s 0 {there}/huge")
        assert verb.wait(PATIENCE) == 1
        assert "cannot copy" in verb.stderr.read()
    assert (os.listdir(), Path("old").read_text()) == (["old"], "old")
    box.run(f"rm {there}/huge")


def test_memory_does_not_grow_with_the_file(box, there):
    size = 256 * MIB
    with open("large", "wb") as file:
        file.truncate(size)
    for sides in [("large", f"box:{there}"), (f"box:{there}/large", "back")]:
        # A limit on its heap and its threads' stacks.
        limit = f"--data={size // 2}"
        box.server.cli(limit, BINARY, "cp", "-a", box.ref["atespace"], *sides, binary="prlimit")
    assert Path("back").stat().st_size == size
    box.run(f"rm {there}/large")
    Path("back").unlink()


def test_wrong_arguments_are_explained(box):
    Path("f").touch()
    for words, phrase in [
        (("f", "g"), "ACTOR:PATH"),
        (("box:/a", "box:/b"), "only one side"),
        (("f", "box:"), "give a path"),
        (("Notes:1", "box:/"), "put ./ before"),
        (("f", "nobody:/tmp/new"), "nobody"),
    ]:
        assert_failed(cp(box, *words, check=False), phrase)
