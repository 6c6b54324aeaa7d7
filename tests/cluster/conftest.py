"""Clusters whose hosts are network namespaces, on a real PostgreSQL and SeaweedFS: see rig/cluster.py."""

import contextlib

import pytest

from rig.cluster import Cluster
from rig.kube import Kubernetes
from rig.site import Site

SITE = pytest.StashKey[Site]()
LOG_SIZES = pytest.StashKey[dict]()
LINES_SHOWN = 150


def member_logs(config):
    return sorted(config.stash[SITE].logs.iterdir()) if SITE in config.stash else []


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.stash[LOG_SIZES] = {file: file.stat().st_size for file in member_logs(item.config)}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Shows the end of what each member logged during a test that failed."""
    report = yield
    for file in member_logs(item.config) if report.failed else []:
        text = file.read_bytes()[item.stash[LOG_SIZES].get(file, 0) :].decode(errors="replace")
        if text:
            report.sections.append((str(file), "\n".join(text.splitlines()[-LINES_SHOWN:])))
    return report


@pytest.fixture(scope="session")
def site(tmp_path_factory, pytestconfig):
    with contextlib.closing(Site(tmp_path_factory.mktemp("site"))) as site:
        pytestconfig.stash[SITE] = site
        yield site


@pytest.fixture(scope="session")
def kubernetes(site):
    with contextlib.closing(Kubernetes(site)) as kubernetes:
        yield kubernetes


@pytest.fixture(scope="session")
def cluster(site):
    """The cluster that tests share. They must leave it as they found it."""
    with Cluster(site, controls=2, gateways=2, nodes=3) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="session")
def server(cluster):
    """So that `api`, `space` and `actor` are on the shared cluster."""
    return cluster


@pytest.fixture
def new_cluster(site):
    """Makes a cluster of this test's own, from the arguments of `Cluster`."""
    with contextlib.ExitStack() as clusters:

        def make(start=True, **options):
            cluster = clusters.enter_context(Cluster(site, **options))
            if start:
                cluster.start()
            return cluster

        yield make
