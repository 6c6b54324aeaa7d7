"""Who a caller is, and how roles are given and taken. What each role allows is in test_roles.py."""

import base64
import contextlib
import hmac
import json
import re
import time
from datetime import UTC, datetime, timedelta

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from rig.access import (
    CONTROLLER,
    EGRESS,
    ROUTER,
    User,
    access_policy,
    bind,
    bind_globally,
    client,
    outcome,
    running,
    workload_id,
)
from rig.api import ate, names, ref, refused
from rig.atespace import Atespace, unique
from rig.certificates import Authority
from rig.oidc_stand_in import AUDIENCE, CLIENT_ID, OidcStandIn, authentication_flags, new_key
from rig.server import Server
from rig.waiting import until

DAY = timedelta(days=1)
GIB = 1 << 30
# The server may end the handshake, or let it pass and ignore the certificate.
NOT_TRUSTED = ("UNAVAILABLE", "UNAUTHENTICATED")


@pytest.fixture(scope="module")
def issuers(ca, company_ca):
    """Stand-ins. The server's file names all but `unlisted`, and gives the wrong CA for `untrusted`."""
    issuers = {name: OidcStandIn(ca) for name in ("main", "rotating", "unlisted")} | {
        "cluster": OidcStandIn(company_ca, "ES256", discovery_token="for-discovery"),
        "untrusted": OidcStandIn(company_ca),
    }
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(contextlib.closing(it)) for name, it in issuers.items()}


@pytest.fixture
def issuer(issuers):
    return issuers["main"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, issuers, ca, company_ca):
    directory = tmp_path_factory.mktemp("oidc")
    (directory / "token").write_text("for-discovery\n")
    flags = authentication_flags(
        directory / "config.yaml",
        issuers["main"].provider("main"),
        issuers["rotating"].provider("rotating"),
        issuers["cluster"].provider("cluster", discoveryTokenFile=str(directory / "token")),
        issuers["untrusted"].provider("untrusted", certificateAuthorityFile=str(ca.file)),
    )
    flags += ("--client-ca-file", company_ca.file, "--authz-bootstrap-owners", "founder")
    with running(tmp_path_factory, *flags, env={"SSL_CERT_FILE": str(ca.file)}) as server:
        yield server


@pytest.fixture
def user(server):
    return User(server)


def who(server, bearer=None, leaf=None):
    return client(server, bearer, leaf).SignIn().user


# Access policies


def test_an_atespace_policy_is_created_read_replaced_and_deleted(api, space):
    where = {"atespace": {"name": space.name}}
    with refused("NOT_FOUND"):
        api.GetAtespaceAccessPolicy(name="default", **where)
    first = api.CreateAtespaceAccessPolicy(access_policy=access_policy(viewer=["a", "b"]), **where)
    assert (first.metadata.atespace, first.metadata.name) == ("", "default")
    assert [(it.role, it.members) for it in first.bindings] == [("viewer", ["user:a", "user:b"])]
    assert api.GetAtespaceAccessPolicy(name="default", **where) == first

    change = access_policy(first.metadata, owner=["c"])
    second = api.UpdateAtespaceAccessPolicy(access_policy=change, **where)
    assert [it.role for it in second.bindings] == ["owner"]
    assert second.metadata.uid == first.metadata.uid
    with refused("ABORTED"):
        api.UpdateAtespaceAccessPolicy(access_policy=change, **where)
    with refused("INVALID_ARGUMENT", "access_policy.metadata"):
        api.UpdateAtespaceAccessPolicy(access_policy=access_policy(), **where)
    with refused("ABORTED"):
        api.DeleteAtespaceAccessPolicy(name="default", options={"version": first.metadata.version}, **where)

    assert api.DeleteAtespaceAccessPolicy(name="default", **where).bindings == second.bindings
    with refused("NOT_FOUND"):
        api.DeleteAtespaceAccessPolicy(name="default", **where)
    with refused("FAILED_PRECONDITION"):
        api.CreateAtespaceAccessPolicy(atespace={"name": "missing"}, access_policy=access_policy())


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"metadata": {"name": "other"}}, "metadata.name"),
        ({"metadata": {"atespace": "a", "name": "default"}}, "metadata.atespace"),
        (access_policy(admin=["a"]), "bindings[0].role"),
        (access_policy(viewer=[]), "bindings[0].members"),
        (access_policy(viewer=["a", "a"]), "bindings[0].members"),
        (access_policy(viewer=[""]), "bindings[0].members[0]"),
        (access_policy(viewer=["a" * 508]), "bindings[0].members[0]"),
        (access_policy(viewer=range(1501)), "bindings[0].members"),
        ({"bindings": [{"role": "viewer", "members": ["group:a"]}]}, "bindings[0].members[0]"),
        ({"bindings": [{"role": "viewer", "members": [f"user:{it}"]} for it in range(101)]}, "bindings"),
    ],
)
def test_a_wrong_policy_is_refused_by_its_path(api, space, fields, path):
    with refused("INVALID_ARGUMENT", f"access_policy.{path}"):
        api.CreateAtespaceAccessPolicy(atespace={"name": space.name}, access_policy=access_policy() | fields)


