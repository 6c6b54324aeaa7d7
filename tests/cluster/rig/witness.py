"""A server outside the cluster that actors keep talking to, so that it sees every instance that is live.

It sends the time as a ticket, and an actor sends that back with its generation. An answer thus proves that
the instance ran, and could reach out, after the ticket was made.
"""

import contextlib
import socketserver
import threading
import time

from rig.egress import EVERYTHING
from rig.history import Sighting
from rig.network import OWN_ADDRESS
from rig.paths import WORKLOADS
from rig.waiting import PATIENCE, until

INTERVAL = 0.1
NODE_FLAGS = ["--egress-allow-private", f"{OWN_ADDRESS}/32"]


class Witness(socketserver.ThreadingTCPServer):
    """It can be reached from nodes that have `NODE_FLAGS`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__((OWN_ADDRESS, 0), Connection)
        self.sightings = []
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def template(self, space):
        """Of shells that talk to it."""
        env = [{"name": "WITNESS", "value": "{}:{}".format(*self.server_address)}]
        shell = space.shell((WORKLOADS / "witnessed.sh").read_text(), env=env)
        return space.template(shell, default_egress_policy={"rules": [EVERYTHING]})

    def seen(self, actor, since=0):
        return [it for it in self.sightings if it.start > since and it.actor == actor.name]

    def wait_for(self, actor, times=1, away_from=None):
        """Until it has been seen this often from now on, on any node but `away_from`."""
        now, ignored = time.monotonic(), away_from and away_from.address

        def enough():
            seen = [it for it in self.seen(actor, now) if it.node != ignored]
            return len(seen) >= times and seen[-1]

        return until(enough, f"{actor.name} to reach the witness", interval=INTERVAL)

    def close(self):
        self.shutdown()
        self.server_close()


class Connection(socketserver.StreamRequestHandler):
    timeout = PATIENCE

    def handle(self):
        # A line that was cut short ends the connection.
        with contextlib.suppress(OSError, ValueError):
            while True:
                self.wfile.write(f"{time.monotonic()}\n".encode())
                line, _ = self.rfile.readline().decode().split("\n")
                ticket, generation, actor = line.split(" ")
                seen = (float(ticket), time.monotonic(), int(generation), self.client_address[0])
                self.server.sightings.append(Sighting(actor, *seen))
                time.sleep(INTERVAL)
