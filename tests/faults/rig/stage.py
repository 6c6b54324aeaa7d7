"""A server on a disk of its own, and the promises that must hold of it after a fault."""

import contextlib
import os
import re
from pathlib import Path

import grpc

from rig import faults, footprint
from rig.actor import Actor
from rig.api import ate, ref
from rig.atespace import MIB
from rig.disks import SmallDisk
from rig.gcs_stand_in import GcsStandIn
from rig.ledger import Ledger
from rig.server import Server
from rig.snapshots import file_sizes, is_stored
from rig.stores import Bucket, Directory
from rig.waiting import until

AT_REST = ("RUNNING", "SUSPENDED", "CRASHED")
UUID = r"[0-9a-f]{8}-[0-9a-f-]{27}"


class Stage(contextlib.ExitStack):
    """One actor stands by, and must keep its sandbox throughout."""

    def __init__(self, directory, fault, *flags, env=None):
        super().__init__()
        self.fault = fault
        with contextlib.ExitStack() as stack:
            self.disk = stack.enter_context(contextlib.closing(SmallDisk(directory / "disk")))
            if fault in faults.NEED_A_BUCKET:
                service = stack.enter_context(contextlib.closing(GcsStandIn()))
                self.store = stack.enter_context(contextlib.closing(Bucket(service)))
            else:
                self.store = Directory(self.disk.path / "storage")
            env = self.store.env | (env or {})
            self.server = Server(self.disk.path / "data", "--storage", self.store.url, *flags, env=env)
            stack.enter_context(self.server).start()
            self.space = self.server.shared
            self.bystander = self.space.actor()
            self._counted, self._pid = self.bystander.count(), self.bystander.kernel_pid
            self._files, self._objects = self._data_files(), set(self.store.sizes())
            self.push(stack.pop_all())

    def kill_and_restart(self):
        self.server.kill()
        self.server.start()

    @contextlib.contextmanager
    def full_disk(self):
        self.disk.leave_free(0)
        try:
            yield
        finally:
            self.disk.leave_free(1024 * MIB)

    def actors(self):
        """All but the bystander, by name."""
        found = (Actor(self.server, it) for it in self.server.api.ListActors(atespace=self.space.name).actors)
        return {it.name: it for it in found if it.name != self.bystander.name}

    def wait_until_settled(self):
        """With no call that would hurry it."""

        def is_settled(status):
            state = ate.ActorState.Name(status.state).removeprefix("ACTOR_STATE_")
            return state in AT_REST and all(map(is_stored, status.snapshots))

        def unsettled():
            return [it for it in self.server.api.ListActors().actors if not is_settled(it.status)]

        eventually(unsettled, "no actor is stuck")

    def assert_is_whole(self, ledger: Ledger):
        """It has all that it was told, and keeps that through storage."""
        actor = ledger.actor
        if actor.state == "CRASHED":
            assert self.fault in faults.MAY_CRASH_A_WAKE, actor.status.crash
            ledger.revert()
        if self.fault in faults.MAY_SPOIL_A_SANDBOX:
            try:
                ledger.suspend()
            except grpc.RpcError as error:
                if "make room, and revert it" not in error.details():
                    raise
                ledger.revert()
        ledger.write()
        ledger.suspend("SYNCHRONOUS")
        actor.demote("REMOTE")
        ledger.write()

    def assert_all_is_well(self):
        self.wait_until_settled()
        assert [it for reply in self.server.api.CheckStorage() for it in reply.damage] == []
        self._counted += 1
        assert (self.bystander.count(), self.bystander.kernel_pid) == (self._counted, self._pid)

    def clear(self):
        """Deletes what a test has made. Nothing of it may be left, but what pools hold."""
        # Templates first, as they take their golden actors with them.
        for template in self.server.api.ListActorTemplates().actor_templates:
            if ref(template) != ref(self.server.shell_template):
                self.server.api.DeleteActorTemplate(actor_template=ref(template))
        for actor in self.actors().values():
            actor.delete()
        eventually(self._leaked_files, "no file has leaked")

    def assert_only_the_bystander_is_left(self):
        """For a server with no pools."""
        eventually(self._leaked_in_kernel, "no process, mount, namespace or cgroup has leaked")

    def _data_files(self):
        files = (file.relative_to(self.server.data_dir) for file in file_sizes(self.server.data_dir))
        return {str(file) for file in files if file.parts[0] != "sandboxes"}

    def _leaked_files(self):
        kept = {*re.findall(UUID, " ".join(self._objects)), self.bystander.uid}
        files = [it for it in self._data_files() - self._files if not kept & set(re.findall(UUID, it))]
        return files + list(self.store.sizes().keys() - self._objects)

    def _leaked_in_kernel(self):
        own, data_dir = self.bystander.sandbox.name, self.server.data_dir
        found = footprint.find(data_dir)
        held = [
            *(it for it in found["processes"] if own not in footprint.cgroups_of(it)),
            *(it for it in found["mounts"] if own not in it and it != str(data_dir / "sandboxes")),
            *(it for cgroup in found["cgroups"] for it in cgroup.glob("*/") if it.name != own),
            *(it for it in self.server.sandboxes() if it.name != own),
            *found["loop devices"][1:],
        ]
        # Beside the server's own, those of the bystander: two networks and its mounts.
        namespaces = {it for it in descriptors(self.server.process.pid) if re.match(r"(net|mnt):", it)}
        return held + (list(namespaces) if len(namespaces) > 3 else [])


def descriptors(pid):
    """What each names."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(link)


def eventually(offenders, promise):
    with contextlib.suppress(AssertionError):
        until(lambda: not offenders(), promise)
        return
    assert not offenders(), promise
