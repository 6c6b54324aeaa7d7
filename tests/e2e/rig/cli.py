"""Reading what the client verbs print."""

import contextlib
import os
import re
import subprocess

from rig.paths import BINARY


def table(done):
    """Rows by column name. Cells are cut where the header's columns start, so they must line up."""
    header, *rows = done.stdout.splitlines()
    columns = {match[0]: match.start() for match in re.finditer(r"\S+( \S+)*", header)}
    ends = [*list(columns.values())[1:], None]
    return [
        {name: row[start:end].strip() for (name, start), end in zip(columns.items(), ends, strict=True)}
        for row in rows
    ]


def assert_failed(done, *phrases, status=1):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    for phrase in phrases:
        assert phrase in done.stderr


@contextlib.contextmanager
def started(server, *words, **options):
    """A verb that runs until the block ends."""
    with subprocess.Popen(
        [BINARY, *words], **{"env": server.env, "stdout": subprocess.PIPE, "text": True} | options
    ) as verb:
        try:
            yield verb
        finally:
            verb.kill()


def try_it(done):
    """Runs the command that `run` suggests."""
    command = done.stderr.partition("Try it: ")[2]
    return subprocess.check_output(command, shell=True, env=os.environ | {"no_proxy": "*"}, text=True)
