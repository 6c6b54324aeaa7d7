"""What clusters stand on: a network, PostgreSQL and SeaweedFS."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from rig.network import Network
from rig.postgres import Postgres
from rig.seaweedfs import SeaweedFs


class Site:
    """`logs` has a file for each member that was ever made on it."""

    def __init__(self, directory):
        self.directory = directory
        self.logs = directory / "logs"
        self.logs.mkdir()
        (volumes := directory / "seaweedfs").mkdir()
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as beside:
            self.network = stack.enter_context(contextlib.closing(Network()))
            starting = beside.submit(SeaweedFs, volumes)
            try:
                self.postgres = stack.enter_context(contextlib.closing(Postgres(self.network.address)))
            finally:
                self.seaweedfs = stack.enter_context(contextlib.closing(starting.result()))
            self._cleanup = stack.pop_all()

    def close(self):
        self._cleanup.close()
