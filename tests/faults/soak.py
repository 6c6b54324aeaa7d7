"""What `scripts/soak` runs: steady work with no fault, in which no call may fail and nothing may grow."""

import os
import re
import shutil
import statistics
import time
from pathlib import Path

import pytest

from rig.atespace import MIB
from rig.crowd import Crowd
from rig.stage import Stage, descriptors

SECONDS = 60 * int(os.environ.get("HIBERNAL_SOAK_MINUTES", "30"))
QUARTER_SAMPLES = 50
# How far the last quarter's median may lie above the second's. The first is for caches and pools to fill.
# A sandbox more in the pools is about 10 descriptors and 5 MiB of disk.
ALLOWED = {"memory MiB": 16, "descriptors": 48, "threads": 16, "disk MiB": 16}


def measure(stage):
    pid = stage.server.process.pid
    status = Path(f"/proc/{pid}/status").read_text()
    return {
        "memory MiB": int(re.search(r"RssAnon:\s+(\d+)", status)[1]) // 1024,
        "descriptors": len(list(descriptors(pid))),
        "threads": int(re.search(r"Threads:\s+(\d+)", status)[1]),
        "disk MiB": shutil.disk_usage(stage.disk.path).used // MIB,
    }


@pytest.mark.timeout(SECONDS + 600)
def test_nothing_grows(tmp_path, record_property):
    with Stage(tmp_path, None) as stage:
        # It would otherwise take an hour to reach its fixed size, and hide a leak meanwhile.
        filler = stage.space.actor()
        filler.fill_the_journal()
        filler.delete()
        crowd, quarters = Crowd(stage, os.environ.get("HIBERNAL_SEED", "1")), []
        with crowd.at_work(may_fail=False) as check:
            for quarter in range(1, 5):
                samples = []
                for _ in range(QUARTER_SAMPLES):
                    time.sleep(SECONDS / 4 / QUARTER_SAMPLES)
                    check()
                    samples.append(measure(stage))
                quarters.append({name: statistics.median_low(it[name] for it in samples) for name in ALLOWED})
                print(f"quarter {quarter}, after {crowd.done} operations: {quarters[-1]}", flush=True)
        stage.assert_all_is_well()
        stage.clear()
    growth = {name: quarters[3][name] - quarters[1][name] for name in ALLOWED}
    assert {name: it for name, it in growth.items() if it > ALLOWED[name]} == {}
    record_property("operations", crowd.done)
    record_property("growth", growth)
