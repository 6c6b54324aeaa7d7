"""The client verbs for egress, secrets, identity and access, as a user runs them."""

import contextlib
import functools
import json
import os
import pty
import re
import shlex
import socket
import stat
import subprocess
import termios
import types
import uuid
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from cryptography import x509

from rig.api import names
from rig.atespace import SHELL, Atespace, unique
from rig.certificates import Authority
from rig.cli import assert_failed, started, table, try_it
from rig.egress import Agent
from rig.oidc_stand_in import authentication_flags
from rig.paths import IMAGES
from rig.relay import Connection
from rig.server import Server, up_command
from rig.waiting import PATIENCE, until

BROWSER = {"trust_env": False, "timeout": PATIENCE, "verify": False}
KEY_HEADERS = ["authorization", "x-api-key", "x-goog-api-key", "api-key"]


def new_key():
    return f"sk-{uuid.uuid4().hex}"


def serving_shell(setup=""):
    return ["--", "/bin/sh", "-c", SHELL, "shell", setup]


def visit(server, url, **headers):
    """Asks the gateway for a URL whose host name need not resolve."""
    url = httpx.URL(url.strip())
    address = server.config["gateway"] + url.raw_path.decode()
    return httpx.get(address, headers={"host": url.netloc.decode()} | headers, **BROWSER)


def token_for(server, user):
    return server.cli("create", "token", "--user", user).stdout


@pytest.fixture
def cli(server, space):
    """Runs a verb in this test's atespace."""
    return lambda line, **options: server.cli(*line.split(), "-a", space.name, **options)


@pytest.fixture(scope="module")
def hosted(tmp_path_factory, internet, issuer, ca):
    """A server for remote users: an issuer, an atespace each, a domain and the operator's certificate."""
    directory = tmp_path_factory.mktemp("hosted")
    for name in ("hosted.example.com", "misnamed.example.org"):
        internet.point(name, "127.0.0.1")
    leaf = ca.issue("hosted.example.com", "*.hosted.example.com")
    flags = [
        *authentication_flags(directory / "issuers.yaml", issuer.provider()),
        *("--user-atespaces", "--domain", "hosted.example.com"),
        *("--tls-cert", leaf.cert_file, "--tls-key", leaf.key_file),
    ]
    with Server(directory / "data", *flags, env={"SSL_CERT_FILE": str(ca.file)}) as server:
        server.start()
        server.address = server.config["api"].replace("127.0.0.1", "hosted.example.com")
        yield server


# Policies


def test_an_egress_policy_from_creation_to_deletion(cli, space, agent, site):
    assert_failed(cli(f"get egress-policy {agent.name}", check=False), agent.name)
    manifest = f"rules:\n- https: {{hostnames: [{site.name}], allow_websocket: true}}\n"
    [row] = table(cli(f"create egress-policy {agent.name} -f -", input=manifest))
    assert list(row) == ["ATESPACE", "ACTOR", "RULES", "VERSION", "AGE"]
    assert list(row.values())[:4] == [space.name, agent.name, "1", "1"]
    assert (agent.curl(site.https).status, agent.curl(site.http).status) == (200, 403)
    assert_failed(cli(f"create egress-policy {agent.name} -f -", input=manifest, check=False), "already")

    update = f"update egress-policy {agent.name} -f -"
    assert_failed(cli(update, input=manifest, check=False), "metadata.uid", "get -o yaml")
    edited = cli(f"get egress-policies {agent.name} -o yaml").stdout.replace("https:", "http:")
    edited = edited.replace("443", "80")
    assert table(cli(update, input=edited))[0]["VERSION"] == "2"
    assert agent.curl(site.http).status == 200
    assert_failed(cli(update, input=edited, check=False), "version")

    delete = f"delete egress-policy {agent.name}"
    assert_failed(cli(f"{delete} --version 1", check=False), "version")
    assert_failed(cli(f"{delete} --uid {uuid.uuid4()}", check=False), "uid")
    assert cli(f"{delete} --version 2").stdout == f'egress-policy of actor "{agent.name}" deleted\n'
    assert agent.curl(site.http).status != 200

    line = re.compile(rf"^\d{{4}}-\S+Z allow https {site.name}\S* GET /", re.MULTILINE)
    until(lambda: line.search(cli(f"logs {agent.name} --source egress").stdout), "the audit line")


