"""How actors come to trust the gateway's CA, and go on doing so when it changes."""

import grpc
import pytest
from cryptography import x509

from rig.api import ours
from rig.atespace import MOUNTS, VOLUMES
from rig.egress import https
from rig.waiting import until

POOL = ours.KEY_POOL_EGRESS_CA
GATEWAY, ROOTS = "egress-mitm.ate.dev", "system-roots.ate.dev"
GATEWAY_FILE, BUNDLE_FILE = "/.hibernal/gateway-ca.pem", "/.hibernal/ca-bundle.pem"
# Reads its roots once. Each request to its port 81 has it fetch a URL on a new connection.
LONG_LIVED = f"""python3 -c '
import http.server, ssl, sys, urllib.request
roots = ssl.create_default_context(cafile="{GATEWAY_FILE}")
class Fetch(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            self.send_response(urllib.request.urlopen(sys.argv[1], context=roots).status)
        except OSError as error:
            self.send_response(526 if "CERTIFICATE_VERIFY_FAILED" in str(error) else 500)
        self.end_headers()
server = http.server.HTTPServer(("169.254.17.2", 81), Fetch, bind_and_activate=False)
server.socket.bind(server.server_address)
server.server_activate()
print("listening", flush=True)
server.serve_forever()'"""


def parsed(pem):
    return x509.load_pem_x509_certificates(pem.encode())


def certificates(actor, file):
    return parsed(actor.sh(f"cat {file}"))


def gateway_cas(server):
    return {parsed(key.certificate)[0] for key in server.api.ListSigningKeys(pool=POOL).keys}


def with_bundles(space, **bundles):
    """A template that has each list of names as a file in /run/trust."""
    sources = [{"trust_bundle": {"names": names, "path": path}} for path, names in bundles.items()]
    volume = {"name": "trust", "system_info": {"data_sources": sources}}
    container = space.shell(volume_mounts=[*MOUNTS, {"name": "trust", "mount_path": "/run/trust"}])
    return space.template(container, volumes=[*VOLUMES, volume], golden=False)


def test_every_container_has_the_gateways_ca_and_the_hosts_roots(server, space, ca):
    own = {"name": "SSL_CERT_FILE", "value": "/mine.pem"}
    side = space.shell(port=81, name="side", env=[{"name": "PORT", "value": "81"}, own])
    actor = space.cold_actor(space.shell(), side)
    assert set(certificates(actor, GATEWAY_FILE)) == gateway_cas(server)
    assert set(certificates(actor, BUNDLE_FILE)) >= {ca.certificate, *gateway_cas(server)}
    assert "PRIVATE KEY" not in actor.sh("cat /.hibernal/*.pem")
    assert actor.sh("echo $SSL_CERT_FILE $PIP_CERT") == f"{BUNDLE_FILE} {BUNDLE_FILE}"
    assert actor.sh(f"echo $SSL_CERT_FILE; ls {BUNDLE_FILE}", port=81).split() == ["/mine.pem", BUNDLE_FILE]


def test_a_client_without_the_environment_trusts_it_by_the_images_bundle(agent, site):
    agent.allow(https(site))
    assert agent.sh(f"env -i /usr/bin/curl -sS {site.https}") == site.name
    assert agent.sh("grep -c BEGIN /etc/ssl/certs/ca-certificates.crt") != "1"


def test_a_trust_bundle_volume_holds_the_union_of_its_names(server, space, ca):
    actor = space.actor(with_bundles(space, gateway=[GATEWAY], roots=[ROOTS], both=[ROOTS, GATEWAY]))
    gateway, roots, both = (certificates(actor, f"/run/trust/{it}") for it in ("gateway", "roots", "both"))
    assert set(gateway) == gateway_cas(server)
    assert (ca.certificate in roots, set(roots) & set(gateway)) == (True, set())
    assert (set(both), len(both)) == ({*gateway, *roots}, len(set(both)))
    assert "Read-only" in actor.sh("echo >/run/trust/both", check=False)


def test_an_unknown_bundle_fails_the_start_and_not_the_template(space):
    actor = space.actor(with_bundles(space, file=["unknown.example.com"]))
    with pytest.raises(grpc.RpcError, match=r"unknown\.example\.com"):
        actor.resume()


def test_the_ca_is_rotated_under_running_and_suspended_processes(lax_server, new_lax_agent, site):
    api, space = lax_server.api, lax_server.shared
    running, resident, stored = agents = [new_lax_agent() for _ in range(3)]
    for agent in agents:
        agent.allow(https(site))
        assert until(agent.start(f"{LONG_LIVED} {site.https}"), "it to listen") == "listening"
    mounted = space.actor(with_bundles(space, gateway=[GATEWAY]))
    mounted.resume()

    def old_processes():
        return [agent.request(port=81).status_code for agent in agents]

    def assert_files_are_current():
        for actor, file in [*((agent, GATEWAY_FILE) for agent in agents), (mounted, "/run/trust/gateway")]:
            assert set(certificates(actor, file)) == gateway_cas(lax_server), actor.name

    assert old_processes() == [200] * 3
    resident.suspend()
    stored.suspend_to("LOCAL")
    [old] = api.ListSigningKeys(pool=POOL).keys
    new = api.AddSigningKey(pool=POOL)
    api.ActivateSigningKey(pool=POOL, id=new.id)
    assert old_processes() == [200] * 3
    assert_files_are_current()
    only_new = f"echo '{new.certificate}' >/tmp/new.pem; curl -sS --cacert /tmp/new.pem --capath /none"
    assert running.sh(f"{only_new} {site.https}") == site.name

    api.RemoveSigningKey(pool=POOL, id=old.id)
    assert old_processes() == [526] * 3
    assert_files_are_current()
    # The last one comes from a golden snapshot that is older than the CA.
    for agent in [*agents, new_lax_agent()]:
        agent.allow(https(site))
        assert agent.curl(site.https).text == site.name
