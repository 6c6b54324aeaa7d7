"""The TypeScript SDK as a user installs it. The tests in typescript/ are compiled against that."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig.atespace import Atespace
from rig.certificates import Authority
from rig.paths import IMAGES, ROOT
from rig.relay import Relay
from rig.waiting import PATIENCE

TESTS = Path(__file__).parent / "typescript"
TOOLS = ROOT / "node_modules"
FIRST_SCRIPT = """
import { Client } from "hibernal";

const box = await new Client().launch({ image: process.argv[1] });
console.log((await box.exec("echo hello")).stdout);
await box.delete();
"""


def run(*command, cwd, env=None):
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=5 * PATIENCE,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script(text):
    return ["node", "--input-type=module", "--eval", text]


def copy_checkout(directory):
    """What a commit of the working tree would hold."""
    listing = [
        "git",
        "-c",
        "safe.directory=*",
        "ls-files",
        "-z",
        "--cached",
        "--others",
        "--exclude-standard",
    ]
    for name in run(*listing, cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    return directory


@pytest.fixture(scope="module")
def npm(tmp_path_factory):
    """There is no registry here, so it works from a copy of the cache that the set-up filled."""
    cache = tmp_path_factory.mktemp("npm")
    shutil.copytree(Path(os.environ["HIBERNAL_NPM_CACHE"]) / "_cacache", cache / "_cacache")
    settings = {"npm_config_cache": str(cache), "npm_config_offline": "true", "npm_config_audit": "false"}
    return lambda *words, cwd: run("npm", *words, cwd=cwd, env=settings)


def install(npm, package, project):
    (project / "package.json").write_text('{"type": "module"}')
    # It holds the SDK's dependencies to the versions in the cache. npm drops the rest of it.
    shutil.copy(ROOT / "package-lock.json", project)
    npm("install", package, cwd=project)
    return project


@pytest.fixture(scope="module")
def checkout(npm, tmp_path_factory):
    """A copy of the checkout in which `npm pack` has run."""
    checkout = copy_checkout(tmp_path_factory.mktemp("checkout"))
    (checkout / "node_modules").symlink_to(TOOLS)
    npm("pack", cwd=checkout)
    return checkout


@pytest.fixture(scope="module")
def project(npm, checkout, tmp_path_factory):
    """A user's project, with the built package and the compiled tests."""
    [package] = checkout.glob("hibernal-*.tgz")
    project = install(npm, package, tmp_path_factory.mktemp("project"))
    (project / "node_modules/@types").mkdir()
    (project / "node_modules/@types/node").symlink_to(TOOLS / "@types/node")
    shutil.copytree(TESTS, project, dirs_exist_ok=True)
    run(TOOLS / ".bin/tsc", cwd=project)
    return project


@pytest.fixture(scope="module", autouse=True)
def git_install(request, npm, tmp_path_factory):
    """The future of a project that installs from a git URL, while the other tests run."""
    repository, project = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("project")

    def commit_and_install():
        copy_checkout(repository)
        for words in (["init"], ["add", "."], ["commit", "--message", "All"]):
            run("git", "-c", "user.name=Test", "-c", "user.email=test@localhost", *words, cwd=repository)
        return install(npm, f"git+file://{repository}", project)

    is_wanted = any(test.function is test_it_installs_from_a_git_url for test in request.session.items)
    with ThreadPoolExecutor(1) as thread:
        yield is_wanted and thread.submit(commit_and_install)


@pytest.mark.parametrize(
    "name", sorted(path.name.removesuffix(".test.ts") for path in TESTS.glob("*.test.ts"))
)
def test_in_node(name, project, server, space, tmp_path):
    """Node has to exit by itself, too, although no test closes its client."""
    template = server.guest_template.metadata
    variables = {
        "ATESPACE": space.name,
        "IMAGE": server.image("static"),
        "LAYOUT": str(IMAGES / "static"),
        "TEMPLATE": f"{template.atespace}/{template.name}",
        "SCRATCH": str(tmp_path),
    }
    report = run(
        "node", "--test-reporter=tap", f"built/{name}.test.js", cwd=project, env=server.env | variables
    )
    print(report)
    passed = int(report.partition("\n# pass ")[2].split()[0])
    assert passed >= (TESTS / f"{name}.test.ts").read_text().count("\ntest(") > 0
    assert "\n# skipped 0\n" in report


