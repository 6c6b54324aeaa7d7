"""Each fault at each step of each operation, and then every promise."""

import concurrent.futures
import contextlib
import signal

import pytest

from rig import faults
from rig.atespace import unique
from rig.ledger import FAILURES, Ledger
from rig.snapshots import uri
from rig.stage import Stage
from rig.waiting import PATIENCE, until

# How long a fault lasts if the operation waits for it to end.
LONGEST_FAULT = 1
# Every step gets a kill. Each other fault begins at every few, since it lasts for several.
STRIDE = 4


class Operation:
    """`run` may be cut short. `survivors` gives the ledgers of the actors that must then be whole."""

    def __init__(self, stage):
        self.stage, self.space = stage, stage.space
        self.is_acknowledged = False

    def saved_actor(self):
        """It is running, and has changed since its snapshot."""
        ledger = Ledger(self.space.actor())
        ledger.write()
        ledger.checkpoint()
        ledger.actor.wait_for_upload()
        ledger.write()
        return ledger


class Create(Operation):
    def run(self):
        self.space.launch(self.stage.server.shell_template, "new")
        self.is_acknowledged = True

    def survivors(self):
        found = self.stage.actors()
        assert "new" in found or not self.is_acknowledged
        return [Ledger(actor) for actor in found.values()]


class Golden(Operation):
    def run(self):
        self.name = unique("template")
        template = self.space.template(name=self.name, wait=False)
        self.is_acknowledged = True
        self.space.golden(template)

    def survivors(self):
        templates = self.stage.server.api.ListActorTemplates().actor_templates
        found = [it for it in templates if it.metadata.name == self.name]
        assert found or not self.is_acknowledged
        for template in found:
            # A build that fails says why, and its actors boot cold.
            error = self.space.golden(template).error_message
            assert not error or self.stage.fault in faults.MAY_CRASH_A_WAKE, error
        return [Ledger(self.space.actor(template)) for template in found]


class Suspend(Operation):
    """With the upload, and the collection of the snapshot before."""

    def __init__(self, stage):
        super().__init__(stage)
        self.ledger = self.saved_actor()
        self.old = uri(self.ledger.actor.status.snapshots[-1])

    def run(self):
        self.ledger.suspend()
        self.is_acknowledged = True
        self.ledger.actor.wait_for_upload()
        until(lambda: f"{self.old}/manifest" not in self.stage.store.sizes(), "the collection")

    def survivors(self):
        assert self.ledger.actor.state == "SUSPENDED" or not self.is_acknowledged
        return [self.ledger]


class Resume(Operation):
    def __init__(self, stage):
        super().__init__(stage)
        self.ledger = Ledger(self.space.actor())
        self.ledger.write()
        self.ledger.suspend("SYNCHRONOUS")
        self.ledger.actor.demote("REMOTE")

    def run(self):
        self.ledger.actor.resume()

    def survivors(self):
        return [self.ledger]


class Fork(Operation):
    def __init__(self, stage):
        super().__init__(stage)
        self.ledger = self.saved_actor()

    def run(self):
        self.ledger.actor.fork("first", "second")
        self.is_acknowledged = True

    def survivors(self):
        clones = [actor for name, actor in self.stage.actors().items() if name != self.ledger.actor.name]
        assert len(clones) in ([2] if self.is_acknowledged else [0, 2])
        return [*map(self.ledger.of_clone, clones[:1]), self.ledger]


class Delete(Operation):
    """With the collection of its snapshot."""

    def __init__(self, stage):
        super().__init__(stage)
        self.ledger = self.saved_actor()

    def run(self):
        self.ledger.actor.delete()
        self.is_acknowledged = True

    def survivors(self):
        found = self.stage.actors()
        assert not (found and self.is_acknowledged)
        return [self.ledger] if found else []


class RotateKey(Operation):
    def __init__(self, stage):
        super().__init__(stage)
        self.ledger = self.saved_actor()

    def run(self):
        self.stage.server.api.RotateSnapshotKey()

    def survivors(self):
        self.ledger.revert()
        return [self.ledger]


OPERATIONS = [Create, Golden, Suspend, Resume, Fork, Delete, RotateKey]


def try_at_step(stage, steps, kind, number, background):
    """Whether the operation got as far."""
    operation, server = kind(stage), stage.server
    running, step = steps.stop_at(number, server.process, lambda: background(operation.run))
    print(f"{stage.fault.__name__} at step {number} of {kind.__name__}: {step}")

    def go_on():
        server.process.send_signal(signal.SIGCONT)
        concurrent.futures.wait([running], LONGEST_FAULT)

    if step:
        stage.fault(stage, go_on)
    with contextlib.suppress(*FAILURES if step else []):
        running.result(PATIENCE)

    stage.assert_all_is_well()
    for ledger in operation.survivors():
        stage.assert_is_whole(ledger)
    stage.clear()
    stage.assert_only_the_bystander_is_left()
    return bool(step)


def count_steps(stage, steps, kind):
    count = steps.count(kind(stage).run)
    assert count, "the server did not load the library that counts its steps"
    stage.clear()
    stage.assert_only_the_bystander_is_left()
    return count


def named(value):
    return value.__name__


@pytest.fixture
def stage(fault, steps, tmp_path):
    """Pools would add steps of their own. They are on in test_under_load.py."""
    with Stage(tmp_path, fault, "--pool-memory", "0", env=steps.env) as stage:
        yield stage


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", OPERATIONS, ids=named)
@pytest.mark.parametrize("fault", faults.ALL, ids=named)
def test_at_each_step(stage, steps, fault, kind, background, record_property):
    count, stride = count_steps(stage, steps, kind), 1 if fault is faults.kill else STRIDE
    numbers = range(1 + faults.ALL.index(fault) % stride, count + 1, stride)
    tried = sum(try_at_step(stage, steps, kind, number, background) for number in numbers)
    assert tried
    record_property("faults", tried)


@pytest.mark.parametrize("fault", [faults.kill], ids=named)
def test_a_kill_at_one_step_of_each_operation(stage, steps, background):
    """Each number is well short of its operation's last."""
    for kind, number in {Create: 4, Golden: 26, Suspend: 14, Resume: 6, Fork: 22, Delete: 2}.items():
        assert try_at_step(stage, steps, kind, number, background)
