"""A visitor to the gateway who has no credential but those that a test gives it."""

import ssl

import httpx

from rig.waiting import PATIENCE


def trusting(pem, leaf=None):
    """A client's TLS settings, with `leaf` as its certificate."""
    context = ssl.create_default_context(cadata=pem.decode())
    if leaf:
        context.load_cert_chain(leaf.file)
    return context


class ToGateway(httpx.HTTPTransport):
    """Stands in for DNS: every host is the server's gateway."""

    def __init__(self, server, **options):
        super().__init__(**options)
        self.gateway = httpx.URL(server.config["gateway"])

    def handle_request(self, request):
        url = request.url.copy_with(host="127.0.0.1", port=self.gateway.port)
        extensions = request.extensions | {"sni_hostname": request.url.host}
        redirected = httpx.Request(
            request.method, url, headers=request.headers, stream=request.stream, extensions=extensions
        )
        return super().handle_request(redirected)


class Browser(httpx.Client):
    """Keeps cookies and connections. `tls` is what `trusting` returns."""

    def __init__(self, server, tls=False, http2=False):
        transport = ToGateway(server, verify=tls, http1=not http2, http2=http2)
        super().__init__(transport=transport, timeout=PATIENCE, trust_env=False)