def test_the_global_policy_gives_two_roles_and_cannot_remove_a_bootstrap_owner(server, api, issuer, user):
    with refused("NOT_FOUND"):
        api.GetGlobalAccessPolicy(name="default")
    with refused("INVALID_ARGUMENT", "access_policy.bindings[0].role"):
        bind_globally(server, editor=[user.name])
    assert user.api.SignIn().global_role == ""
    space = Atespace(server)
    bind(space, editor=[user.name])
    for role in ("viewer", "owner"):
        policy = bind_globally(server, **{role: [user.name]})
        assert user.api.GetGlobalAccessPolicy(name="default") == policy
        assert user.api.SignIn().global_role == role
        assert user.api.SignIn().atespace_roles == {space.name: "editor"}

    user.api.UpdateGlobalAccessPolicy(access_policy=access_policy(policy.metadata, viewer=["founder"]))
    with refused("PERMISSION_DENIED"):
        user.api.ListAtespaces()
    assert client(server, issuer.token("founder")).SignIn().global_role == "owner"
    assert (api.SignIn().user, api.SignIn().global_role) == ("", "owner")


def test_a_change_of_role_applies_from_the_next_call(api, space, actor, user):
    def can():
        calls = (user.api.GetActor, user.api.SuspendActor)
        return [outcome(call, actor=actor.ref) == "OK" for call in calls]

    for _ in range(5):
        assert can() == [False, False]
        bind(space, editor=[user.name])
        assert can() == [True, True]
        bind(space, viewer=[user.name])
        assert can() == [True, False]
        api.DeleteAtespaceAccessPolicy(atespace={"name": space.name}, name="default")


def test_an_id_is_matched_whole(server, space):
    bind(space, owner=["alice@example.com", "*"])
    for name in ("alice", "Alice@example.com", "alice@example.com.test"):
        with refused("PERMISSION_DENIED"):
            User(server, name).api.ListActors(atespace=space.name)


def test_an_atespace_that_is_made_again_has_none_of_the_old_roles(server, user):
    space = Atespace(server)
    bind(space, owner=[user.name])
    user.api.DeleteAtespace(atespace={"name": space.name})
    Atespace(server, space.name)
    with refused("PERMISSION_DENIED"):
        user.api.GetAtespace(atespace={"name": space.name})
    with refused("NOT_FOUND"):
        server.api.GetAtespaceAccessPolicy(atespace={"name": space.name}, name="default")


def test_a_refusal_does_not_say_what_exists_or_what_is_valid(space, actor, user):
    for target in (actor.ref, space.named("missing"), space.named("Not a label"), {"atespace": "missing"}):
        with refused("PERMISSION_DENIED"):
            user.api.GetActor(actor=target)


