"""A stand-in for everything beyond the node: a second network namespace, behind a veth, that leads nowhere.

Every public, private or metadata address that a test names is on that namespace's `lo`. The node, which is
the namespace that the tests run in, has routes to those and no others, and its own /etc/hosts and resolver.
"""

import contextlib
import ctypes
import ipaddress
import operator
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from rig.atespace import unique
from rig.origin import Site

CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
NODE, ROUTER, RESOLVER = "192.0.2.1", "192.0.2.2", "192.0.2.53"
PUBLIC = ["203.0.113.0/24", "198.51.100.0/24"]


def unshare(kind):
    """Moves this thread, and whatever it starts from now on, to a new namespace."""
    if ctypes.CDLL(None, use_errno=True).unshare(kind):
        raise OSError(ctypes.get_errno(), "cannot make a namespace")


def asked_name(query):
    """The labels of the name in a DNS query, and the offset of the zero that ends them."""
    labels, at = [], 12
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].decode())
        at += 1 + length
    return labels, at


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Internet:
    """`ca` signs its sites' certificates. `queries` holds each name that the node asked its resolver for."""

    def __init__(self, directory, ca):
        # However the tests were started, the files that cover those in /etc are never seen by the host.
        unshare(CLONE_NEWNS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        self.ca = ca
        self.queries = []
        self._cleanup = contextlib.ExitStack()
        self._thread = self._cleanup.enter_context(ThreadPoolExecutor(1))
        self._free = iter([str(it) for block in PUBLIC for it in ipaddress.ip_network(block).hosts()])
        self._connect()
        self._editing_hosts = threading.Lock()
        self._hosts = {"localhost": ["127.0.0.1"]}
        self._hosts_file = self._cover("/etc/hosts", directory / "hosts", "127.0.0.1 localhost\n")
        self._cover("/etc/resolv.conf", directory / "resolv.conf", f"nameserver {RESOLVER}\n")
        resolver = self.bind(self.add_address(RESOLVER), 53, socket.SOCK_DGRAM)
        threading.Thread(target=self._deny_names, args=[resolver], daemon=True).start()

    def inside(self, call, *arguments, **options):
        """Makes a call in the second namespace. The sockets that it opens stay there."""
        return self._thread.submit(call, *arguments, **options).result()

    def add_address(self, address=None):
        """By default the next public one."""
        address = address or next(self._free)
        self.inside(ip, f"address replace {address} dev lo")
        ip(f"route replace {address} via {ROUTER}")
        return address

    def bind(self, address, port, kind=socket.SOCK_STREAM):
        bound = self._cleanup.enter_context(self.inside(socket.socket, type=kind))
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((address, port))
        return bound

    def point(self, name, *addresses):
        """Sets what a name resolves to on the node."""
        # In place, as the mount follows the inode. No other line moves, as the server may be reading.
        with self._editing_hosts, self._hosts_file.open("r+") as file:
            self._hosts[name] = addresses
            file.write("".join(f"{it:40} {host}\n" for host, each in self._hosts.items() for it in each))
            file.truncate()

    def site(self, name=None, address=None, leaf=None):
        """An origin at an address of its own, with HTTP on port 80 and HTTPS on 443."""
        return self._site(name, self.add_address(address), leaf, self.inside)

    def site_on_node(self, address):
        return self._site(None, address, None, operator.call)

    def _site(self, name, address, leaf, inside):
        name = name or f"{unique('site')}.example.com"
        site = Site(name, address, leaf or self.ca.issue(name), inside)
        self._cleanup.callback(site.close)
        self.point(name, address)
        return site

    def close(self):
        self._cleanup.close()

    def _connect(self):
        def leave():
            unshare(CLONE_NEWNET)
            return threading.get_native_id()

        ip(f"link add outside type veth peer name node netns {self.inside(leave)}")
        self._cleanup.callback(ip, "link delete outside")
        ip(f"address add {NODE}/30 dev outside")
        ip("link set outside up")
        for command in (f"address add {ROUTER}/30 dev node", "link set node up", "link set lo up"):
            self.inside(ip, command)

    def _cover(self, path, file, text):
        file.write_text(text)
        subprocess.run(["mount", "--bind", file, path], check=True)
        self._cleanup.callback(subprocess.run, ["umount", "--lazy", path], check=True)
        return file

    def _deny_names(self, resolver):
        with contextlib.suppress(OSError):
            while True:
                query, asker = resolver.recvfrom(512)
                labels, at = asked_name(query)
                self.queries.append(".".join(labels))
                nxdomain = b"\x81\x83\0\1\0\0\0\0\0\0"
                resolver.sendto(query[:2] + nxdomain + query[12 : at + 5], asker)
