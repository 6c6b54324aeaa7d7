"""`hibernal mcp`, used by the official MCP client over stdio and streamable HTTP."""

import base64
import contextlib
import json
import random
import re
import signal
import socket
import ssl
import subprocess
from functools import partial

import httpx
import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from rig.access import User, bind
from rig.api import ref
from rig.atespace import Atespace, unique
from rig.certificates import Authority
from rig.cli import assert_failed, started
from rig.paths import BINARY
from rig.waiting import PATIENCE, until

PAGE = 32 << 10
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
PAGE_ORIGIN = "https://app.example.com"
READERS = {"list_actors", "list_templates", "read_output", "read_file", "list_files"}
# Enough arguments for each tool that needs an editor, besides `actor`.
FOR_EDITORS = {
    "run_command": {"command": "true"},
    "read_output": {"pid": 2},
    "stop_command": {"pid": 2},
    "read_file": {"path": "/etc/passwd"},
    "write_file": {"path": "/tmp/refused", "content": ""},
    "list_files": {},
    "fork_actor": {"names": ["refused"]},
    "suspend_actor": {},
    "delete_actor": {},
}


class Session:
    """The client, without async. It checks each result against the tool's output schema."""

    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def start(self, tool, **arguments):
        return self.portal.start_task_soon(self.client.call_tool, tool, arguments)

    def result(self, tool, **arguments):
        result = self.start(tool, **arguments).result(PATIENCE)
        assert not result.is_error, result.content
        return result

    def __call__(self, tool, **arguments):
        return self.result(tool, **arguments).structured_content

    def failure(self, tool, **arguments):
        result = self.start(tool, **arguments).result(PATIENCE)
        assert result.is_error, result
        return result.content[0].text


@pytest.fixture(scope="module")
def portal():
    with start_blocking_portal() as portal:
        yield portal


@contextlib.contextmanager
def session(portal, transport, mode="auto"):
    with portal.wrap_async_context_manager(Client(transport, mode=mode)) as client:
        yield Session(portal, client)


def stdio(config_file, *flags):
    words = ["mcp", *map(str, flags)]
    return StdioServerParameters(command=str(BINARY), args=words, env={"HIBERNAL_CONFIG": str(config_file)})


@contextlib.asynccontextmanager
async def http(url, user, verify=False):
    options = {"headers": {"authorization": f"Bearer {user.bearer}"}, "verify": verify, "timeout": PATIENCE}
    async with (
        httpx2.AsyncClient(trust_env=False, **options) as client,
        streamable_http_client(url, http_client=client) as streams,
    ):
        yield streams


@contextlib.contextmanager
def listening(server, *flags, **options):
    with started(server, "mcp", "--http", "127.0.0.1:0", *flags, **options) as process:
        yield process.stdout.readline().strip()


def post(url, user=None, message=PING, **headers):
    headers |= {"accept": "application/json, text/event-stream"}
    headers |= {"authorization": f"Bearer {user.bearer}"} if user else {}
    return httpx.post(url, json=message, headers=headers, trust_env=False, verify=False, timeout=PATIENCE)


@pytest.fixture(scope="module")
def home(server):
    """An atespace with an editor, a viewer and a running actor, and a stranger who edits another."""
    home, abroad = Atespace(server), Atespace(server)
    home.editor, home.viewer, home.stranger = User(server), User(server), User(server)
    bind(home, editor=[home.editor.name], viewer=[home.viewer.name])
    bind(abroad, editor=[home.stranger.name])
    bind(server.shared, viewer=[home.editor.name])
    home.box, home.abroad = home.launch(name="box"), abroad
    yield home
    home.empty()


@pytest.fixture(scope="module")
def url(server, home):
    """Started by the installation's owner, whose rights no caller may get."""
    with listening(server, "--allow-host", "mcp.example.com", "--allow-origin", f"{PAGE_ORIGIN}:443/") as url:
        yield url


@pytest.fixture(scope="module", autouse=True)
def loiterer(url):
    """A connection with no token. It is made first and looked at last, so that its wait costs little."""
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), PATIENCE) as connection:
        yield connection


