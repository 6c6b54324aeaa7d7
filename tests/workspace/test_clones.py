"""Clones draw their own random values, though the programs in them do nothing about it."""

import json
import random
import shlex
from collections import defaultdict

import pytest

from rig.api import ate, ref
from rig.atespace import probe
from rig.paths import WORKLOADS
from rig.waiting import until
from rig.workspace import Workspace

PYTHON, PYTHON_CHILD, NODE, NODE_WORKER = PORTS = (80, 81, 82, 83)
DRAWS_PY = (WORKLOADS / "draws.py").read_text()
DRAWS_MJS = (WORKLOADS / "draws.mjs").read_text()


def make_template(space, **env):
    """Two containers, whose guests share a network namespace."""

    def container(name, image, port, *command):
        return {
            "name": name,
            "image": space.server.image(image),
            "command": command,
            "env": [{"name": name, "value": value} for name, value in env.items()],
            "wakeup_probe": probe(port),
        }

    script = f"printf %s {shlex.quote(DRAWS_MJS)} >/draws.mjs; exec node /draws.mjs {NODE}"
    return space.template(
        container("python", "workbench", PYTHON, "python3", "-c", DRAWS_PY, str(PYTHON)),
        container("node", "node", NODE, "sh", "-c", script),
        volumes=[],
    )


@pytest.fixture(scope="module")
def template(server):
    template = make_template(server.shared)
    yield template
    server.api.DeleteActorTemplate(actor_template=ref(template))


@pytest.fixture
def actor(space, template):
    return space.actor(template)


@pytest.fixture(scope="module")
def python(server, template):
    """For tests that only run commands."""
    actor = server.shared.actor(template)
    yield Workspace(server, actor.ref, "python")
    actor.delete()


@pytest.fixture
def node(python):
    return python.inside("node")


def draw(actor, port):
    return actor.request(path="/", port=port).raise_for_status().json()


def repeats(actors, ports=PORTS):
    """Each port and generator from which two of the actors draw the same value."""
    drawn = defaultdict(list)
    for actor in actors:
        for port in ports:
            for generator, value in draw(actor, port).items():
                drawn[port, generator].append(value)
    assert len(drawn) >= 6 * len(ports)
    return {source for source, values in drawn.items() if len(set(values)) < len(actors)}


def test_with_the_opt_out_clones_draw_the_same_values(space):
    template = make_template(space, HIBERNAL_RESEED="0")
    actors = [space.actor(template), space.actor(template)]
    repeated = repeats(actors)
    # One asks the kernel. The other runs on whichever thread of a pool is free, and each has its own state.
    sources = {(port, generator) for port in PORTS for generator in draw(actors[0], port)}
    assert {generator for _, generator in sources - repeated} - {"subtle.generateKey"} == {"uuid4"}
    assert Workspace(space.server, actors[0].ref).run('echo "$PYTHONPATH$NODE_OPTIONS"') == ""


def test_copies_of_a_golden_differ_spares_too(space, template):
    actors = []

    def two_were_spares():
        actors.append(space.actor(template))
        actors[-1].resume()
        return [it.status.last_wake.tier for it in actors].count(ate.WAKE_TIER_SPARE) == 2

    until(two_were_spares, "two spares", interval=1)
    assert repeats(actors) == set()


def test_copies_of_a_tag_differ_from_each_other_and_their_source(space, template, actor):
    actor.resume()
    actor.suspend()
    tag = ref(actor.tag())
    assert repeats([actor, *(space.actor(template, source_tag=tag) for _ in range(2))]) == set()


def test_forks_differ_in_the_workload_and_in_commands_of_any_user(server, actor):
    python = Workspace(server, actor.ref, "python")
    started = [
        python.exec(["python3", "-c", DRAWS_PY, "8000"], user="nobody"),
        python.inside("node").exec(["node", "/draws.mjs", "8002"], user="nobody"),
    ]
    for command in started:
        command.expect("ready").stream.cancel()
    assert repeats([actor, *actor.fork("left", "right")], [*PORTS, *range(8000, 8004)]) == set()


def test_a_python_that_sleeps_through_the_first_signal_is_told_again(server, actor):
    # A stand-in for a thread that takes the signal just before it blocks.
    hard_of_hearing = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
def pause(real=signal.pause):
    signal.sigwait([signal.SIGURG])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])
    real()
