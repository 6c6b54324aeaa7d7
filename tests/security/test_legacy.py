"""The older `ateapi` package, called as the Storybook post's client calls it."""

import contextlib
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

from rig.access import outcome, running
from rig.api import Calls, methods_of, path_of, ref, refused
from rig.atespace import unique
from rig.egress import Agent
from rig.internet import NODE
from rig.server import up_command
from rig.snapshots import is_stored

RESUMING, RUNNING, SUSPENDING, SUSPENDED, CRASHED, DELETING = 1, 2, 3, 4, 7, 8
# The API, the gateway and CONNECT, on an address that actors could reach if nothing stopped them.
SERVER_PORTS = (9443, 9444, 9445)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    api, gateway, connect = (f"{NODE}:{port}" for port in SERVER_PORTS)
    flags = ["--connect-addr", connect, "--egress-allow-private", "0.0.0.0/0"]
    with contextlib.ExitStack() as stack:
        with mock.patch("rig.server.up_command", partial(up_command, api=api, gateway=gateway)):
            server = stack.enter_context(running(tmp_path_factory, *flags))
        yield server


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    """Of storybook.proto, in a pool of their own: its names clash with those of the server's protos."""
    compiled = tmp_path_factory.mktemp("storybook") / "descriptors"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", f"-o{compiled}"]
    subprocess.run([*protoc, "storybook.proto"], cwd=Path(__file__).parent, check=True)
    pool = DescriptorPool()
    for file in FileDescriptorSet.FromString(compiled.read_bytes()).file:
        pool.Add(file)
    return methods_of(pool.FindFileByName("storybook.proto"))


@pytest.fixture
def old(api, methods):
    return Calls(api.channel, methods)


def understood(actor):
    """The state of an actor in a reply, which must hold nothing that the client would misread."""
    size = actor.ByteSize()
    actor.DiscardUnknownFields()
    assert actor.ByteSize() == size
    assert not actor.labels
    assert not actor.metadata.labels
    return actor.status.state


def allow_all(old, actor):
    policy = {"metadata": actor | {"name": "default"}, "rules": [{"all": {}}]}
    return old.CreateActorEgressPolicy(actor=actor, egress_policy=policy)


def launch(old, name, template):
    """The client's whole sequence. Returns the actor as it last read it."""
    space = {"metadata": {"name": name["atespace"]}}
    assert outcome(old.CreateAtespace, atespace=space) in ("OK", "ALREADY_EXISTS")
    if outcome(old.GetActor, actor=name) != "NOT_FOUND":
        assert understood(old.SuspendActor(actor=name).actor) == SUSPENDED
        assert understood(old.DeleteActor(actor=name)) == DELETING
    assert understood(old.CreateActor(actor={"metadata": name, "actor_template": ref(template)})) == SUSPENDED
    assert allow_all(old, name).rules[0].HasField("all")
    resumed = old.ResumeActor(actor=name, timeout=60)
    assert (understood(resumed.actor), resumed.resumed) == (RUNNING, True)
    return old.GetActor(actor=name)


def test_the_storybook_sequence_works_the_first_time_and_again(server, api, old, site):
    name, uids = {"atespace": "storybook", "name": "agent"}, set()
    for _ in range(2):
        seen = launch(old, name, server.shell_template)
        agent = Agent(server, api.GetActor(actor=name))
        assert understood(seen) == RUNNING
        assert (seen.metadata.uid, seen.actor_template.name) == (
            agent.uid,
            server.shell_template.metadata.name,
        )
        ours, theirs = agent.status.worker_assignment, seen.status.worker_assignment
        assert theirs.worker_pod
        assert (theirs.worker_pod, theirs.worker_pod_ip) == (ours.worker_pod, ours.worker_pod_ips[0])
        assert agent.sh(f"wget -qO- {site.http}") == site.name
        uids.add(agent.uid)
    assert len(uids) == 2
    assert old.called == old.methods.keys()
    assert api.GetActorEgressPolicy(actor=name, name="default").rules[0].HasField("all")


