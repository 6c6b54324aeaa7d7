"""Each test here runs on a directory, on S3 (SeaweedFS) and on a stand-in for GCS."""

import contextlib

import pytest

from rig.gcs_stand_in import GcsStandIn
from rig.seaweedfs import SeaweedFs
from rig.server import Server
from rig.stores import Bucket, Directory


@pytest.fixture(scope="session", params=["directory", "s3", "gcs-stand-in"])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def new_store(kind, tmp_path_factory):
    """Makes an empty store."""
    if kind == "directory":
        yield lambda: Directory(tmp_path_factory.mktemp("storage"))
        return
    with contextlib.ExitStack() as stack:
        service = SeaweedFs(tmp_path_factory.mktemp("seaweedfs")) if kind == "s3" else GcsStandIn()
        stack.callback(service.close)
        yield lambda: stack.enter_context(contextlib.closing(Bucket(service)))


@pytest.fixture(scope="session")
def store(new_store):
    """The shared server's."""
    return new_store()


@pytest.fixture(scope="session")
def server(store, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("shared") / "data", "--storage", store.url, env=store.env) as server:
        server.start()
        yield server


@pytest.fixture
def own_store(new_store):
    return new_store()


@pytest.fixture
def own_server(start_server, own_store):
    return start_server("--storage", own_store.url, env=own_store.env)
