"""`hibernal-sandboxd` as a program: its token, its flags, and its duties as a container's first process."""

import hashlib
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import grpc
import pytest
import yaml
from k8s_agent_sandbox.commands._process_stubs import process_pb2
from k8s_agent_sandbox.models import PtySize

from rig.paths import ROOT, SANDBOXD
from rig.pod_runtime import LOOPBACK, OPEN, POWERLESS, shell
from rig.waiting import PATIENCE, until

TOKEN = "open-sesame"
DIGEST = hashlib.sha256(TOKEN.encode()).hexdigest()
FIRST_PROCESS = ("unshare", "--pid", "--mount-proc", "--kill-child")


@pytest.mark.parametrize("flag", ["sha256", "file"])
def test_a_token_guards_all_but_health(start_runtime, tmp_path, flag):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    runtime = start_runtime(f"--auth-token-{flag}={DIGEST if flag == 'sha256' else tmp_path / 'token'}")
    assert runtime.sandbox().health().status == runtime.legacy.get("/").json()["status"] == "ok"
    for headers, is_right in [
        ({}, False),
        ({"authorization": "Bearer wrong"}, False),
        ({"authorization": f"Bearer {DIGEST}"}, False),
        ({"authorization": f"Basic {TOKEN}"}, False),
        ({"x-sandboxd-token": ""}, False),
        ({"authorization": f"bearer {TOKEN}"}, True),
        ({"authorization": "Bearer the-routers", "x-sandboxd-token": TOKEN}, True),
    ]:
        replies = [
            runtime.rest.put("/v1/files/a", content=bytes(1 << 22), headers=headers),
            runtime.rest.get("/v1/metadata", headers=headers),
            runtime.legacy.post("/execute", json={"command": "touch b"}, headers=headers),
        ]
        assert [it.status_code for it in replies] == ([204, 200, 200] if is_right else [401] * 3)
        request = process_pb2.ExecuteRequest(config=shell("touch c"))
        code = runtime.processes.Execute.future(request, metadata=list(headers.items())).code()
        assert code == (grpc.StatusCode.OK if is_right else grpc.StatusCode.UNAUTHENTICATED)
        assert len(list(runtime.root.iterdir())) == 3 * is_right
    with pytest.raises(RuntimeError, match="UNAUTHENTICATED"):
        next(runtime.sandbox().watcher.watch())
    sandbox = runtime.sandbox(token=TOKEN)
    assert sandbox.files.exists("a")
    assert sandbox.commands.run("ls").stdout == "a\nb\nc\n"


def test_commands_and_metadata_get_the_variables_but_not_the_token(start_runtime):
    env = {
        "SANDBOX_ID": "7",
        "SANDBOX_api_key": "k",
        "OTHER": "o",
        "SANDBOX_PASS": TOKEN,
        "PATH": os.environ["PATH"],
    }
    runtime = start_runtime(f"--auth-token-sha256={DIGEST}", env=env, wrapper=POWERLESS)
    sandbox = runtime.sandbox(token=TOKEN)
    assert sandbox.metadata().env == {"SANDBOX_ID": "7"}
    seen = dict(line.split("=", 1) for line in sandbox.commands.run("env").stdout.splitlines())
    del env["SANDBOX_PASS"]
    assert seen == env | {"HOME": "/root", "USER": "root", "PWD": str(runtime.root)}
    assert "Permission denied" in sandbox.commands.run("cat /proc/$PPID/environ").stderr


