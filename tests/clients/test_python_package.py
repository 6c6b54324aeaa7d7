"""The Python SDK as users install it. There is no network, so pip takes the dependencies as given."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from rig.paths import ROOT

SDK = ROOT / "sdk/python"
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
PIP = [sys.executable, "-m", "pip", "--quiet", "--no-cache-dir", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


def run(*command, path="", env=os.environ, **options):
    env = {**env, "PYTHONPATH": str(path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A commit of the working tree's SDK and protos, with nothing that is generated."""
    origin, clone = tmp_path_factory.mktemp("origin"), tmp_path_factory.mktemp("clone")
    for part in ("sdk/python", "crates/api/proto"):
        shutil.copytree(ROOT / part, origin / part)
    shutil.copy(ROOT / ".gitignore", origin)
    for words in (["init"], ["add", "."], ["commit", "-m", "all"], ["clone", ".", clone]):
        run(*GIT, *words, cwd=origin)
    assert not (clone / "sdk/python/src/hibernal/proto").exists()
    return clone


def wheel_of_sdist(repository, scratch):
    run(
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "-t",
        "sdist",
        "-d",
        scratch,
        cwd=repository / "sdk/python",
    )
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", scratch, *scratch.glob("*.tar.gz"))
    return next(scratch.glob("*.whl"))


def git_url(repository, _):
    return f"git+file://{repository}#subdirectory=sdk/python"


@pytest.mark.parametrize("source", [wheel_of_sdist, git_url])
def test_the_first_example_runs_from_an_installation(source, repository, server, tmp_path):
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, source(repository, tmp_path))
    assert [it.name for it in site.iterdir() if it.suffix != ".dist-info"] == ["hibernal"]
    assert (site / "hibernal/py.typed").exists()
    assert (site / "hibernal/proto/ateapi_pb2.pyi").exists()

    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    example = example.replace("python:3.13", server.image("static")).replace("python -V", "echo hello")
    example += "hibernal.AsyncClient(); print(hibernal.__file__)"
    printed = run(sys.executable, "-c", example, path=site, env=server.env, cwd=tmp_path)
    assert printed.split() == ["hello", str(site / "hibernal/__init__.py")]

    # Without `site`, no installed package can be imported.
    run(
        sys.executable, "-S", "-c", "from hibernal import inside; inside.is_inside()", path=site, cwd=tmp_path
    )


def test_the_benchmark_runs(server):
    command = [sys.executable, SDK / "bench.py", server.image("static"), "--tiny"]
    table = run(*command, path=SDK / "src", env=server.env)
    assert re.search(r"^\| exec .*( [\d.]+ \|){6}$", table, re.MULTILINE)
