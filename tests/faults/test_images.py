"""Images built to escape or to explode, beside an actor. The image crate's tests have more kinds."""

import gzip
import hashlib
import json
import os
import shutil
import subprocess
import tarfile

import pytest

from rig.api import refused
from rig.atespace import MIB, Atespace
from rig.layouts import archive, derive
from rig.neighbour import Neighbour
from rig.paths import IMAGES
from rig.server import Server

DISK_MIB = 256


def entry(name, kind=tarfile.REGTYPE, link="", data=b"", **pax):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.size, info.mode, info.pax_headers = kind, str(link), len(data), 0o755, pax
    return info.tobuf() + data + bytes(-len(data) % 512)


def symlink(name, target):
    return entry(name, tarfile.SYMTYPE, target)


def holes(name, size):
    return entry(name, **{"GNU.sparse.size": str(size), "GNU.sparse.map": "0,0"})


def with_layers(layout, *layers):
    """The static image, under layers that are given as bytes."""
    shutil.copytree(IMAGES / "static", layout)

    def digest(data):
        return f"sha256:{hashlib.sha256(data).hexdigest()}"

    def path(descriptor):
        return layout / "blobs" / descriptor["digest"].replace(":", "/")

    def store(data):
        path(descriptor := {"digest": digest(data), "size": len(data)}).write_bytes(data)
        return descriptor

    index = json.loads((layout / "index.json").read_text())
    manifest = json.loads(path(index["manifests"][0]).read_text())
    config = json.loads(path(manifest["config"]).read_text())
    for layer in layers:
        config["rootfs"]["diff_ids"].append(digest(layer))
        kind = {"mediaType": "application/vnd.oci.image.layer.v1.tar+gzip"}
        manifest["layers"].append(kind | store(gzip.compress(layer, 1)))
    manifest["config"] |= store(json.dumps(config).encode())
    index["manifests"][0] |= store(json.dumps(manifest).encode())
    (layout / "index.json").write_text(json.dumps(index))
    return layout


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    """A server whose images have a small disk. Its neighbour, and the image that that has."""
    data_dir = tmp_path_factory.mktemp("cramped") / "data"
    (images := data_dir / "images").mkdir(parents=True)
    options = f"size={DISK_MIB}m,nr_inodes=4000,mode=700"
    server = Server(data_dir, "--pool-memory", "0")
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", images], check=True)
    with server:
        try:
            server.start()
            yield server, Neighbour(Atespace(server).cold_actor())
            server.stop()
        finally:
            subprocess.run(["umount", "--lazy", images], check=True)


