"""E2B's published JavaScript SDK. The tests themselves are in e2b.test.mjs."""

import re
import subprocess
from pathlib import Path

from rig.e2b import serving

TESTS = Path(__file__).with_name("e2b.test.mjs")


def test_the_javascript_sdk(server):
    with serving(server, "python"):
        command = ["node", "--test", "--test-reporter=tap", TESTS]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"# pass {len(re.findall('^test[(]', TESTS.read_text(), re.MULTILINE))}\n" in done.stdout