def test_another_atespaces_template_needs_viewer_there(server, space, user):
    library = Atespace(server)
    own, theirs = space.template(golden=False), library.template(golden=False)
    bind(space, editor=[user.name])

    nameless = {"metadata": space.named(""), "actor_template": ref(theirs)}
    nobody = {"atespace": space.name, "selector": {"match_labels": {"gone": "yes"}}}

    def uses():
        spec = {"metadata": space.named(unique("actor")), "actor_template": ref(theirs)}
        record = space.actor(own).get()
        preview = outcome(user.api.PreviewTemplateChange, actor=ref(record), actor_template=ref(theirs))
        record.actor_template.atespace, record.actor_template.name = ref(theirs).values()
        return {
            preview,
            outcome(user.api.UpdateActor, actor=record),
            outcome(user.api.CreateActor, actor=spec),
            outcome(user.api.legacy.CreateActor, actor=spec | {"metadata": space.named(unique("actor"))}),
            outcome(user.api.LaunchActor, actor=nameless),
            outcome(list, user.api.LaunchActors(actors=[{"actor": nameless}])),
            outcome(list, user.api.MoveActors(**nobody, actor_template=ref(theirs))),
        }

    assert uses() == {"PERMISSION_DENIED"}
    bind(library, viewer=[user.name])
    assert uses() == {"OK"}


def test_a_source_tag_needs_editor_where_it_is_but_a_golden_tag_does_not(server, space, user):
    library = Atespace(server)
    source = library.actor()
    source.mark("theirs")
    source.suspend()
    tag = source.tag(scope="PUBLISHED")
    bind(space, editor=[user.name])
    bind(server.shared, viewer=[user.name])
    bind(library, viewer=[user.name])

    def create(api, **fields):
        spec = {"metadata": space.named(unique("actor")), "actor_template": ref(server.shell_template)}
        return api.CreateActor(actor=spec | fields)

    assert create(user.api).status.snapshots
    for package in (user.api, user.api.legacy):
        with refused("PERMISSION_DENIED"):
            create(package, source_tag=ref(tag))
    from_tag = {"metadata": space.named(""), "source_tag": ref(tag)}
    with refused("PERMISSION_DENIED"):
        user.api.LaunchActor(actor=from_tag)
    with refused("PERMISSION_DENIED"):
        list(user.api.LaunchActors(actors=[{"actor": from_tag}]))
    bind(library, editor=[user.name])
    assert user.api.LaunchActor(actor=from_tag).source_tag.name == tag.metadata.name
    assert create(user.api, source_tag=ref(tag)).source_tag.name == tag.metadata.name
    library.empty()


def test_a_batch_needs_editor_in_every_atespace_that_it_names(server, space, user):
    other = Atespace(server)
    bind(space, editor=[user.name])
    bind(server.shared, viewer=[user.name])
    template = ref(server.shell_template)
    batch = [{"actor": {"metadata": it.named(""), "actor_template": template}} for it in (space, other)]
    with refused("PERMISSION_DENIED"):
        list(user.api.LaunchActors(actors=batch))
    assert not server.api.ListActors(atespace=other.name).actors


def test_a_stream_of_requests_stays_with_the_actor_that_it_first_named(server, space, user):
    own, theirs = space.launch(), Atespace(server).launch()
    bind(space, editor=[user.name])
    first = {"actor": own.ref, "path": b"/data/file"}
    switched = {"actor": theirs.ref, "path": b"/data/file", "data": b"text", "last": True}
    assert outcome(user.api.WriteFile, first, switched) in ("OK", "INVALID_ARGUMENT")
    assert theirs.files("/data") == {}
    theirs.delete()


# The server's own tokens


