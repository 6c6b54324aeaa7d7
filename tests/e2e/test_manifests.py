"""Manifests as people write and save them, given to `create actor-template -f`."""

import json

import pytest

from rig.paths import ROOT

# No test here needs the sample's golden snapshot.
SAMPLE = (ROOT / "examples/counter/template.yaml").read_text() + (
    "snapshotConfig:\n  goldenSnapshotConfig:\n    mode: GOLDEN_SNAPSHOT_MODE_DISABLED\n"
)
LIMITS = "    cpuMillicores: 2000\n    memoryBytes: 1Gi\n"


@pytest.fixture
def sample(server, space):
    return SAMPLE.replace("${IMAGE}", server.image("static")).replace("demo", space.name)


@pytest.fixture
def create(server, tmp_path):
    def create(manifest, *flags, check=True):
        (tmp_path / "t.yaml").write_bytes(manifest.encode() if isinstance(manifest, str) else manifest)
        return server.cli("create", "actor-template", "-f", "t.yaml", *flags, check=check, cwd=tmp_path)

    return create


@pytest.fixture
def meaning(server, space, create):
    """What the server stores for a manifest, less what differs each time. It keeps nothing."""

    def meaning(manifest):
        create(manifest)
        listed = server.cli("get", "actor-templates", "-a", space.name, "-o", "json").stdout
        space.empty()
        return [
            template | {"metadata": template["metadata"]["name"], "status": None}
            for template in json.loads(listed)["actorTemplates"]
        ]

    return meaning


def edited(text, old, new):
    assert old in text
    return text.replace(old, new)


def assert_refused(done, space, *phrases):
    assert (done.returncode, done.stdout) == (1, "")
    for phrase in phrases:
        assert phrase in done.stderr
    assert not space.server.api.ListActorTemplates(atespace=space.name).actor_templates


def test_the_sample_is_stored_with_its_defaults(meaning, sample):
    [template] = meaning(sample)
    assert template["resources"] == {"limits": {"cpuMillicores": "2000", "memoryBytes": str(1 << 30)}}
    assert template["containers"][0]["wakeupProbe"]["httpGet"] == {"path": "/readyz", "port": 80}
    assert template["snapshotConfig"]["preferredFidelity"] == "SNAPSHOT_FIDELITY_MEMORY"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param("\n", "\r\n", id="crlf"),
        pytest.param("# Fill", "\ufeff# Fill", id="byte-order-mark"),
        pytest.param("# Fill", "---\n# Nothing yet\n---\n# Fill", id="empty-document"),
        pytest.param("\n", "  \n\n", id="blank-lines-and-trailing-spaces"),
        pytest.param("1Gi", "1073741824", id="number-for-quantity"),
        pytest.param("1Gi", '"1024Mi"', id="another-unit"),
        pytest.param("2000", "2000m", id="millicores-with-unit"),
        pytest.param("port: 80", 'port: "80"', id="quoted-number"),
        pytest.param("wakeupProbe", "wakeup_probe", id="snake-case"),
    ],
)
def test_another_way_to_write_it_means_the_same(meaning, sample, old, new):
    assert meaning(edited(sample, old, new)) == meaning(sample)


@pytest.mark.parametrize("output", ["json", "yaml"])
@pytest.mark.parametrize("name", [["counter"], []], ids=["one", "list"])
def test_output_can_be_fed_back(server, space, create, meaning, sample, output, name):
    create(sample)
    printed = server.cli("get", "actor-template", *name, "-a", space.name, "-o", output).stdout
    space.empty()
    assert meaning(printed) == meaning("\ufeff" + printed.replace("\n", "\r\n")) == meaning(sample)


def test_several_documents_are_several_templates(meaning, sample):
    other = edited(sample, "name: counter", "name: other")
    assert meaning(f"{other}---\n{sample}---\n") == meaning(sample) + meaning(other)


def test_old_limits_take_numbers_or_text(meaning, sample):
    def with_limits(cpu, memory):
        limits = f"  - {{name: cpu, quantity: {cpu}}}\n  - {{name: memory, quantity: {memory}}}\n"
        return meaning(edited(sample, LIMITS, limits))

    assert with_limits(2, 1 << 30) == with_limits('"2"', "1Gi") == [meaning(sample)[0] | {"preV1": {}}]


def test_values_reach_the_server_as_typed(meaning, sample):
    values = ["3.10", "no", "010", "1e3", "2026-01-01", "café"]
    env = "".join(f"  - name: V{number}\n    value: {value}\n" for number, value in enumerate(values))
    [template] = meaning(edited(sample, "  wakeupProbe:", f"  env:\n{env}  wakeupProbe:"))
    assert [variable["value"] for variable in template["containers"][0]["env"]] == values


