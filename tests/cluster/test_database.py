"""When the connection to PostgreSQL is verified."""

import contextlib
import json
import subprocess

import pytest
import yaml

from rig.certificates import Authority
from rig.kube import CHART, program
from rig.paths import BINARY
from rig.postgres import Postgres
from rig.release import SYSTEM, VALUES
from rig.server import environment
from rig.waiting import PATIENCE

SPARE_PORT = 5433


@pytest.fixture
def failure(tmp_path):
    """Why a verb cannot reach a new database, or "" if it gets as far as finding it empty."""
    init = [BINARY, "init", tmp_path / "credentials"]
    subprocess.run(init, check=True, stdout=subprocess.DEVNULL)

    def connect(url, **env):
        command = [*init, "--drop-old-keys", "--database", url]
        done = subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 1
        return "" if "no control replica has used this database" in done.stderr else done.stderr

    return connect


def with_no_mode(postgres):
    return postgres.new_database().partition("?")[0]


def assert_advised(message, cause):
    assert all(it in message for it in (cause, "sslrootcert=", "sslmode=disable")), message


def test_a_server_with_no_tls_is_refused_unless_a_mode_is_named(site, failure, new_cluster):
    url = with_no_mode(site.postgres)
    assert_advised(failure(url), "does not support TLS")
    assert_advised(failure(url, PGSSLMODE="misspelt"), "does not support TLS")
    by_address = f"{url.replace(site.postgres.address, 'localhost')}?hostaddr={site.postgres.address}"
    assert_advised(failure(by_address), "does not support TLS")
    assert failure(f"{url}?sslmode=disable") == failure(f"{url}?sslmode=prefer") == ""
    assert failure(url, PGSSLMODE="disable") == ""

    cluster = new_cluster(start=False, gateways=0, nodes=0, env={"HIBERNAL_DATABASE_URL": url})
    subprocess.run([BINARY, "init", cluster.credentials], check=True, stdout=subprocess.DEVNULL)
    assert_advised(cluster.controls[0].refusal(), "does not support TLS")


def test_the_certificate_must_be_of_a_trusted_ca_and_name_the_host(site, failure, tmp_path):
    ca, address = Authority(tmp_path), site.network.address
    with contextlib.closing(Postgres(address, SPARE_PORT, ca.issue("db.test"))) as postgres:
        misnamed = with_no_mode(postgres)
        url = f"{misnamed.replace(address, 'db.test')}?hostaddr={address}"
        assert_advised(failure(url), "UnknownIssuer")
        assert_advised(failure(f"{url}&sslrootcert={tmp_path}/absent"), "does not exist")
        assert_advised(failure(f"{misnamed}?sslrootcert={ca.file}"), "not valid for name")
        assert failure(f"{url}&sslrootcert={ca.file}") == failure(url, PGSSLROOTCERT=str(ca.file)) == ""


def test_loopback_needs_no_tls(failure):
    with contextlib.closing(Postgres("127.0.0.1", SPARE_PORT)) as postgres:
        url = with_no_mode(postgres)
        assert failure(url) == failure(url.replace("127.0.0.1", "localhost")) == ""


def test_the_chart_gives_control_the_databases_ca():
    helm = [program("helm"), "template", CHART, "--namespace", SYSTEM, "--values=-"]
    values = json.dumps(VALUES | {"database": {"caKey": "root"}})
    manifests = subprocess.run(helm, input=values, stdout=subprocess.PIPE, text=True, check=True).stdout
    objects = {(it["kind"], it["metadata"]["name"]): it for it in yaml.safe_load_all(manifests) if it}
    pod = objects["Deployment", "hibernal-control"]["spec"]["template"]["spec"]
    [control] = pod["containers"]
    [secret] = [it["secret"] for it in pod["volumes"] if it["name"] == "database"]
    [directory] = [it["mountPath"] for it in control["volumeMounts"] if it["name"] == "database"]
    assert secret == {"secretName": "hibernal-database", "items": [{"key": "root", "path": "ca.pem"}]}
    assert {"name": "PGSSLROOTCERT", "value": f"{directory}/ca.pem"} in control["env"]