def test_a_token_is_shown_once_and_stops_when_it_is_revoked(server, api):
    made = api.CreateToken(user="ada", description="laptop")
    ada = client(server, made.bearer)
    assert made.bearer.startswith("hib_")
    assert abs(made.token.expire_time.ToDatetime(UTC) - datetime.now(UTC) - 30 * DAY) < timedelta(minutes=5)
    assert ada.SignIn().user == "ada"
    assert list(ada.ListTokens().tokens) == [made.token]
    assert made.bearer[-20:] not in str(api.ListTokens())
    for wrong in (made.bearer[:-1], made.bearer + "A", made.bearer[:-8] + "A" * 8, made.token.metadata.name):
        with refused("UNAUTHENTICATED"):
            who(server, wrong)

    assert ada.DeleteToken(token=ref(made.token)).description == "laptop"
    with refused("UNAUTHENTICATED"):
        ada.SignIn()


def test_a_token_expires_unless_it_is_for_ever(server):
    brief, lasting = User(server, seconds=2), User(server, seconds=0)
    assert brief.api.SignIn().user == brief.name
    until(lambda: outcome(brief.api.SignIn) == "UNAUTHENTICATED", "the token to expire", interval=0.1)
    assert time.time() >= brief.token.expire_time.seconds
    assert not lasting.token.HasField("expire_time")
    assert lasting.api.SignIn().user == lasting.name


def test_users_make_short_tokens_for_themselves_but_not_with_a_token(server, issuer, company_ca):
    subject, workload = unique("subject"), workload_id()
    for name, api in {
        subject: client(server, issuer.token(subject)),
        workload: client(server, leaf=company_ca.issue(workload)),
    }.items():
        bearer = api.CreateToken(lifetime=30 * DAY).bearer
        assert who(server, bearer) == name
        for too_much in ({"lifetime": 31 * DAY}, {"lifetime": 0 * DAY}, {"user": "founder"}):
            with refused("PERMISSION_DENIED"):
                api.CreateToken(**too_much)
        with refused("PERMISSION_DENIED"):
            client(server, bearer).CreateToken(lifetime=DAY)


def test_only_a_global_owner_sees_and_revokes_the_tokens_of_others(server, api, user):
    other = User(server)
    assert list(user.api.ListTokens().tokens) == [user.token]
    with refused("NOT_FOUND"):
        user.api.DeleteToken(token=ref(other.token))
    assert other.api.SignIn().user == other.name
    assert {user.name, other.name} <= {it.user for it in api.ListTokens().tokens}
    other.revoke()
    with refused("UNAUTHENTICATED"):
        other.api.SignIn()


def test_a_bearer_that_is_named_like_a_system_identity_gains_nothing(server, issuer, company_ca, actor):
    privileges = {
        EGRESS: lambda api: api.MintActorJwt(actor=actor.ref, audiences=["a"], expiration_seconds=300),
        ROUTER: lambda api: api.ResumeActor(actor=actor.ref),
        CONTROLLER: lambda api: api.ListWorkers(),
    }
    for name, use in privileges.items():
        leaf = company_ca.issue(name)
        use(client(server, leaf=leaf))
        for api in (User(server, name).api, client(server, User(server).bearer, leaf)):
            with refused("PERMISSION_DENIED"):
                use(api)
        with refused(("PERMISSION_DENIED", "UNAUTHENTICATED")):
            use(client(server, issuer.token(name)))


# OIDC


def test_each_listed_issuer_vouches_for_its_subjects(server, issuers):
    account = "system:serviceaccount:apps:runner"
    assert who(server, issuers["cluster"].token(account)) == account
    for audience in (AUDIENCE, CLIENT_ID, ["another", AUDIENCE]):
        assert who(server, issuers["main"].token("ada", aud=audience)) == "ada"
    assert issuers["main"].requested.count("/keys") == 1


@pytest.mark.parametrize(
    "claims",
    [
        {"aud": "another"},
        {"aud": []},
        {"aud": None},
        {"iss": "https://issuer.example"},
        {"iss": None},
        {"exp": int(time.time()) - 600},
        {"exp": None},
        {"nbf": int(time.time()) + 3000},
        {"sub": ""},
        {"sub": None},
    ],
    ids=lambda claims: "-".join(claims),
)
def test_a_well_signed_token_with_a_wrong_claim_is_refused(server, issuer, claims):
    with refused("UNAUTHENTICATED"):
        who(server, issuer.token("ada", **claims))


