"""An agent whose state lives in its memory and its files. It has no code to save or load either."""

import itertools
import mmap
import os
import random
from pathlib import Path
from typing import Annotated

# Unused, but as slow to import as a real agent's libraries: the golden snapshot pays for them once.
import numpy  # noqa: F401
import pandas  # noqa: F401
import uvicorn
from fastapi import FastAPI, Query

NAME_FILE = Path("/run/ate/name")
STATE_DIR = Path("/var/lib/agent")
NOTES_FILE = STATE_DIR / "notes"
FILES_PER_DIR = 1000
BALLAST_MIB = int(os.environ.get("BALLAST_MIB", "0"))
PAGE = 4096

app = FastAPI()
counter = itertools.count(1)
notes: list[str] = []
# A mapping, so that its pages are the kernel's. It cannot be empty.
ballast = mmap.mmap(-1, (BALLAST_MIB << 20) or PAGE, flags=mmap.MAP_PRIVATE)
for _ in range(BALLAST_MIB):
    ballast.write(os.urandom(1 << 20))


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


@app.post("/notes")
async def add_note(text: str) -> dict[str, int]:
    notes.append(text)
    STATE_DIR.mkdir(parents=True, exist_ok=True)
    with NOTES_FILE.open("a") as file:
        print(text, file=file)
    return {"notes": len(notes)}


@app.get("/notes")
async def read_notes() -> dict[str, list[str]]:
    return {"memory": notes, "file": NOTES_FILE.read_text().splitlines() if notes else []}


@app.post("/ballast")
async def change_ballast(percent: Annotated[int, Query(ge=0, le=100)]) -> dict[str, int]:
    """Gives new random bytes to pages that are scattered over the ballast."""
    starts = range(0, BALLAST_MIB << 20, PAGE)
    chosen = random.sample(starts, len(starts) * percent // 100)
    for start in chosen:
        ballast[start : start + PAGE] = os.urandom(PAGE)
    return {"pages": len(chosen)}


if __name__ == "__main__":
    uvicorn.run(app, host="0.0.0.0", port=80, access_log=False)
