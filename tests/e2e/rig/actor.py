"""One actor, as the API and the gateway show it. A handle outlives restarts of its server."""

import subprocess
from pathlib import Path
from urllib.parse import urlparse

from rig.api import ate, ref
from rig.waiting import until


class Actor:
    def __init__(self, server, record):
        self.server = server
        self.ref = ref(record)
        self.name = record.metadata.name
        self.uid = record.metadata.uid
        self.target = {"ate-target-actor": f"{record.metadata.atespace}/{self.name}"}

    def get(self):
        return self.server.api.GetActor(actor=self.ref)

    @property
    def status(self):
        return self.get().status

    @property
    def state(self):
        return ate.ActorState.Name(self.status.state).removeprefix("ACTOR_STATE_")

    def wait_for(self, *states):
        until(lambda: self.state in states, f"{self.name} to be {' or '.join(states)}")
        return self.status

    def resume(self, **options):
        return self.server.api.ResumeActor(actor=self.ref, **options)

    def suspend(self, **options):
        return self.server.api.SuspendActor(actor=self.ref, **options)

    def revert(self):
        return self.server.api.RevertActor(actor=self.ref)

    def delete(self, **guards):
        return self.server.api.DeleteActor(actor=self.ref, options=guards)

    def change_template(self, template):
        record = self.get()
        record.actor_template.CopyFrom(ate.ObjectRef(**ref(template)))
        return self.server.api.UpdateActor(actor=record)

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
        [snapshot] = self.status.snapshots
        return Path(urlparse(snapshot.durable_snapshot.object.snapshot_uri).path)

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

    def from_outside(self, script):
        """Whether a script succeeds in the running actor's /data. It needs no server."""
        enter = ["nsenter", f"--mount={self.sandbox}/mounts.ns"]
        script = f"cd {self.sandbox}/disk/volume.data && {script}"
        return subprocess.run([*enter, "sh", "-c", script], check=False).returncode == 0
