"""What the Python SDK makes of manifests, arguments, archives and logs, with no server."""

import io
import json
import random
import tarfile
import tracemalloc

import grpc
import hibernal
import pytest
from hibernal import _archive, _config, _launch, _manifest, errors, inside, proto
from hibernal._sync.feeds import LogPlace
from hibernal._sync.gateway import Gateway


def test_each_status_has_its_error():
    for code in list(grpc.StatusCode)[1:]:
        assert errors.from_status(code.value[0], "why").code == code.name


def test_a_manifest_keeps_text_as_typed_and_reads_units(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "---\nmetadata: {name: 007, uid: old, createTime: 2026-01-01T00:00:00Z}\nstatus: {}\n"
        "containers: [{args: [no, 3.10, '~'], guestOnly: true, wakeHook: }]\n"
        "volumes: [{durableDir: {}}]\nresources: {limits: {memoryBytes: 1.5Gi}}\n"
        "policy: {suspendAfter: 1h30m, freezeAfter: 0s, onCrash: ON_CRASH_RECOVER}\n---\n"
    )
    expected = proto.ActorTemplate(
        metadata={"name": "007"},
        containers=[{"args": ["no", "3.10", "~"], "guest_only": True}],
        volumes=[{"durable_dir": {}}],
        resources={"limits": {"memory_bytes": 3 << 29}},
        policy={"suspend_after": {"seconds": 5400}, "freeze_after": {}, "on_crash": "ON_CRASH_RECOVER"},
    )
    assert _manifest.template(tmp_path / "a.yaml") == expected
    (tmp_path / "a.json").write_text(json.dumps([{"containers": [{"args": [1.5]}]}], indent="\t"))
    assert _manifest.template(str(tmp_path / "a.json")).containers[0].args == ["1.5"]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (
            "containers: [{wakeupProb: {}}]",
            r"containers\[0\].wakeupProb: unknown field; did you mean wakeupProbe",
        ),
        ("policy: {suspendAfter: 30}", "policy.suspendAfter: '30' is not a duration"),
        ("policy: {onCrash: RECOVER}", "must be one of .*ON_CRASH_RECOVER"),
        ("resources: {limits: {memoryBytes: 1GB}}", "not a size"),
        ("containers: [{command: ls}]", "command: must be a list"),
        ("metadata: {name: a, name: b}", "name is given twice"),
        ("metadata: {}\n---\nmetadata: {}", "holds 2 templates"),
        ("", "holds 0 templates"),
        ("a: [", "neither JSON nor YAML"),
        ("a: &a [*a]", "neither JSON nor YAML"),
    ],
)
def test_a_bad_manifest_names_its_file_and_fault(tmp_path, text, why):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(hibernal.InvalidArgument, match=f"bad.yaml: .*{why}"):
        _manifest.template(tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        ({"image": "i"}, "exactly one"),
        ({"lables": {}}, "no argument 'lables'"),
        ({"env": {"A": "b"}}, "env goes only with image"),
        ({"parameters": {"seed": 1}}, r"parameters\['seed'\].*strings"),
        ({"allow": "a.test"}, "takes a list"),
        ({"allow": ["https://a.test/path"]}, "HOST:PORT"),
        ({"allow": ["tcp://a.test"]}, "tcp://HOST:PORT"),
        ({"allow": ["a.test", "tcp://a.test:443"]}, "two protocols"),
        ({"secrets": [hibernal.Inject("key", "*")]}, "name an HTTPS host"),
        ({"policy": hibernal.Policy(suspend_after=float("nan"))}, "not a duration"),
    ],
)
def test_a_bad_launch_is_refused(spec, why):
    with pytest.raises(hibernal.InvalidArgument, match=why):
        _launch.request({"template": "t", **spec}, "space")


def test_a_secret_goes_only_over_https_unless_told_otherwise():
    spec = {"template": "t", "allow": ["A.test"], "secrets": [hibernal.Inject("key", "a.test")]}
    plain, secure = _launch.request(spec, "space").egress_policy.rules
    assert (plain.http.hostnames, plain.http.HasField("effects")) == (["a.test"], False)
    assert secure.https.effects.replace_headers[0].credential_uri == "ate-secret://hibernal.local/space/key"
    assert _launch.request({"template": "t", "allow": []}, "space").HasField("egress_policy")
    assert not _launch.request({"template": "t"}, "space").HasField("egress_policy")


