"""Many claims at once, and a leader that is killed among them. No Pod is scheduled here."""

import contextlib
import os
import signal
from pathlib import Path

from rig.pod_model import CLAIM, POD, POOL, SANDBOX, SYSTEM, A, name_of, owners, uid_of
from rig.waiting import PATIENCE, until

CLAIMS, WARM = 300, 60
LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{SYSTEM}/leases/hibernal-operator"


def leader(kubernetes):
    return kubernetes.get(LEASE)["spec"]["holderIdentity"]


def process_of(kubernetes, holder):
    """The id of the operator's process, in the cgroup of the Pod that holds the Lease."""
    pod = kubernetes.get(f"/api/v1/namespaces/{SYSTEM}/pods/{holder.split('_')[0]}")
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (
                uid_of(pod) in (process / "cgroup").read_text()
                and b"--pods" in (process / "cmdline").read_bytes()
            ):
                return int(process.name)
    raise AssertionError(f"{holder} has no process")


def test_no_sandbox_is_adopted_twice_or_leaked(namespace, kubernetes, background):
    namespace.pool("main", WARM)
    warm = set(namespace.warm("main", WARM))
    first = leader(kubernetes)
    process = process_of(kubernetes, first)

    names = [f"claim-{it}" for it in range(CLAIMS)]

    def claim(name):
        # So the leader dies after its first adoption and before its last, however fast either side is.
        if name == names[WARM // 2]:
            namespace.bound(names[0])
            os.kill(process, signal.SIGKILL)
        return namespace.claim(name, "main")

    made = [background(claim, name) for name in names]
    uids = {name: uid_of(it.result()) for name, it in zip(names, made, strict=True)}

    def bindings():
        found = {
            name_of(it): it.get("status", {}).get("sandbox", {}).get("name") for it in namespace.all(CLAIM)
        }
        return all(found.values()) and found

    bound = until(bindings, "every claim to be bound", timeout=2 * PATIENCE, interval=1)
    assert leader(kubernetes) != first
    assert len(set(bound.values())) == CLAIMS
    assert warm <= set(bound.values())

    members = namespace.members("main", WARM)
    expected = {sandbox: [(CLAIM, claim)] for claim, sandbox in bound.items()}
    assert {name_of(it): owners(it) for it in namespace.all(SANDBOX)} == expected | {
        it: [(POOL, "main")] for it in members
    }
    labels = {sandbox: uids[claim] for claim, sandbox in bound.items()} | dict.fromkeys(members)

    def pods():
        return {name_of(it): it["metadata"]["labels"].get(f"{A}claim-uid") for it in namespace.all(POD)}

    until(lambda: pods() == labels, "one Pod for each Sandbox", interval=0.5)
