"""A Sandbox by itself."""

import functools

import pytest

from rig.kube import NODE
from rig.kubelet import PAUSE
from rig.pod_model import (
    PAST,
    POD,
    SANDBOX,
    SERVICE,
    VOLUME_CLAIM,
    A,
    condition,
    fnv,
    owners,
    running,
    soon,
    uid_of,
    unscheduled,
    volume,
)
from rig.waiting import until

COUNT_STARTS = """
read name </proc/sys/kernel/hostname; echo "$name" >>/data/starts
while read start; do echo "$start"; done </data/starts; echo end
trap exit TERM; sleep 1000 & wait
"""


def provision(namespace, claim):
    """A stand-in for a provisioner and the binder, with a directory in the Node's own /var/lib."""
    kubernetes, found = namespace.kubernetes, namespace.wait(VOLUME_CLAIM, claim)
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Mi"},
        "hostPath": {"path": f"/var/lib/{namespace.name}", "type": "DirectoryOrCreate"},
        "claimRef": {"namespace": namespace.name, "name": claim, "uid": uid_of(found)},
    }
    kubernetes.create("/api/v1/persistentvolumes", {"metadata": {"name": namespace.name}, "spec": spec})
    path, bound = namespace.path(VOLUME_CLAIM, claim), {"pv.kubernetes.io/bind-completed": "yes"}
    kubernetes.patch(path, {"metadata": {"annotations": bound}, "spec": {"volumeName": namespace.name}})
    kubernetes.patch(f"{path}/status", {"status": {"phase": "Bound"}})


def printed(namespace, pod):
    def whole():
        words = namespace.kubernetes.http.get(f"{namespace.path(POD, pod)}/log").text.split()
        return words[-1:] == ["end"] and words[:-1]

    return until(whole, "the Pod's log")


