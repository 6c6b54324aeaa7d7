"""`hibernal check`, and damage for it to find."""

import contextlib
import json

from rig.snapshots import flipped


def affected(server, *phrases):
    """The names of the records that the check blames, each for a problem with all these phrases in it."""
    done = server.cli("check", "-o", "json", check=False)
    assert done.stdout, done.stderr
    damage = json.loads(done.stdout).get("damage", [])
    assert done.returncode == (1 if damage else 0), done.stderr
    for each in damage:
        assert all(phrase in each["problem"] for phrase in phrases), each
    return {each["name"] for each in damage}


@contextlib.contextmanager
def spoiled(store, uri, change=flipped):
    """With no `change`, the object is missing."""
    whole = store.read(uri)
    if change:
        store.write(uri, change(whole))
    else:
        store.remove(uri)
    try:
        yield
    finally:
        store.write(uri, whole)