def test_a_bad_policy_is_refused_with_its_line(cli, actor):
    for manifest, *phrases in [
        ("", "holds no egress policy", "rules: []"),
        ("rules:\n- https:\n    hostname: [a.test]", "<stdin>:3", "did you mean hostnames?"),
        (
            "rules:\n- http: {hostnames: [a.test]}\n- https:\n    hostnames: [10.0.0.1]",
            "<stdin>:4",
            "pattern",
        ),
        ("rules:\n- tlsPassthrough: {hostnames: [a.test]}", "<stdin>:2: rules[0].tlsPassthrough.ports"),
        ("rules: []\n---\nrules: []", "<stdin>:3", "a second egress policy"),
        ("metadata: {atespace: other}", "metadata.atespace"),
    ]:
        assert_failed(cli(f"create egress-policy {actor.name} -f -", input=manifest, check=False), *phrases)
    assert_failed(cli(f"create egress-policy {actor.name} -f absent.yaml", check=False), "absent.yaml")
    assert_failed(cli("create egress-policy nobody -f -", input="rules: []", check=False), "nobody")
    bad_role = 'bindings:\n- role: admin\n  members: ["user:a"]'
    assert_failed(
        cli("create access-policy -f -", input=bad_role, check=False), "<stdin>:2: bindings[0].role"
    )


def test_an_access_policy_from_creation_to_deletion(server, cli):
    user = unique("user")
    as_user = {"input": token_for(server, user), "check": False}
    assert_failed(cli("get actors --token-file -", **as_user), "viewer")
    done = cli("create access-policy -f -", input=f'bindings: [{{role: viewer, members: ["user:{user}"]}}]')
    assert table(done) == [{"ROLE": "viewer", "MEMBER": f"user:{user}"}]
    assert cli("get actors --token-file -", **as_user).returncode == 0
    assert_failed(cli("delete access-policy --token-file -", **as_user), "owner")

    cli("update access-policy -f -", input=cli("get access-policy -o yaml").stdout.replace("viewer", "owner"))
    assert_failed(cli("delete access-policy --version 1", check=False), "version")
    assert "deleted" in cli("delete access-policy --token-file -", **as_user).stdout
    assert_failed(cli("get access-policy", check=False), "access policy")


def test_the_global_access_policy(hosted):
    def policy(verb, *words, **options):
        return hosted.cli(verb, "access-policy", "--global", *words, **options)

    policy("create", "-f", "-", input='bindings: [{role: viewer, members: ["user:auditor"]}]')
    as_auditor = {"input": token_for(hosted, "auditor")}
    assert table(hosted.cli("whoami", "--token-file", "-", **as_auditor))[0]["GLOBAL ROLE"] == "viewer"
    emptied = json.loads(policy("get", "-o", "json").stdout) | {"bindings": []}
    assert table(policy("update", "-f", "-", input=json.dumps(emptied))) == []
    assert_failed(policy("delete", check=False), "cannot be deleted")
    assert_failed(policy("get", "-a", "demo", check=False), "--global", status=2)
    assert_failed(hosted.cli("get", "access-policy", check=False), "--atespace", status=2)


# Secrets


def injected(agent, site, uri):
    """What the site gets when the secret is injected."""
    header = {"header": "x-key", "credential_uri": uri}
    agent.allow({"https": {"hostnames": [site.name], "effects": {"replace_headers": [header]}}})
    assert agent.curl("-H", "x-key: placeholder", site.https).status == 200
    return site.last.headers["x-key"]


