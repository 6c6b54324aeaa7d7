"""One actor, as the API and the gateway show it. A handle outlives restarts of its server."""

import subprocess
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlparse

from rig.api import ate, policy, ref, unless_aborted
from rig.snapshots import is_stored, uri
from rig.waiting import until
from rig.workspace import Workspace

BALLAST = "/dev/shm/ballast /root/ballast /data/ballast"


class Actor(Workspace):
    def __init__(self, server, record):
        super().__init__(server, ref(record))
        self.name = record.metadata.name
        self.uid = record.metadata.uid
        self.target = {"ate-target-actor": f"{record.metadata.atespace}/{self.name}"}

    def get(self):
        return self.server.api.GetActor(actor=self.ref)

    @property
    def routing(self):
        """The headers that take a request through the gateway to it."""
        return self.target | {"hibernal-token": self.server.token}

    @property
    def status(self):
        return self.get().status

    @property
    def state(self):
        return ate.ActorState.Name(self.status.state).removeprefix("ACTOR_STATE_")

    @property
    def tier(self):
        return ate.Tier.Name(self.status.tier).removeprefix("TIER_")

    def wait_for_upload(self):
        """Returns the newest snapshot once it is in storage."""
        return until(lambda: is_stored(newest := self.status.snapshots[-1]) and newest, "the upload")

    def wait_for(self, *states):
        until(lambda: self.state in states, f"{self.name} to be {' or '.join(states)}")
        return self.status

    def resume(self, **options):
        return self.server.api.ResumeActor(actor=self.ref, **options)

    def suspend(self, mode="UNSPECIFIED", **options):
        """Its sandbox may stay resident, so that the next wake restores nothing."""
        return self.server.api.SuspendActor(
            actor=self.ref, options={"mode": f"DURABILITY_MODE_{mode}"}, **options
        )

    def suspend_to(self, tier):
        self.suspend()
        self.evict(tier)

    def demote(self, tier):
        return self.server.api.DemoteActor(actor=self.ref, tier=f"TIER_{tier}")

    def evict(self, tier):
        if tier == "REMOTE":
            self.wait_for_upload()
        self.demote(tier)

    def checkpoint(self, mode="UNSPECIFIED"):
        return self.server.api.CheckpointActor(actor=self.ref, mode=f"DURABILITY_MODE_{mode}")

    def roll_back(self, generation):
        return self.server.api.RollBackActor(actor=self.ref, generation=generation)

    def fork(self, *names):
        return [
            Actor(self.server, it) for it in self.server.api.ForkActor(actor=self.ref, names=names).actors
        ]

    def tag(self, name="tag", scope="ATESPACE", live=False, fidelity=None, **fields):
        tag = {"metadata": self.ref | {"name": name}, "scope": f"TAG_SCOPE_{scope}", "source_actor": self.ref}
        return self.server.api.CreateTag(tag=tag | fields, live=live, fidelity=fidelity)

    def hold(self, seconds, name="hold"):
        return self.server.api.HoldActor(actor=self.ref, name=name, duration=timedelta(seconds=seconds))

    def revert(self):
        return self.server.api.RevertActor(actor=self.ref)

    def delete(self, **guards):
        return self.server.api.DeleteActor(actor=self.ref, options=guards)

    def update(self, **fields):
        """Tries again if the server has written meanwhile, as it does when an upload ends."""

        def attempt():
            record = self.get()
            for name in fields:
                record.ClearField(name)
            record.MergeFrom(ate.Actor(**fields))
            return unless_aborted(self.server.api.UpdateActor, actor=record)

        return until(attempt, "an update")

    def fill_the_journal(self):
        """Makes more changes than the 64 MiB that are kept for watches."""
        for number in range(140):
            large = {str(number): "x" * 250 * 1024}
            self.update(parameters=large, annotations=large)

    def change_template(self, template):
        return self.update(actor_template=ref(template))

    def set_policy(self, **fields):
        return self.update(policy=policy(**fields))

    def request(self, method="GET", path="/readyz", port=None, headers=None, **options):
        routing = self.target | ({"hibernal-port": str(port)} if port else {})
        return self.server.gateway.request(method, path, headers=routing | (headers or {}), **options)

    def send(self, script, port=None):
        """Has the shell workload run a script, and returns the reply whatever it is."""
        return self.request("POST", "/cgi-bin/sh", port, content=script + "\n")

    def sh(self, script, port=None, check=True):
        """What a script prints. Its last command must succeed."""
        reply = self.send(script, port)
        assert reply.status_code == 200, reply.text
        assert not check or reply.headers["exit-status"] == "0", reply.text
        return reply.text.strip()

    def count(self):
        """Adds one to a number that only the workload's memory holds."""
        return int(self.sh("echo $((count += 1))"))

    def mark(self, word):
        """Puts a word in each layer: memory, the root file system and the durable directory."""
        self.sh(f"memory={word}; echo {word} >/root/file; echo {word} >/data/file")

    def marks(self):
        """The word in each layer, empty where there is none."""
        return self.sh('echo "$memory,$(cat /root/file 2>&-),$(cat /data/file 2>&-)"').split(",")

    def fill(self, mib):
        """Puts this much of random bytes in each layer."""
        self.sh(f"for file in {BALLAST}; do head -c {mib}m /dev/urandom >$file; done")

    def ballast(self):
        return self.sh(f"md5sum {BALLAST}")

    def log_lines(self, **fields):
        return (
            line for batch in self.server.api.StreamLogs(actor=self.ref, **fields) for line in batch.lines
        )

    def logs(self, **fields):
        return b"".join(line.text for line in self.log_lines(**fields)).decode()

    def wait_for_log(self, text):
        until(lambda: text in self.logs(), f"{text!r} in the log")

    @property
    def snapshot_directory(self):
        return Path(urlparse(uri(self.wait_for_upload())).path)

    def manifests(self):
        """Of its own snapshots in the default storage."""
        return [file for file in self.server.stored() if self.uid in file.parts and file.name == "manifest"]

    @property
    def sandbox(self):
        """The directory of the one sandbox that runs it."""
        [note] = [
            note for note in self.server.data_dir.glob("sandboxes/*/note") if self.uid in note.read_text()
        ]
        return note.parent

    @property
    def kernel_pid(self):
        return int((self.sandbox / "pid").read_text())

    @property
    def is_kernel_stopped(self):
        """As it is while a gVisor actor is frozen."""
        return "(stopped)" in Path(f"/proc/{self.kernel_pid}/status").read_text()

    def from_outside(self, script):
        """Whether a script succeeds in the running actor's /data. It needs no server."""
        enter = ["nsenter", f"--mount={self.sandbox}/mounts.ns"]
        script = f"cd {self.sandbox}/disk/volume.data && {script}"
        return subprocess.run([*enter, "sh", "-c", script], check=False).returncode == 0
