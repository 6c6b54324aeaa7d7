"""A snapshot's record and its files."""

import contextlib
import os
from pathlib import Path

from rig.api import ate


def uri(snapshot):
    return snapshot.durable_snapshot.object.snapshot_uri


def is_stored(snapshot):
    return snapshot.durable_snapshot.state == ate.SNAPSHOT_STORAGE_STATE_COMPLETED


def file_sizes(root):
    """Of the files under a directory that a server may be changing."""
    sizes = {}
    for directory, _, names in os.walk(root):
        for file in (Path(directory, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                sizes[file] = file.stat().st_size
    return sizes


def flipped(content):
    """With one bit changed."""
    damaged = bytearray(content)
    damaged[len(content) // 2] ^= 1
    return bytes(damaged)
