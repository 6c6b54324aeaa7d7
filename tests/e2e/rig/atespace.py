"""Making templates and actors with few words."""

import itertools
from functools import partial

from rig.actor import Actor
from rig.api import ref, unless_aborted
from rig.paths import WORKLOADS
from rig.waiting import until

MIB = 1 << 20
SHELL = (WORKLOADS / "shell.sh").read_text()
IDENTITY = [
    {"field": f"ACTOR_METADATA_FIELD_{path.upper()}", "path": path} for path in ("name", "atespace", "uid")
]
VOLUMES = [
    {"name": "data", "durable_dir": {}},
    {"name": "identity", "system_info": {"data_sources": [{"actor_metadata": {"items": IDENTITY}}]}},
]
MOUNTS = [{"name": "data", "mount_path": "/data"}, {"name": "identity", "mount_path": "/run/ate"}]

_numbers = itertools.count(1)


def unique(prefix):
    return f"{prefix}-{next(_numbers)}"


def probe(port=80, path="/readyz", **fields):
    return {"http_get": {"path": path, "port": port}} | fields


class Atespace:
    def __init__(self, server, name=None):
        self.server = server
        self.name = name or unique("space")
        server.api.CreateAtespace(atespace={"metadata": {"name": self.name}})

    def named(self, name):
        return {"atespace": self.name, "name": name}

    def shell(self, setup="", port=80, **fields):
        """A container that runs tests/workloads/shell.sh, unless `fields` say otherwise."""
        return {
            "name": "main",
            "image": self.server.image("static"),
            "command": ["/bin/sh", "-c", SHELL, "shell", setup],
            "env": [{"name": "PORT", "value": str(port)}],
            "wakeup_probe": probe(port),
            "volume_mounts": MOUNTS,
        } | fields

    def guest(self, image="static", **fields):
        """A container that runs only the guest. `image` is as for `Server.image`."""
        container = {"name": "main", "image": self.server.image(image), "guest_only": True}
        return container | {"volume_mounts": MOUNTS} | fields

    def spec(self, *containers, name=None, limits=None, golden=True, fidelity=None, **fields):
        """A template's fields. By default: one shell, a durable /data, and its identity in /run/ate."""
        return {
            "metadata": self.named(name or unique("template")),
            "containers": containers or [self.shell()],
            "volumes": VOLUMES,
            "resources": {"limits": {"cpu_millicores": 2000, "memory_bytes": 512 * MIB} | (limits or {})},
            "snapshot_config": {
                "preferred_fidelity": fidelity and f"SNAPSHOT_FIDELITY_{fidelity}",
                "golden_snapshot_config": None if golden else {"mode": "GOLDEN_SNAPSHOT_MODE_DISABLED"},
            },
        } | fields

    def template(self, *containers, wait=True, golden=True, **fields):
        """Creates a template from the arguments of `spec`, and waits for its golden snapshot."""
        spec = self.spec(*containers, golden=golden, **fields)
        template = self.server.api.CreateActorTemplate(actor_template=spec)
        if wait and golden:
            assert self.golden(template).error_message == ""
        return template

    def golden_status(self, template):
        return self.server.api.GetActorTemplate(actor_template=ref(template)).status.golden_snapshot_status

    def golden(self, template):
        """The status of a golden build once it has ended, either way."""

        def ended():
            golden = self.golden_status(template)
            return golden if golden.HasField("golden_tag") or golden.error_message else None

        return until(ended, "the golden build")

    def actor(self, template=None, name=None, **fields):
        """Creates an actor, by default of the server's shared shell template."""
        template = template or self.server.shell_template
        spec = {"metadata": self.named(name or unique("actor")), "actor_template": ref(template)} | fields
        return Actor(self.server, self.server.api.CreateActor(actor=spec))

    def cold_actor(self, *containers, **fields):
        """An actor with a template of its own, without the wait for a golden snapshot."""
        return self.actor(self.template(*containers, golden=False, **fields))

    def launch(self, template=None, name=None, image=None, egress_policy=None, **fields):
        """A running actor, of a template or from the fields of a FromImage. By default it is only a guest."""
        spec = {"metadata": self.named(name or unique("actor"))} | fields
        if not image:
            spec["actor_template"] = ref(template or self.server.guest_template)
        record = self.server.api.LaunchActor(actor=spec, image=image, egress_policy=egress_policy)
        return Actor(self.server, record)

    def empty(self):
        api = self.server.api
        # Templates first, as they take their golden actors with them.
        for template in api.ListActorTemplates(atespace=self.name).actor_templates:
            api.DeleteActorTemplate(actor_template=ref(template))
        for actor in api.ListActors(atespace=self.name).actors:
            # Shown if the test failed.
            print(actor.metadata.name, actor.status.crash, actor.status.last_wake)
            until(partial(unless_aborted, api.DeleteActor, actor=ref(actor)), "its policy's operation to end")
        for tag in api.ListTags(atespace=self.name).tags:
            api.DeleteTag(tag=ref(tag))