def test_a_script_exits_although_it_leaves_things_unfinished(project, server, space):
    text = """
    import { Client } from "hibernal";
    const client = new Client();
    const actor = await client.get(process.argv[1]);
    await actor.spawn("sleep 600");
    for await (const _ of (await actor.spawn("yes")).output()) break;
    for await (const _ of actor.files.stream("/bin/busybox")) break;
    for await (const _ of actor.logs({ follow: true, source: "lifecycle" })) break;
    for await (const _ of client.raw.hibernal.watchActors({})) break;
    await actor.waitFor("running", { timeout: "1h" });
    console.log((await actor.fetch("/")).status);
    """
    name = f"{space.name}/{space.launch().name}"
    assert run(*script(text), name, cwd=project, env=server.env) == "503\n"


def test_streams_outlast_a_restart_of_a_server_with_an_operators_certificate(project, start_server, tmp_path):
    ca = Authority(tmp_path)
    leaf = ca.issue("hibernal.example")
    server = start_server("--tls-cert", leaf.cert_file, "--tls-key", leaf.key_file, "--pool-memory", "0")
    space = Atespace(server)
    actor = space.launch(image={"reference": server.image("static")})
    text = """
    import dns from "node:dns";
    import { once } from "node:events";
    import { Client } from "hibernal";
    // A stand-in for DNS, since only a name gets the operator's certificate.
    const { lookup } = dns;
    dns.lookup = (_, ...rest) => lookup("127.0.0.1", ...rest);
    const client = new Client(JSON.parse(process.argv[1]));
    const actor = await client.get(process.argv[2]);
    const streams = [actor.logs({ follow: true, source: "lifecycle" }), client.watch()];
    for (const stream of streams) await stream.next();
    const reading = streams.map(async (stream) => {
      let last;
      for await (last of stream) if (last.kind === "deleted") break;
      return last;
    });
    const byOwnCa = await new Client().get(`${actor}`);
    console.log((await actor.fetch("/")).status, (await byOwnCa.fetch("/")).status);
    await once(process.stdin.resume(), "end");
    const restarted = new Date();
    await actor.exec("true");
    await actor.suspend();
    await actor.delete();
    const [line, change] = await Promise.all(reading);
    console.log(line.time >= restarted, change.kind);
    """

    def api_address():
        host, port = server.config["api"].split(":")
        return host, int(port)

    # The server's port changes.
    relay = Relay(api_address())
    options = {
        "endpoint": f"hibernal.example:{relay.server_address[1]}",
        "caFile": str(ca.file),
        "token": server.token,
        "atespace": space.name,
        "retryFor": PATIENCE * 1000,
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    node = subprocess.Popen(
        [*script(text), json.dumps(options), actor.name], cwd=project, env=server.env, **pipes
    )
    try:
        assert node.stdout.readline() == "503 503\n"
        server.restart()
        relay.origin = api_address()
        assert node.communicate(timeout=PATIENCE)[0] == "true deleted\n"
    finally:
        node.kill()
        node.wait()
        relay.close()


def test_the_benchmark_runs(checkout, server):
    run(TOOLS / ".bin/tsc", "--project", "sdk/typescript/bench", cwd=checkout)
    command = ["node", "sdk/typescript/bench/dist/main.js", "--tiny", server.image("static")]
    rows = [line.split(" | ") for line in run(*command, cwd=checkout, env=server.env).splitlines()[2:]]
    assert rows
    assert all(float(ratio) > 0 for _, _, _, ratio, *_ in rows)
    assert not [it for it in server.api.ListAtespaces().atespaces if "bench-typescript" in it.metadata.name]


def test_it_installs_from_a_git_url(git_install, server):
    project = git_install.result()
    assert run(*script(FIRST_SCRIPT), server.image("static"), cwd=project, env=server.env) == "hello\n\n"
    assert not (project / "node_modules/typescript").exists()
    assert not (project / "node_modules/hibernal/crates").exists()