def test_bad_flags_stop_it_with_their_cause(tmp_path):
    (tmp_path / "blank").write_text("\n")
    with socket.create_server((LOOPBACK, 0)) as taken:
        for flags, phrase in [
            (["--root-dir=.", "--legacy-port=0"], f"--auth-token-sha256 or --auth-token-file, or {OPEN}"),
            ([OPEN, f"--auth-token-sha256={DIGEST}"], "cannot be used with"),
            (["--auth-token-sha256=abc"], "64 hexadecimal digits"),
            ([f"--auth-token-sha256={hashlib.sha256().hexdigest()}"], "empty token"),
            (["--auth-token-file=missing"], "cannot read the token"),
            (["--auth-token-file=blank"], "must hold one token"),
            (["--auth-token-file=blank", f"--auth-token-sha256={DIGEST}"], "cannot be used with"),
            (["--legacy-time-limit=0s"], "above zero"),
            ([OPEN, "--root-dir=blank/below"], "give --root-dir"),
            ([OPEN, "--root-dir=.", f"--legacy-port={taken.getsockname()[1]}"], "see --legacy-port"),
            ([OPEN, "--root-dir=.", "--legacy-port=0", "--", "missing"], 'cannot run "missing"'),
        ]:
            command = [SANDBOXD, "--api=legacy", f"--listen-host={LOOPBACK}", *flags]
            result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
            assert result.returncode != 0
            assert phrase in result.stderr


def test_the_guides_manifest_lets_in_an_sdk_that_has_no_token(start_runtime):
    [manifest] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/pod-runtime.md").read_text(), re.DOTALL)
    [main] = yaml.safe_load(manifest)["spec"]["podTemplate"]["spec"]["containers"]
    assert OPEN in main["args"], "the rig would add it"
    runtime = start_runtime(*main["args"])
    for api in ("legacy", "sandboxd"):
        assert runtime.sandbox(api).commands.run("echo in").stdout == "in\n"


def test_it_copies_itself_and_needs_nothing_from_an_image(start_runtime, tmp_path):
    image = tmp_path / "image"
    (image / "proc").mkdir(parents=True)
    subprocess.run([SANDBOXD, f"--copy-to={image}"], check=True, umask=0o077)
    assert (image / SANDBOXD.name).stat().st_mode & 0o777 == 0o755
    mount = f'mount --bind /proc {image}/proc && exec chroot {image} "$@"'
    inside = ("unshare", "--mount", "sh", "-c", mount, "inside")
    files = start_runtime(wrapper=inside, program=f"/{SANDBOXD.name}").sandbox().files
    files.write("a", b"1")
    assert [(it.name, it.size) for it in files.list(".")] == [("a", 1)]
    assert files.read("a") == b"1"


def test_as_the_first_process_it_reaps_orphans_and_ends_its_commands_on_sigterm(start_runtime):
    runtime = start_runtime(wrapper=FIRST_PROCESS)
    outer = runtime.process.pid
    pid = int(Path(f"/proc/{outer}/task/{outer}/children").read_text())
    try:
        assert runtime.sh("echo $PPID") == "1\n"
        runtime.until_gone(runtime.sh("sleep 0.05 & echo $!"))
        start = runtime.sandbox().commands.start
        polite = start("touch 1; sleep 1000")
        deaf = start("trap '' TERM HUP; touch 2; sleep 1000", pty=PtySize())
        upload = socket.create_connection((LOOPBACK, runtime.ports["rest"]))
        upload.sendall(b"PUT /v1/files/cut HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nnew")
        until(lambda: len(list(runtime.root.iterdir())) == 3, "all three to begin")
    finally:
        os.kill(pid, signal.SIGTERM)
    with polite, deaf, upload:
        assert runtime.process.wait(PATIENCE) == 0
    assert not any(it.name.startswith(".") for it in runtime.root.iterdir())


def test_the_images_command_runs_beside_it_and_gets_its_signals(start_runtime):
    script = (
        "trap 'echo hup' HUP; trap 'exit 9' TERM; echo in $PWD; for i in $(seq 6000); do sleep 0.05; done"
    )
    # As `nohup` would start it.
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        runtime = start_runtime("--", "sh", "-c", script)
    finally:
        signal.signal(signal.SIGHUP, before)
    until(lambda: f"in {runtime.root.parent}\n" in runtime.log.read_text(), "the command to start")
    runtime.process.send_signal(signal.SIGHUP)
    until(lambda: "hup\n" in runtime.log.read_text(), "the signal to arrive")
    assert runtime.sh("echo serving") == "serving\n"
    runtime.process.terminate()
    assert runtime.process.wait(PATIENCE) == 9
