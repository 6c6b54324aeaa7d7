"""Actors as E2B's published SDK sees them, so that its steps need no state of their own."""

import json
import os
from pathlib import Path

import hibernal
from e2b import Sandbox, SandboxPaginator
from e2b.connection_config import ApiParams

#: Neither a call nor a sandbox should end because the machine is slow.
PATIENCE_SECONDS = 3600


def settings() -> ApiParams:
    config = json.loads(Path(os.environ["HIBERNAL_CONFIG"]).read_text())
    return ApiParams(
        api_url=config["gateway"],
        sandbox_url=config["gateway"],
        api_key=Path(config["token_file"]).read_text().strip(),
        domain="localhost",
        request_timeout=PATIENCE_SECONDS,
    )


def id_of(uid: str) -> str:
    return uid.replace("-", "")


def mark(actor: hibernal.Actor) -> hibernal.Actor:
    """Makes it, and its later forks, paused sandboxes with no options."""
    return actor.update(labels={"e2b": "sandbox"}, annotations={"e2b": "{}"})


def adopt(actor: hibernal.Actor) -> Sandbox:
    return Sandbox.connect(id_of(mark(actor).uid), timeout=PATIENCE_SECONDS, **settings())


def paginator() -> SandboxPaginator:
    return Sandbox.list(**settings())
