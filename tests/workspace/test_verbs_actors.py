"""The verbs that launch, label, watch and wait for actors, through the real program."""

import contextlib
import json
import shlex
import subprocess
from datetime import UTC, datetime

import pytest

from rig.actor import Actor
from rig.atespace import MIB, unique
from rig.cli import assert_failed, started, table
from rig.paths import IMAGES
from rig.relay import Relay
from rig.waiting import PATIENCE, until


class Verbs:
    """In one atespace. TEMPLATE and IMAGE stand for ones in which only the guest runs."""

    def __init__(self, space):
        self.space, self.server = space, space.server

    def words(self, line):
        line = line.replace("TEMPLATE", f"shared/{self.server.guest_template.metadata.name}")
        before, dashes, command = line.replace("IMAGE", self.server.image("static")).partition(" -- ")
        return shlex.split(f"{before} -a {self.space.name}{dashes}{command}")

    def __call__(self, line, **options):
        return self.server.cli(*self.words(line), **options)

    def started(self, line):
        return started(self.server, *self.words(line), stderr=subprocess.PIPE)

    def names(self, line):
        return [row["NAME"] for row in table(self(line))]

    def actor(self, name):
        return Actor(self.server, self.server.api.GetActor(actor=self.space.named(name)))


@pytest.fixture
def cli(space):
    return Verbs(space)


def test_launch_applies_everything_at_once_and_only_once(cli, api):
    line = (
        "launch a --template TEMPLATE --label k=v --parameter p=x,y=z --allow a.test --idempotency-key once"
    )
    [row] = table(cli(line))
    assert (row["NAME"], row["STATE"]) == ("a", "ACTOR_STATE_RUNNING")
    actor = cli.actor("a")
    assert json.loads(actor.read("/.hibernal/actor/parameters.json")) == {"p": "x,y=z"}
    rules = api.GetActorEgressPolicy(actor=actor.ref, name="default").rules
    assert [rule.http.hostnames or rule.https.hostnames for rule in rules] == [["a.test"]] * 2
    assert json.loads(cli(f"{line} -o json").stdout)["metadata"]["uid"] == actor.uid
    assert_failed(cli(f"{line} --label other=1", check=False), "cannot launch")

    actor.write("/root/mark", "live")
    assert_failed(cli("create tag t --actor a", check=False), "cannot create tag")
    cli("create tag t --actor a --live")
    assert actor.state == "RUNNING"
    [picked] = cli.names("launch --tag t")
    assert cli.actor(picked).read("/root/mark") == b"live"


def test_many_are_launched_moved_and_deleted_by_label(cli, space):
    cli("create actor run-2 --template TEMPLATE --label run=other")
    done = cli("launch run --template TEMPLATE --count 3 --label run=7", check=False)
    assert (done.returncode, [row["NAME"] for row in table(done)]) == (1, ["run-1", "run-3"])
    assert "cannot launch actor run-2" in done.stderr
    assert cli.names("get actors -l run=7") == ["run-1", "run-3"]

    newer = space.template(space.guest(), golden=False).metadata.name
    assert cli.names(f"update actors -l run=7 --template {newer}") == ["run-1", "run-3"]
    assert [row["TEMPLATE"] == f"{space.name}/{newer}" for row in table(cli("get actors"))] == [
        True,
        False,
        True,
    ]

    assert_failed(cli("delete actors -l ''", check=False), "at least one label", status=2)
    deleted = cli("delete actors -l run=7").stdout.splitlines()
    assert sorted(deleted) == ['actor "run-1" deleted', 'actor "run-3" deleted']
    assert "No actor has" in cli("delete actors -l run=7").stderr
    assert cli.names("get actors") == ["run-2"]


def test_labels_parameters_and_alarms_are_set_changed_and_forked(cli):
    def details(name):
        actor = cli.actor(name).get()
        return dict(actor.labels), dict(actor.parameters), {alarm.name: alarm for alarm in actor.alarms}

    flags = "--label k=v --label gone=1 --parameter p=1 --wake-at 2100-01-02T10:00:00+01:00"
    cli(f"create actor a --template TEMPLATE {flags} --cron '0 9 1 1 *' --time-zone Asia/Tokyo")
    *_, alarms = details("a")
    assert alarms["wake-at"].time.ToDatetime(UTC) == datetime(2100, 1, 2, 9, tzinfo=UTC)
    assert alarms["cron"].time.ToDatetime(UTC).hour == 0
    assert "labels: gone=1,k=v\nalarm wake-at next rings at 2100-01-02T09:00:00Z" in cli("get actor a").stderr
    assert_failed(cli("update actor a --cron often", check=False), "is not a schedule")

    cli("update actor a --remove-label gone --parameter q=2 --remove-alarm wake-at")
    assert details("a") == ({"k": "v"}, {"p": "1", "q": "2"}, {"cron": alarms["cron"]})
    cli("resume actor a")
    cli("fork a b --label k=clone --parameter p=3 --wake-at 1s --alarm-command 'touch /root/rang'")
    assert details("b")[:2] == ({"k": "clone"}, {"p": "3", "q": "2"})
    cli("wait b --for running")
    until(lambda: b"/root/rang" in cli.actor("b").files("/root"), "the alarm's command")


