"""One `hibernal up`, with clients for its API, its gateway and its command line."""

import functools
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import httpx

from rig import footprint
from rig.api import Api
from rig.atespace import Atespace
from rig.paths import BINARY, IMAGES
from rig.snapshots import file_sizes
from rig.waiting import PATIENCE, until


def up_command(data_dir, *flags, binary=BINARY, api="127.0.0.1:0", gateway="127.0.0.1:0"):
    return [binary, "up", "--data-dir", data_dir, "--api-addr", api, "--gateway-addr", gateway, *flags]


def environment(more=None):
    """A server has no cloud credentials but those that a test gives it."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "GOOGLE_"))}
    return ours | {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull} | (more or {})


class Installation:
    """What one machine and a cluster have in common. Each gives `api`, `gateway` and `config_file`."""

    def __init__(self):
        self._images = {}

    @property
    def env(self):
        """The environment in which client verbs reach this server."""
        return os.environ | {"HIBERNAL_CONFIG": str(self.config_file)}

    def cli(self, *words, check=True, binary=BINARY, **options):
        """Runs a client verb. `options` go to `subprocess.run`."""
        defaults = {"env": self.env, "capture_output": True, "text": True, "timeout": PATIENCE}
        done = subprocess.run([binary, *words], check=False, **defaults | options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def image(self, layout):
        """Imports an OCI layout, or one of `scripts/images` by name, and returns its reference."""
        if layout not in self._images:
            path = IMAGES / layout
            # A bare name would stand for Docker Hub's if the import were ever lost.
            name = f"localhost/{path.name}"
            self._images[layout] = self.cli("import", "image", path, "--name", name).stdout.strip()
        return self._images[layout]

    @functools.cached_property
    def shared(self):
        """An atespace that lasts as long as the server."""
        return Atespace(self, "shared")

    @functools.cached_property
    def shell_template(self):
        return self.shared.template()

    @functools.cached_property
    def guest_template(self):
        return self.shared.template(self.shared.guest())


class Server(Installation):
    """Its log goes to the captured output of whichever test is running, unless `log` is an open file."""

    def __init__(self, data_dir, *flags, env=None, log=None):
        super().__init__()
        self.log = log
        self.data_dir = data_dir
        self.flags = flags
        self.binary = BINARY
        self.up_env = environment(env)
        self.config_file = data_dir / "client.json"
        self.process = None

    def _up(self, run, **options):
        command = up_command(self.data_dir, *self.flags, binary=self.binary)
        return run(command, env=self.up_env, stdin=subprocess.DEVNULL, **options)

    def refusal(self):
        """Why it does not start."""
        done = self._up(subprocess.run, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 1, done.stderr
        return done.stderr

    def start(self):
        self.config_file.unlink(missing_ok=True)
        self.process = self._up(subprocess.Popen, stdout=self.log, stderr=self.log)
        until(lambda: self.config_file.exists() or self.process.poll() is not None, "the server to start")
        assert self.process.poll() is None, "the server did not start"
        self.config = json.loads(self.config_file.read_text())
        self.ca = Path(self.config["ca_file"]).read_bytes()
        self.token = Path(self.config["token_file"]).read_text().strip()
        self.api = Api(self.config["api"], self.ca, self.token)
        self.gateway = self.gateway_client()

    def gateway_client(self, **options):
        return httpx.Client(
            base_url=self.config["gateway"],
            headers={"hibernal-token": self.token},
            timeout=PATIENCE,
            trust_env=False,
            verify=False,  # Plain HTTP: this only saves loading the system's roots.
            **options,
        )

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        assert self.process.wait(PATIENCE) == (-how if how == signal.SIGKILL else 0)
        self.api.channel.close()
        self.gateway.close()

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self, without_cache=False):
        self.stop()
        if without_cache:
            shutil.rmtree(self.data_dir / "cache")
        self.start()

    def assert_left_nothing(self):
        footprint.assert_none(self.data_dir)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            if self.process.returncode is None:
                self.stop()
            self.assert_left_nothing()
        finally:
            self.process.kill()
            self.process.wait()
            until(lambda: footprint.remove(self.data_dir), "the forced clean-up")
            shutil.rmtree(self.data_dir)

    def sandboxes(self):
        return list((self.data_dir / "sandboxes").iterdir())

    def stored(self, atespace=""):
        """The objects in its default storage."""
        return file_sizes(self.data_dir / "storage/atespaces" / atespace)

    def cached(self, part):
        return file_sizes(self.data_dir / "cache" / part)

    def outbox(self):
        return file_sizes(self.data_dir / "outbox")
