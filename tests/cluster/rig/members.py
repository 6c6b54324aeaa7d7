"""The processes of a cluster, each on a host of its own."""

import contextlib
import copy
import os
import shutil
import signal
import ssl
import subprocess

import httpx

from rig import footprint
from rig.api import Api, ate
from rig.atespace import unique
from rig.paths import BINARY
from rig.pausing import paused
from rig.server import environment
from rig.snapshots import file_sizes
from rig.waiting import PATIENCE, until


class View:
    """A cluster, with some of its clients replaced."""

    def __init__(self, cluster, **clients):
        self._cluster = cluster
        self._clients = clients

    def __getattr__(self, name):
        return self._clients[name]() if name in self._clients else getattr(self._cluster, name)


class Member:
    """`flags` come after the rig's own, and replace those of the same name."""

    role = None

    def __init__(self, cluster, flags=(), env=None, name=None):
        self.cluster = cluster
        self.name = name or unique(self.role)
        self.host = cluster.site.network.host()
        self.address = self.host.address
        self.data_dir = cluster.directory / self.name
        self.flags = [*map(str, flags)]
        self.env = environment(cluster.store.env | cluster.member_env | (env or {}))
        self.binary = BINARY
        self.process = None
        self.log_file = cluster.site.logs / f"{self.name}@{self.address}"
        self.log_file.touch()
        self._is_ready = False

    def __repr__(self):
        return self.name

    @property
    def is_running(self):
        return self._is_ready and self.process.poll() is None

    def log(self):
        return self.log_file.read_text(errors="replace")

    def launch(self):
        """Starts it without waiting."""
        self._log_start = len(self.log())
        with self.log_file.open("a") as log:
            self.process = self._run(subprocess.Popen, stdout=log, stderr=log)

    def wait_until_ready(self):
        def has_answered():
            return "ready:" in self.log()[self._log_start :] or self.process.poll() is not None

        until(has_answered, f"{self} to start")
        assert self.process.poll() is None, f"{self} did not start: {self.log()[self._log_start :]}"
        self._connect()
        self._is_ready = True

    def start(self):
        self.launch()
        self.wait_until_ready()

    def refusal(self):
        """Why it does not start."""
        done = self._run(subprocess.run, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 1, done.stderr
        return done.stderr

    def stop(self, how=signal.SIGTERM):
        self._is_ready = False
        self.process.send_signal(how)
        assert self.process.wait(PATIENCE) == (-how if how == signal.SIGKILL else 0), f"{self} ended badly"

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self):
        self.stop()
        self.start()

    def paused(self):
        return paused(self.process)

    def cut_off(self, *others):
        """From these members, or if none is given from everything."""
        self.host.cut_off(*(other.host for other in others))

    def heal(self):
        self.host.heal()

    def destroy(self):
        """Its machine dies, and its disk is lost."""
        self._is_ready = False
        if self.process:
            self.process.kill()
            self.process.wait()
        self._wipe()

    def _wipe(self):
        if self.data_dir.exists():
            shutil.rmtree(self.data_dir)

    def _run(self, run, **options):
        given = {flag.partition("=")[0] for flag in self.flags}
        defaults = [("--data-dir", self.data_dir), *self._defaults()]
        flags = [word for pair in defaults if pair[0] not in given for word in pair]
        command = self.host.command(self.binary, self.role, *flags, *self.flags)
        return run(command, env=self.env, stdin=subprocess.DEVNULL, **options)

    def _connect(self):
        pass

    def _view(self, actor, **clients):
        seen = copy.copy(actor)
        seen.server = View(actor.server, **clients)
        return seen