signal.pause = pause
"""
    command = Workspace(server, actor.ref).exec(["python3", "-c", hard_of_hearing + DRAWS_PY, "8000"])
    command.expect("ready").stream.cancel()
    assert repeats([actor, *actor.fork("clone")], [8000]) == set()


def test_a_seeded_sequence_goes_on_after_a_suspend_and_in_a_forks_source(actor):
    expected = random.Random(7)

    def is_in_sequence(actor):
        drawn = draw(actor, PYTHON)
        return (drawn["random"], drawn["from random import"]) == (expected.getrandbits(64), expected.random())

    actor.request(path="/seed")
    assert is_in_sequence(actor)
    actor.suspend()
    assert is_in_sequence(actor)
    actor.suspend_to("LOCAL")
    assert is_in_sequence(actor)
    [clone] = actor.fork("clone")
    next_value = draw(clone, PYTHON)["random"]
    position = expected.getstate()
    assert next_value != expected.getrandbits(64)
    expected.setstate(position)
    assert is_in_sequence(actor)


def test_a_clone_wakes_past_processes_that_cannot_answer_and_signals_no_other_program(server, actor):
    python = Workspace(server, actor.ref, "python")
    successor = "trap 'echo signalled' URG; echo ready; until read -r line; do :; done; echo ended"
    launcher = f"import os; os.execlp('sh', 'sh', '-c', {successor!r})"
    replaced = python.exec(["python3", "-c", launcher], user="nobody", open_input=True)
    deaf = """
import signal, threading, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
threading.Thread(target=time.sleep, args=[1000]).start()
print("ready", flush=True)
"""
    nonsense = """
import os, socket
guest = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
guest.connect("\\0" + os.environ["HIBERNAL_RESEED_SOCKET"])
for datagram in (b" ", b"-1 x", b"0 x", b"1 x", b"99999999999 x", b"\\xff" * 5000):
    guest.send(datagram)
"""
    python.run(["python3", "-c", nonsense])
    for command in (replaced, python.exec(["python3", "-c", deaf])):
        command.expect("ready").stream.cancel()

    [clone] = actor.fork("clone")
    assert repeats([actor, clone]) == set()
    cloned = Workspace(server, clone.ref, "python")
    cloned.feed(replaced.pid, "\n")
    assert cloned.attach(replaced.pid).finish().stdout == b"ready\nended\n"


def test_python_keeps_its_path_and_the_sitecustomize_that_it_would_have_had(python):
    report = "import sys; print(sys.path, sys.modules['sitecustomize'].__file__)"
    python.write("/opt/mine/sitecustomize.py", "print('mine ran')")
    for env, expected in [({}, "/usr/lib/python3.11/site"), ({"PYTHONPATH": "/opt/mine"}, "mine ran")]:
        plain = python.run(["python3", "-c", report], env=env | {"HIBERNAL_RESEED": "0"})
        done = python.exec(["python3", "-W", "error", "-X", "dev", "-c", report], env=env).finish()
        assert (done.stdout.decode().strip(), done.stderr) == (plain, b"")
        assert expected in plain


def test_node_keeps_its_options_and_a_seed_that_it_was_given(node):
    assert node.run(["node", "-p", "process.title"], env={"NODE_OPTIONS": "--title=mine"}) == "mine"
    seeded = ["node", "--random-seed=7", "-p", "Math.random()"]
    assert node.run(seeded) == node.run(seeded, env={"HIBERNAL_RESEED": "0"})


def test_node_runs_and_warns_if_it_cannot_load_the_addon(node):
    done = node.exec(["node", "--no-addons", "-p", "crypto.randomUUID().length"]).finish()
    assert (done.exit.code, done.stdout) == (0, b"36\n")
    assert b"will share random state" in done.stderr


def test_the_functions_that_node_is_given_behave_as_its_own(node):
    script = """
const tally = (draw) => {
  const counts = {};
  for (let n = 0; n < 4000; n++) { const it = draw(); counts[it] = (counts[it] ?? 0) + 1; }
  return Object.entries(counts).map(([it, count]) => [it, count > 800 && count < 1200]).sort();
};
const refusal = (call) => { try { call(); } catch (error) { return error.message; } };
const { randomInt, randomUUID } = require("crypto");
JSON.stringify({
  uniform: [() => Math.floor(Math.random() * 4), () => randomInt(4), () => randomInt(-2, 2)].map(tally),
  refusals: [[], [5, 1], ["a"], [1, 5, 7], [2 ** 50], [0, () => {}]]
    .map((given) => refusal(() => randomInt(...given))).concat(refusal(() => randomUUID(1))),
  shapes: [Math.random, randomInt, randomUUID].map((it) => [it.name, it.length]),
})
"""
    ours, its_own = (
        json.loads(node.run(["node", "-p", script], env={"HIBERNAL_RESEED": it})) for it in ("1", "0")
    )
    assert ours == its_own
    assert all(ours["refusals"])
    assert ours["uniform"][0] == [[str(it), True] for it in range(4)]
