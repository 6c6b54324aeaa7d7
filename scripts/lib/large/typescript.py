"""The steps of sdk/typescript/bench/large.ts, which time themselves, without the start of Node.js."""

import json
import os

import hibernal

from .steps import report, run

SCRIPT = "sdk/typescript/bench/dist/large.js"


def timed(step: str, verb: str, subject: hibernal.Actor | str, *arguments: object) -> object:
    """Gives the step's result, for the caller to check. `subject` is an actor or an atespace."""
    name = subject if isinstance(subject, str) else f"{subject.atespace}/{subject.name}"
    os.sync()
    reply = json.loads(run("node", SCRIPT, verb, name, *arguments))
    report(step, reply["seconds"])
    return reply.get("result")
