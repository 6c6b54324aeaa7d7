"""Clusters whose hosts are network namespaces, on a real PostgreSQL and SeaweedFS: see rig/cluster.py."""

import contextlib
import subprocess

import pytest

from rig.certificates import Authority
from rig.cluster import Cluster
from rig.kube import Kubernetes
from rig.origin import Site as Origin
from rig.site import Site
from rig.witness import Witness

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


@pytest.fixture(scope="session")
def witness(site):
    with contextlib.closing(Witness()) as witness:
        yield witness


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


@pytest.fixture
def origin(site, tmp_path):
    """Nodes find its name in a file that covers /etc/hosts, in the tests' own mount namespace."""
    host, name, hosts = site.network.host(), "origin.test", tmp_path / "hosts"
    hosts.write_text(f"127.0.0.1 localhost\n{host.address} {name}\n")
    with contextlib.closing(Origin(name, host.address, Authority(tmp_path).issue(name), host.inside)) as it:
        subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
        yield it
        subprocess.run(["umount", "--lazy", "/etc/hosts"], check=True)