def test_big_launches_are_split_and_keep_their_places():
    requests = [
        _launch.request({"template": "t", "parameters": {"p": "x" * 200_000}}, "s") for _ in range(20)
    ]
    batches = list(_launch.batches(requests))
    assert len(batches) > 1
    assert [pair for batch in batches for pair in batch.items()] == list(enumerate(requests))


def archive(*entries):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, kind, target in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            tar.addfile(entry)
    file.seek(0)
    return file


def test_a_download_stays_in_its_directory(tmp_path):
    into, kept = tmp_path / "into", tmp_path / "kept"
    into.mkdir()
    kept.write_text("mine")
    (into / "old").symlink_to(tmp_path)
    (into / "old-file").symlink_to(kept)
    for entries in (
        [("../kept", tarfile.REGTYPE, "")],
        [(str(kept), tarfile.REGTYPE, "")],
        [("old/kept", tarfile.REGTYPE, "")],
        [("hard", tarfile.LNKTYPE, "../kept")],
        [("hard", tarfile.LNKTYPE, "old/kept")],
        [("here", tarfile.SYMTYPE, "."), ("here/up", tarfile.SYMTYPE, "../kept")],
        [("fifo", tarfile.FIFOTYPE, "")],
    ):
        with pytest.raises(hibernal.DataLoss):
            _archive.unpack(archive(*entries), into)
    links = {"a": "../kept", "b": str(kept), "c": "here/../kept", "d/e": "../../kept"}
    entries = [(name, tarfile.SYMTYPE, target) for name, target in links.items()]
    assert _archive.unpack(archive(*entries, ("old-file", tarfile.REGTYPE, "")), into) == list(links)
    assert (kept.read_text(), sorted(it.name for it in tmp_path.iterdir())) == ("mine", ["into", "kept"])


def test_a_download_does_not_keep_the_headers_that_it_has_read(tmp_path):
    file = archive(*[("again", tarfile.DIRTYPE, "")] * 3000)
    tracemalloc.start()
    try:
        _archive.unpack(file, tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 300_000


@pytest.mark.parametrize("seed", range(20))
def test_a_log_reader_finds_its_place_again(seed):
    """With breaks anywhere, a clock that steps back, and old writes that are dropped."""
    draw = random.Random(seed)
    times = sorted(draw.sample(range(1, 1000), 30))
    times[10], times[12] = times[12], times[10]
    log = [
        proto.LogLine(time={"nanos": time}, text=b"alike")
        for time in times
        for _ in range(draw.randint(1, 4))
    ]
    starts = [n for n in range(len(log)) if n == 0 or log[n].time != log[n - 1].time]
    place, seen = LogPlace(), []
    while len(seen) < len(log):
        place.rewind()
        begin = draw.choice([it for it in starts if it < max(len(seen), 1)])
        seen += place.unseen(proto.LogBatch(lines=log[begin : draw.randint(begin, len(seen) + 5)]))
    assert seen == log
    place.rewind()
    newer = [proto.LogLine(time={"seconds": 1})] * 2
    assert place.unseen(proto.LogBatch(lines=newer)) == newer


def test_outside_an_actor_nothing_is_asked(monkeypatch):
    monkeypatch.setattr(inside, "_exchange", lambda *_: pytest.fail("it tried to connect"))
    assert not inside.is_inside()
    calls = (inside.identity, inside.checkpoint, inside.suspend, inside.wait_for_assignment)
    for call in (*calls, lambda: inside.emit("x"), inside.hold_awake().__enter__):
        with pytest.raises(inside.Error, match="not a Hibernal actor"):
            call()


def test_a_remote_servers_loopback_gateway_is_sent_no_token():
    config = _config.Config("203.0.113.1:8443", "http://127.0.0.1:9", [], "", "", "token")
    with pytest.raises(hibernal.ConfigError, match="--gateway-addr"):
        Gateway(config, "", "").send(proto.ObjectRef(), "GET", "/", {}, is_streamed=False)
