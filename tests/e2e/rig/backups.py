"""`hibernal backup` and `hibernal restore`, which need no server."""

import contextlib
import subprocess

from rig.actor import Actor
from rig.paths import BINARY
from rig.server import Server, environment
from rig.waiting import PATIENCE


def run(*words, env=None, check=True):
    options = {"env": environment(env), "capture_output": True, "text": True, "timeout": PATIENCE}
    done = subprocess.run([BINARY, *words], check=False, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


@contextlib.contextmanager
def restored(backup, data_dir, *flags, storage=None, env=None):
    """A server on what the backup holds."""
    place = ["--storage", storage] if storage else []
    run("restore", backup, "--data-dir", data_dir, *place, env=env)
    with Server(data_dir, *place, *(flags or ["--pool-memory", "0"]), env=env) as server:
        server.start()
        yield server


def on(server, actor):
    return Actor(server, server.api.GetActor(actor=actor.ref))