def test_a_secret_from_creation_to_deletion(server, cli, space, agent, site):
    first, second = new_key(), new_key()
    made = cli("create secret key --grant one --grant two", input=first + "\r\n")
    [row] = table(made)
    assert (row["GRANTED TO"], row["URI"]) == ("one,two", f"ate-secret://hibernal.local/{space.name}/key")
    assert injected(agent, site, row["URI"]) == first

    updated = cli("update secret key", input=second)
    assert table(updated)[0]["GRANTED TO"] == "one,two"
    assert table(cli("update secret key --grant three", input=""))[0]["GRANTED TO"] == "three"
    assert table(cli("update secret key --no-grants", input=""))[0]["GRANTED TO"] == "<none>"
    assert injected(agent, site, row["URI"]) == second

    listed = server.cli("get", "secrets", "-A")
    assert row["URI"] in listed.stdout
    shown = [made, updated, listed, cli("get secret key -o yaml"), cli("delete secret key -o json")]
    assert not any(key in done.stdout + done.stderr for done in shown for key in (first, second))
    assert table(cli("get secrets")) == []


def test_bad_secrets_are_refused_without_showing_them(cli):
    key = new_key()
    cli("create secret taken", input=key)
    for line, value, phrase in [
        ("create secret new", "\n", "standard input is empty"),
        ("create secret new", f"{key}\n{key}", "several lines"),
        ("create secret new", key * 1000, "bytes long"),
        ("create secret new --token-file -", key, "must name a file"),
        ("create secret taken", key, "already"),
        ("update secret taken", "", "standard input is empty"),
        ("update secret absent", key, "absent"),
        ("delete secret absent", "", "absent"),
    ]:
        done = cli(line, input=value, check=False)
        assert_failed(done, phrase)
        assert key not in done.stderr


def test_a_terminal_does_not_show_a_secret(server, space, agent, site):
    key, drawn = new_key(), b""
    terminal, device = pty.openpty()
    with started(server, "create", "secret", "typed", "-a", space.name, stdin=device, stderr=device) as verb:
        until(lambda: not termios.tcgetattr(device)[3] & termios.ECHO, "the echo to stop")
        os.close(device)
        with open(terminal, "r+b", buffering=0) as screen, contextlib.suppress(OSError):
            screen.write(f"{key}\n".encode())
            while piece := screen.read(4096):
                drawn += piece
        assert verb.wait(PATIENCE) == 0
    assert b"standard input" in drawn
    assert key.encode() not in drawn
    assert injected(agent, site, f"ate-secret://hibernal.local/{space.name}/typed") == key


# Tokens, links, public ports and quotas


def test_tokens(server):
    user = unique("user")

    def mine():
        return {row["DESCRIPTION"]: row for row in table(server.cli("get", "tokens")) if row["USER"] == user}

    bearer = server.cli("create", "token", "--user", user, "--for", "2h", "--description", "short").stdout
    server.cli("create", "token", "--user", user, "--for", "never", "--description", "long")
    assert re.fullmatch(r"hib_\S+\n", bearer)
    left = datetime.fromisoformat(mine()["short"]["EXPIRES"]) - datetime.now(UTC)
    assert (timedelta(hours=1) < left <= timedelta(hours=2), mine()["long"]["EXPIRES"]) == (True, "never")
    assert bearer.strip() not in server.cli("get", "tokens", "-o", "yaml").stdout

    as_user = {"input": bearer, "check": False}
    assert table(server.cli("whoami", "--token-file", "-", **as_user))[0]["USER"] == user
    assert_failed(server.cli("create", "token", "--user", "other", "--token-file", "-", **as_user), "owner")
    name = mine()["short"]["NAME"]
    assert server.cli("delete", "token", name).stdout == f'token "{name}" deleted\n'
    assert_failed(server.cli("whoami", "--token-file", "-", **as_user), "token")
    assert_failed(server.cli("delete", "token", name, check=False), name)
    for lifetime in ("0s", "30", "always"):
        assert_failed(server.cli("create", "token", "--for", lifetime, check=False), "--for", status=2)


