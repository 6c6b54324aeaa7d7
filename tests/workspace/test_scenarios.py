"""Whole jobs that agents do, with real programs: git and pip, Chromium, and OpenSSH."""

import base64
import contextlib
import itertools
import json
import re
import subprocess
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from websockets.sync.client import connect

from rig.api import ate
from rig.certificates import Authority
from rig.cli import started
from rig.egress import Agent, https
from rig.internet import Internet
from rig.paths import BINARY
from rig.server import Server
from rig.waiting import PATIENCE, until
from rig.workspace import Workspace

PROJECT = {
    "requirements.txt": "shout==1.0\n",
    "greeting.py": "from shout import shout\ndef greet(): return shout('helo')\n",
    "test_greeting.py": """
import unittest, greeting
class Greeting(unittest.TestCase):
    def test_spelling(self): self.assertIn(greeting.greet(), ["HELLO!", "HI!"])
""",
    "server.py": """
import http.server, itertools, os, runpy
requests = itertools.count(1)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{runpy.run_path('greeting.py')['greet']()} {next(requests)}".encode())
server = http.server.HTTPServer(("", 8000), Handler)
print("listening", flush=True)
server.serve_forever()
""",
}

PAGE = """<body style="margin: 0; height: 100vh; background: #f00"><p id="count">0</p><script>
let clicks = 0;
onclick = () => { count.textContent = ++clicks; document.body.style.background = "#00f"; };
</script>"""


def idle_actor(space, image):
    container = {"name": "main", "image": space.server.image(image), "guest_only": True}
    actor = space.cold_actor(container, volumes=[], limits={"memory_bytes": 2 << 30})
    return actor, Workspace(space.server, actor.ref)


def restore(actor):
    """Suspends it, and wakes it from the snapshot rather than from a sandbox that stayed resident."""
    actor.suspend_to("LOCAL")
    wake = actor.resume().actor.status.last_wake
    assert wake.fidelity == ate.SNAPSHOT_FIDELITY_MEMORY
    assert wake.tier in (ate.WAKE_TIER_PREPARED, ate.WAKE_TIER_UNPREPARED)


@contextlib.contextmanager
def forwarded(actor, port):
    """The local port that `hibernal port-forward` picks."""
    words = ["port-forward", actor.name, f"0:{port}", "--atespace", actor.ref["atespace"]]
    with started(actor.server, *words, stderr=subprocess.STDOUT) as verb:
        line = verb.stdout.readline()
        address = re.search(r"127\.0\.0\.1:(\d+)", line)
        assert address, line
        yield int(address[1])


@pytest.fixture
def online(tmp_path):
    """A server of its own, and the one site that it can reach: see rig/internet.py."""
    cleanup = contextlib.ExitStack()

    def set_up():
        ca = Authority(tmp_path)
        internet = cleanup.enter_context(contextlib.closing(Internet(tmp_path, ca)))
        server = cleanup.enter_context(Server(tmp_path / "data", "--egress-ca-file", ca.file))
        server.start()
        return server, internet.site()

    # `Internet` moves its thread to a new mount namespace, where the other tests must not follow.
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(set_up).result()
        finally:
            thread.submit(cleanup.close).result()


def publish(directory):
    """A repository, and a package index that has what it needs."""
    (source := directory / "source").mkdir()
    for name, text in PROJECT.items():
        (source / name).write_text(text)
    script = """git init && git add . && git -c user.name=a -c user.email=a@example.com commit -m Greet
        git clone --bare . ../project.git && git -C ../project.git update-server-info"""
    subprocess.run(["sh", "-ec", script], cwd=source, check=True, capture_output=True)
    (directory / "shout").mkdir()
    with zipfile.ZipFile(directory / "shout/shout-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("shout.py", "def shout(text): return text.upper() + '!'")
        about = "shout-1.0.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: shout\nVersion: 1.0\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")


def test_a_coding_agent_sets_a_project_up_once_and_tries_three_fixes_in_forks(online, tmp_path):
    server, site = online
    site.directory = tmp_path / "site"
    site.directory.mkdir()
    publish(site.directory)
    actor, workspace = idle_actor(server.shared, "clients")
    clone, project = f"git clone {site.https}/project.git /project", {"directory": "/project"}

    def run_tests(workspace):
        return workspace.exec("python3 -B -m unittest", **project).finish().exit.code

    def served(actor):
        return actor.request(path="/", port=8000).text

    assert workspace.exec(clone).finish().exit.code != 0
    assert site.requests == []
    Agent.of(actor).allow(https(site))
    workspace.run(clone)
    workspace.run(f"pip install --break-system-packages -i {site.https} -r requirements.txt", **project)
    app = workspace.exec(["python3", "server.py"], background=True, **project)
    app.expect("listening").stream.cancel()
    assert (run_tests(workspace), served(actor)) == (1, "HELO! 1")
    actor.suspend()

    def attempt(fork, word):
        workspace = Workspace(server, fork.ref)
        source = workspace.read("/project/greeting.py")
        workspace.write("/project/greeting.py", source.replace(b"helo", word.encode()))
        assert not workspace.processes()[app.pid].HasField("exit")
        assert workspace.run("git status --short", **project) == "M greeting.py"
        return run_tests(workspace), served(fork)

    words = ["hello", "hallo", "hi"]
    with ThreadPoolExecutor(3) as threads:
        outcomes = list(threads.map(attempt, actor.fork(*words), words))
    assert outcomes == [(0, "HELLO! 2"), (1, "HALLO! 2"), (0, "HI! 2")]
    assert (workspace.run("git status --short", **project), served(actor)) == ("", "HELO! 2")


