"""The chart `hibernal-pods`, alone on a real API server and kubelet: there is no database or bucket."""

import contextlib
import subprocess
from types import SimpleNamespace

import pytest

from rig.kube import Kubernetes
from rig.kubelet import Kubelet
from rig.network import Network
from rig.pod_model import SYSTEM, Namespace, helm, operators
from rig.pod_runtime import SETTINGS, Runtime, runtime_in


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    with contextlib.closing(Network()) as network:
        site = SimpleNamespace(directory=tmp_path_factory.mktemp("site"), network=network)
        with contextlib.closing(Kubernetes(site)) as kubernetes:
            yield kubernetes


@pytest.fixture(scope="session")
def kubelet(kubernetes):
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    kubernetes.create("/api/v1/namespaces", {"metadata": {"name": SYSTEM, "labels": restricted}})
    # First, since the garbage collector is slow to notice new kinds.
    helm(kubernetes, "install")
    with contextlib.closing(Kubelet(kubernetes)) as kubelet:
        operators(kubernetes)
        yield kubelet


@pytest.fixture
def namespace(kubernetes, kubelet, request):
    """One of this test's own. What it leaves there, faults too, must not trouble later tests."""
    failed = request.session.testsfailed
    namespace = Namespace(kubernetes)
    yield namespace
    if request.session.testsfailed > failed:
        kinds = "sandboxclaims,swp,sandboxes,pods,events"
        print(kubernetes.run("kubectl", "get", kinds, "--namespace", namespace.name).stdout[-8000:])
        subprocess.run(["tail", "--lines=20", *kubelet.logs.glob(f"{SYSTEM}_*/*/*.log")], check=False)


@pytest.fixture(scope="module", params=SETTINGS)
def shared_runtime(request):
    with runtime_in(request.param) as runtime:
        yield runtime


@pytest.fixture
def runtime(shared_runtime):
    """`hibernal-sandboxd` on loopback, in each setting, with an empty root."""
    shared_runtime.sh("chmod -R u+rwx . && find . -mindepth 1 -delete")
    return shared_runtime


@pytest.fixture
def start_runtime(tmp_path):
    """Starts one of this test's own, with the given flags."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            contextlib.closing(Runtime(tmp_path, *flags, **options))
        )