def test_a_link_lets_a_browser_in(server, cli, actor):
    link = cli(f"create link {actor.name} --for 5m --path /readyz").stdout
    entered = visit(server, link)
    assert (entered.status_code, entered.headers["location"]) == (303, "/readyz")
    page = str(httpx.URL(link.strip()).join("/readyz"))
    assert visit(server, page).status_code == 401
    assert visit(server, page, cookie=entered.headers["set-cookie"].split(";")[0]).status_code == 200

    assert cli(f"create link {actor.name} --port 9000").stdout.startswith(f"http://9000.{actor.name}.")
    assert_failed(cli(f"create link {actor.name} --for 8d", check=False), "lifetime")
    assert_failed(cli(f"create link {actor.name} --path //elsewhere.test", check=False), "path")
    assert_failed(cli(f"create link {actor.name} --port 0", check=False), "--port", status=2)
    assert_failed(cli("create link nobody", check=False), "nobody")


def test_public_ports(server, cli, space):
    def status():
        return visit(server, f"http://open.{space.name}.localhost/readyz").status_code

    cli(f"create actor open --template shared/{server.shell_template.metadata.name} --public-port 80")
    cli("update actor open --keep-snapshots 2")
    assert (status(), cli("get actor open").stderr) == (200, "port 80 is public\n")
    done = cli("update actor open --public-port 81 --public-port 82 -o json")
    assert (json.loads(done.stdout)["publicPorts"], status()) == ([81, 82], 401)
    assert "publicPorts" not in cli("update actor open --no-public-ports -o json").stdout
    assert_failed(cli("update actor open --public-port 70000", check=False), "--public-port", status=2)


def test_quotas(server, cli, actor):
    def limits(done):
        return [row["LIMIT"] for row in table(done)]

    assert limits(cli("update quota --actors 1 --memory 2Gi")) == ["1", "2.00 GiB", "<none>"]
    assert limits(cli("update quota --stored 1Gi --memory 0")) == ["1", "<none>", "1.00 GiB"]
    assert table(cli("get quota"))[0] == {"QUOTA": "actors", "USED": "1", "LIMIT": "1"}
    another = f"create actor another --template shared/{server.shell_template.metadata.name}"
    assert_failed(cli(another, check=False), "quota")
    assert limits(cli("update quota --default")) == ["<none>"] * 3
    cli(another)
    for flags in ("", "--actors=-1", "--memory 2GB", "--default --actors 1"):
        assert_failed(cli(f"update quota {flags}", check=False), "--", status=2)


# Signing keys


def keys(server, pool):
    return {row["ID"]: row["ACTIVE"] for row in table(server.cli("get", "signing-keys", "--pool", pool))}


def test_admin_takes_a_jwt_key_through_its_life(hosted):
    def admin(line, **options):
        return hosted.cli("admin", *line.split(), "--name", "pool", "--secret-namespace", "ns", **options)

    [old] = keys(hosted, "jwt")
    [row] = table(admin("add-jwt-key --alg RS256 --key-id -next"))
    assert (row["ID"], row["ALGORITHM"], row["ACTIVE"]) == ("-next", "RS256", "no")
    assert_failed(admin(f"remove-jwt-key --key-id {old}", check=False), "active")
    assert_failed(admin("activate-jwt-key --key-id absent", check=False), "absent")
    assert_failed(admin("add-jwt-key --alg HS256", check=False), "ES256", status=2)
    assert_failed(admin("make-ca-pool --ca-id 1", check=False), "its own pools")
    admin("activate-jwt-key --key-id -next")
    admin(f"remove-jwt-key --key-id {old}")
    assert [(row["ID"], row["ACTIVE"]) for row in table(admin("list-jwt-keys"))] == [("-next", "yes")]

    [row] = table(hosted.cli("rotate", "jwt-key"))
    assert row["ALGORITHM"] == "RS256"
    hosted.cli("delete", "signing-key", "-next", "--pool", "jwt")
    assert keys(hosted, "jwt") == {row["ID"]: "yes"}
    assert_failed(hosted.cli("get", "trust-bundle", "jwt", check=False), "/openid/v1/jwks")


