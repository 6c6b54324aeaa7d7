"""A stand-in for an OpenID Connect issuer: discovery, a key set, and the device flow of RFC 8628.

It follows those specifications, and proves nothing about any real identity provider.
"""

import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

AUDIENCE = "api.ate-system.svc"
CLIENT_ID = "hibernal-cli"
DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"


def new_key(algorithm):
    if algorithm == "RS256":
        return rsa.generate_private_key(65537, 2048)
    return ec.generate_private_key(ec.SECP256R1())


class OidcStandIn(ThreadingHTTPServer):
    """Serves https://localhost:PORT with a certificate from `authority`, until it is closed."""

    def __init__(self, authority, algorithm="RS256", discovery_token=None):
        super().__init__(("127.0.0.1", 0), Endpoints)
        self.authority = authority
        tls = authority.issue("localhost").server_context()
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"https://localhost:{self.server_port}"
        self.discovery_token = discovery_token
        # Each published key's algorithm and private half, by id. The last one signs.
        self.keys = {}
        self.rotate(algorithm)
        self.requested = []
        # By user code: the device code, and the subject who approved it or the error to answer with.
        self.logins = {}
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def provider(self, name="stand-in", **fields):
        """Its entry in `jwtProviders`."""
        return {
            "name": name,
            "issuer": self.url,
            "audiences": [AUDIENCE, CLIENT_ID],
            "certificateAuthorityFile": str(self.authority.file),
            "loginClientId": CLIENT_ID,
        } | fields

    def rotate(self, algorithm="RS256", keep_old=True):
        if not keep_old:
            self.keys = {}
        self.keys[secrets.token_hex(8)] = algorithm, new_key(algorithm)

    def claims(self, subject, **changes):
        """A claim that is changed to None is left out."""
        now = int(time.time())
        claims = {"iss": self.url, "sub": subject, "aud": AUDIENCE, "iat": now, "exp": now + 3600} | changes
        return {name: value for name, value in claims.items() if value is not None}

    def token(self, subject, **changes):
        kid, (algorithm, key) = list(self.keys.items())[-1]
        return jwt.encode(self.claims(subject, **changes), key, algorithm, {"kid": kid})

    def approve(self, user_code, subject):
        """What a user does in the browser."""
        self.logins[user_code]["subject"] = subject

    def refuse(self, user_code, error="access_denied"):
        self.logins[user_code]["error"] = error

    def discovery(self, _):
        return 200, {
            "issuer": self.url,
            "jwks_uri": f"{self.url}/keys",
            "authorization_endpoint": f"{self.url}/authorize",
            "device_authorization_endpoint": f"{self.url}/device",
            "token_endpoint": f"{self.url}/token",
            "grant_types_supported": [DEVICE_GRANT],
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["RS256", "ES256"],
        }

    def key_set(self, _):
        keys = [
            jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
            | {"kid": kid, "alg": algorithm, "use": "sig"}
            for kid, (algorithm, key) in self.keys.items()
        ]
        # RFC 7517 advises against having this beside `use`.
        return 200, {"keys": [{name: it for name, it in key.items() if name != "key_ops"} for key in keys]}

    def start_login(self, form):
        if form.get("client_id") != CLIENT_ID:
            return 401, {"error": "invalid_client"}
        if "openid" not in form.get("scope", "").split():
            return 400, {"error": "invalid_scope"}
        user_code, device_code = secrets.token_hex(4).upper(), secrets.token_urlsafe()
        self.logins[user_code] = {"device_code": device_code, "error": "authorization_pending"}
        return 200, {
            "device_code": device_code,
            "user_code": user_code,
            "verification_uri": f"{self.url}/activate",
            "expires_in": 600,
            "interval": 1,
        }

    def poll_login(self, form):
        if form.get("grant_type") != DEVICE_GRANT:
            return 400, {"error": "unsupported_grant_type"}
        if form.get("client_id") != CLIENT_ID:
            return 401, {"error": "invalid_client"}
        for user_code, login in self.logins.items():
            if login["device_code"] != form.get("device_code"):
                continue
            if "subject" not in login:
                return 400, {"error": login["error"]}
            del self.logins[user_code]
            return 200, {
                "access_token": secrets.token_urlsafe(),
                "id_token": self.token(login["subject"], aud=CLIENT_ID),
                "token_type": "Bearer",
                "expires_in": 3600,
            }
        return 400, {"error": "invalid_grant"}


class Endpoints(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        issuer = self.server
        issuer.requested.append(self.path)
        form = dict(parse_qsl(self.rfile.read(int(self.headers.get("content-length", 0))).decode()))
        endpoint = {
            ("GET", "/.well-known/openid-configuration"): issuer.discovery,
            ("GET", "/keys"): issuer.key_set,
            ("POST", "/device"): issuer.start_login,
            ("POST", "/token"): issuer.poll_login,
        }.get((self.command, self.path))
        if issuer.discovery_token and self.headers["authorization"] != f"Bearer {issuer.discovery_token}":
            status, document = 401, {"error": "invalid_token"}
        else:
            status, document = endpoint(form) if endpoint else (404, {"error": "not_found"})
        body = json.dumps(document).encode()
        self.send_response_only(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = serve


def authentication_flags(file, *providers):
    """Writes the providers to a file (JSON is YAML), and returns the flags that name it."""
    file.write_text(json.dumps({"jwtProviders": providers}))
    return "--authentication-config", file
