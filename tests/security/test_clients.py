"""Real clients, through an `https` rule, with nothing done to make them trust the gateway."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
import threading
import zipfile

import pytest

from rig.egress import PLACEHOLDER, bearer, https, store_secret
from rig.waiting import PATIENCE, until

FETCHES = {
    "curl": "curl -fsS URL",
    "urllib": "python3 -c 'import urllib.request as it; print(it.urlopen(\"URL\").read().decode())'",
    "httpx, which has certifi's roots": "python3 -c 'import httpx; print(httpx.get(\"URL\").text)'",
    "Node": "node --no-warnings -e 'fetch(\"URL\").then((it) => it.text()).then(console.log)'",
}


@pytest.fixture
def files(agent, site, tmp_path):
    """The directory that `site` serves."""
    agent.allow(https(site))
    site.directory = tmp_path
    return tmp_path


@pytest.mark.parametrize("client", FETCHES)
def test_a_client_fetches_a_page(agent, site, client):
    agent.allow(https(site))
    assert agent.sh(FETCHES[client].replace("URL", site.https)) == site.name


def test_pip_installs_a_wheel(agent, site, files):
    (files / "greeting").mkdir()
    with zipfile.ZipFile(files / "greeting/greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "print('hello from a wheel')")
        about = "greeting-1.0.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")
    agent.sh(f"pip install --break-system-packages --index-url {site.https} greeting")
    assert agent.python("import greeting") == "hello from a wheel"


def test_npm_installs_a_package(agent, site, files):
    manifest = {"name": "greeting", "version": "1.0.0"}
    with tarfile.open(files / "greeting.tgz", "w:gz") as package:
        for name, text in [("package.json", json.dumps(manifest)), ("index.js", "console.log('hello')")]:
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            package.addfile(entry, io.BytesIO(text.encode()))
    digest = base64.b64encode(hashlib.sha512((files / "greeting.tgz").read_bytes()).digest()).decode()
    version = manifest | {"dist": {"tarball": f"{site.https}/greeting.tgz", "integrity": f"sha512-{digest}"}}
    index = {"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    site.routes["/greeting"] = lambda request: request.reply(200, index)
    agent.sh(f"cd /root && npm install --no-audit --no-update-notifier --registry {site.https} greeting")
    assert agent.sh("node -e 'require(\"greeting\")'") == "hello"


def test_git_clones_and_pushes_with_a_token_that_it_never_holds(agent, space, site, tmp_path):
    def git(*words, **options):
        return subprocess.run(
            ["git", "-C", tmp_path, *words], check=True, capture_output=True, **options
        ).stdout

    def serve(request):
        if request.headers["authorization"] != "Bearer git-token":
            return request.reply(403)
        path, _, query = request.path.partition("?")
        cgi = {"GIT_PROJECT_ROOT": str(tmp_path), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "agent"}
        cgi |= {"REQUEST_METHOD": request.command, "PATH_INFO": path, "QUERY_STRING": query}
        cgi |= {"CONTENT_TYPE": request.headers.get("content-type", "")}
        head, _, body = git("http-backend", env=cgi, input=request.body).partition(b"\r\n\r\n")
        return request.reply(200, body, dict(line.split(": ") for line in head.decode().splitlines()))

    git("init", "--bare", "--initial-branch=main", "repo.git")
    site.app = serve
    agent.allow(https(site, inject=bearer(store_secret(space, "git-token"))))
    settings = (
        f"-c http.extraHeader='Authorization: {PLACEHOLDER}' -c user.name=a -c user.email=a@example.com"
    )
    clone = f"git clone {settings} {site.https}/repo.git"
    # More than git sends in one piece, so that the push is chunked.
    agent.sh(f"{clone} /root/first && cd /root/first && head -c 2M /dev/urandom >file && git add file")
    agent.sh(f"git commit -m pushed && git push origin HEAD:main && {clone} /root/second")
    agent.sh("cmp /root/first/file /root/second/file")
    assert git("--git-dir=repo.git", "log", "--format=%s", "main") == b"pushed\n"


def test_apt_updates_its_lists(agent, site, files):
    packages = "Package: greeting\nVersion: 1.0\nArchitecture: all\nFilename: greeting.deb\nSize: 1\n"
    (files / "Packages").write_text(packages)
    agent.sh(f"echo 'deb [trusted=yes] {site.https} ./' >/etc/apt/sources.list")
    agent.sh("apt-get update --error-on=any")
    assert "Candidate: 1.0" in agent.sh("apt-cache policy greeting")


def test_openai_streams_a_reply_with_a_key_that_it_never_holds(agent, space, internet):
    site, first_was_read = internet.site("api.openai.com"), threading.Event()

    def events():
        for word in ("Hello", "world"):
            chunk = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": word}}]}
            yield f"data: {json.dumps(chunk)}\n\n".encode()
            first_was_read.wait(PATIENCE)
        yield b"data: [DONE]\n\n"

    site.routes["/v1/chat/completions"] = lambda request: request.stream(events())
    agent.allow(https(site, inject=bearer(store_secret(space, "sk-real"))))
    printed = agent.start(f"""OPENAI_API_KEY={PLACEHOLDER} python3 -uc '
import openai
messages = [dict(role="user", content="Hi")]
for chunk in openai.OpenAI().chat.completions.create(model="any", messages=messages, stream=True):
    print(chunk.choices[0].delta.content)
'; echo exit $?""")
    assert until(printed, "the first word", interval=0.2) == "Hello"
    first_was_read.set()
    until(lambda: "exit" in printed(), "the rest")
    assert printed() == "Hello\nworld\nexit 0"
    assert site.last.headers["authorization"] == "Bearer sk-real"
    assert json.loads(site.last.body)["messages"] == [{"role": "user", "content": "Hi"}]
