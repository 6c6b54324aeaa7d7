"""Where the server is, and how to trust it and be trusted. The rules are those of the command line."""

import contextlib
import dataclasses
import json
import os
import re
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from ._values import LocalPath
from .errors import ConfigError

DEFAULT_FILE = Path("/var/lib/hibernal/client.json")
# The names in the certificate that an installation makes for itself, whatever address is dialled.
API_NAME = "api.ate-system.svc"
GATEWAY_NAME = "atenet-router.ate-system.svc"


@dataclasses.dataclass(frozen=True)
class Config:
    api: str
    gateway: str
    #: Those that the API's certificate may have, in the order to try them.
    server_names: list[str]
    #: Empty for the system's roots.
    ca_file: str
    cert_file: str
    token: str = dataclasses.field(repr=False)
    preview: bool = False

    def roots(self) -> bytes | None:
        if file := self.ca_file or ssl.get_default_verify_paths().cafile:
            return _read_pem("CA file", file, "CERTIFICATE")
        return None

    def certificate(self) -> bytes | None:
        if self.cert_file:
            return _read_pem("certificate file", self.cert_file, "CERTIFICATE", "PRIVATE KEY")
        return None


def default_path() -> Path:
    if named := os.environ.get("HIBERNAL_CONFIG"):
        return Path(named)
    base = os.environ.get("XDG_CONFIG_HOME", "")
    saved = Path(base if os.path.isabs(base) else os.path.expanduser("~/.config"), "hibernal/client.json")
    return saved if os.path.exists(saved) else DEFAULT_FILE


def find(
    path: LocalPath | None,
    endpoint: str | None,
    token: str | None,
    ca_file: LocalPath | None,
    cert_file: LocalPath | None,
) -> Config:
    has_credential = token is not None or cert_file is not None
    file = default_path() if path is None else Path(path)
    saved: dict[str, str] = {}
    if endpoint is not None and has_credential:
        with contextlib.suppress(ConfigError):
            saved = {"ca_file": _load(file).get("ca_file", "")}
    elif endpoint is not None and ca_file is not None:
        # This may be another installation, which must not be sent the saved token.
        raise ConfigError("endpoint with ca_file needs token or cert_file too")
    else:
        saved = _load(file)

    if ca_file is not None:
        saved |= {"ca_file": os.fspath(ca_file), "server_name": ""}
    if has_credential:
        # A saved token would win over a certificate that is given here.
        saved |= {"token_file": "", "cert_file": os.fspath(cert_file or "")}
    if token_file := saved.get("token_file"):
        token = _read("token file", token_file).decode("utf-8-sig", "replace")
    if token is not None and not re.fullmatch("[!-~]+", token := token.strip()):
        raise ConfigError(f"{token_file or 'token'} must hold the token and nothing else")

    api = saved["api"] if endpoint is None else endpoint
    host, roots = _host(api), saved.get("ca_file", "")
    names = [saved["server_name"]] if saved.get("server_name") else [API_NAME, host] if roots else [host]
    return Config(api, saved.get("gateway", ""), names, roots, saved.get("cert_file", ""), token or "")


def _load(path: Path) -> dict[str, str]:
    try:
        saved = json.loads(path.read_bytes())
    except PermissionError as error:
        fix = "run this as the user who started `hibernal up`, or use `hibernal login`"
        raise ConfigError(f"cannot read {path}: {error.strerror}; {fix}") from None
    except OSError as error:
        fix = "run `sudo hibernal up` or `hibernal login URL`, or set HIBERNAL_CONFIG to a client.json"
        raise ConfigError(f"cannot read {path}: {error.strerror}; {fix}") from None
    except ValueError:
        saved = None
    if not isinstance(saved, dict) or not isinstance(saved.get("api"), str):
        raise ConfigError(f"{path} is not a client.json from `hibernal up`")
    return {key: value for key, value in saved.items() if isinstance(value, str)}


def _host(api: str) -> str:
    with contextlib.suppress(ValueError):
        url = urlsplit(f"//{api}")
        if url.netloc == api and url.hostname and url.port != 0:
            return url.hostname
    raise ConfigError(f"{api!r} is not an API address; write it as HOST:PORT")


def _read(what: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None


def _read_pem(what: str, path: str, *labels: str) -> bytes:
    pem = _read(what, path)
    for label in labels:
        if f"{label}-----".encode() not in pem:
            raise ConfigError(f"the {what} {path} holds no {label.lower()} in PEM")
    return pem
