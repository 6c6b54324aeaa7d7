// E2B's published JavaScript SDK, through each call that is served. test_e2b_js.py runs this.
/* global Blob, FormData, Response, fetch */

import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import * as e2b from "e2b";

const { Sandbox } = e2b;
const shared = await Sandbox.create({ timeoutMs: 900_000, envs: { FROM_SANDBOX: "a" } });
const { commands, files, pty } = shared;

async function until(condition) {
  const deadline = Date.now() + 60_000;
  while (!(await condition())) {
    assert(Date.now() < deadline, `waited a minute for ${condition}`);
    await sleep(20);
  }
}

async function every(paginator) {
  const items = [];
  while (paginator.hasNext) items.push(...(await paginator.nextItems()));
  return items;
}

async function startSleeper(sandbox) {
  const handle = await sandbox.commands.run("sleep 900", { background: true, timeoutMs: 0 });
  await handle.disconnect();
  return handle.pid;
}

const pids = async (sandbox) => (await sandbox.commands.list()).map((it) => it.pid);
const secondsLeft = async (sandbox) => ((await sandbox.getInfo()).endAt - Date.now()) / 1000;

test("a command has its output, status, user, directory and variables", async () => {
  let streamed = "";
  const onStdout = (text) => void (streamed += text);
  const failing = commands.run("echo é; echo no >&2; exit 3", { onStdout });
  await assert.rejects(failing, { exitCode: 3, stdout: "é\n", stderr: "no\n" });
  assert.equal(streamed, "é\n");
  const options = { user: "agent", cwd: "/tmp", envs: { B: "b" } };
  assert.equal((await commands.run("echo $USER $PWD $FROM_SANDBOX $B", options)).stdout, "agent /tmp a b\n");
  await assert.rejects(commands.run("true", { user: "nobody-here" }), e2b.AuthenticationError);
  await assert.rejects(commands.run("sleep 900", { timeoutMs: 500 }), e2b.TimeoutError);
});

test("a background command is listed, fed, reattached and killed", async () => {
  const first = await commands.run("cat", { background: true, stdin: true });
  assert((await pids(shared)).includes(first.pid));
  await first.disconnect();
  const second = await commands.connect(first.pid);
  await commands.sendStdin(first.pid, "one ");
  const input = commands.streamInput(first.pid);
  await input.send("two");
  await until(() => second.stdout === "one two");
  await input.close();
  await commands.closeStdin(first.pid);
  assert.equal((await second.wait()).exitCode, 0);

  const doomed = await commands.run("sleep 900", { background: true });
  assert.equal(await doomed.kill(), true);
  await assert.rejects(doomed.wait(), { exitCode: -1 });
  assert.equal(await commands.kill(doomed.pid), false);
});

test("a terminal is typed into, resized, reattached and killed", async () => {
  let seen = "";
  const onData = (data) => void (seen += Buffer.from(data));
  const first = await pty.create({ cols: 80, rows: 24, onData });
  await first.disconnect();
  const second = await pty.connect(first.pid, { onData });
  await pty.resize(first.pid, { cols: 99, rows: 31 });
  await pty.sendInput(first.pid, Buffer.from("stty "));
  const input = pty.streamInput(first.pid);
  await input.send(Buffer.from("size\n"));
  await input.close();
  await until(() => seen.includes("31 99"));
  assert.equal(await pty.kill(first.pid), true);
  await assert.rejects(second.wait(), e2b.CommandExitError);
});

test("files come back as they were written", async () => {
  const large = new Blob([randomBytes(5 << 20)]);
  const expected = Buffer.from(await large.arrayBuffer());
  for (const [data, how] of [[large], [large, { gzip: true }], [large.stream(), { useOctetStream: true }]]) {
    assert.equal((await files.write("/tmp/new/large", data, how)).path, "/tmp/new/large");
    assert(expected.equals(await files.read("/tmp/new/large", { format: "bytes" })));
    await files.remove("/tmp/new");
  }
  const names = ["in/deep", 'é "quoted"; a\\b', "two\nlines"];
  await files.write(names.map((path) => ({ path, data: path })));
  assert.deepEqual(await Promise.all(names.map((name) => files.read(name))), names);
  assert.equal(await new Response(await files.read("in/deep", { format: "stream" })).text(), "in/deep");
  await files.write("empty", "");
  assert.deepEqual([await files.read("empty"), (await files.read("empty", { format: "blob" })).size], ["", 0]);
});

test("files are described, listed, moved and removed", async () => {
  await files.write("tree/a/file", "text", { user: "agent", metadata: { kind: "note" } });
  const tree = "/home/agent/tree";
  const { size, owner, permissions, type, metadata, modifiedTime } = await files.getInfo(`${tree}/a/file`);
  assert.deepEqual([size, owner, permissions, type, metadata], [4, "agent", "-rw-r--r--", "file", { kind: "note" }]);
  assert(Math.abs(modifiedTime - Date.now()) < 600_000);
  assert.deepEqual([await files.makeDir(`${tree}/b`), await files.makeDir(`${tree}/b`)], [true, false]);
  assert.equal((await files.rename(`${tree}/a/file`, `${tree}/b/moved`)).name, "moved");
  assert.deepEqual((await files.list(tree, { depth: 2 })).map((it) => it.name), ["a", "b", "moved"]);
  await files.remove(tree);
  assert.equal(await files.exists(tree), false);
  await assert.rejects(files.read(tree), e2b.FileNotFoundError);
});

