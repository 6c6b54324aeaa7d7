"""Prepares an environment once, forks rollouts from it, and goes on from the best of each round."""

import argparse
import asyncio
import secrets
from contextlib import aclosing
from pathlib import Path
from typing import NamedTuple

import hibernal

ENVIRONMENT = Path(__file__).with_name("environment.py")
TEMPERATURES = (0.1, 0.03, 0.01, 0.003)


class Rollout(NamedTuple):
    actor: hibernal.AsyncActor
    before: float
    reward: float


async def prepare(actor: hibernal.AsyncActor) -> None:
    await actor.files.upload(ENVIRONMENT, "/environment.py")
    process = await actor.spawn(["python3", "/environment.py"], background=True)
    printed = ""
    async with aclosing(process.output()) as outputs:
        async for output in outputs:
            if (printed := printed + output.text).endswith("ready\n"):
                return
    raise RuntimeError(f"the environment did not start: {printed}")


async def roll_out(actor: hibernal.AsyncActor, room: asyncio.Semaphore) -> Rollout:
    async with room:
        reply = await actor.request("POST", "/", timeout=300)
        # Only the rollouts that are under way need memory.
        await actor.suspend()
    return Rollout(actor, **reply.raise_for_status().json())


async def search(best: hibernal.AsyncActor, rounds: int, forks: int, at_once: int) -> None:
    room = asyncio.Semaphore(at_once)
    for number in range(1, rounds + 1):
        settings = [
            {"seed": f"{number}/{fork}", "temperature": str(TEMPERATURES[fork % len(TEMPERATURES)])}
            for fork in range(forks)
        ]
        clones = await best.fork([hibernal.Clone(parameters=it) for it in settings])
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(roll_out(clone, room)) for clone in clones]
        rollouts = sorted((task.result() for task in tasks), key=lambda it: -it.reward)

        print(f"round {number}, best first")
        for actor, before, reward in rollouts:
            print(f"  temperature {actor.parameters['temperature']:5}  reward {before:.2f} -> {reward:.2f}")
        best = rollouts[0].actor


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default="python:3.13-slim", help="any image with python3")
    parser.add_argument("--atespace")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--forks", type=positive, default=8, help="in each round")
    parser.add_argument("--at-once", type=positive, default=4, help="how many rollouts may run together")
    options = parser.parse_args()

    # Forks inherit labels, so this finds every actor of the run, however the run ends.
    labels = {"rollouts": secrets.token_hex(4)}
    async with hibernal.AsyncClient(atespace=options.atespace) as client:
        try:
            root = await client.launch(image=options.image, labels=labels)
            await prepare(root)
            await search(root, options.rounds, options.forks, options.at_once)
        finally:
            outcomes = await client.delete_actors(labels)
            deleted = sum(outcome.error is None for outcome in outcomes)
            print(f"deleted {deleted} of the {len(outcomes)} actors labelled rollouts={labels['rollouts']}")


if __name__ == "__main__":
    asyncio.run(main())
