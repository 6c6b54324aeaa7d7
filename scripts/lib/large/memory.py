"""An actor that holds 4 GiB of memory."""

from .bench import Bench
from .steps import expect, timed

#: Holds random bytes, and gives their checksum whenever it is asked.
HOLDER = """
import os, sys, zlib
held = [os.urandom(1 << 20) for _ in range(int(sys.argv[1]))]
while True:
    open("/tmp/ask").read()
    with open("/tmp/sum", "w") as out:
        print(sum(map(zlib.crc32, held)), file=out)
"""


def case(bench: Bench) -> None:
    mebibytes = bench.scaled(4096)
    hold = f"mkfifo /tmp/ask /tmp/sum; python3 -c '{HOLDER}' {mebibytes} </dev/null >/dev/null 2>&1 &"
    read = "until [ -p /tmp/sum ]; do sleep 0.1; done; echo >/tmp/ask; cat /tmp/sum"
    with bench.client.launch(image=bench.toolchain, cpus=2, memory="5Gi") as actor:
        with timed(f"Fill {mebibytes} MiB with random bytes"):
            checksum = actor.exec(f"{hold} {read}", check=True).stdout
        bench.suspend_and_wake(actor, lambda: expect(actor.exec(read).stdout, checksum))
    with bench.plain(hold) as plain:
        with timed("Baseline: fill it"):
            checksum = plain.sh(read)
        plain.save_and_restore(lambda: expect(plain.sh(read), checksum))
