"""The real runsc behind a script that can hold or fail a command, to stop a server mid-operation."""

import contextlib

from rig.paths import RUNSC
from rig.waiting import until

SCRIPT = """#!/bin/sh
for verb; do case $verb in -*) ;; *) break ;; esac; done
hold() {{
    while [ -e "{gates}/$1-$verb" ]; do : >"{gates}/$1-$verb.reached"; sleep 0.02; done
}}
[ ! -e "{gates}/fail-$verb" ] || exit 1
if [ "$verb" = cpu-features ] && [ -e "{gates}/fewer-cpu-features" ]; then
    "{runsc}" "$@" | cut -d, -f2-
    exit
fi
hold before
[ -e "{gates}/after-$verb" ] || exec "{runsc}" "$@"
"{runsc}" "$@" || exit
hold after
"""


class GatedRunsc:
    def __init__(self, directory):
        self.gates = directory
        self.path = directory / "runsc"
        self.path.write_text(SCRIPT.format(gates=directory, runsc=RUNSC))
        self.path.chmod(0o755)

    @contextlib.contextmanager
    def gate(self, name):
        """`name` is before-VERB, after-VERB, fail-VERB or fewer-cpu-features.

        Yields a function that waits for a held command.
        """
        gate, reached = self.gates / name, self.gates / f"{name}.reached"
        reached.unlink(missing_ok=True)
        gate.touch()
        try:
            yield lambda: until(reached.exists, f"runsc to reach {name}")
        finally:
            gate.unlink()
