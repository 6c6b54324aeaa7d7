"""Callers other than the installation's token, and the roles that they hold."""

import contextlib
from datetime import timedelta

import grpc

from rig.api import Api
from rig.atespace import unique
from rig.server import Server

SYSTEM = "spiffe://cluster.local/ns/ate-system/sa"
EGRESS, ROUTER, CONTROLLER = (f"{SYSTEM}/{it}" for it in ("atenet-egress", "atenet-router", "ate-controller"))


@contextlib.contextmanager
def running(tmp_path_factory, *flags, **options):
    """A server for one module, whose tests may change what is global."""
    with Server(tmp_path_factory.mktemp("module") / "data", *flags, **options) as server:
        server.start()
        yield server


def client(server, bearer=None, leaf=None):
    return Api(server.config["api"], server.ca, bearer, certificate=leaf and leaf.file.read_bytes())


def workload_id():
    return f"spiffe://cluster.local/ns/apps/sa/{unique('workload')}"


class User:
    """Holds one of the server's own tokens, which lasts for `seconds`."""

    def __init__(self, server, name=None, seconds=3600):
        self.server = server
        self.name = name or unique("user")
        made = server.api.CreateToken(user=self.name, lifetime=timedelta(seconds=seconds))
        self.token, self.bearer = made.token, made.bearer
        self.api = client(server, self.bearer)

    def revoke(self):
        self.server.api.DeleteToken(token={"name": self.token.metadata.name})


def access_policy(metadata=None, **roles):
    """Each keyword is a role, with a list of ids."""
    bindings = [{"role": role, "members": [f"user:{it}" for it in ids]} for role, ids in roles.items()]
    return {"metadata": metadata or {"name": "default"}, "bindings": bindings}


def bind(space, **roles):
    """Creates or replaces an atespace's access policy."""
    return _replace(space.server.api, "Atespace", roles, atespace={"name": space.name})


def bind_globally(server, **roles):
    return _replace(server.api, "Global", roles)


def _replace(api, scope, roles, **where):
    try:
        old = getattr(api, f"Get{scope}AccessPolicy")(name="default", **where)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.NOT_FOUND:
            raise
        return getattr(api, f"Create{scope}AccessPolicy")(access_policy=access_policy(**roles), **where)
    new = access_policy(old.metadata, **roles)
    return getattr(api, f"Update{scope}AccessPolicy")(access_policy=new, **where)


def outcome(call, *arguments, **fields):
    """The name of the gRPC code that a call ends with."""
    try:
        call(*arguments, **fields)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"