def test_durations_are_written_as_people_write_them(meaning, sample):
    policy = "policy: {freezeAfter: 250ms, suspendAfter: 1h30m, deleteAfter: 7d}\n"
    [template] = meaning(sample + policy)
    assert template["policy"] == {"freezeAfter": "0.250s", "suspendAfter": "5400s", "deleteAfter": "604800s"}
    assert meaning(f"{sample}policy: {json.dumps(template['policy'])}\n") == [template]


def test_standard_input(server, space, sample):
    done = server.cli("create", "actor-template", "-f", "-", input=sample + "colour: red\n", check=False)
    assert_refused(done, space, "<stdin>:", "colour")
    assert "DISABLED" in server.cli("create", "actor-template", "-f", "-", input=sample).stdout


@pytest.mark.parametrize(
    ("old", "new", "field", "fix"),
    [
        ("wakeupProbe:", "wakeupProb:", "containers[0].wakeupProb", "did you mean wakeupProbe?"),
        ("  atespace:", "  namespace:", "metadata.namespace", "did you mean atespace?"),
        ("resources:", "kind: ActorTemplate\nresources:", "kind", "not a Kubernetes object"),
        ("resources:", "policy: {suspendAfter: 30}\nresources:", "policy.suspendAfter", "write 30s"),
        ("resources:", "policy: {deleteAfter: 5ms}\nresources:", "policy.deleteAfter", "1s to 10years"),
        ("name: counter", "name: My_Counter", "metadata.name", "use a-z, 0-9"),
        ("port: 80", "port: http", "containers[0].wakeupProbe.httpGet.port", "digits only"),
        ("port: 80", "port: 80000", "containers[0].wakeupProbe.httpGet.port", "from 1 to 65535"),
        ("path: /readyz", "path: readyz", "containers[0].wakeupProbe.httpGet.path", "start with '/'"),
        ("  - name: data", "  - name: date", "containers[0].volumeMounts[0].name", "did you mean data?"),
        ("mountPath: /data", "mountPath: data", "containers[0].volumeMounts[0].mountPath", "absolute"),
        ("1Gi", "1GB", "resources.limits.memoryBytes", "512Mi or 2G"),
        ("2000", "0.5", "resources.limits.cpuMillicores", "500m"),
        (
            "GOLDEN_SNAPSHOT_MODE_DISABLED",
            "disabled",
            "snapshotConfig.goldenSnapshotConfig.mode",
            "_DISABLED?",
        ),
        ("  wakeupProbe:", "  command: sh -c true\n  wakeupProbe:", "containers[0].command", "a list"),
        ("  golden", "  storageLocation: file:///x\n  golden", "snapshotConfig.storageLocation", "--preview"),
    ],
)
def test_a_mistake_names_its_file_line_field_and_fix(space, create, sample, old, new, field, fix):
    line = sample[: sample.index(old)].count("\n") + 1
    assert_refused(create(edited(sample, old, new), check=False), space, f"t.yaml:{line}: {field}: ", fix)


@pytest.mark.parametrize(("image", "fix"), [("${IMAGE}", "envsubst"), ("app:v1", "NAME@sha256:DIGEST")])
def test_an_image_needs_a_digest(server, space, create, sample, image, fix):
    done = create(edited(sample, server.image("static"), image), check=False)
    assert_refused(done, space, "t.yaml:7: containers[0].image: ", fix)


@pytest.mark.parametrize(
    ("manifest", "phrase"),
    [
        (b"", "holds no template"),
        (b"metadata:\n\tname: a\n", "line 2"),
        (b'{"metadata": {"name": "a"}', "YAML or JSON"),
        ("metadata: {}".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_file_that_is_no_manifest_is_named(space, create, manifest, phrase):
    assert_refused(create(manifest, check=False), space, "t.yaml: ", phrase)


def test_a_mistake_in_a_later_document_creates_nothing(space, create, sample):
    assert_refused(create(f"{sample}---\n{sample}", check=False), space, "defined twice")
    broken = edited(edited(sample, "name: counter", "name: other"), "port: 80", "port: 0")
    assert_refused(create(f"{sample}---\n{broken}", check=False), space, "httpGet.port")


def test_the_servers_refusal_says_what_was_created_before_it(space, create, sample):
    done = create(f"{sample}---\n{edited(sample, space.name, 'missing')}", check=False)
    assert done.returncode == 1
    note, error = done.stderr.splitlines()
    assert note == f"created template {space.name}/counter"
    assert error.startswith(f"error: t.yaml:{len(sample.splitlines()) + 3}: ")
    assert "missing" in error
