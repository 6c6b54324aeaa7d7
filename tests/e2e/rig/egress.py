"""Egress rules in few words, and an actor that has real clients to try them with."""

import json
import re
import shlex
from typing import NamedTuple

import grpc

from rig.actor import Actor
from rig.api import ate
from rig.atespace import unique
from rig.paths import WORKLOADS
from rig.waiting import until

PLACEHOLDER = "placeholder-for-a-key"
EVERYTHING = {"all": {}}
WIRE = (WORKLOADS / "wire.py").read_text()


def _rule(protocol, hosts, ports, **fields):
    """Each host is a pattern or a site. `ports` is a list or "all"."""
    ports = {"all": {}} if ports == "all" else ports and {"numbers": ports}
    return {protocol: {"hostnames": [getattr(it, "name", it) for it in hosts], "ports": ports} | fields}


def http(*hosts, ports=None, inject=None, **fields):
    return _rule("http", hosts, ports, **{"effects": inject and {"replace_headers": inject}} | fields)


def https(*hosts, **options):
    return {"https": http(*hosts, **options)["http"]}


def passthrough(*hosts, ports=(443,)):
    return _rule("tls_passthrough", hosts, ports)


def tcp(*hosts, ports):
    return _rule("tcp", hosts, ports)


def bearer(uri):
    """What `inject` takes, for the usual header."""
    return [{"header": "Authorization", "prefix": "Bearer ", "credential_uri": uri}]


def store_secret(space, value, name=None, grant=()):
    """Returns its URI."""
    name = name or unique("secret")
    secret = {"metadata": space.named(name), "granted_atespaces": grant}
    space.server.api.CreateSecret(secret=secret, value=value.encode())
    return f"ate-secret://hibernal.local/{space.name}/{name}"


def raw_request(host, *lines, start="GET / HTTP/1.1", body="", last=True):
    closing = ["Connection: close"] if last else []
    return "\r\n".join([start, f"Host: {host}", *lines, *closing, "", body])


def statuses(replies):
    return [int(status) for status in re.findall(r"HTTP/1\.1 (\d+) ", replies)]


def clients(space, setup="", **fields):
    """A container like `Atespace.shell`, from the image that has the clients."""
    return space.shell(setup, image=space.server.image("clients"), **fields)


class Reply(NamedTuple):
    """`status` is 0 if there was no answer, and `exit` is curl's."""

    status: int
    text: str
    exit: int


def assert_refused(reply, host, status=403):
    assert (reply.status, reply.text[:10]) == (status, "hibernal: "), reply
    assert host in reply.text


class Agent(Actor):
    @classmethod
    def of(cls, actor):
        return cls(actor.server, actor.get())

    def policy_with(self, *rules):
        return {"metadata": self.ref | {"name": "default"}, "rules": rules}

    def allow(self, *rules):
        """Creates or replaces its egress policy."""
        api = self.server.api
        try:
            return api.CreateActorEgressPolicy(actor=self.ref, egress_policy=self.policy_with(*rules))
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.ALREADY_EXISTS:
                raise
        policy = ate.EgressPolicy(
            metadata=api.GetActorEgressPolicy(actor=self.ref, name="default").metadata, rules=rules
        )
        return api.UpdateActorEgressPolicy(actor=self.ref, egress_policy=policy)

    def curl(self, *words):
        report = "\n%{http_code} %{exitcode}"
        command = shlex.join(["curl", "-sS", "--max-time", "30", "--write-out", report, *map(str, words)])
        text, _, codes = self.sh(command, check=False).rpartition("\n")
        status, exit_code = map(int, codes.split())
        return Reply(status, text.strip(), exit_code)

    def curl_with_key(self, *words):
        return self.curl("-H", f"Authorization: Bearer {PLACEHOLDER}", *words)

    def python(self, program):
        return self.sh(shlex.join(["python3", "-c", program]))

    def wire(self, function, *arguments, **options):
        """Calls a function of tests/workloads/wire.py."""
        return json.loads(
            self.python(f"{WIRE}\nprint(json.dumps({function}(*{arguments!r}, **{options!r})))")
        )

    def wget(self, url):
        """The body or the error. Unlike the other clients, it is in the `static` image too."""
        return self.sh(f"busybox wget -q -O - --header 'Authorization: {PLACEHOLDER}' {url}", check=False)

    def start(self, script):
        """Runs a script in the background, and returns a function that reads what it has printed."""
        file = f"/tmp/{unique('job')}"
        self.sh(f": >{file}; ({script}) >{file} 2>&1 &")
        return lambda: self.sh(f"cat {file}")

    def audit(self):
        return [line.text.decode().strip() for line in self.log_lines(source="LOG_SOURCE_EGRESS")]

    def audited(self, pattern):
        """Waits for the first line of its audit log whose start matches."""
        try:
            return until(lambda: next(filter(re.compile(pattern).match, self.audit()), None), pattern, 10)
        except AssertionError as error:
            error.add_note("\n".join(self.audit()))
            raise
