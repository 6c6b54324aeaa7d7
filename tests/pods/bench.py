"""Times a claim from a warm pool against one create and its watch event. scripts/bench-pods runs it."""

import argparse
import contextlib
import http.client
import json
import ssl
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from rig.kube import Kubernetes
from rig.kubelet import Kubelet, is_true
from rig.network import Network
from rig.pod_model import CLAIM, POOL, SYSTEM, Namespace, helm, name_of, operators, running
from rig.waiting import until

TARGET, MEMBERS = 5, 3
EXTENSIONS, TWIN = "extensions.agents.x-k8s.io", "twin.example.test"


class Timer:
    """Creates objects and reads their watch, each on an open connection, with as little Python as it can."""

    def __init__(self, namespace, group):
        kubernetes = namespace.kubernetes
        self.namespace, self.group = namespace, group
        self.path = namespace.path(CLAIM).replace(EXTENSIONS, group)
        self.headers = {
            **kubernetes.http.headers,
            "content-type": "application/json",
            "accept-encoding": "identity",
        }
        trust = ssl.create_default_context(cafile=kubernetes.authority.file)
        self.writer, watcher = (
            http.client.HTTPSConnection(kubernetes.host.address, context=trust) for _ in range(2)
        )
        self.writer.connect()
        watcher.request("GET", f"{self.path}?watch=1&resourceVersion=0", headers=self.headers)
        self.events = watcher.getresponse()

    def until(self, name, holds):
        manifest = self.namespace.manifest(CLAIM, name, warmPoolRef={"name": "main"})
        body = json.dumps(manifest | {"apiVersion": f"{self.group}/v1beta1"})
        began = time.perf_counter()
        self.writer.request("POST", self.path, body, self.headers)
        reply = self.writer.getresponse()
        assert (reply.read() and reply.status) == 201
        while not (name_of(seen := json.loads(self.events.readline())["object"]) == name and holds(seen)):
            pass
        return (time.perf_counter() - began) * 1000, seen


def define_twin(kubernetes):
    """The claim's own schema, in a group that no controller watches."""
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    spec = kubernetes.get(f"{definitions}/sandboxclaims.{EXTENSIONS}")["spec"] | {"group": TWIN}
    kubernetes.create(definitions, {"metadata": {"name": f"sandboxclaims.{TWIN}"}, "spec": spec})
    until(lambda: kubernetes.get(f"/apis/{TWIN}/v1beta1/sandboxclaims"), "the twin")


def measure(kubernetes, samples, rest):
    define_twin(kubernetes)
    namespace = Namespace(kubernetes)
    namespace.pool("main", MEMBERS, podTemplate=running())
    claims, twins = Timer(namespace, EXTENSIONS), Timer(namespace, TWIN)
    # The API server holds back the first creations of a new kind.
    twins.until("first", bool)
    for number in range(samples):
        warm = namespace.members("main", MEMBERS, lambda it: is_true(it, "Ready"))
        namespace.wait(POOL, "main", lambda it: it["status"].get("readyReplicas") == MEMBERS)
        time.sleep(rest)
        baseline, _ = twins.until(f"claim-{number}", bool)
        time.sleep(rest)
        took, claim = claims.until(f"claim-{number}", lambda it: is_true(it, "Ready"))
        assert claim["status"]["sandbox"]["name"] in warm
        yield took, baseline
        namespace.delete(CLAIM, name_of(claim))
        namespace.gone("Pod", claim["status"]["sandbox"]["name"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="one sample, to see that it works")
    samples, rest = (1, 0) if parser.parse_args().tiny else (30, 0.5)
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        site = SimpleNamespace(
            directory=directory, network=stack.enter_context(contextlib.closing(Network()))
        )
        kubernetes = stack.enter_context(contextlib.closing(Kubernetes(site)))
        kubernetes.create("/api/v1/namespaces", {"metadata": {"name": SYSTEM}})
        helm(kubernetes, "install")
        stack.enter_context(contextlib.closing(Kubelet(kubernetes)))
        operators(kubernetes)
        sides = [sorted(side) for side in zip(*measure(kubernetes, samples, rest), strict=True)]
    print("claim: a SandboxClaim to Ready from a warm pool (ms)")
    for name, side in zip(("hibernal", "create"), sides, strict=True):
        p50, p95 = statistics.median(side), side[len(side) * 95 // 100]
        print(f"  {name:9} p50 {p50:7.1f}  p95 {p95:7.1f}  n {len(side)}")
    ratio = statistics.median(sides[0]) / statistics.median(sides[1])
    print(f"  {ratio:.2f} times as long, target within {TARGET}: {'met' if ratio <= TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