@pytest.mark.parametrize("pool", ["actor-ca", "egress-ca"])
def test_rotating_a_ca(hosted, pool):
    def bundle():
        return set(x509.load_pem_x509_certificates(hosted.cli("get", "trust-bundle", pool).stdout.encode()))

    [old], before = keys(hosted, pool), bundle()
    done = hosted.cli("rotate", pool)
    new, both = table(done)[0]["ID"], bundle()
    assert (keys(hosted, pool), len(both), before < both) == ({old: "no", new: "yes"}, 2, True)
    hosted.cli(*shlex.split(done.stderr.partition(": hibernal ")[2]))
    assert bundle() == both - before


# Signing in


class User:
    """Someone at another machine: a home of their own, and no HIBERNAL_CONFIG."""

    def __init__(self, server, home):
        self.server, self.id, self.dir = server, unique("user"), home / ".config/hibernal"
        self.env = {"HOME": str(home), "PATH": os.environ["PATH"]}

    def cli(self, *words, env=None, **options):
        return self.server.cli(*words, env=self.env | (env or {}), **options)

    def login_in_browser(self, answer, *words):
        """Calls `answer` with the code that `login` shows."""
        with started(self.server, "login", *words, env=self.env, stderr=subprocess.PIPE) as verb:
            line = verb.stderr.readline()
            assert "/activate" in line
            answer(line.split()[-1])
            return subprocess.CompletedProcess(words, verb.wait(PATIENCE), *verb.communicate())

    def tokens(self):
        return [token for token in self.server.api.ListTokens().tokens if token.user == self.id]


@pytest.fixture
def user(hosted, tmp_path):
    return User(hosted, tmp_path)


def test_login_in_a_browser_and_logout(hosted, issuer, ca, user):
    def login():
        done = user.login_in_browser(lambda code: issuer.approve(code, user.id), f"https://{hosted.address}/")
        assert done.returncode == 0, done.stderr
        return done

    user.env["SSL_CERT_FILE"] = str(ca.file)
    done = login()
    [row] = table(user.cli("whoami"))
    assert (table(done), row["USER"], row["ATESPACE"][:2]) == ([row], user.id, "u-")
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in user.dir.iterdir()}
    assert modes == {"client.json": 0o600, "token": 0o600}
    bearer = (user.dir / "token").read_text()
    assert (bearer[:4], bearer in done.stdout + done.stderr) == ("hib_", False)

    [first] = user.tokens()
    login()
    [second] = user.tokens()
    assert first.metadata.name != second.metadata.name
    user.cli("logout")
    assert (user.tokens(), list(user.dir.iterdir())) == ([], [])
    assert_failed(user.cli("logout", check=False), "not signed in")


@pytest.mark.parametrize(("error", "phrase"), [("access_denied", "denied"), ("expired_token", "expired")])
def test_a_login_that_the_issuer_refuses_saves_nothing(hosted, issuer, ca, user, error, phrase):
    done = user.login_in_browser(
        lambda code: issuer.refuse(code, error), hosted.address, "--ca-file", ca.file
    )
    assert_failed(done, issuer.url, phrase)
    assert not user.dir.exists()


@pytest.mark.parametrize("authority", ["installation", "operator"])
def test_login_with_a_token(hosted, ca, user, tmp_path, authority):
    copy = tmp_path / "given.pem"
    copy.write_bytes(hosted.ca if authority == "installation" else ca.pem)
    user.env["XDG_CONFIG_HOME"] = str(tmp_path / "xdg")
    user.cli(
        "login", hosted.address, "--ca-file", copy, "--token-file", "-", input=token_for(hosted, user.id)
    )
    copy.unlink()
    assert (table(user.cli("whoami"))[0]["USER"], (tmp_path / "xdg/hibernal/token").exists()) == (
        user.id,
        True,
    )
    operator = user.cli("whoami", env={"HIBERNAL_CONFIG": str(hosted.config_file)})
    assert table(operator)[0]["GLOBAL ROLE"] == "owner"
    user.cli("logout")
    assert len(user.tokens()) == 1