class Page:
    """The browser's one page, over the DevTools protocol."""

    def __init__(self, socket):
        self.socket, self.ids = socket, itertools.count(1)

    def call(self, method, **parameters):
        id = next(self.ids)
        self.socket.send(json.dumps({"id": id, "method": method, "params": parameters}))
        while (reply := json.loads(self.socket.recv(PATIENCE))).get("id") != id:
            pass
        return reply["result"]

    def evaluate(self, expression):
        return self.call("Runtime.evaluate", expression=expression)["result"].get("value")

    def click(self):
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=50, y=50, button="left", clickCount=1)

    def colour(self):
        """Of one pixel of a screenshot. In a PNG that small, no filter changes it."""
        clip = {"x": 100, "y": 100, "width": 1, "height": 1, "scale": 1}
        png = base64.b64decode(self.call("Page.captureScreenshot", clip=clip)["data"])
        # Each chunk's length stands before its type.
        chunks = [png[it.end() :][: int.from_bytes(it[1])] for it in re.finditer(rb"(?s)(.{4})IDAT", png)]
        return zlib.decompress(b"".join(chunks))[1:4].hex()


@contextlib.contextmanager
def page_of(actor):
    with forwarded(actor, 9222) as port:
        with actor.server.gateway_client() as client:
            [target] = client.get(f"http://127.0.0.1:{port}/json").json()
        path = urlsplit(target["webSocketDebuggerUrl"]).path
        with connect(f"ws://127.0.0.1:{port}{path}", proxy=None, open_timeout=PATIENCE) as socket:
            yield Page(socket)


def test_chromium_renders_a_page_before_and_after_a_suspend(space):
    actor, workspace = idle_actor(space, "workbench")
    workspace.write("/srv/index.html", PAGE)
    workspace.exec("python3 -um http.server -d /srv 8000").expect("Serving").stream.cancel()
    flags = "--no-sandbox --disable-gpu --remote-debugging-port=9222"
    browser = workspace.exec(f"exec /usr/lib/chromium/chromium-headless-shell {flags} about:blank 2>&1")
    browser.expect("DevTools listening").stream.cancel()

    with page_of(actor) as page:
        page.call("Page.navigate", url="http://127.0.0.1:8000/")
        until(lambda: page.evaluate("typeof onclick") == "function", "the page to load")
        assert page.colour() == "ff0000"
        page.evaluate("clicks = 41")
    restore(actor)

    assert not workspace.processes()[browser.pid].HasField("exit")
    with page_of(actor) as page:
        page.click()
        assert (page.evaluate("count.textContent"), page.colour()) == ("42", "0000ff")
        workspace.write("/srv/next.html", PAGE.replace("#f00", "#0f0") + "<title>Next</title>")
        page.call("Page.navigate", url="http://127.0.0.1:8000/next.html")
        until(lambda: page.evaluate("document.title") == "Next", "the next page to load")
        assert page.colour() == "00ff00"


def test_ssh_and_scp_work_through_port_forward_and_wake_the_actor(space, tmp_path):
    actor, workspace = idle_actor(space, "workbench")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    workspace.write("/etc/ssh/key", (tmp_path / "host").read_bytes(), mode=0o600)
    workspace.write("/root/.ssh/authorized_keys", (tmp_path / "user.pub").read_bytes())
    workspace.write("/etc/ssh/sshd_config", "HostKey /etc/ssh/key\nSubsystem sftp internal-sftp\n")
    workspace.exec("exec /usr/sbin/sshd -De 2>&1", background=True).expect("listening").stream.cancel()
    (tmp_path / "known").write_text("actor " + (tmp_path / "host.pub").read_text())
    (tmp_path / "payload").write_bytes(payload := bytes(range(256)) * 8192)
    (tmp_path / "config").write_text(f"""HostName 127.0.0.1\nUser root\nBatchMode yes
        IdentityFile {tmp_path}/user\nIdentityAgent none
        HostKeyAlias actor\nUserKnownHostsFile {tmp_path}/known""")

    def client(program, *words, input=b""):
        command = [program, "-F", tmp_path / "config", "-o", route, *words]
        done = subprocess.run(
            command, input=input, stdout=subprocess.PIPE, env=space.server.env, timeout=PATIENCE, check=False
        )
        return done.returncode, done.stdout

    with forwarded(actor, 22) as port:
        route = f"Port {port}"
        assert client("ssh", "actor", "tr a-z A-Z; exit 3", input=b"hello") == (3, b"HELLO")
        assert client("scp", tmp_path / "payload", "actor:payload") == (0, b"")
        assert workspace.read("/root/payload") == payload
        actor.suspend_to("LOCAL")
        assert client("ssh", "actor", "cat payload") == (0, payload)

    route = f"ProxyCommand {BINARY} port-forward {actor.name} 22 --atespace {space.name} --stdio"
    assert client("ssh", "-tt", "actor", "test -t 0 && echo terminal") == (0, b"terminal\r\n")