test("a watch reports changes", async () => {
  const seen = [];
  await files.makeDir("/watched/in");
  const watch = await files.watchDir("/watched", (it) => void seen.push(`${it.type} ${it.name}`), { recursive: true });
  await commands.run("echo >/watched/in/a; rm /watched/in/a");
  await until(() => seen.includes("remove in/a"));
  assert(seen.includes("create in/a") && seen.includes("write in/a"), seen.join());
  await watch.stop();
});

test("signed URLs move a file with no header", async () => {
  const body = new FormData();
  body.append("file", new Blob(["text"]), "/tmp/a b+c");
  assert.equal((await fetch(await shared.uploadUrl(), { method: "POST", body })).status, 200);
  const url = await shared.downloadUrl("/tmp/a b+c", { useSignatureExpiration: 600 });
  assert.equal(await (await fetch(url)).text(), "text");
});

test("metrics show what it uses", async () => {
  const [{ cpuCount, memUsed, memTotal, timestamp }] = await shared.getMetrics();
  assert.deepEqual([cpuCount, memTotal, memUsed > 0], [2, 2 ** 30, true]);
  assert(Math.abs(timestamp - Date.now()) < 600_000);
});

test("a sandbox is described, listed, extended and killed", async () => {
  const metadata = { "a b&=%": "é &=%20+" };
  const options = { metadata, timeoutMs: 1_000_000, idempotencyKey: "javascript" };
  const sandbox = await Sandbox.create("base", options);
  assert.equal((await Sandbox.create("base", options)).sandboxId, sandbox.sandboxId);
  const info = await sandbox.getInfo();
  assert.deepEqual([info.templateId, info.state, info.metadata, info.memoryMB], ["base", "running", metadata, 1024]);
  const listed = async (how) => (await every(Sandbox.list(how))).map((it) => it.sandboxId);
  assert.deepEqual(await listed({ limit: 1 }), [sandbox.sandboxId, shared.sandboxId]);
  assert.deepEqual(await listed({ query: { metadata, state: ["running", "paused"] } }), [sandbox.sandboxId]);

  assert((await secondsLeft(sandbox)) > 500);
  await sandbox.setTimeout(500_000);
  assert((await secondsLeft(sandbox)) <= 500);
  await sandbox.updateNetwork({ allowInternetAccess: false });
  assert.equal((await sandbox.getInfo()).allowInternetAccess, false);

  assert.deepEqual([await sandbox.isRunning(), await sandbox.kill()], [true, true]);
  assert.deepEqual([await sandbox.isRunning(), await sandbox.kill()], [false, false]);
  await assert.rejects(sandbox.commands.run("true"), /was not found/);
  await assert.rejects(sandbox.getInfo(), e2b.SandboxNotFoundError);
  await assert.rejects(Sandbox.create({ allowInternetAccess: true }), /--e2b-egress all/);
  await assert.rejects(Sandbox.create({ apiKey: "wrong" }), e2b.AuthenticationError);
});

test("a pause keeps processes, unless it keeps only files", async () => {
  const sandbox = await Sandbox.create({ lifecycle: { onTimeout: "pause" } });
  await sandbox.files.write("kept", "text");
  const pid = await startSleeper(sandbox);
  await sandbox.setTimeout(1000);
  await until(async () => (await sandbox.getInfo()).state === "paused");
  assert.deepEqual(await pids(await Sandbox.connect(sandbox.sandboxId)), [pid]);
  assert.deepEqual([await sandbox.pause({ mode: "filesystem" }), await sandbox.pause()], [true, false]);
  await sandbox.connect();
  assert.deepEqual([await pids(sandbox), await sandbox.files.read("kept")], [[], "text"]);
});

test("snapshots and forks start where their source was", async () => {
  const source = await Sandbox.create();
  const pid = await startSleeper(source);
  await source.files.write("version", "1");
  const snapshot = await source.createSnapshot({ name: "saved" });
  const forks = await source.fork({ count: 2, timeoutMs: 300_000 });
  await source.files.write("version", "2");
  assert.deepEqual(await every(source.listSnapshots()), [snapshot]);
  for (const clone of [...forks, await Sandbox.create(snapshot.snapshotId)]) {
    assert.deepEqual([await pids(clone), await clone.files.read("version")], [[pid], "1"]);
    assert.notEqual(clone.trafficAccessToken, source.trafficAccessToken);
  }
  const remove = () => Sandbox.deleteSnapshot(snapshot.snapshotId);
  assert.deepEqual([await remove(), await remove()], [true, false]);
});
