"""Stand-ins for the places that credentials come from. They prove nothing about Google's own services.

The Google ones follow these pages:
https://developers.google.com/identity/protocols/oauth2/service-account
https://cloud.google.com/compute/docs/access/authenticate-workloads
https://cloud.google.com/secret-manager/docs/reference/rest/v1/projects.secrets.versions/access
https://cloud.google.com/iam/docs/reference/credentials/rest/v1/projects.serviceAccounts/generateAccessToken
"""

import base64
import json
import re
import secrets
import threading
import time
from urllib.parse import parse_qs, unquote

import grpc
import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from rig.atespace import unique
from rig.certificates import private_pem

provider = grpc.protos("substrate/credprovider/v1/credprovider.proto")

SERVER_ACCOUNT = "hibernal@operator.iam.gserviceaccount.com"
LOCATION = "europe-west1"
SCOPE = "https://www.googleapis.com/auth/cloud-platform"
TOKEN_URI = "https://oauth2.googleapis.com/token"
STATUSES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND"}


class CredentialConfig:
    """The file for --credential-config, which a test adds to while the server runs."""

    def __init__(self, file):
        self.file = file
        self._content = {"providers": [], "grants": []}
        self._writing = threading.Lock()
        self._write()

    def add(self, section, **entry):
        with self._writing:
            self._content[section].append(entry)
            self._write()

    def grant(self, agent, **lists):
        self.add("grants", atespace=agent.ref["atespace"], **lists)

    def revoke(self, agent):
        with self._writing:
            grants = self._content["grants"]
            grants[:] = [it for it in grants if it["atespace"] != agent.ref["atespace"]]
            self._write()

    def _write(self):
        draft = self.file.with_suffix(".new")
        draft.write_text(json.dumps(self._content))
        draft.rename(self.file)


class PlugInStandIn:
    """`values` has each URI's bytes, or a status code, or a function that gives either."""

    def __init__(self, internet, ca, server):
        self.values, self.calls = {}, []
        name = f"{unique('provider')}.example.com"
        self.address = f"{name}:50051"
        fetch = grpc.unary_unary_rpc_method_handler(
            self._fetch,
            provider.FetchSecretRequest.FromString,
            provider.FetchSecretResponse.SerializeToString,
        )
        site = internet.site(name, leaf=ca.issue(name))
        service = "substrate.credprovider.v1.CredentialProvider"
        site.serve_grpc(50051, service, {"FetchSecret": fetch}, tls=True, client_roots=server.ca)

    def holding(self, value):
        """The URI of a new secret."""
        uri = f"ate-secret://k8s.io/default/team/{unique('secret')}/key"
        self.values[uri] = value
        return uri

    def callers(self, uri):
        """For each call about a URI: the name in the client's certificate, and the actor it spoke for."""
        return [(caller, actor) for asked, caller, actor in self.calls if asked == uri]

    def _fetch(self, request, context):
        self.calls.append((request.uri, context.peer_identities()[0].decode(), request.actor_spiffe_id))
        value = self.values.get(request.uri, grpc.StatusCode.NOT_FOUND)
        value = value() if callable(value) else value
        if isinstance(value, grpc.StatusCode):
            context.abort(value, "as the test asked")
        return provider.FetchSecretResponse(opaque_bytes=value)


class GoogleStandIn:
    """The token endpoint, Secret Manager and IAM Credentials, under their real names.

    `versions` has each secret version's bytes, or an HTTP status. `accounts` has the life, in seconds, of
    the tokens of each account that the server may impersonate. `asked` has the resource of every call.
    """

    def __init__(self, internet, directory):
        self.versions, self.accounts, self.asked = {}, {}, []
        self._tokens = {}
        self._key = rsa.generate_private_key(65537, 2048)
        self.key_file = directory / "service-account.json"
        key = {"type": "service_account", "project_id": "operator", "client_email": SERVER_ACCOUNT}
        key |= {"private_key_id": "1", "private_key": private_pem(self._key).decode(), "token_uri": TOKEN_URI}
        self.key_file.write_text(json.dumps(key))
        internet.site("oauth2.googleapis.com").routes["/token"] = self._exchange
        internet.site("iamcredentials.googleapis.com").app = self._impersonate
        internet.site("secretmanager.googleapis.com").app = self._access
        internet.site(f"secretmanager.{LOCATION}.rep.googleapis.com").app = self._access

    def account_of(self, authorization):
        """None unless the header holds a token that is still good."""
        account, expiry = self._tokens.get(authorization, (None, 0))
        return account if time.time() < expiry else None

    def metadata_server(self, account, life):
        """An `app` for a site."""

        def serve(request):
            path = request.path.removeprefix("/computeMetadata/v1/")
            if request.headers["metadata-flavor"] != "Google":
                request.reply(403)
            elif path == "project/project-id":
                request.reply(200, "operator")
            elif path == "instance/service-accounts/default/token":
                request.reply(200, self._oauth_reply(account, life))
            else:
                request.reply(404)

        return serve

    def _mint(self, account, life):
        token = f"ya29.{secrets.token_urlsafe()}"
        self._tokens[f"Bearer {token}"] = (account, time.time() + life)
        return token

    def _oauth_reply(self, account, life):
        return {"access_token": self._mint(account, life), "expires_in": life, "token_type": "Bearer"}

    def _exchange(self, request):
        form = parse_qs(request.body.decode())
        # `sub` is optional, and the server's library sends it as null.
        checks = {"audience": TOKEN_URI, "options": {"verify_sub": False}}
        claims = jwt.decode(form["assertion"][0], self._key.public_key(), ["RS256"], **checks)
        assert form["grant_type"] == ["urn:ietf:params:oauth:grant-type:jwt-bearer"]
        assert (claims["iss"], SCOPE in claims["scope"].split()) == (SERVER_ACCOUNT, True)
        request.reply(200, self._oauth_reply(SERVER_ACCOUNT, 3599))

    def _resource(self, request, method, pattern):
        """What a call names, unless it has been refused."""
        if self.account_of(request.headers["authorization"]) != SERVER_ACCOUNT:
            return _refuse(request, 401)
        if not (match := re.fullmatch(pattern, unquote(request.path))) or request.command != method:
            return _refuse(request, 404)
        self.asked.append(match[1])
        return match[1]

    def _access(self, request):
        location = f"/locations/{LOCATION}" if LOCATION in request.headers["host"] else ""
        pattern = f"/v1/(projects/[^/]+{location}/secrets/[^/]+/versions/[^/]+):access"
        if not (name := self._resource(request, "GET", pattern)):
            return
        if isinstance(value := self.versions.get(name, 404), int):
            _refuse(request, value)
        else:
            payload = {"data": base64.b64encode(value).decode(), "dataCrc32c": str(_crc32c(value))}
            request.reply(200, {"name": name, "payload": payload})

    def _impersonate(self, request):
        pattern = "/v1/projects/-/serviceAccounts/([^/]+):generateAccessToken"
        if not (account := self._resource(request, "POST", pattern)):
            return
        if not json.loads(request.body).get("scope"):
            _refuse(request, 400)
        elif not (life := self.accounts.get(account)):
            _refuse(request, 403)
        else:
            expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + life))
            request.reply(200, {"accessToken": self._mint(account, life), "expireTime": expiry})


def _refuse(request, code):
    error = {"code": code, "message": "refused by the stand-in", "status": STATUSES.get(code, "UNAVAILABLE")}
    request.reply(code, {"error": error})


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF
