"""A PostgreSQL server in a temporary directory, as a user without privileges."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from rig.atespace import unique
from rig.network import SUBNET
from rig.waiting import PATIENCE, until

USER, PASSWORD = "hibernal", "only-for-tests"
# Its processes are killed but the machine is not, so nothing that was written is lost.
SETTINGS = ["fsync=off", "unix_socket_directories=", "max_connections=300"]


class Postgres:
    """It offers TLS only if it is given a `certificate`. Its URLs ask for none."""

    def __init__(self, address, port=5432, certificate=None):
        self.address, self.port = address, port
        self._settings = [*SETTINGS, f"listen_addresses={address}", f"port={port}"]
        self._programs = Path(os.environ["POSTGRES_BIN"])
        nobody = pwd.getpwnam("nobody")
        # With `user=`, subprocess would call fork(), which gRPC's threads do not take well.
        self._as_nobody = [
            "setpriv",
            f"--reuid={nobody.pw_uid}",
            f"--regid={nobody.pw_gid}",
            "--clear-groups",
        ]
        # Not among pytest's directories, which only root may enter.
        self._directory = Path(tempfile.mkdtemp(prefix="postgres-"))
        os.chown(self._directory, nobody.pw_uid, nobody.pw_gid)
        self._data, self.log_file = self._directory / "data", self._directory / "log"
        (password := self._directory / "password").write_text(PASSWORD)
        flags = ["--no-sync", "--encoding=UTF8", "--no-locale", "--username", USER, "--pwfile", password]
        initdb = [*self._as_nobody, self._programs / "initdb", *flags, "--auth=scram-sha-256", self._data]
        subprocess.run(initdb, stdout=subprocess.DEVNULL, check=True, cwd="/")
        (self._data / "pg_hba.conf").write_text(
            "".join(f"host all all {it} scram-sha-256\n" for it in (SUBNET, "127.0.0.0/8"))
        )
        if certificate:
            for name, pem in [("server.crt", certificate.pem), ("server.key", certificate.key_pem)]:
                (file := self._data / name).write_bytes(pem)
                file.chmod(0o600)
                os.chown(file, nobody.pw_uid, nobody.pw_gid)
            self._settings.append("ssl=on")
        self._process = None
        self.start()

    def start(self):
        settings = [f"--{it}" for it in self._settings]
        command = [*self._as_nobody, self._programs / "postgres", "-D", self._data, *settings]
        with self.log_file.open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd="/")

        def is_ready():
            assert self._process.poll() is None, self.log()
            probe = [self._programs / "pg_isready", "--quiet", "--dbname", self._url("postgres")]
            return subprocess.run(probe, check=False).returncode == 0

        until(is_ready, "PostgreSQL", interval=0.05)

    def stop(self):
        """As in a crash: connections break at once, and the next start replays the write-ahead log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(PATIENCE)

    def restart(self):
        self.stop()
        self.start()

    def new_database(self):
        """Returns its URL."""
        name = unique("database").replace("-", "_")
        self.query(self._url("postgres"), f"CREATE DATABASE {name}")
        return self._url(name)

    def query(self, url, sql):
        """Each row is a list of strings."""
        flags = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--command", sql, url]
        command = [self._programs / "psql", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr
        return [row.split("|") for row in done.stdout.splitlines()]

    def log(self):
        return self.log_file.read_text(errors="replace")

    def close(self):
        self.stop()
        shutil.rmtree(self._directory)

    def _url(self, database):
        return f"postgres://{USER}:{PASSWORD}@{self.address}:{self.port}/{database}?sslmode=disable"
