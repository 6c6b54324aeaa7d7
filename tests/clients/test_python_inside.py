"""`hibernal.inside`, in real actors."""

import hibernal
import pytest

from rig.atespace import Atespace
from rig.paths import ROOT
from rig.waiting import until

INSIDE = (ROOT / "sdk/python/src/hibernal/inside.py").read_text()
# It takes orders as lines of Python on port 80, and answers with events. With -E, Python loads no preload,
# so whatever is reseeded was reseeded by the module under test.
WORKLOAD = """
import asyncio, os, random, socket, sys, threading, types
import numpy.random
inside = sys.modules["inside"] = types.ModuleType("inside")
exec(os.environ["INSIDE"], vars(inside))
random.seed(1)
numpy.random.seed(1)
in_golden = inside.identity().is_assigned
draws = lambda: [random.random(), numpy.random.random()]

@inside.on_wake
def fails(wake):
    raise RuntimeError("one callback's failure")

@inside.on_wake
def woke(wake):
    inside.emit({"name": wake.identity.name, "is_new": wake.is_new_actor}, "wake")

async def in_a_loop():
    me = await inside.wait_for_assignment_async()
    await inside.emit_async(me.name, "async")

threading.Thread(target=asyncio.run, args=[in_a_loop()]).start()
listener = socket.create_server(("", 80))
me = inside.wait_for_assignment()
inside.emit({"me": me._asdict(), "in_golden": in_golden, "draws": draws()}, "assigned")
while True:
    with listener.accept()[0] as connection:
        order = connection.makefile().read()
    exec(order)
"""


@pytest.fixture(scope="module")
def client(server):
    space = Atespace(server)
    container = {
        "name": "main",
        "image": server.image("python"),
        "command": ["python3", "-E", "-c", WORKLOAD],
        "env": [{"name": "INSIDE", "value": INSIDE}, {"name": "OPENBLAS_NUM_THREADS", "value": "1"}],
        "wakeupProbe": {"tcpSocket": {"port": 80}, "timeoutSeconds": 120},
    }
    resources = {"limits": {"cpuMillicores": 2000, "memoryBytes": "512Mi"}}
    with hibernal.Client(space.name, config=server.config_file) as client:
        client.templates.create(
            {"metadata": {"name": "app"}, "containers": [container], "resources": resources}
        )
        yield client
    space.empty()


def order(actor, code):
    actor.exec(["bash", "-c", 'printf %s "$0" >/dev/tcp/127.0.0.1/80', code], check=True)


def heard(actor, kind, count=1):
    """The `count`th event of that type."""

    def so_far():
        return [it for it in actor.events() if it.type == kind][count - 1 :]

    try:
        return until(so_far, f"event {count} of type {kind}")[0]
    finally:
        print("".join(it.text for it in actor.logs()))


def test_each_actor_learns_who_it_is_and_draws_its_own_numbers(client):
    draws = []
    for name in ("one", "two"):
        parameters = {"task": f"é {name}", "long": "x" * 10_000}
        with client.launch(name, template="app", labels={"l": name}, parameters=parameters) as actor:
            told = heard(actor, "assigned").json()
            assert told["in_golden"] is False
            assert told["me"] == {
                "name": name,
                "atespace": actor.atespace,
                "uid": actor.uid,
                "generation": actor.record.status.wake_generation,
                "labels": {"l": name},
                "parameters": parameters,
            }
            assert heard(actor, "async").data == name
            assert heard(actor, "wake").json() == {"name": name, "is_new": True}
            draws += told["draws"]
    assert len(set(draws)) == 4


def test_wakes_reseed_a_fork_and_leave_a_resumed_sequence_alone(client):
    actor = client.launch(template="app")
    heard(actor, "wake")
    order(actor, "random.seed(5); numpy.random.seed(5); inside.emit(draws(), 'seeded')")
    order(actor, "random.seed(5); numpy.random.seed(5); inside.emit('', 'ready')")
    heard(actor, "ready")
    [fork] = actor.fork(["fork"])
    actor.suspend().resume()
    assert heard(actor, "wake", 2).json() == {"name": actor.name, "is_new": False}
    assert heard(fork.resume(), "wake").json() == {"name": "fork", "is_new": True}
    for each in (actor, fork):
        order(each, "inside.emit(draws(), 'drawn')")
    seeded = heard(actor, "seeded").json()
    assert heard(actor, "drawn").json() == seeded
    assert not set(heard(fork, "drawn").json()) & set(seeded)
    assert any("one callback's failure" in it.text for it in actor.logs())


@pytest.mark.parametrize("call", ["inside.checkpoint()", "asyncio.run(inside.checkpoint_async())"])
def test_a_checkpoint_returns_again_in_the_restored_copy(client, call):
    with client.launch(template="app") as actor:
        heard(actor, "wake")
        order(actor, f"inside.emit([*{call}, draws()], 'saved')")
        generation, restored, draws = heard(actor, "saved").json()
        assert (generation, restored) == (actor.refresh().record.status.snapshots[-1].generation, False)
        actor.revert().resume()
        generation, restored, again = heard(actor, "saved", 2).json()
        assert (generation, restored) == (None, True)
        assert not set(draws) & set(again)


def test_a_hold_is_shared_renewed_and_released(client):
    actor = client.launch(template="app")

    def holds():
        return {it.name: it.expire_time.ToNanoseconds() for it in actor.refresh().record.status.holds}

    order(actor, "inside._HOLD_SECONDS = 3; held = inside.hold_awake('job'); held.__enter__()")
    first = until(holds, "the hold")["job"]
    until(lambda: holds().get("job", 0) > first, "its renewal")
    # From here on, only a wake makes a renewal due.
    order(actor, "inside._HOLD_SECONDS = 3000; inside._state.holds['job']._renew(); inside.emit('', 'long')")
    heard(actor, "long")
    actor.suspend().resume()
    until(holds, "the hold to come back")
    nested = "async def nested():\n async with inside.hold_awake('job'): await inside.emit_async('', 'in')\n"
    order(actor, nested + "asyncio.run(nested()); inside.emit('', 'out')")
    heard(actor, "out")
    assert list(holds()) == ["job"]
    order(actor, "held.__exit__()")
    until(lambda: not holds(), "its end")

    # The threads that watch for wakes do not count as work.
    actor.update(policy=hibernal.Policy(suspend_after=0.5)).wait_for("suspended", timeout=60)


def test_it_asks_for_its_own_suspend_and_hears_refusals(client):
    actor = client.launch(template="app")
    for number, call in enumerate(("emit('x', 'a b')", "emit('x', '-')", "emit('x' * 70000)"), start=1):
        order(actor, f"try: inside.{call}\nexcept inside.Error as error: inside.emit(str(error), 'refused')")
        assert heard(actor, "refused", number).data
    # A watch, since the order's own call wakes the actor again if the suspend cuts it.
    states = (it.actor.state for it in client.watch(actor.name) if it.actor)
    assert next(states) == "running"
    for number, call in enumerate(("inside.suspend()", "asyncio.run(inside.suspend_async())"), start=1):
        order(actor, f"{call}; inside.emit('', 'on')")
        assert "suspended" in states
        heard(actor.resume(), "on", number)
        assert "running" in states
