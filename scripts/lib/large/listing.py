"""100,000 actors. They are in the atespace `default`, which is the one that E2B's API shows."""

import contextlib
import json

import hibernal
from hibernal import proto

from . import console, sandboxes, typescript
from .bench import Bench
from .steps import PROGRAM, expect, run, timed


def case(bench: Bench) -> None:
    count, client = bench.scaled(100_000), bench.client
    source = sandboxes.mark(client.launch(image=bench.toolchain)).suspend(durable=True)
    with timed(f"Fork {count:,} suspended actors"):
        for start in range(0, count, 1000):
            source.fork([hibernal.Clone(labels={"batch": str(start)})] * min(1000, count - start))
    source.delete()
    with timed("List them in Python"):
        expect(sum(1 for _ in client.actors()), count)
    with timed("`get actors`"):
        expect(run(PROGRAM, "get", "actors", "-a", source.atespace).count("\n"), count + 1)
    with timed("`get actors -o json`"):
        printed = run(PROGRAM, "get", "actors", "-a", source.atespace, "-o", "json")
    expect(len(json.loads(printed)["actors"]), count)
    through_other_interfaces(client, source.atespace, count)
    with timed("List one batch, by its label"):
        expect(sum(1 for _ in client.actors({"batch": "0"})), min(count, 1000))
    with timed("Watch, until synced"), contextlib.closing(client.watch()) as watch:
        next(it for it in watch if it.kind == "synced")
    with timed("Launch one more, and run a command"), client.launch(image=bench.toolchain) as actor:
        actor.exec(["true"], check=True)
    with timed("Delete one batch"):
        expect(sum(not it.error for it in client.delete_actors({"batch": "0"})), min(count, 1000))


def through_other_interfaces(client: hibernal.Client, atespace: str, count: int) -> None:
    with timed("List them by raw gRPC"):
        uids = list_raw(client, atespace)
    expect((len(uids), len(set(uids))), (count, count))
    expect(typescript.timed("List them in TypeScript", "list", atespace), uids)

    paginator = sandboxes.paginator()
    with timed("List them in E2B: the first page"):
        ids = [it.sandbox_id for it in paginator.next_items()]
    with timed("List them in E2B: the other pages"):
        while paginator.has_next:
            ids += [it.sandbox_id for it in paginator.next_items()]
    expect(sorted(ids), sorted(map(sandboxes.id_of, uids)))

    console.time_list(atespace, count)


def list_raw(client: hibernal.Client, atespace: str) -> list[str]:
    request = proto.ListActorsRequest(atespace=atespace)
    uids: list[str] = []
    while True:
        page = client.raw.control.ListActors(request)
        uids += [it.metadata.uid for it in page.actors]
        if not page.next_page_token:
            return uids
        request.options.page_token = page.next_page_token
