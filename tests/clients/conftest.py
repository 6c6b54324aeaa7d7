"""Makes `import hibernal` give the Python SDK, here and in child processes."""

import os
import sys

from rig.paths import ROOT

# The rig has loaded its protos by now, which made a namespace package of the same name.
for name in [name for name in sys.modules if name.partition(".")[0] == "hibernal"]:
    del sys.modules[name]
sys.path.insert(0, str(ROOT / "sdk/python/src"))
os.environ["PYTHONPATH"] = sys.path[0]
