"""Faults at random moments, with the pools on. $HIBERNAL_SEED changes the draws."""

import os
import random
import time

import pytest

from rig import faults
from rig.crowd import Crowd
from rig.stage import Stage
from rig.waiting import until

SEED = os.environ.get("HIBERNAL_SEED", "1")
CASES = [
    pytest.param(faults.kill, 2, id="kill-twice"),
    pytest.param(faults.kill, 20, id="kill", marks=pytest.mark.full),
    *(pytest.param(it, 5, id=it.__name__, marks=pytest.mark.full) for it in faults.ALL[1:]),
]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("fault", "times"), CASES)
def test_under_load(tmp_path, fault, times, record_property):
    draw = random.Random(SEED)
    with Stage(tmp_path, fault) as stage:
        crowd = Crowd(stage, SEED)
        for _ in range(times):
            with crowd.at_work(may_fail=True) as check:
                enough = crowd.done + draw.randint(2, 8)
                until(lambda enough=enough: check() or crowd.done >= enough, "some operations to succeed")
                time.sleep(draw.random() / 2)
                fault(stage, lambda: time.sleep(draw.random()))
            stage.assert_all_is_well()
            for user in crowd.users:
                stage.assert_is_whole(user.ledger)
        stage.clear()
        stage.server.kill()
        stage.server.flags += ("--pool-memory", "0")
        stage.server.start()
        stage.assert_only_the_bystander_is_left()
    record_property("faults", times)
    record_property("operations", crowd.done)