def test_a_token_needs_the_signature_of_its_own_issuer(server, issuers, issuer):
    def encoded(part):
        return base64.urlsafe_b64encode(part).rstrip(b"=").decode()

    def by_hand(algorithm, sign):
        parts = ({"alg": algorithm, "typ": "JWT", "kid": kid}, claims)
        signed = ".".join(encoded(json.dumps(it).encode()) for it in parts)
        return f"{signed}.{encoded(sign(signed.encode()))}"

    [(kid, (_, key))] = issuer.keys.items()
    claims = issuer.claims("founder")
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    rs256 = jwt.get_algorithm_by_name("RS256")
    assert who(server, by_hand("RS256", lambda signed: rs256.sign(signed, key))) == "founder"
    wrong = {
        "unsigned": by_hand("none", lambda _: b""),
        "the public key as a secret": by_hand("HS256", lambda signed: hmac.digest(public, signed, "sha256")),
        "another key": by_hand("RS256", lambda signed: rs256.sign(signed, new_key("RS256"))),
        "other claims": by_hand("RS256", lambda _: rs256.sign(b"other", key)),
        "another issuer's key": issuers["cluster"].token("founder", iss=issuer.url),
        "an unlisted issuer": issuers["unlisted"].token("founder"),
        "not a token": "a.b.c",
    }
    seen = {what: outcome(who, server, bearer) for what, bearer in wrong.items()}
    assert seen == dict.fromkeys(wrong, "UNAUTHENTICATED")
    assert issuers["unlisted"].requested == []


def test_keys_are_not_taken_from_an_issuer_whose_certificate_is_not_trusted(server, issuers):
    with refused(("UNAUTHENTICATED", "UNAVAILABLE")):
        who(server, issuers["untrusted"].token("ada"))
    assert issuers["untrusted"].requested == []


def test_an_issuer_can_replace_its_key(server, issuers, background):
    issuer = issuers["rotating"]
    assert who(server, issuer.token("ada")) == "ada"
    unused = [issuer.token(unique("subject")) for _ in range(20)]
    issuer.rotate("ES256", keep_old=False)
    assert who(server, issuer.token("ada")) == "ada"

    fetches, calls = issuer.requested.count("/keys"), [background(outcome, who, server, it) for it in unused]
    assert {it.result() for it in calls} == {"UNAUTHENTICATED"}
    assert issuer.requested.count("/keys") - fetches < 10, "each unknown key was looked up"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"issuer": "http://localhost"}, "https"), ({"audiences": []}, "audience"), ({"typo": 1}, "typo")],
)
def test_a_wrong_authentication_file_stops_the_server(tmp_path, issuer, change, complaint):
    flags = authentication_flags(tmp_path / "config.yaml", issuer.provider(**change))
    assert complaint in Server(tmp_path / "data", *flags).refusal()


# Mutual TLS


def test_a_client_certificate_names_its_holder(server, company_ca, user, tmp_path):
    name = workload_id()
    for authority in (company_ca, Authority.of_server(server, tmp_path)):
        assert who(server, leaf=authority.issue(name, "host.example")) == name
    assert who(server, user.bearer, company_ca.issue(name)) == user.name
    with refused("UNAUTHENTICATED"):
        who(server, "hib_wrong", company_ca.issue(name))


def test_a_certificate_needs_a_trusted_signer_and_one_spiffe_id(server, ca, company_ca, tmp_path):
    wrong = {
        "a public root": ca.issue(EGRESS),
        "a namesake of the signer": Authority(tmp_path, "Test company root").issue(EGRESS),
        "expired": company_ca.issue(EGRESS, expired=True),
        "no id": company_ca.issue("founder"),
        "another scheme": company_ca.issue("https://founder.example"),
        "two ids": company_ca.issue(workload_id(), EGRESS),
    }
    seen = {what: outcome(who, server, leaf=leaf) for what, leaf in wrong.items()}
    assert {what: code for what, code in seen.items() if code not in NOT_TRUSTED} == {}