@pytest.fixture(scope="module")
def connect(server, portal, url, tmp_path_factory):
    def connect(transport, user, mode="auto"):
        if transport == "http":
            return session(portal, http(url, user), mode)
        token_file = tmp_path_factory.mktemp("token") / "token"
        token_file.write_text(f"{user.bearer}\n")
        return session(portal, stdio(server.config_file, "--token-file", token_file), mode)

    return connect


@pytest.fixture(scope="module")
def mcp(connect, home):
    with connect("stdio", home.editor) as mcp:
        yield mcp


@pytest.fixture(scope="module")
def run(mcp, home):
    return partial(mcp, "run_command", actor=f"{home.name}/box")


@pytest.fixture
def at(home):
    """The arguments that name a new path in `box`."""
    return {"actor": f"{home.name}/box", "path": f"/tmp/{unique('file')}"}


def sleeper(actor, word):
    """The running command that has `word` in it, if there is one."""
    found = [it for it in actor.processes().values() if word.encode() in it.command.argv[-1]]
    return next((it for it in found if not it.HasField("exit")), None)


def test_tools_describe_themselves_in_plain_schemas(mcp):
    tools = mcp.portal.call(mcp.client.list_tools).tools
    assert {tool.name for tool in tools} == READERS | FOR_EDITORS.keys() | {"create_actor"}
    assert {tool.name for tool in tools if tool.annotations.read_only_hint} == READERS
    destructive = {tool.name for tool in tools if tool.annotations.destructive_hint}
    assert destructive == {"run_command", "stop_command", "write_file", "delete_actor"}
    for tool in tools:
        assert len(tool.description) > 50
        assert tool.input_schema["additionalProperties"] is False
        assert tool.output_schema["required"]
        assert not re.search(r'\$ref|anyOf|oneOf|null|"format"', json.dumps(tool.input_schema))
    assert "create_actor" in mcp.client.instructions


@pytest.mark.parametrize(("transport", "mode"), [("stdio", "legacy"), ("http", "auto")])
def test_an_editor_takes_an_actor_through_its_life(server, connect, home, transport, mode):
    name, clone, template = unique("work"), unique("clone"), ref(server.guest_template)
    actor, copy = f"{home.name}/{name}", f"{home.name}/{clone}"
    with connect(transport, home.editor, mode) as mcp:
        [listed] = [
            it
            for it in mcp("list_templates", atespace="shared")["templates"]
            if it["template"] == f"shared/{template['name']}"
        ]
        assert (listed["state"], listed["image"]) == ("ready", server.image("static"))
        made = mcp("create_actor", name=actor, template=listed["template"], labels={"job": name})
        assert (made["actor"], made["state"]) == (actor, "running")
        mcp("write_file", actor=actor, path="/tmp/a/hello", content="#!/bin/sh\necho hello", mode="755")
        assert mcp("run_command", actor=actor, command="/tmp/a/hello")["stdout"] == "hello\n"
        script = "until [ -e /tmp/go ]; do sleep 0.02; done; cat /.hibernal/actor/name"
        pid = mcp("run_command", actor=actor, command=script, background=True)["pid"]

        assert [it["actor"] for it in mcp("fork_actor", actor=actor, names=[clone])["actors"]] == [copy]
        assert mcp("suspend_actor", actor=actor)["state"] == "suspended"
        mcp("write_file", actor=copy, path="/tmp/go", content="")
        assert mcp("read_output", actor=copy, pid=pid, wait_seconds=PATIENCE)["stdout"].strip() == clone
        states = mcp("list_actors", atespace=home.name, labels={"job": name})["actors"]
        assert {it["actor"]: it["state"] for it in states} == {actor: "suspended", copy: "running"}
        assert mcp("read_output", actor=actor, pid=pid, wait_seconds=0)["status"] == "running"

        for each in actor, copy:
            assert mcp("delete_actor", actor=each) == {"deleted": each}
        assert "list_actors" in mcp.failure("run_command", actor=actor, command="true")


