"""Actors' JWTs as a stock library sees them, and the keys and secrets that the server keeps."""

import base64
import contextlib
import hashlib
import json
import ssl
import time
import uuid
from urllib.request import urlopen

import grpc
import jwt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from rig.access import EGRESS, User, bind, client, running
from rig.api import names, ours, ref, refused
from rig.atespace import Atespace, unique
from rig.browser import Browser
from rig.certificates import Authority
from rig.relay import Relay
from rig.snapshots import file_sizes
from rig.waiting import PATIENCE

JWT, ACTOR_CA, EGRESS_CA = POOLS = (ours.KEY_POOL_JWT, ours.KEY_POOL_ACTOR_CA, ours.KEY_POOL_EGRESS_CA)
AUDIENCE = "https://service.example"


@pytest.fixture(scope="module")
def front(internet):
    """Gives the API an address that is known before the server starts, as an issuer's must be."""
    with contextlib.closing(Relay(None)) as relay:
        internet.point("idp.example.com", "127.0.0.1")
        relay.issuer = f"https://idp.example.com:{relay.server_address[1]}"
        yield relay


@pytest.fixture(scope="module")
def server(tmp_path_factory, front):
    with running(tmp_path_factory, "--issuer", front.issuer) as server:
        yield server


@pytest.fixture
def actor(space):
    """It never runs."""
    return space.cold_actor()


@pytest.fixture
def mint(server, actor, tmp_path):
    """Calls MintActorJwt as the egress gateway."""
    leaf = Authority.of_server(server, tmp_path).issue(EGRESS)
    usual = {"actor": actor.ref, "audiences": [AUDIENCE], "expiration_seconds": 600}
    return lambda **fields: client(server, leaf=leaf).MintActorJwt(**usual | fields)


class RelyingParty:
    """Knows only the issuer's URL and CA, and has no credential."""

    def __init__(self, server, front):
        self.server, self.front = server, front
        self.trust = ssl.create_default_context(cadata=server.ca.decode())

    def discovery(self):
        self.front.origin = self.server.config["api"].rsplit(":", 1)
        url = f"{self.front.issuer}/.well-known/openid-configuration"
        with urlopen(url, timeout=PATIENCE, context=self.trust) as reply:
            assert reply.headers.get_content_type() == "application/json"
            return json.load(reply)

    def keys(self):
        return jwt.PyJWKClient(self.discovery()["jwks_uri"], ssl_context=self.trust)

    def verify(self, token, audience=AUDIENCE):
        key = self.keys().get_signing_key_from_jwt(token)
        algorithms = self.discovery()["id_token_signing_alg_values_supported"]
        return jwt.decode(token, key, algorithms, audience=audience, issuer=self.front.issuer)


