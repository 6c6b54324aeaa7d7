"""An injected secret is nowhere that the actor, or someone with its files, could find it.

Each search also looks for something that must be there, to show that it can see.
"""

import base64
import contextlib
import os
import secrets
from pathlib import Path

from rig.egress import bearer, http, https, store_secret
from rig.snapshots import file_sizes

BLOCK, OVERLAP = 8 << 20, 256


def blocks(file, start, end):
    for at in range(start, end, BLOCK):
        yield os.pread(file.fileno(), min(BLOCK + OVERLAP, end - at), at)


def contents(*paths):
    """Of files that may be sparse, or may go away."""
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            end = 0
            while True:
                start = os.lseek(file.fileno(), end, os.SEEK_DATA)
                end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
                yield from blocks(file, start, end)


def written_files(server):
    """All but the images and programs that it was given. Links and devices lead elsewhere."""
    parts = [it for it in server.data_dir.iterdir() if it.name not in ("images", "runtimes")]
    return [it for part in parts for it in (part, *file_sizes(part)) if it.is_file() and not it.is_symlink()]


def application_memory(actor):
    """gVisor keeps it in memory files."""
    descriptors = Path(f"/proc/{actor.kernel_pid}/fd").iterdir()
    return contents(*(it for it in descriptors if "memfd:" in os.path.realpath(it)))


def kernel_memory(actor):
    """The heap of gVisor's kernel, which holds the actor's network buffers."""
    process = Path(f"/proc/{actor.kernel_pid}")
    with (process / "mem").open("rb") as memory:
        for mapping in (process / "maps").read_text().splitlines():
            span, permissions, *_ = mapping.split()
            if permissions == "rw-p":
                with contextlib.suppress(OSError):
                    yield from blocks(memory, *(int(it, 16) for it in span.split("-")))


def test_an_injected_secret_is_in_no_memory_snapshot_file_or_log(
    server, server_log, agent, space, site, plug_in, credential_config
):
    stored, fetched, placeholder, in_a_file = (secrets.token_hex(16) for _ in range(4))
    credential_config.grant(agent, providers=["k8s.io"])
    inject = [
        *bearer(store_secret(space, stored, "well-kept")),
        {"header": "x-api-key", "credential_uri": plug_in.holding(fetched.encode())},
    ]
    agent.allow(http(site, inject=inject, ports=[80, 1]), https(site, inject=inject))
    forbidden = [
        form for it in (stored, fetched) for form in (it.encode(), base64.b64encode(it.encode())[:40])
    ]

    def assert_clean(place, chunks, control=None):
        wanted = [*forbidden, control.encode()] if control else forbidden
        found = {each for chunk in chunks for each in wanted if each in chunk}
        assert found == set(wanted[len(forbidden) :]), place

    # The actor keeps all that it sees, of calls that work and of one that fails, in each of its layers.
    keys = f"-H 'Authorization: {placeholder}' -H 'X-Api-Key: {placeholder}'"
    agent.sh(f"seen=$(curl -sv {keys} {site.https} {site.http} {site.http}:1 2>&1; env)")
    agent.sh(f'echo "$seen" {in_a_file} | tee /root/seen /data/seen >&3')
    sent = [(request.headers["authorization"], request.headers["x-api-key"]) for request in site.requests]
    assert sent == [(f"Bearer {stored}", fetched)] * 2

    assert_clean("the actor's memory", application_memory(agent), placeholder)
    assert_clean("gVisor's memory", kernel_memory(agent), placeholder)

    agent.suspend_to("REMOTE")
    assert placeholder in agent.sh('echo "$seen"')
    assert_clean("its decrypted snapshot", contents(*server.cached("plain")), placeholder)
    assert_clean("its restored files", [agent.sh("cat /root/seen /data/seen").encode()], in_a_file)

    agent.audited("allow https")
    for source, control in [("CONTAINERS", placeholder), ("EGRESS", "injected="), ("LIFECYCLE", None)]:
        assert_clean(source, [agent.logs(source=f"LOG_SOURCE_{source}").encode()], control)
    assert_clean("the server's log", contents(server_log), server.config["api"])
    assert_clean("the database", contents(*server.data_dir.glob("*.db*")), "well-kept")
    assert_clean("the data directory", contents(*written_files(server)), in_a_file)
