"""Agent Sandbox's resources, as the tests in tests/pods make and await them."""

import datetime
import functools
import json

from rig.atespace import unique
from rig.kube import CHART
from rig.kubelet import IMAGE, PAUSE, is_true
from rig.waiting import until

SYSTEM = "agent-sandbox-system"
A = "agents.x-k8s.io/"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
SANDBOX, TEMPLATE, POOL, CLAIM = "Sandbox", "SandboxTemplate", "SandboxWarmPool", "SandboxClaim"
POD, SERVICE, VOLUME_CLAIM, POLICY = "Pod", "Service", "PersistentVolumeClaim", "NetworkPolicy"
VERSIONS = {SANDBOX: f"{A}v1beta1", POLICY: "networking.k8s.io/v1"}
VERSIONS |= dict.fromkeys((TEMPLATE, POOL, CLAIM), f"extensions.{A}v1beta1")
SNAPSHOT, TRIGGER, SNAPSHOT_POLICY = "PodSnapshot", "PodSnapshotManualTrigger", "PodSnapshotPolicy"
VERSIONS |= dict.fromkeys((SNAPSHOT, TRIGGER, SNAPSHOT_POLICY), "podsnapshot.gke.io/v1")
PLURALS = {SANDBOX: "sandboxes", POLICY: "networkpolicies", SNAPSHOT_POLICY: "podsnapshotpolicies"}
VALUES = {
    "image": IMAGE,
    "clusterDomain": "example.test",
    "operator": {"args": ["--lease=4s"], "resources": {"requests": {"cpu": "500m", "memory": "16Mi"}}},
    "router": {"resources": {"requests": {"cpu": "100m", "memory": "16Mi"}}},
}
NOWHERE = "192.0.2.1"
PAST = "2020-01-01T00:00:00Z"


def helm(kubernetes, verb, *flags, **options):
    words = [verb, "pods", CHART.with_name("hibernal-pods"), "--namespace", SYSTEM, "--values=-", *flags]
    return kubernetes.run("helm", *words, input=json.dumps(VALUES), **options)


def operators(kubernetes):
    """Waits until both operators and both routers are ready."""

    def ready():
        pods = kubernetes.get(f"/api/v1/namespaces/{SYSTEM}/pods")["items"]
        return sum(is_true(it, "Ready") for it in pods) == 4

    until(ready, "the operator", interval=0.1)


def fnv(text):
    step = lambda value, byte: (value ^ byte) * 16777619 % 2**32  # noqa: E731
    return f"{functools.reduce(step, text.encode(), 2166136261):08x}"


def soon():
    return (datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=1)).isoformat()


def running(metadata=None, container=None, **spec):
    """A Pod template for the kubelet to run."""
    main = {"name": "main", "image": PAUSE} | (container or {})
    return {"metadata": metadata, "spec": {"containers": [main], "terminationGracePeriodSeconds": 1} | spec}


def unscheduled(metadata=None, container=None, **spec):
    """A Pod template that no scheduler takes, so that it costs little. See `Namespace.play_kubelet`."""
    return running(metadata, container, schedulerName="none", **spec)


def volume(name, size="1Mi"):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    return {"metadata": {"name": name}, "spec": spec}


def name_of(it):
    return it["metadata"]["name"]


def uid_of(it):
    return it["metadata"]["uid"]


def owners(it):
    return [(owner["kind"], owner["name"]) for owner in it["metadata"].get("ownerReferences", [])]


def condition(it, name="Ready"):
    return next((one for one in it.get("status", {}).get("conditions", []) if one["type"] == name), {})


class Namespace:
    def __init__(self, kubernetes):
        self.kubernetes = kubernetes
        self.name = unique("test")
        kubernetes.create("/api/v1/namespaces", {"metadata": {"name": self.name}})
        self.wait("ServiceAccount", "default")

    def path(self, kind, name=""):
        root = f"/apis/{VERSIONS[kind]}" if kind in VERSIONS else "/api/v1"
        return f"{root}/namespaces/{self.name}/{PLURALS.get(kind, kind.lower() + 's')}/{name}".rstrip("/")

    def manifest(self, kind, name, metadata=None, **spec):
        metadata = {"name": name} | (metadata or {})
        return {"apiVersion": VERSIONS.get(kind, "v1"), "kind": kind, "metadata": metadata, "spec": spec}

    def create(self, kind, name, metadata=None, **spec):
        return self.kubernetes.create(self.path(kind), self.manifest(kind, name, metadata, **spec))

    def get(self, kind, name):
        return self.kubernetes.get(self.path(kind, name))

    def all(self, kind, **parameters):
        return self.kubernetes.get(self.path(kind), **parameters)["items"]

    def edit(self, kind, name, **spec):
        return self.kubernetes.patch(self.path(kind, name), {"spec": spec})

    def delete(self, kind, name, **parameters):
        return self.kubernetes.delete(self.path(kind, name), **parameters)

    def wait(self, kind, name, holds=lambda _: True):
        """Returns the object, once it exists and this holds of it."""
        return until(lambda: (it := self.get(kind, name)) and holds(it) and it, f"{kind} {name}")

    def gone(self, kind, name):
        until(lambda: not self.get(kind, name), f"{kind} {name} to go")

    def reaches(self, kind, name, reason, of="Ready"):
        """Returns the object, once the condition gives this reason for its present generation."""

        def holds(it):
            found = condition(it, of)
            return (
                found.get("reason") == reason and found["observedGeneration"] == it["metadata"]["generation"]
            )

        return self.wait(kind, name, holds)

    def event(self, kind, name, reason):
        selector = f"involvedObject.kind={kind},involvedObject.name={name},reason={reason}"
        return until(lambda: self.all("Event", fieldSelector=selector), f"the event {reason}")[0]

    def fault(self, kind, name, reason, phrase):
        """Both the condition and a warning must name the cause."""
        of = "Progressing" if kind == POOL else "Ready"
        found, event = condition(self.reaches(kind, name, reason, of), of), self.event(kind, name, reason)
        assert (found["status"], event["type"]) == ("False", "Warning")
        assert phrase in found["message"]
        assert phrase in event["message"]

    def pool(self, name, replicas, strategy=None, **template):
        """With a template of the same name."""
        self.create(TEMPLATE, name, **{"podTemplate": unscheduled()} | template)
        reference = {"name": name}
        self.create(POOL, name, replicas=replicas, sandboxTemplateRef=reference, updateStrategy=strategy)

    def members(self, pool, count, holds=lambda _: True):
        """Their names, once there are just so many and this holds of each."""

        def settled():
            found = self.all(SANDBOX, labelSelector=f"{A}warm-pool-sandbox={fnv(pool)}")
            return len(found) == count and all(map(holds, found)) and [[name_of(it) for it in found]]

        return until(settled, f"{count} members of {pool}", interval=0.05)[0]

    def claim(self, name, pool, metadata=None, **spec):
        return self.create(CLAIM, name, metadata, warmPoolRef={"name": pool}, **spec)

    def bound(self, claim):
        """The name of its Sandbox."""
        return self.wait(CLAIM, claim, lambda it: "sandbox" in it.get("status", {}))["status"]["sandbox"][
            "name"
        ]

    def play_kubelet(self, pod, phase="Running", ready=True, address=NOWHERE):
        """A stand-in for a kubelet: it writes an unscheduled Pod's status."""
        self.wait(POD, pod)
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {
            "phase": phase,
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": conditions,
        }
        self.kubernetes.patch(f"{self.path(POD, pod)}/status", {"status": status})

    def warm(self, pool, count, address=NOWHERE):
        """The names of its members, once `play_kubelet` has made them all ready."""
        members = self.members(pool, count)
        for member in members:
            self.play_kubelet(member, address=address)
        self.wait(POOL, pool, lambda it: it.get("status", {}).get("readyReplicas") == count)
        return members