@pytest.fixture
def party(server, front, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return RelyingParty(server, front)


def active(api, pool):
    [key] = [key for key in api.ListSigningKeys(pool=pool).keys if key.active]
    return key


def default_id(public_key):
    digest = hashlib.sha256(public_key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest()
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()


def files_holding(server, *values):
    """Of the server's records and keys: images and sandboxes are another test's."""
    files = [it for it in file_sizes(server.data_dir) if it.parent == server.data_dir and it.is_file()]
    assert any(file.read_bytes().startswith(b"SQLite") for file in files)
    return [file for file in files if any(value in file.read_bytes() for value in values)]


# JWTs


def test_discovery_needs_no_credential(party, front):
    document = party.discovery()
    assert document["issuer"] == front.issuer
    assert document["jwks_uri"] == f"{front.issuer}/openid/v1/jwks"
    assert document["response_types_supported"] == ["id_token"]
    assert document["subject_types_supported"] == ["public"]
    assert {"iss", "sub", "aud", "exp"} <= set(document["claims_supported"])
    assert "hibernal_login" not in document


def test_pyjwt_verifies_an_actors_token_through_discovery(space, actor, mint, party, front):
    before, minted = int(time.time()), mint(audiences=["b", AUDIENCE, "a"])
    claims = party.verify(minted.actor_jwt)
    assert before <= claims["iat"] <= time.time()
    assert claims == {
        "iss": front.issuer,
        "sub": f"actor/{space.name}/{actor.name}",
        "aud": ["b", AUDIENCE, "a"],
        "iat": claims["iat"],
        "nbf": claims["iat"] - 300,
        "exp": claims["iat"] + 600,
        "jti": claims["jti"],
        "actor.ate.dev": {"atespace": space.name, "actorName": actor.name, "actorUID": actor.uid},
    }
    assert minted.expire_time.seconds == claims["exp"]
    kid = default_id(party.keys().get_signing_key_from_jwt(minted.actor_jwt).key)
    assert jwt.get_unverified_header(minted.actor_jwt) == {"typ": "JWT", "alg": "ES256", "kid": kid}

    second = party.verify(mint().actor_jwt)
    assert second["aud"] == [AUDIENCE]
    assert second["jti"] != claims["jti"]
    with pytest.raises(jwt.InvalidAudienceError):
        party.verify(minted.actor_jwt, "https://other.example")
    assert actor.state == "SUSPENDED"


def test_a_token_is_minted_only_within_bounds_and_for_an_actor_that_exists(space, mint):
    for seconds in (0, 299, 3601):
        with refused("INVALID_ARGUMENT", "expiration_seconds"):
            mint(expiration_seconds=seconds)
    for audiences in ([], [""], ["a", "a"], ["a" * 513], list("abcdefghijklmnopq")):
        with refused("INVALID_ARGUMENT", "audiences"):
            mint(audiences=audiences)
    with refused("NOT_FOUND"):
        mint(actor=space.named("missing"))


def test_an_actors_token_is_no_credential_for_the_api(server, mint):
    with refused("UNAUTHENTICATED"):
        client(server, mint(audiences=["api.ate-system.svc"]).actor_jwt).SignIn()


@pytest.mark.parametrize(("algorithm", "kid"), [("RS256", "chosen-id"), ("ES256", "")])
def test_a_jwt_key_is_published_then_signs_and_then_the_old_one_is_removed(api, mint, party, algorithm, kid):
    def signer():
        token = mint().actor_jwt
        party.verify(token)
        return jwt.get_unverified_header(token)

    old, old_token = active(api, JWT), mint().actor_jwt
    new = api.AddSigningKey(pool=JWT, algorithm=algorithm, id=kid)
    assert new.id == (kid or default_id(party.keys().get_signing_key(new.id).key))
    published = party.keys().fetch_data()["keys"]
    assert {key["kid"]: key["use"] for key in published} == {old.id: "sig", new.id: "sig"}
    assert not any("d" in key for key in published)
    assert signer()["kid"] == old.id

    assert api.ActivateSigningKey(pool=JWT, id=new.id).active
    assert signer() == {"typ": "JWT", "alg": algorithm, "kid": new.id}
    party.verify(old_token)

    api.RemoveSigningKey(pool=JWT, id=old.id)
    with pytest.raises(jwt.PyJWKClientError, match="Unable to find a signing key"):
        party.verify(old_token)


@pytest.mark.parametrize("pool", POOLS, ids=ours.KeyPool.Name)
def test_a_pool_always_has_one_active_key(api, pool):
    old, new = active(api, pool), api.AddSigningKey(pool=pool)
    assert (new.pool, new.algorithm, new.active) == (pool, "ES256", False)
    with refused("ALREADY_EXISTS"):
        api.AddSigningKey(pool=pool, id=new.id)
    with refused("INVALID_ARGUMENT", "algorithm"):
        api.AddSigningKey(pool=pool, algorithm="HS256" if pool == JWT else "RS256")
    with refused("FAILED_PRECONDITION"):
        api.RemoveSigningKey(pool=pool, id=old.id)
    with refused("NOT_FOUND"):
        api.ActivateSigningKey(pool=ACTOR_CA if pool == JWT else JWT, id=new.id)

    api.ActivateSigningKey(pool=pool, id=new.id)
    assert active(api, pool).id == new.id
    api.RemoveSigningKey(pool=pool, id=old.id)
    assert [key.id for key in api.ListSigningKeys(pool=pool).keys] == [new.id]


def test_each_authority_has_a_key_of_its_own(server, api):
    pems = [server.ca, *(active(api, pool).certificate.encode() for pool in (ACTOR_CA, EGRESS_CA))]
    assert len({default_id(x509.load_pem_x509_certificate(it).public_key()) for it in pems}) == 3
    assert "PRIVATE" not in str(api.ListSigningKeys())


# Secrets. Their use is in the tests of injection.


def test_a_secret_is_kept_and_no_reply_holds_its_value(server, api):
    space = Atespace(server)
    values = [uuid.uuid4().hex.encode() for _ in range(2)]
    secret = {"metadata": space.named("key"), "granted_atespaces": ["friend"]}
    created = api.CreateSecret(secret=secret, value=values[0])
    assert created.granted_atespaces == ["friend"]
    with refused("ALREADY_EXISTS"):
        api.CreateSecret(secret=secret, value=values[0])
    with refused("FAILED_PRECONDITION", "secret"):
        api.DeleteAtespace(atespace={"name": space.name})

    updated = api.UpdateSecret(secret={"metadata": created.metadata}, value=values[1])
    assert (updated.metadata.uid, updated.granted_atespaces) == (created.metadata.uid, [])
    with refused("ABORTED"):
        api.UpdateSecret(secret=created)
    with refused("ABORTED"):
        api.DeleteSecret(secret=ref(created), options={"version": created.metadata.version})
    read, listed = api.GetSecret(secret=ref(created)), api.ListSecrets(atespace=space.name)
    assert [read] == list(listed.secrets) == [updated]
    assert files_holding(server, *values) == []

    for reply in (created, updated, read, listed, api.ListSecrets(), api.DeleteSecret(secret=ref(created))):
        size = reply.ByteSize()
        assert not any(value in reply.SerializeToString() for value in values)
        reply.DiscardUnknownFields()
        assert reply.ByteSize() == size
    for call, field in ((api.GetSecret, ref(created)), (api.UpdateSecret, secret)):
        with refused("NOT_FOUND"):
            call(secret=field)
    api.DeleteAtespace(atespace={"name": space.name})
    with refused("FAILED_PRECONDITION"):
        api.CreateSecret(secret=secret, value=values[0])


def test_a_secret_must_fit_in_a_header_and_is_not_quoted_when_it_does_not(api, space):
    def create(value, **fields):
        return api.CreateSecret(secret={"metadata": space.named(unique("secret"))} | fields, value=value)

    for value in (b"", b"\n", b"hush\nhush", b"hush\0", b"hush" * 4096 + b"!"):
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT") as caught:
            create(value)
        assert caught.value.details().startswith("value")
        assert "hush" not in caught.value.details()
    for grants in (["Not a label"], [f"space-{it}" for it in range(101)]):
        with refused("INVALID_ARGUMENT", "secret.granted_atespaces"):
            create(b"value", granted_atespaces=grants)

    kept = names([create(b"a"), create(b"a" * 16384), create(b"line\r\n")])
    first = api.ListSecrets(atespace=space.name, options={"page_size": 2})
    rest = api.ListSecrets(atespace=space.name, options={"page_token": first.next_page_token})
    assert sorted(names([*first.secrets, *rest.secrets])) == sorted(kept)


# What lasts


def test_keys_secrets_tokens_and_roles_outlast_a_new_master_key_and_a_restart(
    server, space, mint, party, site
):
    user, revoked = User(server), User(server)
    revoked.revoke()
    bind(space, editor=[user.name])
    value = uuid.uuid4().hex
    user.api.CreateSecret(secret={"metadata": space.named("key")}, value=value.encode())
    header = {"header": "X-Key", "credential_uri": f"ate-secret://hibernal.local/{space.name}/key"}
    rule = {"http": {"hostnames": [site.name], "effects": {"replace_headers": [header]}}}
    caller = space.cold_actor(default_egress_policy={"rules": [rule]})
    old_link = user.api.CreateActorLink(actor=caller.ref).link
    keys, token = server.api.ListSigningKeys(), mint().actor_jwt

    server.cli("rotate", "key")
    link = user.api.CreateActorLink(actor=caller.ref).link
    server.restart()

    assert server.api.ListSigningKeys() == keys
    for each in (token, mint().actor_jwt):
        party.verify(each)
    assert names(client(server, user.bearer).ListSecrets(atespace=space.name).secrets) == ["key"]
    with refused("UNAUTHENTICATED"):
        client(server, revoked.bearer).SignIn()
    # Links are signed with the master key.
    assert [Browser(server).get(it).status_code for it in (old_link, link)] == [401, 303]
    caller.sh(f"wget -qO- --header 'X-Key: placeholder' {site.http}")
    assert site.last.headers["x-key"] == value
    assert files_holding(server, value.encode(), user.bearer.encode()[-20:]) == []
