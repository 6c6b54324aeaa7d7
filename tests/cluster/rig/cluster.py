"""Control replicas, gateways and nodes, with a database, a prefix in the bucket and a CA of their own."""

import contextlib
import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc

from rig import footprint
from rig.api import ref
from rig.atespace import unique
from rig.members import Control, Gateway, Node
from rig.paths import BINARY
from rig.server import Installation
from rig.stores import Bucket
from rig.waiting import PATIENCE


def overridden(common, own):
    """The common flags, less each `--name VALUE` whose name is among a member's own."""
    dropped = {
        at + more for at, word in enumerate(common) if word in own and word[:2] == "--" for more in (0, 1)
    }
    return [word for at, word in enumerate(common) if at not in dropped]


class Cluster(Installation):
    """Its clients go through the first replica and gateway that are running. `env` is for every member."""

    def __init__(
        self,
        site,
        controls=1,
        gateways=1,
        nodes=1,
        control_flags=(),
        gateway_flags=(),
        node_flags=(),
        env=None,
    ):
        super().__init__()
        self.site = site
        self.member_env = env or {}
        self.directory = site.directory / unique("cluster")
        self.directory.mkdir()
        self.credentials = self.directory / "credentials"
        self.database = site.postgres.new_database()
        self.store = Bucket(site.seaweedfs, site.network.address)
        self._cleanup = contextlib.ExitStack()
        self.on_close = self._cleanup.callback
        self.on_close(shutil.rmtree, self.directory)
        self.on_close(self.store.close)
        self._flags = {Control: control_flags, Gateway: gateway_flags, Node: node_flags}
        self._members = []
        for kind, count in [(Control, controls), (Gateway, gateways), (Node, nodes)]:
            for _ in range(count):
                self._add(kind, start=False)

    def start(self):
        subprocess.run([BINARY, "init", self.credentials], check=True, stdout=subprocess.DEVNULL)
        self.ca = (self.credentials / "ca.pem").read_bytes()
        self.token = (self.credentials / "token").read_text().strip()
        for together in (self.controls, self.nodes + self.gateways):
            for member in together:
                member.launch()
            for member in together:
                member.wait_until_ready()

    @property
    def controls(self):
        return self._all(Control)

    @property
    def gateways(self):
        return self._all(Gateway)

    @property
    def nodes(self):
        return self._all(Node)

    @property
    def api(self):
        return self._first(Control).api

    @property
    def config(self):
        return json.loads(self.config_file.read_text())

    @property
    def config_file(self):
        return self._first(Control).config_file

    @property
    def gateway(self):
        return self._first(Gateway).client

    def gateway_client(self, **options):
        return self._first(Gateway).new_client(**options)

    def query(self, sql):
        return self.site.postgres.query(self.database, sql)

    def join_token(self, role, *flags):
        return self.cli("create", "join-token", "--role", role, *flags).stdout.strip()

    def node_of(self, actor):
        name = actor.status.worker_assignment.worker.name
        [node] = [node for node in self.nodes if node.name == name]
        return node

    @contextlib.contextmanager
    def placing_on(self, node):
        """Meanwhile no other node takes actors. Unlike a selector, it lets them move later."""
        others = [it for it in self.nodes if it is not node]
        for other in others:
            self.api.MarkWorkerUnavailable(worker=other.ref)
        yield
        for other in others:
            self.api.MarkWorkerAvailable(worker=other.ref)

    def add_control(self, *flags, **options):
        return self._add(Control, *flags, **options)

    def add_gateway(self, *flags, **options):
        return self._add(Gateway, *flags, **options)

    def add_node(self, *flags, **options):
        return self._add(Node, *flags, **options)

    def remove(self, member):
        """If it is running, it is stopped, and must leave nothing."""
        member.heal()
        if member.is_running:
            member.stop()
            footprint.assert_none(member.data_dir)
        member.destroy()
        self._members.remove(member)

    def replace(self, old):
        """As an upgrade would. Only a node changes its name and address."""
        if isinstance(old, Node):
            new = self.add_node(start=False)
            new.flags = old.flags
            new.start()
            self.remove(old)
            return new
        old.stop()
        old.destroy()
        if isinstance(old, Gateway):
            old.token_file.write_text(self.join_token(old.role, "--name", old.name))
        old.start()
        return old

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self._cleanup:
            for member in self._members:
                member.heal()
                self.on_close(member.destroy)
            # A node leaves by way of the control plane.
            if not failure and any(control.is_running for control in self.controls):
                self._delete_actors()
                self._stop_all(self.nodes + self.gateways)
                self._stop_all(self.controls)

    def _add(self, kind, *flags, start=True, **options):
        member = kind(self, [*overridden(self._flags[kind], flags), *flags], **options)
        self._members.append(member)
        if start:
            member.start()
        return member

    def _all(self, kind):
        return [member for member in self._members if isinstance(member, kind)]

    def _first(self, kind):
        running = [member for member in self._all(kind) if member.is_running]
        assert running, f"no {kind.role} is running"
        return running[0]

    def _delete_actors(self):
        """It only saves the time that the nodes would take to hand them round."""

        def delete(actor):
            with contextlib.suppress(grpc.RpcError):
                self.api.DeleteActor(actor=ref(actor), timeout=10)

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(delete, self.api.ListActors().actors))

    def _stop_all(self, members):
        running = [member for member in members if member.is_running]
        for member in running:
            member.process.send_signal(signal.SIGTERM)
        for member in running:
            assert member.process.wait(PATIENCE) == 0, f"{member} ended badly"
            footprint.assert_none(member.data_dir)