class Control(Member):
    role = "control"

    def __init__(self, cluster, *arguments, **options):
        super().__init__(cluster, *arguments, **options)
        self.api_address = f"{self.address}:8443"
        self.config_file = self.data_dir / "client.json"
        self.env.setdefault("HIBERNAL_DATABASE_URL", cluster.database)

    def view(self, actor):
        """The same actor, with its calls made to this replica."""
        return self._view(actor, api=lambda: self.api)

    def _defaults(self):
        return [
            ("--credentials-dir", self.cluster.credentials),
            ("--storage", self.cluster.store.url),
            ("--api-addr", self.api_address),
            ("--tls-name", self.address),
            *(("--gateway-url", gateway.url) for gateway in self.cluster.gateways[:1]),
        ]

    def _connect(self):
        # A new channel, since the old one would wait longer and longer between its attempts.
        self.api = Api(self.api_address, self.cluster.ca, self.cluster.token)
        self.cluster.on_close(self.api.channel.close)


class Joiner(Member):
    """A member that gets its certificate from the control plane."""

    def __init__(self, cluster, *arguments, **options):
        super().__init__(cluster, *arguments, **options)
        self.health_url = f"http://{self.address}:8081"
        self.token_file = cluster.directory / f"{self.name}.token"

    def _defaults(self):
        flags = [
            *(("--control", control.api_address) for control in self.cluster.controls),
            ("--ca-file", self.cluster.credentials / "ca.pem"),
            ("--name", self.name),
            ("--health-addr", f"{self.address}:8081"),
        ]
        if any("-token-file" in flag for flag in self.flags):
            return flags
        if not self.token_file.exists():
            self.token_file.write_text(self.cluster.join_token(self.role) + "\n")
        return [*flags, ("--join-token-file", self.token_file)]

    def _wipe(self):
        self.token_file.unlink(missing_ok=True)
        super()._wipe()


class Gateway(Joiner):
    role = "gateway"

    @property
    def url(self):
        return f"https://{self.address}:8080"

    def new_client(self, **options):
        trust = ssl.create_default_context(cadata=self.cluster.ca.decode())
        # It is dialled by an address that its certificate need not have.
        trust.check_hostname = False
        defaults = {"headers": {"hibernal-token": self.cluster.token}, "timeout": PATIENCE, "verify": trust}
        return httpx.Client(base_url=self.url, trust_env=False, **defaults | options)

    def view(self, actor):
        """The same actor, with its requests sent to this gateway."""
        return self._view(actor, gateway=lambda: self.client)

    def _defaults(self):
        return [*super()._defaults(), ("--gateway-addr", f"{self.address}:8080")]

    def _connect(self):
        self.client = self.new_client()
        self.cluster.on_close(self.client.close)


class Node(Joiner):
    role = "node"

    @property
    def ref(self):
        return {"name": self.name}

    @property
    def selector(self):
        return {"match_labels": {"node": self.name}}

    @property
    def worker(self):
        return self.cluster.api.GetWorker(worker=self.ref)

    @property
    def state(self):
        return ate.WorkerState.Name(self.worker.status.state).removeprefix("WORKER_STATE_")

    def wait_for(self, state):
        until(lambda: self.state == state, f"{self} to be {state}", interval=0.1)

    def view(self, actor):
        """The same actor, with its sandbox looked for on this node."""
        return self._view(actor, data_dir=lambda: self.data_dir)

    def sandboxes(self):
        return list((self.data_dir / "sandboxes").iterdir())

    def has_sandbox_of(self, actor):
        for note in self.data_dir.glob("sandboxes/*/note"):
            with contextlib.suppress(FileNotFoundError):
                if actor.uid in note.read_text():
                    return True
        return False

    def outbox(self):
        return file_sizes(self.data_dir / "outbox")

    def _defaults(self):
        return [
            *super()._defaults(),
            ("--advertise", self.address),
            # The nodes share this machine, and their actors are nearly idle.
            ("--cpu", "64"),
            ("--memory", "64Gi"),
            ("--pool-memory", "128Mi"),
            # In this form no test's own label replaces it.
            (f"--worker-label=node={self.name}",),
        ]

    def _wipe(self):
        def is_gone():
            for pid in footprint.find(self.data_dir).get("processes", []):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            return footprint.remove(self.data_dir)

        until(is_gone, f"the sandboxes of {self} to go")
        super()._wipe()
