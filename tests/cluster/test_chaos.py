"""Every kind of failure, a drain and an upgrade, under load. rig/history.py judges what was seen."""

import contextlib
import time

import grpc
import pytest

from rig.api import names, unless_aborted
from rig.cluster import Cluster
from rig.history import LIVE_TWICE, Reply, Save, check
from rig.leases import FAIL_OVER, SHORT_LEASE, move_expiry
from rig.load import CALLS, Load
from rig.waiting import until


@pytest.fixture(scope="module")
def cluster(site):
    """Not the one that other modules share."""
    with Cluster(site, controls=2, gateways=2, nodes=3, **SHORT_LEASE) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="module")
def template(cluster, witness):
    return witness.template(cluster.shared)


class Run:
    """Each fault on a node hits the one that runs `target`, which is never suspended by a call."""

    def __init__(self, cluster, template, witness):
        self.cluster, self.witness = cluster, witness
        self.failing_over = [cluster.shared.actor(template, policy=FAIL_OVER) for _ in range(3)]
        self.waiting = [cluster.shared.actor(template) for _ in range(3)]
        self.actors = self.failing_over + self.waiting
        # One of each kind on each node.
        for node, *actors in zip(cluster.nodes, self.failing_over, self.waiting, strict=True):
            with cluster.placing_on(node):
                for actor in actors:
                    actor.resume()
        self.target = self.failing_over[0]
        steady = [self.target, self.waiting[0]]
        self.load = Load(cluster, steady, [it for it in self.actors if it not in steady])

    def kill_gateway(self):
        with self.load.fault("a gateway is killed"):
            self.cluster.gateways[0].kill()
            self.cluster.gateways[0].start()

    def kill_replicas(self):
        for replica in self.cluster.controls:
            with self.load.fault(f"{replica} is killed"):
                replica.kill()
                # The other one goes on alone.
                self.load.wait_for_replies()
                replica.start()

    def crash_postgres(self):
        with self.load.fault("PostgreSQL crashes"):
            self.cluster.site.postgres.restart()
            for replica in self.cluster.controls:
                until(
                    lambda it=replica: succeeds(it.view(self.target).get), f"{replica} to find the database"
                )

    def kill_node(self):
        """Its sandboxes outlive it."""
        with self._on_a_node("killed", self.failing_over) as node:
            node.kill()
            node.start()

    def pause_node(self):
        """Its sandboxes run on, and it has no chance to fence them until it is continued."""
        with self._on_a_node("paused", self.failing_over) as node, node.paused():
            self._wait_for_failover(node)

    def cut_node_off(self):
        """The gateways and the witness are still within its reach."""
        with self._on_a_node("cut off", self.failing_over) as node:
            node.cut_off(*self.cluster.controls)
            self._wait_for_failover(node)
            node.heal()

    def lose_machine(self):
        with self._on_a_node("lost", self.actors) as node:
            node.destroy()
            self.cluster.add_node()
            self._wait_for_failover(node)
            self.cluster.cli("delete", "worker", node.name)
            self.cluster.remove(node)
            for actor in self.waiting:
                until(lambda it=actor: runs_or_is_reverted(it), f"{actor.name} to run", interval=0.1)

    def drain(self):
        node = self.cluster.node_of(self.target)
        self.cluster.cli("drain", "worker", node.name, "--wait")
        assert node.worker.status.allocated.actors == 0
        self.load.wait_for_replies()

    def upgrade(self):
        for replica in self.cluster.controls:
            self.cluster.replace(replica)
        for gateway in self.cluster.gateways:
            with self.load.avoiding(gateway):
                self.cluster.replace(gateway)
        for node in self.cluster.nodes:
            self.cluster.replace(node)
        self.load.wait_for_replies()

    @contextlib.contextmanager
    def _on_a_node(self, what, may_go_back):
        # So that there is something to lose, and something to go back to.
        now = time.monotonic()
        until(lambda: any(it.start > now for it in self.load.of(self.target, Save)), "a checkpoint")
        node = self.cluster.node_of(self.target)
        with self.load.fault(f"{node} is {what}", may_go_back):
            yield node
            for each in self.cluster.nodes:
                each.wait_for("ACTIVE")
        if self.cluster.node_of(self.target) is not node:
            until(lambda: not node.has_sandbox_of(self.target), "the old instance to go", interval=0.1)

    def _wait_for_failover(self, node):
        """And some more, in which the old instance would be seen if it were live."""
        self.witness.wait_for(self.target, times=5, away_from=node)


def succeeds(call):
    with contextlib.suppress(grpc.RpcError):
        return call()


def runs_or_is_reverted(actor):
    """Does what an operator must for an actor that was on a dead node, or whose newest snapshot was."""
    try:
        return actor.resume()
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            unless_aborted(actor.revert)


def test_no_failure_runs_an_actor_twice_or_loses_what_was_stored(cluster, template, witness, tmp_path):
    run = Run(cluster, template, witness)
    with contextlib.closing(run.load) as load:
        load.wait_for_replies()
        for step in [
            *(run.kill_gateway, run.kill_replicas, run.crash_postgres),
            *(run.kill_node, run.pause_node, run.cut_node_off, run.lose_machine),
            *(run.drain, run.upgrade),
        ]:
            print(f"{time.monotonic():.3f} ({time.strftime('%X', time.gmtime())}): {step.__name__}")
            step()
    print(*sorted(load.outcomes.items()), len(load.history), len(witness.sightings), sep="\n")
    history = sorted(load.history + witness.sightings, key=lambda it: it.start)
    (tmp_path / "history").write_text("".join(f"{it}\n" for it in history))
    violations = check(history)
    assert not violations, "\n".join(map(str, violations[:20]))
    assert all(load.outcomes[call, "OK"] for call in CALLS)

    # Nothing is stuck, or left behind on a node, and no worker outlives its node.
    assert sorted(names(cluster.api.ListWorkers().workers)) == sorted(node.name for node in cluster.nodes)
    for actor in run.actors:
        assert witness.seen(actor)
        assert load.of(actor, Save)
        last = max(load.of(actor, Reply), key=lambda reply: (reply.generation, reply.count))
        until(lambda it=actor: unless_aborted(it.suspend, mode="SYNCHRONOUS"), "a suspend")
        assert actor.count() == last.count + 1
    until(lambda: not any(node.outbox() for node in cluster.nodes), "the uploads")


def test_the_checker_fails_a_node_that_does_not_fence(cluster, template, witness):
    """No flag turns fencing off. The node has a lease of an hour, which the database is told has run out."""
    generous = cluster.add_control("--lease", "1h")
    node = cluster.add_node("--control", generous.api_address)
    with cluster.placing_on(node):
        actor = cluster.shared.actor(template, policy=FAIL_OVER)
        actor.resume()
    witness.wait_for(actor)
    with contextlib.closing(Load(cluster, [actor])) as load:
        load.wait_for_replies()
        assert check(load.history + witness.seen(actor)) == []
        with load.fault("the node is cut off", [actor]):
            node.cut_off(*cluster.controls)
            move_expiry(node, -1)
            witness.wait_for(actor, times=5, away_from=node)
            witness.wait_for(actor, away_from=cluster.node_of(actor))
    node.destroy()
    cluster.remove(node)
    assert LIVE_TWICE in {violation.rule for violation in check(load.history + witness.seen(actor))}
