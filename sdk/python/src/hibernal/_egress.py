"""From `allow` and `secrets` to egress rules."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from . import _values, proto
from .errors import InvalidArgument

PLACEHOLDER = "injected-by-hibernal"
# Where the common APIs take a key, each with what goes before it.
_KEY_HEADERS = {"authorization": "Bearer ", "x-api-key": "", "x-goog-api-key": "", "api-key": ""}
_DEFAULT_PORTS = {"https": 443, "http": 80}
_DESTINATION = re.compile(r"(?:(https|http|tcp)://)?([^:/]+)(?::(\d{1,5}))?/?")


@dataclass(frozen=True)
class Inject:
    """Lets an actor reach a host, and has the gateway put a secret into its requests."""

    #: NAME, ATESPACE/NAME or an ate-secret: URI.
    secret: str
    #: HOST[:PORT] for HTTPS, or http://HOST[:PORT], which sends the secret in the clear.
    host: str
    #: By default, whichever of the usual headers for a key the request has.
    header: str | None = None
    prefix: str = ""
    #: A variable to set to a placeholder, in an actor that is launched from an image.
    env: str | None = None


@dataclass
class _Opening:
    scheme: str
    allow_websocket: bool = False
    headers: list[proto.CredentialHeader] = field(default_factory=list)


def rules(allow: Iterable[str], secrets: Iterable[Inject], atespace: str) -> list[proto.EgressRule]:
    openings: dict[tuple[str, int], _Opening] = {}

    def opening(scheme: str, host: str, port: int) -> _Opening:
        found = openings.setdefault((host, port), _Opening(scheme))
        if found.scheme != scheme:
            raise InvalidArgument(f"{host}:{port} is given two protocols; it can have one")
        return found

    for text in allow:
        for destination in _destinations(text):
            opening(*destination).allow_websocket = True
    for inject in secrets:
        scheme, host, port = _destinations(inject.host)[0]
        if scheme == "tcp" or host == "*":
            raise InvalidArgument(f"a secret cannot be injected for {inject.host!r}; name an HTTPS host")
        opening(scheme, host, port).headers += _headers(inject, atespace)
    return [_rule(host, port, it) for (host, port), it in sorted(openings.items())]


def _destinations(text: str) -> list[tuple[str, str, int]]:
    match = _DESTINATION.fullmatch(text.lower())
    if not match or (match[1] == "tcp" and not match[3]):
        raise InvalidArgument(f"write {text!r} as HOST, HOST:PORT, http://HOST[:PORT] or tcp://HOST:PORT")
    scheme, host, port = match.groups()
    if port:
        return [(scheme or "https", host, int(port))]
    return [(it, host, usual) for it, usual in _DEFAULT_PORTS.items() if scheme in (None, it)]


def _headers(inject: Inject, atespace: str) -> list[proto.CredentialHeader]:
    uri = inject.secret
    if not uri.startswith("ate-secret://"):
        ref = _values.reference(uri, atespace)
        uri = f"ate-secret://hibernal.local/{ref.atespace}/{ref.name}"
    if inject.prefix and not inject.header:
        raise InvalidArgument("an Inject with a prefix needs a header too")
    prefixes = {inject.header.lower(): inject.prefix} if inject.header else _KEY_HEADERS
    return [proto.CredentialHeader(header=it, prefix=prefixes[it], credential_uri=uri) for it in prefixes]


def _rule(host: str, port: int, opening: _Opening) -> proto.EgressRule:
    rule = proto.EgressRule()
    inner = getattr(rule, opening.scheme)
    inner.hostnames.append(host)
    inner.ports.numbers.append(port)
    if opening.scheme != "tcp":
        inner.allow_websocket = opening.allow_websocket
    if opening.headers:
        inner.effects.replace_headers.extend(opening.headers)
    return rule