def test_logout_forgets_a_server_that_is_out_of_reach(hosted, issuer, ca, user):
    user.login_in_browser(lambda code: issuer.approve(code, user.id), hosted.address, "--ca-file", ca.file)
    settings = user.dir / "client.json"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings.write_text(
            settings.read_text().replace(hosted.address, "{}:{}".format(*closed.getsockname()))
        )
        assert_failed(user.cli("logout", check=False), user.tokens()[0].metadata.name, "not revoked")
    assert list(user.dir.iterdir()) == []


def test_a_bad_login_saves_nothing(server, hosted, ca, company_ca, user):
    def login(address, *words, token=hosted.token):
        return user.cli("login", address, *words, "--token-file", "-", input=token, check=False)

    assert_failed(login(hosted.address), "--ca-file")
    assert_failed(login(hosted.address, "--ca-file", company_ca.file), "cannot trust")
    misnamed = hosted.address.replace("hosted.example.com", "misnamed.example.org")
    assert_failed(login(misnamed, "--ca-file", ca.file), "cannot trust", "misnamed.example.org")
    assert_failed(login(hosted.address, "--ca-file", __file__), "no PEM certificate")
    assert_failed(login(hosted.address, "--ca-file", ca.file, token="hib_wrong"), "cannot sign in")
    for address in (f"http://{hosted.address}", f"https://{hosted.address}/path", "me@host:1", "host:port"):
        assert_failed(login(address), "HOST:PORT", status=2)
    done = user.cli("login", server.config["api"], "--ca-file", server.config["ca_file"], check=False)
    assert_failed(done, "no browser sign-in", "--token-file")
    assert not user.dir.exists()


def test_the_saved_token_goes_to_no_other_server(hosted, ca, user, site):
    user.env["SSL_CERT_FILE"] = str(ca.file)
    user.cli("login", hosted.address, "--token-file", "-", input=token_for(hosted, user.id))
    elsewhere = ["whoami", "--endpoint", f"{site.name}:443"]
    assert_failed(user.cli(*elsewhere, check=False), "cannot trust")
    assert_failed(user.cli(*elsewhere, "--ca-file", ca.file, check=False), "needs --token-file")


def test_a_client_certificate_stands_in_for_a_token(hosted, user, tmp_path):
    spiffe_id = f"spiffe://cluster.local/ns/tests/sa/{user.id}"
    leaf = Authority.of_server(hosted, tmp_path).issue(spiffe_id)
    assert table(hosted.cli("whoami", "--cert-file", leaf.file))[0]["USER"] == spiffe_id
    for file in (leaf.cert_file, leaf.key_file):
        assert_failed(hosted.cli("whoami", "--cert-file", file, check=False), "both a private key and")

    flags = ["--ca-file", hosted.config["ca_file"], "--cert-file", leaf.file.name]
    [row] = table(user.cli("login", hosted.address, *flags, cwd=tmp_path))
    user.cli("run", hosted.image("static"), "--name", "app")
    assert proxied(user, row["ATESPACE"]) == "ok\n"


# Run


def proxied(user, atespace):
    with started(user.server, "proxy", "actor", "app", "0:80", "-a", atespace, env=user.env) as proxy:
        return httpx.get(f"http://{proxy.stdout.readline().split()[2]}", **BROWSER).text