def test_all_reaches_any_origin_but_no_link_local_address_or_port_of_the_server(old, actor, internet, site):
    def fetch(place):
        return agent.sh(f"timeout 10 wget -qO- http://{place}/", check=False)

    agent = Agent.of(actor)
    link_local, port = internet.site(address="169.254.77.1"), site.serve_http(0)
    assert site.name not in fetch(site.address)
    assert site.connections == []

    allow_all(old, agent.ref)
    assert [fetch(it) for it in (site.name, site.address, f"{site.name}:{port}")] == [site.name] * 3
    for place in (link_local.name, link_local.address):
        assert "wget:" in fetch(place)
    assert link_local.connections == []

    # The node's address is open, so it is each port that is refused.
    with socket.create_server((NODE, 0)) as listener:
        agent.sh(f"echo hello | timeout 10 nc {NODE} {listener.getsockname()[1]} &")
        assert listener.accept()[0].recv(100) == b"hello\n"
    for port in SERVER_PORTS:
        # A TLS listener would answer this with an alert.
        assert agent.sh(f"echo 'GET / HTTP/1.0' | timeout 10 nc {NODE} {port} 2>&- | wc -c") == "0"
        agent.audited(f"deny tcp {NODE}:{port}")


def test_a_suspend_is_synchronous_and_only_an_actor_at_rest_is_deleted_unasked(old, space):
    running, crashed = space.actor(), space.actor()
    running.fill(mib=2)
    with refused("FAILED_PRECONDITION"):
        old.DeleteActor(actor=running.ref)
    old.SuspendActor(actor=running.ref)
    assert is_stored(running.status.snapshots[-1])
    running.resume()
    assert understood(old.DeleteActor(actor=running.ref, any_state=True)) == DELETING

    crashed.send("exit 1")
    crashed.wait_for("CRASHED")
    assert understood(old.GetActor(actor=crashed.ref)) == CRASHED
    old.DeleteActor(actor=crashed.ref)
    for each in (running, crashed):
        with refused("NOT_FOUND"):
            old.GetActor(actor=each.ref)


def test_states_under_way_have_their_old_numbers(gated, runsc, methods, background):
    old, actor = Calls(gated.api.channel, methods), gated.shared.actor()
    for verb, call, new_name, number in [
        ("restore", actor.resume, "RESUMING", RESUMING),
        ("checkpoint", actor.suspend, "SUSPENDING", SUSPENDING),
    ]:
        with runsc.gate(f"before-{verb}") as reached:
            pending = background(call)
            reached()
            assert (actor.state, understood(old.GetActor(actor=actor.ref))) == (new_name, number)
        pending.result()

    # No gate holds a revert, so the server is asked throughout.
    actor.resume()
    pending, seen = background(actor.revert), set()
    while not pending.done():
        seen.add(understood(old.GetActor(actor=actor.ref)))
    pending.result()
    assert seen <= {RUNNING, SUSPENDING, SUSPENDED}


def test_a_selector_and_a_source_tag_are_read_from_their_old_numbers(api, old, space, actor):
    actor.mark("tagged")
    actor.suspend()
    fields = {"worker_selector": {"match_labels": {"pool": "a"}}, "source_tag": ref(actor.tag())}
    spec = {"metadata": space.named(unique("clone")), "actor_template": ref(space.server.shell_template)}
    made = old.CreateActor(actor=spec | fields)
    for record in (made, api.GetActor(actor=spec["metadata"])):
        assert (record.worker_selector.match_labels["pool"], record.source_tag.name) == ("a", "tag")
    assert Agent(space.server, made).marks() == ["tagged"] * 3


def test_other_rules_and_rpcs_are_refused(old, actor, methods):
    method = methods["CreateActorEgressPolicy"]
    for field in (1, 2):
        policy = {"metadata": actor.ref | {"name": "default"}}
        request = GetMessageClass(method.input_type)(actor=actor.ref, egress_policy=policy)
        request.egress_policy.rules.add().MergeFromString(bytes([field << 3 | 2, 0]))
        with refused("INVALID_ARGUMENT", "egress_policy.rules[0]"):
            old.raw(path_of(method), request.SerializeToString())
    for rpc in ("ListActors", "PauseActor"):
        with refused("UNIMPLEMENTED"):
            old.raw(f"/ateapi.Control/{rpc}", b"")
