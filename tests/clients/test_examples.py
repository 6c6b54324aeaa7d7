"""examples/coding-agent and examples/rl-rollouts, run as their READMEs say."""

import re
import subprocess
import sys

import pytest

from rig.paths import ROOT


@pytest.fixture
def run_example(server, space):
    def run(script, *flags):
        flags = ["--image", server.image("python"), "--atespace", space.name, *flags]
        env = {name: value for name, value in server.env.items() if name != "MODEL_URL"}
        done = subprocess.run(
            [sys.executable, "-B", script, *flags], cwd=ROOT, env=env, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
        assert not server.api.ListActors(atespace=space.name).actors
        return done.stdout

    return run


def test_the_coding_agent_undoes_a_bad_edit_and_mends_the_test(run_example):
    conversation, _, mended = run_example("examples/coding-agent/fix.py").partition("\n\n")

    assert "stand-in" in conversation.splitlines()[0]
    assert re.findall(r"the actor is (\w+)", conversation) == ["suspended"] * 5
    assert "run_tests: a test fails" in conversation
    assert re.findall(r"edit_file: (.*)", conversation) == [
        "rolled back, as the edit broke test_odd_count",
        "kept: all tests pass",
    ]
    assert "if len(ordered) % 2:" in mended
    assert mended.endswith("all tests pass\n")
    assert conversation in (ROOT / "examples/coding-agent/README.md").read_text()


def test_each_round_of_rollouts_goes_on_from_the_best_of_the_last(run_example):
    printed = run_example("examples/rl-rollouts/rollouts.py", "--rounds", "2", "--forks", "4")

    first, second = (
        [tuple(map(float, it)) for it in re.findall(r"temperature (\S+) +reward (\S+) -> (\S+)", part)]
        for part in printed.split("round ")[1:]
    )
    for rollouts in (first, second):
        temperatures, starts, rewards = map(set, zip(*rollouts, strict=True))
        assert (len(temperatures), len(starts), len(rewards)) == (4, 1, 4)
    best = max(reward for *_, reward in first)
    assert first[0][1] < best == second[0][1] < max(reward for *_, reward in second)
    assert "deleted 9 of the 9 actors" in printed