def test_a_user_runs_in_their_own_atespace(hosted, internet, ca, user, site):
    login = ["login", hosted.address, "--ca-file", ca.file, "--token-file", "-"]
    atespace = table(user.cli(*login, input=token_for(hosted, user.id)))[0]["ATESPACE"]
    host = f"app--{atespace}.hosted.example.com"
    internet.point(host, "127.0.0.1")

    def run(*words, **options):
        return user.cli("run", hosted.image("static"), "--name", "app", *words, **options)

    run("--secret", f"KEY@{site.name}", env={"KEY": new_key()})
    done = run("--allow", site.name)
    assert (httpx.URL(done.stdout.strip()).host, "warning" in done.stderr) == (host, False)
    assert len(hosted.api.ListActorTemplates(atespace=atespace).actor_templates) == 1
    assert (try_it(done), proxied(user, atespace)) == ("ok\n", "ok\n")

    assert_failed(run("-a", Atespace(hosted).name, check=False), "viewer")
    assert_failed(user.cli("run", IMAGES / "static", check=False), "owner")


def test_the_curl_line_names_the_ca_only_where_it_vouches(hosted, start_server, internet, ca, monkeypatch):
    # Off loopback the gateway uses TLS, here with the installation's own certificate.
    monkeypatch.setattr("rig.server.up_command", functools.partial(up_command, gateway="0.0.0.0:0"))
    monkeypatch.setenv("CURL_CA_BUNDLE", str(ca.file))
    for server, is_own in [(start_server("--domain", "own.example.com"), True), (hosted, False)]:
        done = server.cli("run", server.image("static"))
        internet.point(httpx.URL(done.stdout.strip()).host, "127.0.0.1")
        assert ("--cacert" in done.stderr, try_it(done)) == (is_own, "ok\n")


@pytest.fixture
def run(server, space):
    """Runs the image that has the clients as `app`, with these variables set here."""

    def run(flags, setup="", check=True, **variables):
        words = [server.image("clients"), "--name", "app", "-a", space.name, "--port", "80", *flags.split()]
        return server.cli("run", *words, *serving_shell(setup), env=server.env | variables, check=check)

    return run


def app(space):
    return Agent(space.server, space.server.api.GetActor(actor=space.named("app")))


def test_run_injects_a_secret_from_the_golden_build_on(server, space, run, internet, site):
    api, refused, first, second = site, internet.site(), new_key(), new_key()
    call = shlex.join(["curl", "-fsS", api.https]) + "".join(f' -H "{it}: $API_KEY"' for it in KEY_HEADERS)
    flags = f"--secret API_KEY@{api.name}"

    def sent():
        return [api.last.headers[name] for name in KEY_HEADERS]

    done = run(flags, setup=call, API_KEY=first)
    # Its set-up ran once, before there was any actor but the golden one.
    assert (len(api.requests), sent()) == (1, [f"Bearer {first}", first, first, first])
    agent = app(space)
    assert agent.sh("echo $API_KEY") == "injected-by-hibernal"
    assert (agent.curl(api.http).status, agent.curl(refused.https).status) == (403, 0)
    templates = server.cli("get", "actor-templates", "-a", space.name, "-o", "yaml").stdout
    assert first not in done.stdout + done.stderr + templates

    count = agent.count()
    for variables in ({"API_KEY": second}, {}, {"API_KEY": ""}):
        assert "Redeploying" not in run(flags, setup=call, **variables).stderr
        agent.sh(call)
        assert sent()[1] == second
    assert (agent.count(), len(server.api.ListSecrets(atespace=space.name).secrets)) == (count + 1, 1)

    agent.allow()
    assert "hibernal delete egress-policy app" in run(flags, setup=call).stderr


def test_run_opens_what_each_allow_says(server, space, run, internet):
    both, other, key = internet.site(), internet.site(), new_key()
    other.serve_http(8443, tls=True)
    other.serve_http(8080)
    other.serve_echo(5432, greeting=b"hello")
    allowed = [
        both.name.upper(),
        f"{other.name}:8443",
        f"http://{other.name}:8080",
        f"tcp://{other.name}:5432",
    ]
    run(" ".join(f"--allow {it}" for it in allowed) + f" --secret KEY@{both.name}", KEY=key)
    agent = app(space)
    for url in (f"{other.https}:8443", f"{other.http}:8080", both.http):
        assert agent.curl_with_key(url).status == 200
    assert key not in repr(both.requests + other.requests)
    assert (agent.curl_with_key(both.https).status, both.last.headers["authorization"]) == (
        200,
        f"Bearer {key}",
    )
    assert (agent.curl(other.https).status, agent.curl(other.http).status) == (0, 403)
    assert (
        agent.python(f"import socket; print(socket.create_connection(('{other.name}', 5432)).recv(5))")
        == "b'hello'"
    )
    [template] = server.api.ListActorTemplates(atespace=space.name).actor_templates
    rules = template.default_egress_policy.rules
    assert [it.http.allow_websocket or it.https.allow_websocket for it in rules].count(True) == 4