def test_wait_gives_a_jobs_status(cli):
    job = "until [ -e /tmp/go ]; do sleep 0.05; done; exit $CODE"
    cli(f"launch job --image IMAGE -e CODE=3 --memory 256Mi -- sh -c '{job}'")
    assert "EXIT CODE" not in cli("get actors").stdout
    assert_failed(cli("wait job --timeout 0s", check=False), "timed out", status=124)
    with cli.started("wait actor job") as waiting:
        cli.actor("job").spawn("touch /tmp/go")
        assert (waiting.wait(PATIENCE), waiting.stderr.read()) == (3, "")
    assert cli("wait job --timeout 0s", check=False).returncode == 3
    cli("wait job --for suspended")
    cli("create actor idle --template TEMPLATE")
    assert [row["EXIT CODE"] for row in table(cli("get actors"))] == ["<none>", "3"]
    assert_failed(cli("wait idle", check=False), "--for", status=125)
    assert_failed(cli("wait nobody", check=False), "does not exist", status=125)


def test_wait_tells_a_crash_and_a_deletion_apart(cli):
    cli("launch job --image IMAGE -- sleep 600")
    with cli.started("wait job") as completion, cli.started("wait job --for deletion") as deletion:
        subprocess.run(["kill", "-KILL", str(cli.actor("job").kernel_pid)], check=True)
        assert completion.wait(PATIENCE) == 123
        assert "crashed" in completion.stderr.read()
        cli("wait job --for crashed")
        assert deletion.poll() is None
        cli("delete actor job")
        assert deletion.wait(PATIENCE) == 0
    cli("wait job --for deletion")


def test_a_watch_misses_nothing_when_its_connection_breaks(cli, server):
    cli("create actor first --template TEMPLATE --label k=v")
    host, port = server.config["api"].rsplit(":", 1)
    with contextlib.closing(Relay((host, int(port)))) as relay:
        line = f"get actors --watch -l k=v --endpoint {relay.url.removeprefix('http://')}"
        with cli.started(line) as plain, cli.started(f"{line} -o json") as exact:

            def change():
                kind, _, name, *_ = plain.stdout.readline().split()
                message = json.loads(exact.stdout.readline())
                assert (message["kind"], message["actor"]["metadata"]["name"]) == (
                    f"CHANGE_KIND_{kind}",
                    name,
                )
                return kind, name

            assert plain.stdout.readline().split()[:3] == ["CHANGE", "ATESPACE", "NAME"]
            assert change() == ("PRESENT", "first")
            with relay.faulty("cut"):
                cli("create actor second --template TEMPLATE --label k=v")
                cli("create actor unlabelled --template TEMPLATE")
                cli("delete actor first")
            assert change() == ("CREATED", "second")
            while (last := change()) == ("UPDATED", "first"):
                pass
            assert last == ("DELETED", "first")


def test_events_are_printed_followed_and_resumed(cli, space):
    actor = space.launch(name="a")

    def post(text, query=""):
        actor.run(["wget", "-qO-", f"--post-data={text}", f"http://169.254.17.1/events{query}"])

    post("one\n\x1b[2J", "?type=step")
    with cli.started("events a -f") as following:
        number, _, rest = following.stdout.readline().split(" ", 2)
        assert (number, rest) == ("1", "step one\\n\\u{1b}[2J\n")
        post("two")
        assert following.stdout.readline().endswith(" <none> two\n")
        assert json.loads(cli("events a -o json").stdout.splitlines()[0])["data"] == "one\n\x1b[2J"
        assert [line.split()[0] for line in cli("events actor a --after 1").stdout.splitlines()] == ["2"]
        actor.delete()
        assert (following.wait(PATIENCE), following.stdout.read()) == (0, "")


def test_top_puts_the_busiest_first(cli, server, space):
    assert table(cli("top actors")) == []
    space.launch(name="calm")
    space.launch(name="spinning").spawn("while :; do :; done")
    space.actor(server.guest_template, name="asleep")
    spinning, calm = (row for row in table(server.cli("top")) if row["ATESPACE"] == space.name)
    assert (spinning["NAME"], calm["NAME"], calm["CPU LIMIT"], calm["MEMORY LIMIT"]) == (
        "spinning",
        "calm",
        "200%",
        "512Mi",
    )
    assert int(spinning["CPU"].removesuffix("%")) > int(calm["CPU"].removesuffix("%"))
    [usage] = json.loads(cli("top actor calm -o json").stdout)["actors"]
    assert int(usage["memoryBytes"]) > MIB


def test_top_falls_back_to_the_users_own_atespace(start_server):
    server = start_server()
    server.cli("create", "atespace", "default")
    policy = 'bindings: [{role: viewer, members: ["user:ada"]}]'
    server.cli("create", "access-policy", "-a", "default", "-f", "-", input=policy)
    token = server.cli("create", "token", "--user", "ada").stdout
    assert table(server.cli("top", "--token-file", "-", input=token)) == []
    assert_failed(server.cli("top", "-A", "--token-file", "-", input=token, check=False), "cannot list")


def test_one_command_makes_a_template_for_e2b(server, api):
    name = {"atespace": unique("e2b"), "name": "base"}
    words = "create", "e2b-template", IMAGES / "static", "-a", name["atespace"]
    [row] = table(server.cli(*words))
    template = api.GetActorTemplate(actor_template=name)
    assert row["GOLDEN TAG"] == template.status.golden_snapshot_status.golden_tag.name != ""
    limits = template.resources.limits
    assert (template.containers[0].guest_only, limits.cpu_millicores, limits.memory_bytes) == (
        True,
        2000,
        1024 * MIB,
    )
    assert table(server.cli(*words))[0]["GOLDEN TAG"] == row["GOLDEN TAG"]
    assert_failed(server.cli(*words, "--memory", "2Gi", check=False), "exists, and differs")
    api.DeleteActorTemplate(actor_template=name)