# An atespace for each user


def test_signing_in_makes_no_atespace_by_default(api, user):
    before = names(api.ListAtespaces().atespaces)
    assert user.api.SignIn().atespace == ""
    assert names(api.ListAtespaces().atespaces) == before


@pytest.fixture(scope="module")
def welcoming(tmp_path_factory):
    with running(tmp_path_factory, "--user-atespaces", "--default-quota", "actors=3") as server:
        yield server


def test_each_user_gets_one_atespace_of_their_own(welcoming, background):
    server, before = welcoming, names(welcoming.api.ListAtespaces().atespaces)
    users = [User(server, name) for name in ("ada@example.com", "Ada.Example.com", "名前", "x" * 500)]
    first_calls = [[background(user.api.SignIn) for _ in range(4)] for user in users]
    homes = [home for calls in first_calls for home in {it.result().atespace for it in calls}]
    assert sorted(before + homes) == sorted(names(server.api.ListAtespaces().atespaces))
    assert len(set(homes)) == len(users)
    assert homes[0].startswith("u-ada-example-com-")
    assert server.api.SignIn().atespace == ""

    for user, home in zip(users, homes, strict=True):
        assert re.fullmatch(r"u-[a-z0-9-]{0,60}[a-z0-9]", home)
        assert user.api.GetAtespace(atespace={"name": home}).made_for == user.name
        [binding] = user.api.GetAtespaceAccessPolicy(atespace={"name": home}, name="default").bindings
        assert (binding.role, binding.members) == ("owner", [f"user:{user.name}"])
        limit = user.api.GetQuota(atespace={"name": home}).limit
        assert limit == ate.Quota(actors=3, memory_bytes=8 * GIB, stored_bytes=20 * GIB)
    with refused("PERMISSION_DENIED"):
        users[1].api.ListActors(atespace=homes[0])


def test_a_users_atespace_has_a_quota_that_only_a_global_owner_changes(tmp_path_factory):
    default = ate.Quota(actors=100, memory_bytes=8 * GIB, stored_bytes=20 * GIB)
    with running(tmp_path_factory, "--user-atespaces") as server:
        user = User(server)
        home = {"name": user.api.SignIn().atespace}
        assert user.api.GetQuota(atespace=home).limit == default
        assert server.api.GetQuota(atespace={"name": server.shared.name}).limit == ate.Quota()

        assert server.api.SetQuota(atespace=home, quota={"actors": 1}).limit == ate.Quota(actors=1)
        for lift in (user.api.SetQuota, user.api.DeleteAtespace):
            with refused("PERMISSION_DENIED", "global role owner"):
                lift(atespace=home)
        user.api.SignIn()
        assert user.api.GetQuota(atespace=home).limit == ate.Quota(actors=1)

        assert server.api.SetQuota(atespace=home).limit == default
        server.api.SetQuota(atespace=home, quota={"actors": 1})
        server.api.DeleteAtespace(atespace=home)


def test_signing_in_again_gives_back_no_role_that_was_taken_away(welcoming):
    user = User(welcoming)
    home = user.api.SignIn().atespace
    welcoming.api.DeleteAtespaceAccessPolicy(atespace={"name": home}, name="default")
    user.api.SignIn()
    with refused("PERMISSION_DENIED"):
        user.api.ListActors(atespace=home)


def test_signing_in_does_not_take_over_an_atespace_that_has_the_name(welcoming):
    user = User(welcoming)
    home = user.api.SignIn().atespace
    user.api.DeleteAtespace(atespace={"name": home})
    welcoming.api.CreateAtespace(atespace={"metadata": {"name": home}, "made_for": user.name})
    assert user.api.SignIn().atespace == ""
    with refused("PERMISSION_DENIED"):
        user.api.ListActors(atespace=home)