def test_run_prints_a_link_and_keeps_a_port_public(server, space):
    def run(*words):
        return server.cli("run", server.image("static"), "--name", "app", "-a", space.name, *words)

    done = run()
    assert visit(server, done.stdout).status_code == 401
    assert visit(server, re.search(r"In a browser, until \S+ (\S+)", done.stderr)[1]).status_code == 303
    done = run("--public")
    assert ("Redeploying" in done.stderr, "hibernal-token" in done.stderr, try_it(done)) == (
        False,
        False,
        "ok\n",
    )
    done = run("-e", "VERSION=2")
    assert ("Redeploying" in done.stderr, "It is public" in done.stderr) == (True, True)
    assert visit(server, done.stdout).text == "ok\n"


def test_run_refuses_bad_destinations_before_it_makes_anything(server, space, run):
    key = new_key()
    for flags, phrase, status in [
        ("--allow tcp://db.test", "with the port", 2),
        ("--allow ftp://a.test", "scheme", 2),
        ("--allow https://a.test/v1", "path", 2),
        ("--allow a.test:0", "1 to 65535", 2),
        ("--allow 203.0.113.9", "not a host pattern", 1),
        ("--allow tcp://*.a.test:22", "wildcard", 1),
        ("--allow a.test --allow tcp://a.test:80", "two protocols", 1),
        ("--secret KEY@a.test --allow http://a.test:443", "two protocols", 1),
        ("--secret KEY@a.test --secret HOME@a.test:443", "two secrets", 1),
        ("--secret KEY", "VAR@HOST", 1),
        (f"--secret KEY={key}@a.test", "not its value", 1),
        ("--secret KEY@http://a.test", "only over HTTPS", 1),
        ("--secret KEY@*", "anyone", 1),
        ("--secret KEY@a.test -e KEY", "both -e and --secret", 1),
        ("--secret UNSET@a.test", "UNSET is not set", 1),
    ]:
        done = run(flags, check=False, KEY=key)
        assert_failed(done, phrase, status=status)
        assert key not in done.stderr
    assert not server.api.ListActorTemplates(atespace=space.name).actor_templates
    assert not server.api.ListSecrets(atespace=space.name).secrets


def test_a_first_run_that_fails_leaves_no_secret(server):
    name = unique("space")
    words = ["run", server.image("static"), "-a", name, "--secret", "KEY@a.test", "--", "/no/such/program"]
    done = server.cli(*words, env=server.env | {"KEY": new_key()}, check=False)
    assert_failed(done, "/no/such/program")
    assert name not in names(server.api.ListAtespaces().atespaces)


@pytest.mark.parametrize("verb", [["console"], ["proxy", "actor", "web", "0:80"]])
def test_a_remote_user_sends_no_token_to_their_own_loopback_for_the_servers(server, space, site, verb):
    if "proxy" in verb:
        verb = [*verb, "-a", space.actor(name="web").ref["atespace"]]
    api = types.SimpleNamespace(origin=server.config["api"].split(":"), fault=None)
    port = site.serve(0, lambda connection: Connection(connection, None, api))
    remote = ["--endpoint", f"{site.address}:{port}", "--ca-file", server.config["ca_file"]]
    done = server.cli(*remote, "--token-file", server.config["token_file"], *verb, check=False)
    assert_failed(done, "its own loopback", "--gateway-addr")