BOMBS = {
    "zeroes": (lambda: [entry("zeroes", data=bytes(DISK_MIB * MIB))], "RESOURCE_EXHAUSTED", "MiB are kept"),
    "pieces": (
        lambda: [b"".join(entry(f"{n}", data=bytes(MIB // 4)) for n in range(DISK_MIB * 4))],
        *("RESOURCE_EXHAUSTED", "MiB are kept"),
    ),
    "entries": (
        lambda: [b"".join(entry(f"{n}") for n in range(4000))],
        *("RESOURCE_EXHAUSTED", "inodes are kept"),
    ),
    "holes": (lambda: [holes("holes", 1 << 40)], "INVALID_ARGUMENT", "unpacked bytes"),
    "depth": (lambda: [entry("d/" * 300 + "file")], "INVALID_ARGUMENT", "256 levels"),
    "maze": (
        lambda: [symlink("maze", "etc/../" * 500 + "etc"), entry("maze/file")],
        *("INVALID_ARGUMENT", "256 parts"),
    ),
    "layers": (lambda: [b""] * 128, "INVALID_ARGUMENT", "the limit is 128"),
}


@pytest.mark.parametrize(
    "bomb",
    [pytest.param(it, marks=[pytest.mark.full] * (it in ("pieces", "depth", "layers"))) for it in BOMBS],
)
def test_an_image_that_would_explode_is_refused_and_leaves_nothing(cramped, tmp_path, bomb):
    (server, neighbour), (layers, code, text) = cramped, BOMBS[bomb]
    before = os.statvfs(server.data_dir / "images")
    with refused(code, text):
        server.api.ImportImage(*archive(with_layers(tmp_path / "bomb", *layers())))
    assert os.statvfs(server.data_dir / "images") == before
    neighbour.assert_healthy()


def test_a_hard_link_does_not_fill_the_holes_of_a_file_below(cramped, tmp_path):
    server, neighbour = cramped
    layers = holes("holes", 50 << 30), entry("twin", tarfile.LNKTYPE, "holes")
    space = neighbour.actor.server.shared
    actor = space.cold_actor(space.shell(image=server.image(with_layers(tmp_path / "twins", *layers))))
    assert actor.sh("stat -c '%s %h' /twin") == f"{50 << 30} 2"
    neighbour.assert_healthy()


def test_a_pull_stops_short_of_the_disks_end(cramped, registry, tmp_path):
    server, neighbour = cramped
    image = registry.push(derive(tmp_path / "big", script="head -c 20M /dev/urandom >noise"), "big")
    disk = os.statvfs(images := server.data_dir / "images")
    with (ballast := images / "ballast").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, disk.f_bavail * disk.f_frsize - 25 * MIB)
    with refused("RESOURCE_EXHAUSTED", "MiB are kept"):
        list(server.api.PullImage(reference=image))
    # A batch waits for room, but not for this kind.
    launch = {"actor": {"metadata": server.shared.named("big")}, "image": {"reference": image}}
    [result] = server.api.LaunchActors(actors=[launch])
    assert "MiB are kept" in result.message
    assert shutil.disk_usage(images).free > 24 * MIB
    neighbour.assert_healthy()
    ballast.unlink()
    assert list(server.api.PullImage(reference=image))[-1].image.reference == image


def test_a_pull_that_cannot_be_unpacked_gives_its_room_back_and_a_batch_tries_it_once(
    cramped, registry, tmp_path
):
    server, _ = cramped
    script = "head -c 4M /dev/urandom >noise; yes | head -c 40M >text"
    image = registry.push(derive(tmp_path / "packed", script=script), "packed")
    disk = os.statvfs(images := server.data_dir / "images")
    with (ballast := images / "ballast").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, disk.f_bavail * disk.f_frsize - 40 * MIB)
    launches = [{"actor": {"metadata": {"atespace": server.shared.name}}, "image": {"reference": image}}] * 20
    assert ["MiB are kept" in it.message for it in server.api.LaunchActors(actors=launches)] == [True] * 20
    asked = [it for it in registry.blobs_asked if "/packed/" in it]
    assert len(asked) == len(set(asked))
    assert shutil.disk_usage(images).free > 39 * MIB
    ballast.unlink()


# What the runtime mounts on, and what the guest writes.
PLACES = ["data", "run", "tmp", ".hibernal", "etc/hosts", "etc/resolv.conf", "dev", "proc", "sys", "etc"]


@pytest.mark.parametrize(
    "places",
    [PLACES[:6], *(pytest.param([place], marks=pytest.mark.full) for place in PLACES[6:])],
    ids=" ".join,
)
def test_an_image_whose_links_lead_to_the_host_reaches_nothing_there(server, space, actor, tmp_path, places):
    neighbour, outside = Neighbour(actor), tmp_path / "outside"
    outside.mkdir()
    (secret := outside / "secret").write_text("the host's")
    before = outside.stat(), secret.stat()
    way_out = f"../../../../../../../../../..{outside}"
    lower = [symlink("door", way_out), entry("disk", tarfile.BLKTYPE)]
    lower += [symlink(it, f"{way_out}/{'secret' if '/' in it else it}") for it in places]
    upper = [entry("door/planted"), entry(f"{way_out}/also"), entry("door/.wh.secret")]
    image = server.image(with_layers(tmp_path / "escape", b"".join(lower), b"".join(upper)))

    hostile = space.cold_actor(space.guest(), {**space.guest(name="hostile"), "image": image})
    if places[0] in ("dev", "proc", "sys"):
        with refused("INTERNAL", f'mount point "/{places[0]}"'):
            hostile.resume()
    else:
        hostile.resume()
        inside = hostile.inside("hostile")
        for _ in range(2):
            assert "the host's" not in inside.run("cat /door/* /etc/hosts 2>&1; test ! -e /disk")
            inside.run("echo x >/door/secret; echo x >/data/file; echo x >/tmp/file; test -e /door/planted")
            hostile.suspend_to("PACKED")
    assert (outside.stat(), secret.stat()) == before
    neighbour.assert_healthy()


@pytest.mark.parametrize(
    "trap",
    [
        entry("etc/passwd", tarfile.FIFOTYPE),
        pytest.param(holes("etc/passwd", 50 << 30), marks=pytest.mark.full),
        pytest.param(symlink("etc/passwd", "/dev/zero"), marks=pytest.mark.full),
    ],
    ids=["fifo", "huge", "endless"],
)
def test_an_image_whose_files_never_end_holds_nothing_up(server, space, actor, tmp_path, trap):
    neighbour = Neighbour(actor)
    hostile = space.cold_actor(space.guest(with_layers(tmp_path / "trap", trap)))
    hostile.resume()
    assert hostile.run("echo started") == "started"
    neighbour.assert_healthy()