def test_an_actor_comes_from_an_image_or_a_tag_and_gets_its_hosts(server, portal):
    home = unique("fresh")
    with session(portal, stdio(server.config_file, "-a", home)) as mcp:
        hosts = ["pypi.test", "tcp://db.test:5432"]
        made = mcp("create_actor", image=server.image("static"), allowed_hosts=hosts, memory="256Mi", cpu=0.5)
        atespace, name = made["actor"].split("/")
        source = {"atespace": home, "name": name}
        assert atespace == home
        rules = server.api.GetActorEgressPolicy(actor=source, name="default").rules
        opened = [
            (field.name, *it.hostnames, *it.ports.numbers) for r in rules for field, it in r.ListFields()
        ]
        assert opened == [("tcp", "db.test", 5432), ("http", "pypi.test", 80), ("https", "pypi.test", 443)]
        record = server.api.GetActor(actor=source)
        limits = server.api.GetActorTemplate(actor_template=record.actor_template).resources.limits
        assert (limits.cpu_millicores, limits.memory_bytes) == (500, 256 << 20)
        assert record.policy.suspend_after.seconds == 600

        mcp("write_file", actor=name, path="/root/note", content="kept")
        server.cli("create", "tag", "saved", "-a", home, "--actor", name, "--live")
        assert [it["tag"] for it in mcp("list_templates")["tags"]] == [f"{home}/saved"]
        mcp("create_actor", name="again", tag="saved")
        assert mcp("read_file", actor="again", path="/root/note")["content"] == "kept"
        for each in name, "again":
            mcp("delete_actor", actor=each)


def test_a_command_gets_its_directory_variables_user_and_input(mcp, home):
    script = 'pwd; echo "$WORD"; id -u; cat; echo oops >&2; exit 3'
    options = {"cwd": "/etc", "env": {"WORD": "名 'x'"}, "stdin": "in\r\n", "user": "7", "background": None}
    result = mcp.result("run_command", actor=f"{home.name}/box", command=script, **options)
    done, stdout = result.structured_content, "/etc\n名 'x'\n7\nin\r\n"
    pid = done.pop("pid")
    assert done == {
        "status": "exited",
        "exit_code": 3,
        "stdout": stdout,
        "stderr": "oops\n",
        "truncated": False,
    }
    assert result.content[0].text == f"{stdout}[stderr]\noops\n[pid {pid} exited with code 3]"


def test_a_command_is_killed_at_its_timeout(run):
    done = run(command="echo begun; sleep 600", timeout_seconds=1)
    assert (done["status"], done["exit_code"], done["stdout"]) == ("timed_out", 137, "begun\n")


def test_long_output_is_cut_and_can_be_read_in_pages(mcp, run, home):
    whole = "".join(f"名前{number}\n" for number in range(1, 9001))
    done = run(command="seq 9000 | sed s/^/名前/")
    head, cut, offset, tail = re.split(r"\n\[(\d+) bytes cut here; .* offset (\d+) .*\]\n", done["stdout"])
    assert done["truncated"]
    assert len(done["stdout"].encode()) < PAGE
    assert whole.endswith(tail)
    assert len((head + tail).encode()) + int(cut) == len(whole.encode())

    pages = [{"stdout": head, "next_offset": int(offset)}]
    while "next_offset" in pages[-1] and len(pages) < 10:
        offset = pages[-1]["next_offset"]
        pages.append(mcp("read_output", actor=f"{home.name}/box", pid=done["pid"], offset=offset))
    assert "".join(page["stdout"] for page in pages) == whole
    assert [page["truncated"] for page in pages[1:]] == [True, True, False]


def test_output_that_is_no_longer_kept_is_reported(mcp, run, home):
    pid = run(command="head -c 3000000 /dev/zero | tr '\\0' x")["pid"]
    page = mcp("read_output", actor=f"{home.name}/box", pid=pid, offset=0)
    assert page["lost_bytes"] > 0
    assert (page["stdout"], page["next_offset"]) == ("x" * PAGE, page["lost_bytes"] + PAGE)


