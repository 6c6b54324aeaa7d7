"""Hosts as network namespaces, on a bridge in the namespace that the tests run in. It leads nowhere else."""

import contextlib
import ipaddress
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from rig.internet import CLONE_NEWNET, ip, unshare

SUBNET = ipaddress.ip_network("10.77.0.0/16")
OWN_ADDRESS = str(SUBNET[1])
BRIDGE = "cluster"
# No host has it, so what is sent to it is lost without a word, as in a real partition.
NOBODY = "02:00:00:00:00:01"


def hardware_address(address):
    return "02:01:" + ipaddress.ip_address(address).packed.hex(":")


class Network:
    """`address` is the tests' own."""

    def __init__(self):
        self._free = (str(SUBNET[index]) for index in itertools.count(2))
        self._cleanup = contextlib.ExitStack()
        self.address = OWN_ADDRESS
        # Left to itself, a bridge changes its hardware address as ports come and go.
        ip(f"link add {BRIDGE} address {hardware_address(self.address)} up type bridge")
        self._cleanup.callback(ip, f"link delete {BRIDGE}")
        ip(f"address add {self.address}/{SUBNET.prefixlen} dev {BRIDGE}")

    def host(self):
        return self._cleanup.enter_context(contextlib.closing(Host(next(self._free))))

    def close(self):
        self._cleanup.close()


class Host:
    """A thread of this process holds its namespace."""

    def __init__(self, address):
        def leave():
            unshare(CLONE_NEWNET)
            return threading.get_native_id()

        self.address = address
        self._port = f"to{address}"
        self._repairs = contextlib.ExitStack()
        self._thread = ThreadPoolExecutor(1)
        self._holder = self.inside(leave)
        far_end = f"name eth0 address {hardware_address(address)} netns {self._holder}"
        ip(f"link add {self._port} up master {BRIDGE} type veth peer {far_end}")
        self._ip(f"address add {address}/{SUBNET.prefixlen} dev eth0")
        self._ip("link set eth0 up")
        self._ip("link set lo up")

    def inside(self, call, *arguments, **options):
        """Makes a call on this host. The sockets that it opens stay there."""
        return self._thread.submit(call, *arguments, **options).result()

    def command(self, *words):
        return ["nsenter", f"--net=/proc/{self._holder}/ns/net", *words]

    def cut_off(self, *others):
        """From these hosts, both ways, or if none is given from everything."""
        if not others:
            ip(f"link set {self._port} nomaster")
            self._repairs.callback(ip, f"link set {self._port} master {BRIDGE}")
        for other in others:
            for near, far in [(self, other), (other, self)]:
                neighbour = f"neighbour replace {far.address} dev eth0 nud permanent lladdr"
                near._ip(f"{neighbour} {NOBODY}")
                self._repairs.callback(near._ip, f"{neighbour} {hardware_address(far.address)}")

    def heal(self):
        self._repairs.close()

    def close(self):
        # The veth goes with the namespace.
        self._thread.shutdown()

    def _ip(self, command):
        self.inside(ip, command)
