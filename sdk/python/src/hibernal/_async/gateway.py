"""HTTP to actors. httpx is slow to import, so that waits for the first request."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict
from urllib.parse import urlsplit

from .. import _tracing, _values, errors, proto
from .._config import API_NAME, GATEWAY_NAME, Config

if TYPE_CHECKING:
    import httpx


class RequestOptions(TypedDict, total=False):
    """All but `port` and `timeout` are as in httpx."""

    port: int
    timeout: _values.Duration | None
    params: Any
    headers: Mapping[str, str] | None
    content: Any
    data: Mapping[str, Any] | None
    files: Any
    json: Any


def is_this_machine(address: str) -> bool:
    """Only its own addresses can be bound."""
    try:
        family, kind, _, _, where = socket.getaddrinfo(urlsplit(f"//{address}").hostname, 0)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(where)
    except OSError:
        return False
    return True


class AsyncGateway:
    def __init__(self, config: Config, api_name: str, announced: str) -> None:
        self._config = config
        url = urlsplit(config.gateway or announced)
        if not config.gateway and url.hostname in ("0.0.0.0", "::"):
            host = urlsplit(f"//{config.api}").hostname or ""
            url = url._replace(
                netloc=(f"[{host}]" if ":" in host else host) + (f":{url.port}" if url.port else "")
            )
        self._origin = f"{url.scheme}://{url.netloc}"
        # It has the same certificate as the API: the installation's own, or the operator's.
        self._server_name = GATEWAY_NAME if api_name == API_NAME else api_name
        self._pool: httpx.AsyncHTTPTransport | None = None

    def _connect(self) -> httpx.AsyncHTTPTransport:
        """Not an httpx client, which would pass one actor's cookies to the next."""
        import httpx

        if self._origin.startswith("https://"):
            tls = ssl.create_default_context(cafile=self._config.ca_file or None)
            if self._config.cert_file:
                tls.load_cert_chain(self._config.cert_file)
        elif not self._origin.startswith("http://"):
            raise errors.ConfigError(f"the gateway's address {self._origin!r} is not an http: or https: URL")
        elif not is_this_machine(self._config.api):
            # Whatever has that port here would be sent the token.
            raise errors.ConfigError(
                f"the server's gateway, {self._origin}, is on its own loopback; "
                "start it with another --gateway-addr"
            )
        elif self._config.token:
            # Unused, but without one httpx would load the system's roots.
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        else:
            raise errors.ConfigError(
                f"{self._origin} has no TLS, so it cannot see a certificate; use a token"
            )
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=60)
        return httpx.AsyncHTTPTransport(verify=tls, limits=limits)

    async def send(
        self, actor: proto.ObjectRef, method: str, path: str, options: RequestOptions, *, is_streamed: bool
    ) -> httpx.Response:
        import httpx

        if not path.startswith("/"):
            raise errors.InvalidArgument(f"the path {path!r} must begin with /")
        rest: dict[str, Any] = dict(options)
        port, limit = rest.pop("port", 80), rest.pop("timeout", None)
        timeout = httpx.Timeout(None if limit is None else _values.seconds(limit))
        extensions = {"timeout": timeout.as_dict(), "sni_hostname": self._server_name}
        request = httpx.Request(method, self._origin + path, extensions=extensions, **rest)
        for name, value in _tracing.headers().items():
            request.headers.setdefault(name, value)
        request.headers["ate-target-actor"] = f"{actor.atespace}/{actor.name}"
        request.headers["hibernal-port"] = str(port)
        if self._config.token:
            request.headers["hibernal-token"] = self._config.token

        self._pool = self._pool or self._connect()
        try:
            response = await self._pool.handle_async_request(request)
            response.request = request
            if not is_streamed:
                try:
                    await response.aread()
                finally:
                    await response.aclose()
        except httpx.TransportError as error:
            kind = (
                errors.DeadlineExceeded if isinstance(error, httpx.TimeoutException) else errors.Unavailable
            )
            raise kind(f"{method} to actor {actor.atespace}/{actor.name} failed: {error!r}") from error
        return response

    async def close(self) -> None:
        if self._pool:
            await self._pool.aclose()
