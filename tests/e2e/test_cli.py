"""The client verbs, as a user runs them."""

import contextlib
import functools
import json
import os
import pty
import re
import shlex
import shutil
import socket
import subprocess
import termios
import time

import httpx
import pytest
from google.protobuf.json_format import MessageToJson, ParseDict

from rig.actor import Actor
from rig.api import ate, names, policy
from rig.atespace import SHELL, unique
from rig.cli import assert_failed, started, table, try_it
from rig.layouts import derive
from rig.paths import BINARY, IMAGES
from rig.runsc import GatedRunsc
from rig.server import up_command
from rig.stores import Directory
from rig.waiting import PATIENCE, until

STATIC = IMAGES / "static"
SERVE_SHELL = ["--", "/bin/sh", "-c", SHELL, "shell", ""]


def manifest(spec):
    return MessageToJson(ate.ActorTemplate(**spec))


def on_a_terminal(server, *words):
    """What a verb prints, and what it draws on the terminal that is its standard error."""
    terminal, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 200))
    drawn = b""
    env = server.env | {"TERM": "xterm"}
    with subprocess.Popen(
        [BINARY, *words], env=env, stdout=subprocess.PIPE, stderr=device, text=True
    ) as verb:
        os.close(device)
        # Reading fails once the verb has closed its end.
        with open(terminal, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while piece := screen.read(4096):
                drawn += piece
        assert verb.wait() == 0, drawn
        return verb.stdout.read(), drawn.decode()


@pytest.fixture
def cli(server, space):
    """Runs a verb in this test's atespace."""
    return lambda line, **options: server.cli(*line.split(), "-a", space.name, **options)


# Resources


def test_atespaces(server):
    name = unique("space")
    [row] = table(server.cli("create", "atespace", name))
    assert (list(row), row["NAME"]) == (["NAME", "AGE"], name)
    assert re.fullmatch(r"\d+s", row["AGE"])
    assert name in [row["NAME"] for row in table(server.cli("get", "atespaces"))]
    assert_failed(server.cli("create", "atespace", name, check=False), name, "exists")
    assert server.cli("delete", "atespace", name).stdout == f'atespace "{name}" deleted\n'
    assert_failed(server.cli("get", "atespace", name, check=False), f"cannot get atespace {name}")


def test_an_actors_life(server, space, cli):
    def state(line):
        [row] = table(cli(line))
        return row["STATE"].removeprefix("ACTOR_STATE_")

    template = f"shared/{server.shell_template.metadata.name}"
    [row] = table(cli(f"create actor alice --template {template}"))
    upstream = ["ATESPACE", "NAME", "TEMPLATE", "STATE", "WORKER POD", "WORKER IP", "VERSION", "AGE"]
    assert list(row) == [*upstream, "TIER"]
    assert list(row.values())[:5] == [space.name, "alice", template, "ACTOR_STATE_SUSPENDED", "<none>"]
    actor = Actor(server, server.api.GetActor(actor=space.named("alice")))

    assert (state("resume actor alice"), actor.count()) == ("RUNNING", 1)
    assert table(cli("get actor alice"))[0]["WORKER POD"] == actor.status.worker_assignment.worker_pod != ""
    assert (state("suspend actor alice"), actor.count()) == ("SUSPENDED", 2)
    assert (state("suspend actors alice --mode sync"), actor.count()) == ("SUSPENDED", 3)
    assert (state("revert actor alice"), actor.count()) == ("SUSPENDED", 3)

    actor.send("exit 7")
    actor.wait_for("CRASHED")
    assert re.search(r"crashed: .*\b7\b", cli("get actor alice").stderr)
    assert_failed(cli("resume actor alice", check=False), f"cannot resume actor {space.name}/alice", "revert")
    assert cli("delete actor alice").stdout == 'actor "alice" deleted\n'
    assert table(cli("get actors")) == []


def test_lists_are_sorted_and_print_the_apis_messages(server, space, cli):
    actors = {name: space.actor(name=name).get() for name in ("c", "a", "b")}
    assert [row["NAME"] for row in table(cli("get actors"))] == ["a", "b", "c"]
    everywhere = [(row["ATESPACE"], row["NAME"]) for row in table(server.cli("get", "actors", "-A"))]
    assert (space.name, "b") in everywhere

    listed = ParseDict(json.loads(cli("get actors -o json").stdout), ate.ListActorsResponse())
    assert list(listed.actors) == [actors[name] for name in "abc"]
    assert ParseDict(json.loads(cli("get actor b -o json").stdout), ate.Actor()) == actors["b"]
    assert "\n  state: ACTOR_STATE_SUSPENDED\n" in cli("get actor b -o yaml").stdout


def test_update_changes_only_what_it_is_given(space, actor, cli):
    other = space.template(golden=False).metadata.name
    cli(f"update actor {actor.name} --worker-selector zone=a,disk=ssd")
    cli(f"update actor {actor.name} --template {other}")
    record = actor.get()
    assert dict(record.worker_selector.match_labels) == {"zone": "a", "disk": "ssd"}
    assert (record.actor_template.atespace, record.actor_template.name) == (space.name, other)
    cli(f"update actor {actor.name} --worker-selector=")
    assert not actor.get().HasField("worker_selector")


def test_waiting_for_a_golden_snapshot(server, space, cli):
    create = ["create", "actor-template", "--wait", "-f", "-"]
    done = server.cli(*create, input=manifest(space.spec(space.shell("sleep 1"), name="good")))
    [row] = table(done)
    assert list(row) == ["ATESPACE", "NAME", "GOLDEN TAG", "ERROR", "AGE"]
    assert row["GOLDEN TAG"] == server.api.GetActorTemplate(actor_template=space.named("good")).metadata.uid
    assert done.stderr.startswith(f"template {space.name}/good: ")
    assert "\x1b" not in done.stderr

    broken = space.spec(space.shell(r"printf 'no \033[2Jconfig\n'; exit 3"), name="bad")
    done = server.cli(*create, input=manifest(broken), check=False)
    assert_failed(done, f"cannot build the golden snapshot of template {space.name}/bad", "config")
    assert "\x1b" not in done.stderr
    bad, _ = table(cli("get actor-templates"))
    assert (bad["GOLDEN TAG"], bool(bad["ERROR"])) == ("", True)
    assert cli("delete actor-template bad").stdout == 'actor-template "bad" deleted\n'


def test_workers(server, space, actor, cli):
    assert table(cli("get workers")) == []
    actor.resume()
    assert [row["NAME"] for row in table(cli("get workers"))] == ["local"]
    assert table(server.cli("get", "worker", "local"))[0]["STATE"] == "WORKER_STATE_ACTIVE"
    assert table(server.cli("get", "workers", "-l", "zone=nowhere")) == []
    assert table(server.cli("get", "workers", "-n", "nowhere")) == []
    [row] = table(cli("top workers"))
    assert re.fullmatch(r"[1-9]\d*/1000", row["ACTORS"])
    assert int(row["MEMORY ALLOCATED"].split("Mi")[0]) >= 512


# Snapshots, tags, tiers and policies


def column(done, name):
    return [row[name] for row in table(done)]


def follow_the_way_back(server, done):
    program, *words = re.search(r"To undo it: (.*)", done.stderr)[1].split()
    assert program == "hibernal"
    server.cli(*words)


def test_checkpoints_are_listed_and_rolled_back_to(actor, cli):
    cli(f"update actor {actor.name} --keep-snapshots 2")
    for count in (1, 2):
        assert actor.count() == count
        assert column(cli(f"checkpoint actor {actor.name} --mode sync"), "TIER") == ["RUNNING"]
    older, newer = table(cli(f"get snapshots {actor.name}"))
    assert list(older.values())[:4] == ["2", "MEMORY", "COMPLETED", "ACTOR"]
    assert re.fullmatch(r"[\d.]+ [KM]iB", newer["ADDED"])
    listed = ParseDict(json.loads(cli(f"get snapshots {actor.name} -o json").stdout), ate.ActorStatus())
    assert listed.snapshots == actor.status.snapshots

    gone = cli(f"rollback actor {actor.name} --generation 1", check=False)
    assert_failed(gone, "cannot roll back actor", "generation")
    assert column(cli(f"rollback actor {actor.name} --generation 2"), "STATE") == ["ACTOR_STATE_SUSPENDED"]
    assert_failed(cli(f"checkpoint actor {actor.name}", check=False), "cannot checkpoint actor")
    assert actor.count() == 2


def test_fork_names_its_clones_in_three_ways(space, cli):
    assert space.actor(name="a").count() == 1
    assert column(cli("fork a --count 2"), "NAME") == ["a-1", "a-2"]
    assert column(cli("fork actor a --count 1 --prefix try"), "NAME") == ["try-1"]
    assert column(cli("fork actor a x y"), "NAME") == ["x", "y"]
    assert [find(space, name).count() for name in ("a-2", "y", "a")] == [2, 2, 2]

    assert_failed(cli("fork a z x", check=False), "cannot fork actor", "/x", "exists")
    for line in ("fork a", "fork actor a", "fork a z --count 2"):
        assert_failed(cli(line, check=False), "either --count or")
    assert_failed(cli("fork a --count 1001", check=False), "1000", status=2)
    assert len(table(cli("get actors"))) == 6


def test_a_tags_life(server, space, actor, cli):
    assert actor.count() == 1
    actor.suspend()
    [row] = table(cli(f"create tag one --actor {actor.name}"))
    assert list(row.values())[:5] == [space.name, "one", "ATESPACE", actor.name, "MEMORY"]
    assert column(cli(f"create tag two --actor {actor.name} --scope published"), "SCOPE") == ["PUBLISHED"]
    assert column(cli("get tags"), "NAME") == column(cli("get tag two one"), "NAME") == ["one", "two"]
    assert json.loads(cli("get tag one -o json").stdout)["scope"] == "TAG_SCOPE_ATESPACE"
    assert {space.name, "shared"} <= set(column(server.cli("get", "tags", "-A"), "ATESPACE"))

    template, name = server.shell_template.metadata.name, unique("clone")
    elsewhere = [
        "create",
        "actor",
        name,
        "-a",
        "shared",
        "--template",
        template,
        "--tag",
        f"{space.name}/one",
    ]
    assert_failed(server.cli(*elsewhere, check=False), "publish")
    assert column(cli("update tag one --scope published"), "SCOPE") == ["PUBLISHED"]
    server.cli(*elsewhere)
    find(server.shared, name).delete()

    cli(f"create actor clone --template shared/{template} --tag one")
    assert cli("delete tag one").stdout == 'tag "one" deleted\n'
    assert_failed(cli("get tag one two", check=False), f"cannot get tag {space.name}/one")
    assert find(space, "clone").count() == 2


def test_an_actor_goes_down_the_tiers(actor, cli):
    def tier(verb, flags=""):
        [after] = column(cli(f"{verb} actor {actor.name} {flags}"), "TIER")
        assert column(cli("get actors"), "TIER") == [after]
        return after

    assert (tier("resume"), actor.count(), tier("freeze"), actor.count()) == ("RUNNING", 1, "FROZEN", 2)
    assert_failed(cli(f"evict actor {actor.name} --to local", check=False), "cannot evict actor", "suspend")
    assert tier("suspend", "--mode sync") == "RESIDENT"
    assert_failed(cli(f"freeze actor {actor.name}", check=False), "cannot freeze actor")
    for target in ("local", "packed", "remote"):
        assert tier("evict", f"--to {target}") == target.upper()
    assert actor.count() == 3


def test_a_hold_wakes_an_actor_and_keeps_it_awake(actor, cli):
    assert "held awake by cli until 20" in cli(f"hold actor {actor.name} --for 1h").stderr
    cli(f"hold actor {actor.name} --for 1h30m --name build")
    cli(f"update actor {actor.name} --suspend-after 100ms")
    cli(f"hold actor {actor.name} --for 0s")
    assert re.fullmatch(r"held awake by build until \S+:\d\dZ\n", cli(f"get actor {actor.name}").stderr)
    assert actor.state == "RUNNING"
    cli(f"hold actor {actor.name} --for 0s --name build")
    actor.wait_for("SUSPENDED")
    assert_failed(cli(f"hold actor {actor.name} --for 2d", check=False), "1day")


def test_policy_flags_change_only_what_they_name(server, space, cli):
    flags = (
        "--freeze-after 1m --suspend-after 1h30m --delete-after 7d --checkpoint-every 10m --keep-snapshots 3"
    )
    cli(f"create actor a --template shared/{server.shell_template.metadata.name} {flags}")
    actor = find(space, "a")
    kept = {"delete_after": 7 * 86400, "checkpoint_every": 600}
    assert actor.get().policy == ate.Policy(
        **policy(freeze_after=60, suspend_after=5400, keep_snapshots=3, **kept)
    )
    cli(
        "update actor a --freeze-after 0s --suspend-after inherit --keep-snapshots inherit --on-crash recover"
    )
    assert actor.get().policy == ate.Policy(**policy(freeze_after=0, **kept), on_crash="ON_CRASH_RECOVER")

    assert_failed(cli("update actor a --suspend-after 30", check=False), "write 30s", status=2)
    assert_failed(cli("update actor a --delete-after 5ms", check=False), "--delete-after: is 5ms")
    assert_failed(cli("update actor a --keep-snapshots 15", check=False), "--keep-snapshots: is 15")


def test_a_template_change_says_what_it_loses_and_how_to_undo_it(server, space, actor, cli):
    bigger = space.template(golden=False, limits={"memory_bytes": 1 << 30}).metadata.name
    move = f"update actor {actor.name} --template {bigger}"
    actor.mark("old")
    before = actor.get().metadata.version
    forecast = cli(f"{move} --dry-run").stdout
    assert "keeps all its files, but loses its memory, as its limits have changed" in forecast
    assert json.loads(cli(f"{move} --dry-run -o json").stdout)["fidelity"] == "SNAPSHOT_FIDELITY_ROOTFS"
    assert actor.get().metadata.version == before

    other_volumes = space.template(space.shell(volume_mounts=[]), volumes=[], golden=False).metadata.name
    assert_failed(
        cli(f"update actor {actor.name} --template {other_volumes} --dry-run", check=False), "volume"
    )

    actor.suspend()
    done = cli(move)
    assert done.stderr.startswith(forecast)
    assert actor.marks() == ["", "old", "old"]
    actor.mark("new")
    actor.suspend()
    follow_the_way_back(server, done)
    assert actor.marks() == ["old"] * 3


def test_an_actor_that_never_ran_has_nothing_to_lose(space, actor, cli):
    other = space.template(limits={"memory_bytes": 1 << 30}).metadata.name
    done = cli(f"update actor {actor.name} --template {other}")
    assert "it loses nothing" in done.stderr
    assert f"--generation {actor.status.snapshots[-1].generation}" not in done.stderr


def test_get_actor_reports_a_delayed_upload(start_server, tmp_path):
    store = Directory(tmp_path / "store")
    server = start_server("--storage", store.url)
    actors = [server.shared.actor(name=name) for name in "ab"]
    with store.outage():
        for actor in actors:
            actor.resume()
            actor.suspend()
        until(lambda: all(actor.status.upload_error for actor in actors), "the uploads to fail")
        one, listed = (server.cli("get", "actor", *name, "-a", "shared").stderr for name in (["b"], []))
        assert re.fullmatch(r"the upload of shared/b is delayed.*Read-only file system.*\n", one)
        assert re.fullmatch(r"the upload of shared/. is delayed.*\nother actors .*: 1\n", listed)
        assert column(server.cli("get", "snapshots", "a", "-a", "shared"), "STORAGE")[-1] == "PENDING"
    for actor in actors:
        actor.wait_for_upload()
    assert server.cli("get", "actors", "-A").stderr == ""


def test_rotating_the_key_names_the_file_to_back_up(server, actor):
    actor.mark("kept")
    actor.suspend_to("REMOTE")
    keys = server.data_dir / "snapshot.keys"
    before = keys.read_bytes()
    done = server.cli("rotate", "key")
    assert re.fullmatch(r"key rotated; .*: [1-9]\d*\n", done.stdout)
    assert f"Back up {keys} " in done.stderr
    assert keys.read_bytes() != before
    assert actor.marks() == ["kept"] * 3


def test_an_old_runtime_is_listed_and_deleted(start_server, tmp_path):
    def kept():
        rows = table(server.cli("get", "runtimes"))
        return {row["CURRENT"]: row for row in rows if row["NAME"].startswith("runsc-")}

    server = start_server()
    server.shared.template()
    server.flags = ("--runsc", GatedRunsc(tmp_path).path)
    server.restart()
    old, current = kept()["no"], kept()["yes"]
    assert (old["SNAPSHOTS"], current["SNAPSHOTS"]) == ("1", "0")
    assert_failed(server.cli("delete", "runtime", current["NAME"], check=False), "cannot delete runtime")
    assert_failed(server.cli("delete", "runtime", "runsc", check=False), "get runtimes")
    done = server.cli("delete", "runtime", old["NAME"])
    assert (done.stdout, kept()) == (f'runtime "{old["NAME"]}" deleted\n', {"yes": current})
    assert "without their memory: 1" in done.stderr


# Reaching the server


def test_flags_stand_in_for_the_config_file(server, space, tmp_path):
    lost = {"env": server.env | {"HIBERNAL_CONFIG": str(tmp_path / "none.json")}, "check": False}
    assert_failed(server.cli("get", "atespaces", **lost), "none.json", "hibernal up")
    flags = ["--endpoint", server.config["api"], "--ca-file", server.config["ca_file"], "--token-file", "-"]
    assert space.name in server.cli(*flags, "get", "atespaces", input=server.token + "\r\n", **lost).stdout
    assert_failed(server.cli("get", "atespaces", *flags, input="wrong", **lost), "token")


def test_a_server_that_is_not_there(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        assert_failed(
            server.cli("get", "atespaces", "--endpoint", address, check=False), address, "hibernal up"
        )


def test_a_wrong_command_line_exits_with_2(server):
    assert_failed(server.cli("get", "actors", check=False), "--atespace", status=2)
    assert_failed(server.cli("get", "actr", check=False), "'actor'", status=2)
    assert_failed(server.cli("create", "atespace", "My_Space", check=False), "use a-z, 0-9", status=2)


def test_a_closed_pipe_is_no_error(server):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = server.cli("get", "atespaces", capture_output=False, stdout=pipe, stderr=subprocess.PIPE)
    assert done.stderr == ""


def test_named_kubectl_ate_it_is_the_plug_in(server, space, tmp_path):
    plug_in = tmp_path / "kubectl-ate"
    plug_in.symlink_to(BINARY)
    assert "Usage: kubectl ate get actor" in server.cli("get", "actor", "--help", binary=plug_in).stdout
    assert table(server.cli("get", "atespace", space.name, binary=plug_in))[0]["NAME"] == space.name
    assert server.cli("-v", binary=plug_in).stdout.startswith("kubectl ate ")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("hibernal su", ["suspend"]),
        ("hibernal get act", ["actor-template", "actor"]),
        ("hibernal create actor-template --w", ["--wait"]),
        ("kubectl-ate suspend actor --mode s", ["sync"]),
    ],
)
def test_bash_completes(server, tmp_path, line, expected):
    program, *_ = words = line.split()
    (tmp_path / program).symlink_to(BINARY)
    script = f"""{server.cli("completion", "bash", binary=tmp_path / program).stdout}
        COMP_WORDS=({line}) COMP_CWORD={len(words) - 1}
        $(complete -p {program} | grep -oP '(?<=-F )\\S+') {program} {words[-1]} {words[-2]}
        echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash"], input=script, text=True).split() == expected


# Logs and proxy


def test_logs_follow_across_a_suspend(server, space, actor, cli):
    actor.sh("echo one >&3")
    with started(server, "logs", "actor", actor.name, "-a", space.name, "-f") as follower:
        assert follower.stdout.readline() == "one\n"
        actor.suspend()
        actor.sh("echo two >&3")
        assert follower.stdout.readline() == "two\n"
        actor.suspend()
        assert cli(f"logs {actor.name}").stdout == cli(f"logs {actor.name} -c main").stdout == "one\ntwo\n"
        events = cli(f"logs {actor.name} --source lifecycle").stdout.splitlines()
        assert len(events) >= 4
        assert all(re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}Z \w.*", event) for event in events)
        actor.delete()
        follower.wait(PATIENCE)
    assert_failed(cli(f"logs {actor.name}", check=False), f"cannot read the logs of actor {space.name}/")


def test_proxy_forwards_each_port_and_wakes_the_actor(server, space, actor):
    actor.sh("mkdir /tmp/site; echo other >/tmp/site/readyz; busybox httpd -p 9000 -h /tmp/site")
    actor.suspend()
    with started(server, "proxy", "actor", actor.name, "0:80", "0:9000", "0:81", "-a", space.name) as proxy:
        addresses = [proxy.stdout.readline().split()[2] for _ in range(3)]
        replies = [
            httpx.get(f"http://{each}/readyz", trust_env=False, timeout=PATIENCE) for each in addresses
        ]
    assert [reply.text for reply in replies[:2]] == ["ok\n", "other\n"]
    assert replies[2].status_code == 503


def test_proxy_refuses_a_missing_actor_or_a_taken_port(actor, cli):
    assert_failed(cli("proxy actor nobody 0:80", check=False), "nobody")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_failed(cli(f"proxy actor {actor.name} {port}:80", check=False), f"port {port}", "0:80")


# Import


def docker_save(path, tag):
    command = [
        "skopeo",
        "--insecure-policy",
        "copy",
        "-q",
        f"oci:{STATIC}:latest",
        f"docker-archive:{path}:{tag}",
    ]
    subprocess.run(command, check=True)
    return path


def test_a_layout_and_its_archives_are_one_image(server, tmp_path):
    digest = json.loads((STATIC / "index.json").read_text())["manifests"][0]["digest"]
    archive = shutil.make_archive(tmp_path / "image", "tar", STATIC)
    assert server.cli("import", "image", STATIC).stdout == f"localhost/imported@{digest}\n"
    assert server.cli("import", "image", archive, "--name", "team/web:v1").stdout == f"team/web@{digest}\n"
    with subprocess.Popen(["gzip", "-1c", archive], stdout=subprocess.PIPE) as gzip:
        done = server.cli("import", "image", "-", "--name", "piped", "-o", "json", stdin=gzip.stdout)
    assert json.loads(done.stdout) == {"images": [{"reference": f"piped@{digest}", "exposedPorts": [80]}]}


def test_a_docker_save_file_runs_under_its_own_name(server, space, tmp_path):
    image = server.cli("import", "image", docker_save(tmp_path / "web.tar", "saved/web:v2")).stdout.strip()
    assert re.fullmatch(r"docker.io/saved/web@sha256:[0-9a-f]{64}", image)
    assert space.cold_actor(space.shell(image=image)).count() == 1


def test_what_is_not_an_image_is_refused(server, tmp_path):
    whole = docker_save(tmp_path / "whole.tar", "web:v1").read_bytes()
    (tmp_path / "cut.tar").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "notes.txt").write_text("not an image\n" * 1_000_000)
    for path, phrase in [
        ("missing", "No such file"),
        (".", "index.json"),
        ("cut.tar", ""),
        ("notes.txt", "tar"),
    ]:
        done = server.cli("import", "image", path, check=False, cwd=tmp_path)
        assert_failed(done, f"cannot import {path}: ", phrase)


def test_a_pull_shows_a_bar(server, space, registry, tmp_path, background):
    layout = derive(tmp_path / "fresh", script="head -c 2000000 /dev/urandom >new")
    image = registry.push(layout, "fresh")
    registry.flowing.clear()
    try:
        running = background(on_a_terminal, server, "run", image, "-a", space.name)
        until(lambda: any("/fresh/" in path for path in registry.blobs_asked), "the pull")
        # Long enough for a redraw.
        time.sleep(1)
    finally:
        registry.flowing.set()
    printed, drawn = running.result()
    assert f"//fresh.{space.name}.localhost" in printed
    assert re.search(r"pulling .*B/[\d.]+ MiB", drawn)


def test_a_terminal_gets_progress_that_is_cleared(server, space, tmp_path):
    printed, drawn = on_a_terminal(server, "import", "image", IMAGES / "python", "--name", "python")
    assert re.fullmatch(r"python@sha256:\w+\n", printed)
    assert re.search(r"python: sending .*MiB/[\d.]+ MiB", drawn)
    assert drawn.endswith("\x1b[2K")

    (tmp_path / "t.json").write_text(manifest(space.spec(space.shell("sleep 1"), name="slow")))
    printed, drawn = on_a_terminal(server, "create", "actor-template", "--wait", "-f", tmp_path / "t.json")
    assert printed.startswith("ATESPACE")
    assert re.search(rf"template {space.name}/slow: .+ \(\d+s\)", drawn)
    assert drawn.endswith("\x1b[2K")


# Run


@pytest.fixture
def run(server, space):
    return lambda image, *words, **options: server.cli("run", image, "-a", space.name, *words, **options)


def find(space, name):
    return Actor(space.server, space.server.api.GetActor(actor=space.named(name)))


def templates(space):
    return list(space.server.api.ListActorTemplates(atespace=space.name).actor_templates)


def test_run_prints_a_url_and_a_command_that_works(server):
    done = server.cli("run", STATIC)
    try:
        assert done.stdout == server.config["gateway"].replace("127.0.0.1", "static.default.localhost") + "\n"
        assert server.token not in done.stderr
        assert try_it(done) == "ok\n"
    finally:
        server.cli("delete", "actor", "static", "-a", "default")
        for name in names(server.api.ListActorTemplates(atespace="default").actor_templates):
            server.cli("delete", "actor-template", name, "-a", "default")


def test_run_and_proxy_through_a_gateway_with_tls(start_server, monkeypatch):
    # Off loopback the gateway uses TLS. These tests' network namespace has no other interface.
    monkeypatch.setattr("rig.server.up_command", functools.partial(up_command, gateway="0.0.0.0:0"))
    server = start_server()
    serve = "mkdir /site; echo hello >/site/index.html; exec busybox httpd -f -p 8000 -h /site"
    done = server.cli("run", STATIC, "--port", "8000", "--", "sh", "-c", serve)
    assert (done.stdout[:8], try_it(done)) == ("https://", "hello\n")
    with started(server, "proxy", "actor", "static", "0:8000", "-a", "default") as proxy:
        address = proxy.stdout.readline().split()[2]
        assert httpx.get(f"http://{address}", trust_env=False, timeout=PATIENCE).text == "hello\n"


def test_run_takes_an_imported_tag_and_its_flags(server, space, run):
    server.cli("import", "image", STATIC, "--name", "team/tagged:v3")
    flags = shlex.split("--port 8000 -e PORT=8000 -e 'A=b=c d' -e PASSED --memory 256Mi --cpu 500m")
    url = httpx.URL(
        run("team/tagged:v3", *flags, *SERVE_SHELL, env=server.env | {"PASSED": "on"}).stdout.strip()
    )
    assert url.host == f"8000.tagged.{space.name}.localhost"
    reply = server.gateway.post("/cgi-bin/sh", headers={"host": url.host}, content='echo "$A/$PASSED"\n')
    assert reply.text == "b=c d/on\n"
    [template] = templates(space)
    assert template.containers[0].image.startswith("team/tagged@sha256:")
    assert template.resources.limits == ate.Resources(cpu_millicores=500, memory_bytes=256 << 20)


def test_run_again_redeploys_and_keeps_files(space, run):
    def deploy(version, setup="", **options):
        return run(STATIC, "--name", "app", "-e", f"VERSION={version}", *SERVE_SHELL[:-1], setup, **options)

    url = deploy(1).stdout
    actor = find(space, "app")
    actor.sh("echo kept >/data/file; touch /tmp/file; count=10")
    actor.suspend()
    assert (deploy(1).stdout, actor.state, actor.count()) == (url, "RUNNING", 11)

    assert_failed(deploy(2, "echo bad release; exit 1", check=False), "bad release")
    assert (actor.count(), len(templates(space))) == (12, 1)

    done = deploy(2)
    assert (done.stdout, "keeps all its files, but loses its memory" in done.stderr) == (url, True)
    assert actor.sh("echo $VERSION $count $(cat /data/file) $(ls /tmp)") == "2 kept file"
    assert (actor.get().metadata.uid, len(templates(space))) == (actor.uid, 1)

    actor.send("exit 1")
    actor.wait_for("CRASHED")
    assert "crashed" in deploy(2).stderr
    assert actor.sh("echo $VERSION $(cat /data/file)") == "2 kept"


def test_a_new_image_keeps_only_data_and_can_be_undone(server, space, run, tmp_path):
    run(STATIC, "--name", "app", *SERVE_SHELL)
    actor = find(space, "app")
    actor.mark("old")
    done = run(derive(tmp_path / "next", script="touch new"), "--name", "app", *SERVE_SHELL)
    assert "keeps /data, but loses its memory and other files, as its image has changed" in done.stderr
    assert actor.marks() == ["", "", "old"]
    follow_the_way_back(server, done)
    assert actor.marks() == ["old"] * 3
    assert "Redeploying" not in run(STATIC, "--name", "app", *SERVE_SHELL).stderr
    assert actor.marks() == ["old"] * 3


def test_run_with_another_policy_restarts_nothing(space, run):
    run(STATIC, "--name", "app", "--keep-snapshots", "2", *SERVE_SHELL)
    actor = find(space, "app")
    count, kernel = actor.count(), actor.kernel_pid
    assert "Redeploying" not in run(STATIC, "--name", "app", "--suspend-after", "1h", *SERVE_SHELL).stderr
    assert actor.get().policy == ate.Policy(**policy(keep_snapshots=2, suspend_after=3600))
    assert (actor.count(), actor.kernel_pid) == (count + 1, kernel)


def test_a_first_run_that_fails_leaves_nothing(server):
    name = unique("space")
    done = server.cli("run", STATIC, "-a", name, "--", "/no/such/program", check=False)
    assert_failed(done, "/no/such/program")
    assert "warning" not in done.stderr
    assert name not in names(server.api.ListAtespaces().atespaces)


def test_run_refuses_what_it_cannot_use(space, run, tmp_path):
    space.actor(name="mine")
    assert_failed(run(STATIC, "--name", "mine", check=False), "was not made by `run`")
    assert_failed(run(STATIC, "--cpu", "0", check=False), "above 0", status=2)
    assert_failed(run(STATIC, "-e", "=value", check=False), "KEY=VALUE", status=2)
    assert_failed(run(STATIC, "--freeze-after", "1ms", check=False), "--freeze-after: is 1ms")
    assert_failed(run("./missing", check=False), "cannot find ./missing")
    assert_failed(run(tmp_path, check=False), "no Dockerfile")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = run(f"127.0.0.1:{closed.getsockname()[1]}/app:v1", check=False)
    assert_failed(done, "/app:v1")
    assert done.stderr.count("cannot pull") == 1
    assert templates(space) == []


def test_run_builds_a_folder_with_the_installed_builder(server, space, run, tmp_path):
    folder, tools = tmp_path / "My App", tmp_path / "tools"
    folder.mkdir()
    tools.mkdir()
    (folder / "Containerfile").touch()
    options = {"env": server.env | {"PATH": str(tools)}, "check": False}
    assert_failed(run(folder, **options), "needs docker or podman")

    # A stand-in, as a real builder needs a daemon or a registry. What it saves is a real image.
    saved = docker_save(tmp_path / "built.tar", "built:latest")
    podman = tools / "podman"
    podman.touch(0o755)
    podman.write_text("#!/bin/sh\necho step 1 failed; exit 1\n")
    assert_failed(run(folder, **options), "step 1 failed", "`podman build` failed")
    podman.write_text(f'#!/bin/sh\necho "$*" >>{tmp_path}/calls\n[ "$1" = build ] || exec /bin/cat {saved}\n')
    assert run(folder, **options).returncode == 0
    tag = "localhost/hibernal-run/my-app"
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls == [f"build --tag {tag} --file {folder}/Containerfile {folder}", f"save {tag}"]
    assert find(space, "my-app").request().text == "ok\n"
