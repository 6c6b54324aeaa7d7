"""A stand-in for a cluster's DNS. It gives a Service's ready addresses, as for a headless one."""

import socket
import socketserver
import struct
import threading

from rig.internet import asked_name

A = 1
ANSWERED, NO_SUCH_NAME = 0x8580, 0x8583


class DnsStandIn:
    def __init__(self, kubernetes, address):
        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                query, sender = self.request
                sender.sendto(_answer(kubernetes, query), self.client_address)

        self._server = kubernetes.host.inside(socketserver.UDPServer, (address, 53), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def _answer(kubernetes, query):
    labels, at = asked_name(query)
    (kind,) = struct.unpack_from("!H", query, at + 1)
    addresses = _ready(kubernetes, *labels[:2]) if labels[2:] == ["svc", "cluster", "local"] else []
    # Each points back at the question's name.
    records = [
        struct.pack("!HHHIH", 0xC00C, A, 1, 0, 4) + socket.inet_aton(it) for it in addresses if kind == A
    ]
    counts = struct.pack("!5H", ANSWERED if addresses else NO_SUCH_NAME, 1, len(records), 0, 0)
    return query[:2] + counts + query[12 : at + 5] + b"".join(records)


def _ready(kubernetes, service, namespace):
    path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
    slices = kubernetes.get(path, labelSelector=f"kubernetes.io/service-name={service}")["items"]
    endpoints = (endpoint for it in slices for endpoint in it["endpoints"] or [])
    return [it["addresses"][0] for it in endpoints if it["conditions"]["ready"]]