def test_a_background_command_is_read_later_and_stopped(mcp, run, home):
    begun = run(command="trap 'echo bye; exit 5' TERM; echo up; sleep 600 & wait", background=True)
    process = {"actor": f"{home.name}/box", "pid": begun["pid"]}
    assert (begun["status"], begun["next_offset"]) == ("running", 0)
    until(lambda: mcp("read_output", wait_seconds=0, **process)["next_offset"] == 3, "its first line")
    stopped = mcp("stop_command", **process)
    assert (stopped["exit_code"], stopped["stdout"]) == (5, "up\nbye\n")
    assert mcp("stop_command", **process) == stopped
    assert mcp("read_output", offset=3, **process)["stdout"] == "bye\n"


@pytest.mark.parametrize("mode", ["legacy", "auto"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_cancelled_call_stops_its_command(connect, home, transport, mode):
    word = unique("cancelled")
    with connect(transport, home.editor, mode) as mcp:
        assert (mcp.client.protocol_version >= "2026-07-28") == (mode == "auto")
        script = f"sleep 600; echo {word}"
        call = mcp.start("run_command", actor=f"{home.name}/box", command=script, timeout_seconds=600)
        pid = until(lambda: sleeper(home.box, word), "the command to start").pid
        call.cancel()
        assert home.box.attach(pid).finish().exit.signal == signal.SIGKILL
        assert mcp("run_command", actor=f"{home.name}/box", command="true")["exit_code"] == 0


def test_ending_the_server_stops_the_commands_of_its_calls(server, home, background):
    word = unique("ended")
    arguments = {"actor": f"{home.name}/box", "command": f"sleep 600; echo {word}", "timeout_seconds": 600}
    call = PING | {"method": "tools/call", "params": {"name": "run_command", "arguments": arguments}}
    with started(server, "mcp", "--http", "127.0.0.1:0") as process:
        background(post, process.stdout.readline().strip(), home.editor, call)
        pid = until(lambda: sleeper(home.box, word), "the command to start").pid
        process.terminate()
        assert process.wait(PATIENCE) == 0
    assert home.box.attach(pid).finish().exit.signal == signal.SIGKILL


def test_only_its_own_caller_cancels_a_call(url, home, background):
    word, session_id = unique("kept"), {"mcp-session-id": "known"}
    script = f"until [ -e /tmp/{word} ]; do sleep 0.02; done; echo finished"
    params = {"name": "run_command", "arguments": {"actor": f"{home.name}/box", "command": script}}
    call = background(post, url, home.editor, PING | {"method": "tools/call", "params": params}, **session_id)
    until(lambda: sleeper(home.box, word), "the command to start")
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": PING["id"]}}
    assert post(url, home.viewer, cancel, **session_id).status_code == 202
    assert post(url, home.editor, cancel, **{"mcp-session-id": "another"}).status_code == 202
    home.box.write(f"/tmp/{word}", "")
    assert call.result().json()["result"]["structuredContent"]["stdout"] == "finished\n"


def test_text_is_read_in_pages_that_split_no_character(mcp, at):
    text = "\ufeffa\r\n" + "🦀" * 20_000
    assert mcp("write_file", content=text, **at) == {"path": at["path"], "size": len(text.encode())}
    first = mcp.result("read_file", **at)
    pages = [first.structured_content]
    assert f"read on at offset {pages[0]['next_offset']}" in first.content[1].text
    while "next_offset" in pages[-1] and len(pages) < 10:
        pages.append(mcp("read_file", offset=pages[-1]["next_offset"], **at))
    assert ("".join(page["content"] for page in pages), len(pages)) == (text, 3)
    inside = mcp("read_file", offset=7, length=9, **at)
    assert (inside["offset"], inside["content"], inside["next_offset"]) == (10, "🦀", 14)
    assert "MemTotal" in mcp("read_file", actor=at["actor"], path="/proc/meminfo")["content"]


def test_binary_files_go_as_base64_and_images_as_images(mcp, home, at):
    noise = random.Random(1).randbytes(1_100_000)
    mcp("write_file", content=base64.encodebytes(noise).decode(), encoding="base64", **at)
    assert home.box.read(at["path"]) == noise
    part = mcp("read_file", offset=1000, length=100, **at)
    assert (part["encoding"], base64.b64decode(part["content"])) == ("base64", noise[1000:1100])

    # Only its signature is an image's, which is all that the server reads.
    picture = b"\x89PNG\r\n\x1a\n" + noise[: 2 * PAGE]
    home.box.write(at["path"], picture)
    [image] = mcp.result("read_file", **at).content
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", picture)
    assert base64.b64decode(mcp("read_file", encoding="base64", **at)["content"]) == picture[:PAGE]


def test_a_long_listing_keeps_its_top(mcp, home, at):
    root = at["path"]
    home.box.run(f"mkdir -p {root}/a; cd {root}; echo hi >z; ln -s z link")
    home.box.run("printf '%0200d ' $(seq 200) | xargs touch", directory=f"{root}/a")
    top = [
        {"path": f"{root}/a", "type": "directory"},
        {"path": f"{root}/link", "type": "file", "size": 3, "link_target": "z"},
        {"path": f"{root}/z", "type": "file", "size": 3},
    ]
    assert mcp("list_files", **at) == {"entries": top, "truncated": False}
    deep = mcp("list_files", depth=2, **at)
    assert deep["truncated"]
    assert [it for it in deep["entries"] if "/a/" not in it["path"]] == top
    assert 3 < len(deep["entries"]) < 203


def test_failures_are_tool_errors_that_say_what_to_do(server, mcp, home):
    box, image = {"actor": f"{home.name}/box"}, {"name": f"{home.name}/new", "image": server.image("static")}
    for tool, arguments, advice in [
        ("create_actor", {}, "give one of template, tag and image"),
        ("create_actor", {"name": f"{home.name}/new", "template": "none"}, "list_templates"),
        ("create_actor", image | {"name": box["actor"]}, "another name"),
        ("create_actor", image | {"allowed_hosts": ["a.test/path"]}, "leave out the path"),
        ("create_actor", image | {"memory": "lots"}, "memory"),
        ("run_command", box, "missing field `command`"),
        ("run_command", box | {"command": "true", "timeout": 5}, "timeout_seconds"),
        ("run_command", box | {"command": "true", "timeout_seconds": 4000}, "set background"),
        ("run_command", box | {"command": "cat", "stdin": "x" * 70_000}, "write_file"),
        ("run_command", box | {"command": "true", "cwd": "/nowhere"}, "/nowhere"),
        ("read_output", box | {"pid": 999_999}, "999999"),
        ("read_file", box | {"path": "/nothing"}, "/nothing"),
        ("read_file", box | {"path": "/etc"}, "directory"),
        ("write_file", box | {"path": "/tmp/x", "content": "!", "encoding": "base64"}, "not base64"),
        ("write_file", box | {"path": "/tmp/x", "content": "", "mode": "rwx"}, "octal"),
        ("fork_actor", box | {"names": []}, "1 to 100"),
        ("delete_actor", {"actor": ""}, "ATESPACE/NAME"),
    ]:
        assert advice in mcp.failure(tool, **arguments), (tool, arguments)
    with pytest.raises(MCPError, match="no tool"):
        mcp("rename_actor")


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_caller_has_the_rights_of_its_token_and_no_more(server, connect, home, transport):
    with connect(transport, home.viewer) as viewer, connect(transport, home.stranger) as stranger:
        # Each has a role in one atespace, which is then its default.
        assert f"{home.name}/box" in [it["actor"] for it in viewer("list_actors")["actors"]]
        assert stranger("list_actors") == {"atespace": home.abroad.name, "actors": []}
        for tool in "list_actors", "list_templates":
            assert "access policy" in stranger.failure(tool, atespace=home.name)
        for mcp in viewer, stranger:
            new = {"name": f"{home.name}/refused", "image": server.image("static")}
            assert "access policy" in mcp.failure("create_actor", **new)
            for tool, arguments in FOR_EDITORS.items():
                assert "will not help" in mcp.failure(tool, actor=f"{home.name}/box", **arguments), tool
    assert home.box.state == "RUNNING"
    home.box.run("test ! -e /tmp/refused")


def test_http_needs_a_valid_token_on_every_request(server, url):
    user = User(server)
    assert post(url, user).json()["result"] == {}
    user.revoke()
    wrong = [{}, {"authorization": "Bearer nonsense"}, {"authorization": f"Basic {server.token}"}]
    for reply in [post(url, user), *(post(url, **headers) for headers in wrong)]:
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")


def test_http_takes_only_known_hosts_and_origins_and_bounded_bodies(url, home):
    status = lambda **headers: post(url, home.viewer, **headers).status_code  # noqa: E731
    assert [status(host=it) for it in ("localhost:1", "mcp.example.com", "other.example.com")] == [
        200,
        200,
        403,
    ]
    assert [status(origin=it) for it in (PAGE_ORIGIN, f"{PAGE_ORIGIN}:8443", "null")] == [200, 403, 403]
    asking = {"origin": PAGE_ORIGIN, "access-control-request-headers": "authorization"}
    allowed = httpx.options(url, headers=asking, trust_env=False, verify=False).headers
    assert allowed["access-control-allow-origin"] == PAGE_ORIGIN
    assert allowed["access-control-allow-headers"] == "authorization"
    assert status(message=PING | {"params": {"padding": "x" * (4 << 20)}}) == 413
    assert post(url.removesuffix("mcp"), home.viewer).status_code == 404


def test_https_serves_without_reading_its_starters_credential(server, portal, home, tmp_path):
    authority, config = Authority(tmp_path), tmp_path / "client.json"
    leaf = authority.issue("127.0.0.1")
    config.write_text(json.dumps(server.config | {"token_file": "/missing", "cert_file": "/missing"}))
    flags = ["--tls-cert", leaf.cert_file, "--tls-key", leaf.key_file, "-a", home.name]
    with listening(server, *flags, env={"HIBERNAL_CONFIG": config}) as url:
        assert url.startswith("https://")
        trust = ssl.create_default_context(cafile=authority.file)
        with session(portal, http(url, home.editor, trust)) as mcp:
            assert mcp("run_command", actor="box", command="echo safe")["stdout"] == "safe\n"


def test_unsafe_settings_are_refused(server):
    for flags, advice in [
        (["--http", "0.0.0.0:0"], "--tls-cert"),
        (
            ["--http", "127.0.0.1:0", "--token-file", server.config["token_file"]],
            "each caller brings a token",
        ),
        (["--token-file", "-"], "must name a file"),
    ]:
        assert_failed(server.cli("mcp", *flags, check=False, stdin=subprocess.DEVNULL), advice)


def test_it_may_start_before_hibernal_does(server, portal, home, tmp_path):
    config = tmp_path / "client.json"
    with session(portal, stdio(config, "-a", home.name)) as mcp:
        assert "hibernal up" in mcp.failure("list_actors")
        config.write_text(json.dumps(server.config))
        assert mcp("list_actors")["actors"]


def test_a_new_token_is_found_once_the_old_one_is_refused(server, portal, home, tmp_path):
    first, token_file = User(server, home.editor.name), tmp_path / "token"
    token_file.write_text(first.bearer)
    with session(portal, stdio(server.config_file, "-a", home.name, "--token-file", token_file)) as mcp:
        assert mcp("list_actors")["actors"]
        first.revoke()
        token_file.write_text(home.editor.bearer)
        assert "hibernal login" in mcp.failure("list_actors")
        assert mcp("list_actors")["actors"]


def test_a_stranger_cannot_keep_a_connection(loiterer):
    def is_closed():
        with contextlib.suppress(ConnectionError):
            loiterer.sendall(b"POST /mcp HTTP/1.1\r\nHost: localhost\r\n\r\n")
            return not loiterer.recv(4096)
        return True

    until(is_closed, "the server to hang up", interval=0.2)
