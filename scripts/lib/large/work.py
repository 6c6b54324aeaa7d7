"""A developer's commands, inside an actor."""

from collections.abc import Callable

from .bench import Bench
from .steps import timed

WORK = {
    "`pip install` of numpy and pandas": "pip install -q --no-index -f /wheels -t site pandas 2>&1",
    "`git add` and `commit` of them": "git init -q site && git -C site add . && git -C site commit -qm all",
    "`git status`, the second time": "git -C site status --short",
    "`gcc -O2` of 100 small files": """for n in $(seq 100); do
        printf '#include <stdio.h>\\nint f%s(void) { return puts("a"); }' $n >$n.c
    done; gcc -O2 -shared -fPIC *.c""",
    "`rm -r` of the packages": "rm -r site",
}


def case(bench: Bench) -> None:
    with bench.client.launch(image=bench.toolchain, cpus=2, memory="4Gi") as actor, bench.plain() as plain:
        start = "mkdir -p /w; cd /w; export EMAIL=bench@localhost GIT_AUTHOR_NAME=b GIT_COMMITTER_NAME=b"
        sides: dict[str, Callable[[str], object]] = {
            "": lambda script: actor.exec(["sh", "-ec", script], check=True),
            "Baseline: ": plain.sh,
        }
        for step, script in WORK.items():
            for side, sh in sides.items():
                if "second" in step:
                    sh(f"{start}; {script}")
                with timed(side + step):
                    sh(f"{start}; {script}")
