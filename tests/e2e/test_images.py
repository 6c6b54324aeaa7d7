"""From an image to a process. The image crate's own tests compare unpacked trees with umoci's."""

import pytest

from rig.api import refused
from rig.atespace import SHELL, Atespace
from rig.layouts import archive, derive
from rig.paths import IMAGES
from rig.waiting import until


def test_a_template_pulls_its_image_and_starts_it_as_docker_would(space, registry, tmp_path):
    layer = """
        echo agent:x:1000:1001::/home/agent:/bin/sh >>etc/passwd
        echo staff:x:50:agent >>etc/group
        install -d -o 1000 -g 1001 -m 750 home/agent/work
        rm -r etc/nginx srv/bulk
    """
    config = ["user=agent", "workingdir=/home/agent/work", "env=FIRST=image", "env=SECOND=image"]
    image = registry.push(derive(tmp_path / "app", config, layer), "app")
    env = [{"name": "SECOND", "value": "$(FIRST) of the template"}]
    actor = space.actor(space.template(space.shell(image=image, env=env)))

    assert actor.sh("id -u; id -G; pwd; echo $HOME; stat -c '%u:%g %a' .").splitlines() == [
        *("1000", "1001 50", "/home/agent/work", "/home/agent", "1000:1001 750")
    ]
    assert actor.sh('echo "$FIRST, $SECOND"') == "image, $(FIRST) of the template"
    assert actor.sh("ls -A /srv; ! test -e /etc/nginx") == ""
    assert "Permission denied" in actor.sh("touch mine /data/mine /tmp/mine && touch /etc/mine", check=False)
    actor.suspend_to("PACKED")
    assert actor.sh("stat -c %u mine /data/mine /tmp/mine").split() == ["1000"] * 3


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"command": []}, "entrypoint cmd"),
        ({"command": [], "args": ["args"]}, "entrypoint args"),
        ({"command": ["/bin/sh", "-c", SHELL, "command", ""], "args": ["args"]}, "command args"),
    ],
    ids=["image", "args", "command"],
)
def test_command_and_args_replace_the_images(server, space, tmp_path, fields, expected):
    entrypoint = [f"entrypoint={word}" for word in ("/bin/sh", "-c", SHELL, "entrypoint", ":")]
    image = server.image(derive(tmp_path / "app", [*entrypoint, "cmd=cmd"]))
    assert space.cold_actor(space.shell(image=image, **fields)).sh("echo $0 $2") == expected


def test_a_pull_outlives_its_caller_and_is_shared(start_server, registry, tmp_path):
    image = registry.push(derive(tmp_path / "app", ["env=A=1"]), "app")
    space = Atespace(start_server())
    api = space.server.api
    # Not `space.shell()`, which would import the same layers.
    container = {"name": "main", "image": image, "wakeup_probe": {"http_get": {"port": 80}}}

    registry.flowing.clear()
    pulling = api.PullImage(reference=image)
    until(lambda: registry.blobs_asked, "the download to start")
    pulling.cancel()
    with refused("DEADLINE_EXCEEDED"):
        list(api.PullImage(reference=image, timeout=0.5))
    templates = [space.template(container, volumes=[], wait=False) for _ in range(2)]
    registry.flowing.set()

    for template in templates:
        assert space.actor(template).request().text == "ok\n"
    assert len(registry.blobs_asked) == len(set(registry.blobs_asked)) == 3


def test_a_tag_resolves_to_its_digest(api, registry, tmp_path):
    image = registry.push(derive(tmp_path / "app", ["env=A=2"]), "app")
    pulled = list(api.PullImage(reference=f"{registry.address}/app:latest"))[-1].image
    assert (pulled.reference, pulled.exposed_ports) == (image, [80])
    with refused("NOT_FOUND", "app"):
        list(api.PullImage(reference=f"{registry.address}/app:missing"))


def test_a_pulled_image_needs_its_registry_no_more(start_server, registry, tmp_path):
    server = start_server()
    image = registry.push(derive(tmp_path / "app", ["env=A=3"]), "app")
    actor = server.shared.actor(server.shared.template(server.shared.shell(image=image)))
    assert actor.count() == 1
    registry.close()
    server.stop()
    server.start()
    assert actor.count() == 2


def test_an_archive_that_is_cut_short_is_refused(api):
    for messages in (archive(IMAGES / "static")[:3], [{"name": "broken", "chunk": b"not an archive"}]):
        with refused("INVALID_ARGUMENT"):
            api.ImportImage(*messages)