def test_a_real_pod_keeps_its_name_and_its_volume_across_a_suspend(namespace):
    container = {
        "command": ["sh", "-c", COUNT_STARTS],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    template = running(container=container, volumes=[{"name": "data", "emptyDir": {}}])
    spec = {"podTemplate": template, "service": True, "volumeClaimTemplates": [volume("data")]}
    namespace.create(SANDBOX, "box", operatingMode="Suspended", **spec)
    provision(namespace, "data-box")
    namespace.edit(SANDBOX, "box", operatingMode="Running")

    sandbox, pod = namespace.reaches(SANDBOX, "box", "DependenciesReady"), namespace.get(POD, "box")
    names = {
        "service": "box",
        "serviceFQDN": f"box.{namespace.name}.svc.example.test",
        "selector": f"{A}sandbox-name-hash={fnv('box')}",
    }
    conditions = [(it["type"], it["status"], it["reason"]) for it in sandbox["status"].pop("conditions")]
    assert sandbox["status"] == names | {"nodeName": NODE, "podIPs": [pod["status"]["podIP"]]}
    assert conditions == [
        ("Ready", "True", "DependenciesReady"),
        ("Suspended", "False", "NotSuspended"),
        ("PodScheduled", "True", "PodScheduled"),
    ]
    slices = f"/apis/discovery.k8s.io/v1/namespaces/{namespace.name}/endpointslices"

    def behind_the_service():
        return [
            one["addresses"]
            for it in namespace.kubernetes.get(slices)["items"]
            for one in it["endpoints"] or []
        ]

    assert until(behind_the_service, "an endpoint") == [sandbox["status"]["podIPs"]]
    assert printed(namespace, "box") == ["box"]

    namespace.edit(SANDBOX, "box", operatingMode="Suspended")
    sandbox = namespace.reaches(SANDBOX, "box", "PodTerminated", "Suspended")
    assert [it["reason"] for it in sandbox["status"].pop("conditions")] == [
        "SandboxSuspended",
        "PodTerminated",
    ]
    assert sandbox["status"] == names
    assert not namespace.get(POD, "box")

    namespace.edit(SANDBOX, "box", operatingMode="Running")
    namespace.reaches(SANDBOX, "box", "DependenciesReady")
    assert printed(namespace, "box") == ["box", "box"]
    for kind, name in [(POD, "box"), (SERVICE, "box"), (VOLUME_CLAIM, "data-box")]:
        assert owners(namespace.get(kind, name)) == [(SANDBOX, "box")]


def test_the_whole_pod_spec_passes_through(namespace):
    runtime = {"metadata": {"name": namespace.name}, "handler": "runsc"}
    namespace.kubernetes.create("/apis/node.k8s.io/v1/runtimeclasses", runtime)
    limits = {"limits": {"nvidia.com/gpu": "1"}, "requests": {"nvidia.com/gpu": "1"}}
    ports = [{"name": "http", "containerPort": 80}, {"containerPort": 53, "protocol": "UDP"}]
    sidecar = {"name": "side", "image": PAUSE, "restartPolicy": "Always"}
    sidecar["ports"] = [{"name": "http", "containerPort": 81}, {"containerPort": 80}]
    once = {"name": "once", "image": PAUSE, "ports": [{"containerPort": 82}]}
    template = unscheduled(
        container={"resources": limits, "ports": ports},
        initContainers=[sidecar, once],
        runtimeClassName=namespace.name,
        nodeSelector={"kubernetes.io/arch": "arm64"},
        hostUsers=False,
        automountServiceAccountToken=False,
    )
    namespace.create(SANDBOX, "box", podTemplate=template, service=True)
    assert namespace.wait(POD, "box")["spec"] == namespace.create(POD, "direct", **template["spec"])["spec"]
    service = namespace.get(SERVICE, "box")["spec"]
    assert service["clusterIP"] == "None"
    listed = [(it["name"], it["port"]) for it in service["ports"]]
    assert listed == [("http", 80), ("p-53-udp", 53), ("p-81-tcp", 81)]


def test_edits_reach_the_live_pods_metadata_and_only_the_next_pods_spec(namespace):
    forged = {f"{A}sandbox-template-ref-hash": "forged", f"extensions.{A}x": "forged"}
    metadata = {"labels": {"b": "1", "a": "1"} | forged, "annotations": {"note": "1"}}
    namespace.create(SANDBOX, "box", {"labels": forged}, podTemplate=unscheduled(metadata), service=True)
    first, own = namespace.wait(POD, "box"), {f"{A}sandbox-name-hash": fnv("box")}
    assert first["metadata"]["labels"] == own | {"a": "1", "b": "1"}
    lists = {f"{A}propagated-labels": "a,b", f"{A}propagated-annotations": "note"}
    assert first["metadata"]["annotations"] == lists | {"note": "1"}

    namespace.kubernetes.patch(namespace.path(POD, "box"), {"metadata": {"labels": {"others": "1"}}})
    metadata = {"labels": {"a": None, "b": "2"}, "annotations": None}
    edited = unscheduled(metadata, {"ports": [{"containerPort": 80}]})
    namespace.edit(SANDBOX, "box", podTemplate=edited)
    pod = namespace.wait(POD, "box", lambda it: it["metadata"]["labels"] == own | {"b": "2", "others": "1"})
    assert pod["metadata"]["annotations"] == {f"{A}propagated-labels": "b"}
    assert (uid_of(pod), pod["spec"]) == (uid_of(first), first["spec"])
    assert namespace.get(SERVICE, "box")["spec"]["ports"][0]["port"] == 80

    namespace.delete(POD, "box")
    assert (
        "ports" in namespace.wait(POD, "box", lambda it: uid_of(it) != uid_of(first))["spec"]["containers"][0]
    )

    namespace.edit(SANDBOX, "box", service=None)
    assert namespace.reaches(SANDBOX, "box", "DependenciesNotReady")["status"]["service"] == "box"
    namespace.edit(SANDBOX, "box", service=False)
    namespace.gone(SERVICE, "box")


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_a_finished_pod_is_reported_and_not_replaced(namespace, phase):
    namespace.create(SANDBOX, "box", podTemplate=unscheduled())
    first = namespace.wait(POD, "box")
    namespace.play_kubelet("box", phase, ready=False)
    finished = condition(namespace.reaches(SANDBOX, "box", f"Pod{phase}"), "Finished")
    assert (finished["status"], finished["reason"]) == ("True", f"Pod{phase}")
    assert uid_of(namespace.get(POD, "box")) == uid_of(first)


def test_expiry_deletes_the_pod_and_the_service_and_by_policy_the_sandbox(namespace):
    spec = {"podTemplate": unscheduled(), "service": True, "volumeClaimTemplates": [volume("data")]}
    for name, policy in [("kept", None), ("deleted", "Delete")]:
        namespace.create(SANDBOX, name, shutdownPolicy=policy, shutdownTime="9999-12-31T23:59:59Z", **spec)
        namespace.wait(POD, name)
        namespace.edit(SANDBOX, name, shutdownTime=soon())
    assert list(namespace.reaches(SANDBOX, "kept", "SandboxExpired")["status"]) == ["conditions"]
    for kind, name in [(POD, "kept"), (SERVICE, "kept"), (SANDBOX, "deleted"), (POD, "deleted")]:
        namespace.gone(kind, name)
    assert "deletionTimestamp" not in namespace.get(VOLUME_CLAIM, "data-kept")["metadata"]
    assert namespace.event(SANDBOX, "kept", "SandboxExpired")["type"] == "Normal"


def test_an_object_of_the_same_name_is_taken_over_only_by_its_label(namespace):
    stranger = namespace.create(POD, "box", **unscheduled()["spec"])
    namespace.create(SANDBOX, "box", podTemplate=unscheduled())
    namespace.fault(SANDBOX, "box", "ReconcilerError", "Pod box exists already, and has no owner")
    namespace.edit(SANDBOX, "box", operatingMode="Suspended")
    namespace.reaches(SANDBOX, "box", "PodNotOwned", "Suspended")
    namespace.edit(SANDBOX, "box", shutdownTime=PAST)
    namespace.reaches(SANDBOX, "box", "SandboxExpired")

    namespace.kubernetes.patch(
        namespace.path(POD, "box"), {"metadata": {"labels": {f"{A}adoptable": "true"}}}
    )
    namespace.edit(SANDBOX, "box", operatingMode="Running", shutdownTime=None)
    pod = namespace.wait(POD, "box", owners)
    assert (uid_of(pod), owners(pod)) == (uid_of(stranger), [(SANDBOX, "box")])

    second = {field: pod["metadata"][field] for field in ("labels", "ownerReferences")}
    namespace.create(POD, "second", second, **unscheduled()["spec"])
    namespace.fault(SANDBOX, "box", "MultiplePods", "box, second")


def test_no_pod_is_given_another_sandboxes_volume(namespace):
    namespace.create(SANDBOX, "c", podTemplate=unscheduled(), volumeClaimTemplates=[volume("a-b")])
    namespace.wait(VOLUME_CLAIM, "a-b-c")
    namespace.create(SANDBOX, "b-c", podTemplate=unscheduled(), volumeClaimTemplates=[volume("a")])
    namespace.fault(SANDBOX, "b-c", "ReconcilerError", "a-b-c exists already, and belongs to Sandbox c")
    assert not namespace.get(POD, "b-c")


def test_invalid_sandboxes_name_the_cause_and_hold_up_no_other(namespace):
    deep = functools.reduce(lambda inner, _: {"a": inner}, range(200), 1)
    invalid = {
        "no-image": ({"podTemplate": unscheduled(container={"image": ""})}, "spec.containers[0].image"),
        "misspelt": ({"podTemplate": unscheduled(runtimeClasName="gvisor")}, "runtimeClasName"),
        "mistyped": ({"podTemplate": unscheduled(container={"ports": "80"}), "service": True}, "ports"),
        "deep": ({"podTemplate": unscheduled(nested=deep)}, "spec.nested"),
        "no-size": ({"volumeClaimTemplates": [volume("data", "0")]}, "PersistentVolumeClaim data-no-size"),
        "dotted.name": ({"service": True}, "Service dotted.name"),
    }
    for name, (spec, _) in invalid.items():
        namespace.create(SANDBOX, name, **{"podTemplate": unscheduled()} | spec)
    for name, (_, phrase) in invalid.items():
        namespace.fault(SANDBOX, name, "InvalidConfiguration", phrase)

    namespace.edit(SANDBOX, "no-image", podTemplate=unscheduled())
    namespace.play_kubelet("no-image")
    namespace.reaches(SANDBOX, "no-image", "DependenciesReady")
