"""Drivers, classes, templates and actors for external volumes, in few words."""

from rig.actor import Actor
from rig.api import ref
from rig.atespace import MIB, unique

PREVIEW = [("ate-preview-allowed", "true")]


def storage_class(name, provisioner="stand-in.test", **fields):
    head = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}}
    return head | {"provisioner": provisioner} | fields


def driver_config(endpoint, socket, **fields):
    spec = {"driverName": "stand-in.test", "controllerEndpoint": endpoint, "nodeSocketOverride": socket}
    head = {"apiVersion": "ate.dev/v1", "kind": "CSIDriverConfig", "metadata": {"name": "stand-in"}}
    return head | {"spec": spec | fields}


def with_volume(space, storage="fast", setup="", golden=True, headers=PREVIEW, **more):
    """A template whose /data is an external volume. `more` gives the class of each other one, by name."""
    classes = {"data": storage} | more
    volumes = [
        {"name": name, "external": {"template": {"capacity_bytes": 5 * MIB, "storage_class_name": it}}}
        for name, it in classes.items()
    ]
    container = space.shell(
        setup, volume_mounts=[{"name": name, "mount_path": f"/{name}"} for name in classes]
    )
    spec = space.spec(container, volumes=volumes, golden=golden)
    template = space.server.api.CreateActorTemplate(actor_template=spec, headers=headers)
    assert not golden or space.golden(template).error_message == ""
    return template


def actor_of(space, template, headers=PREVIEW, **fields):
    spec = {"metadata": space.named(unique("actor")), "actor_template": ref(template)} | fields
    return Actor(space.server, space.server.api.CreateActor(actor=spec, headers=headers))


def volume_of(actor, driver):
    return driver.volumes[actor.status.external_volumes.volumes[0].storage_volume_id]
