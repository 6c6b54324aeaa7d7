"""An agent whose state lives in its memory and its files. It has no code to save or load either."""

import itertools
import os
from pathlib import Path

# Unused, but as slow to import as a real agent's libraries: the golden snapshot pays for them once.
import numpy  # noqa: F401
import pandas  # noqa: F401
import uvicorn
from fastapi import FastAPI

NAME_FILE = Path("/run/ate/name")
STATE_DIR = Path("/var/lib/agent")
FILES_PER_DIR = 1000

app = FastAPI()
counter = itertools.count(1)
ballast = os.urandom(int(os.environ.get("BALLAST_MIB", "0")) << 20)


def actor_name() -> str | None:
    """Read for each request, as every actor starts from the same snapshot of this process."""
    try:
        return NAME_FILE.read_text().strip()
    except FileNotFoundError:
        return None


@app.get("/readyz")
async def ready() -> dict[str, bool]:
    return {"ready": True}


@app.get("/")
async def increment() -> dict[str, int | str | None]:
    return {"count": next(counter), "actor": actor_name()}


@app.post("/files")
async def write_files(count: int) -> dict[str, int]:
    for number in range(count):
        directory = STATE_DIR / str(number // FILES_PER_DIR)
        if number % FILES_PER_DIR == 0:
            directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{number}.txt").write_text(f"file {number}\n")
    return {"files": count}


if __name__ == "__main__":
    uvicorn.run(app, host="0.0.0.0", port=80, access_log=False)
