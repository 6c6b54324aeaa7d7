import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { test } from "node:test";

import * as hibernal from "hibernal";

import { all, box, gate, next, scratch, until } from "./support.js";

const actor = await box();
const { files } = actor;
const big = randomBytes(5_000_000);
const sha = (data: Uint8Array) => createHash("sha256").update(data).digest("hex");

test("a command gives its output and status", async () => {
  const options = { input: "in\n", env: { WORD: "é" }, cwd: "/tmp", user: "7" };
  const result = await actor.exec('cat; echo "$WORD $PWD $(id -u)"; echo oops >&2; exit 4', options);
  assert.deepEqual([result.stdout, result.stderr, result.exitCode], ["in\né /tmp 7\n", "oops\n", 4]);
  assert.equal((await actor.exec(["echo", "$HOME; *"])).stdout, "$HOME; *\n");
  await assert.rejects(
    actor.exec("echo oops >&2; false", { check: true }),
    (error) => error instanceof hibernal.CommandFailedError && error.message.endsWith("exited with 1: oops"),
  );
  assert.ok((await actor.exec("sleep 600", { timeout: 20 })).timedOut);
  await assert.rejects(actor.exec(["no-such-program"]), hibernal.NotFoundError);
});

test("large input and output pass whole, or are cut as asked", async () => {
  const whole = await actor.exec(["cat"], { input: big });
  assert.deepEqual([sha(whole.stdoutBytes), whole.truncated], [sha(big), false]);
  const cut = await actor.exec(["cat"], { input: big, maxOutput: "300k" });
  assert.deepEqual([sha(cut.stdoutBytes), cut.truncated], [sha(big.subarray(-300_000)), true]);
  assert.equal((await actor.exec("head -c 3 | wc -c", { input: big })).stdout.trim(), "3");
});

test("a command whose input or caller fails is killed", async () => {
  const broken = async function* () {
    yield "half";
    throw new RangeError("the source broke");
  };
  await assert.rejects(actor.exec(["cat"], { input: broken() }), RangeError);

  const [controller, reason] = [new AbortController(), new Error("enough")];
  const aborted = assert.rejects(actor.exec("touch /begun; sleep 600", controller), reason);
  await until(() => files.exists("/begun"));
  controller.abort(reason);
  await aborted;
  await until(async () => (await actor.processes()).every(({ exit }) => exit));
});

test("a process takes input and signals, and is followed over a suspend", async () => {
  const script =
    "trap 'echo trapped; exit 5' USR1; while :; do read -r line && echo \"$line\" || sleep 0.02; done";
  const process = await actor.spawn(script, { openInput: true, tag: "loop" });
  const output = process.output();
  await process.write("before\n");
  assert.equal((await next(output)).text, "before\n");
  await actor.suspend();
  await Promise.all([process.write("af"), process.write("ter\n"), process.closeInput()]);
  assert.deepEqual((({ text, offset }) => [text, offset])(await next(output)), ["after\n", 7]);
  await output.return();
  await process.signal("SIGUSR1");
  const { stdout, exitCode } = await process.wait();
  assert.deepEqual([stdout, exitCode, process.exitCode], ["trapped\n", 5, 5]);
  assert.equal((await (await actor.attach("loop", { offset: 7 })).wait()).stdout, "after\ntrapped\n");
});

test("a character that is split over two pieces comes whole", async () => {
  const process = await actor.spawn("printf '\\303'; read -r _; printf '\\251'", { openInput: true });
  const output = process.output();
  assert.equal((await next(output)).text, "");
  await process.write("\n");
  assert.equal((await next(output)).text, "é");
  await output.return();
});

test("a process that nobody reads runs on, and a late reader is told what it missed", async () => {
  const process = await actor.spawn(`${gate("/pour")}; head -c 3000000 /dev/zero; touch /poured`);
  await files.write("/pour", "");
  await until(() => files.exists("/poured"));
  const pieces = await all(process.output());
  assert.ok(pieces[0].skipped > 0);
  assert.equal(
    pieces.reduce((sum, { data, skipped }) => sum + data.length + skipped, 0),
    3_000_000,
  );
});

test("a terminal is resized, and `await using` kills", async () => {
  let pid;
  {
    const terminal = { columns: 80, rows: 24 };
    await using process = await actor.spawn("read -r _; busybox stty size; sleep 600", { terminal });
    pid = process.pid;
    await process.resize(100, 30);
    await process.write("\n");
    let screen = "";
    for await (const { text } of process.output()) if ((screen += text).includes("30 100")) break;
  }
  assert.equal((await (await actor.attach(pid)).wait()).signal, 9);
});

test("files are written, read, listed, moved and removed", async () => {
  const written = await files.write("/tree/a/é.txt", "\ufeffone\r\n", { mode: 0o600 });
  assert.deepEqual([written.name, written.size, written.mode, written.isFile], ["é.txt", 8, 0o600, true]);
  assert.equal(await files.readText("/tree/a/é.txt"), "\ufeffone\r\n");
  assert.equal(await files.readText("/tree/a/é.txt", { offset: 3, length: 2 }), "on");
  assert.equal(await files.readText("/tree/a/é.txt", { length: 0 }), "");
  await files.mkdir("/tree/a");
  await files.write("/tree/empty", "");
  await files.move("/tree/a", "/tree/b");
  const listed = (await files.list("/tree", { depth: 2 })).map(({ path }) => path);
  assert.deepEqual(listed, ["/tree/b", "/tree/b/é.txt", "/tree/empty"]);
  await assert.rejects(files.remove("/tree"), hibernal.FailedPreconditionError);
  await files.remove("/tree", { recursive: true });
  assert.equal(await files.exists("/tree"), false);
});

test("large files pass whole, also many at once, and a failed write changes nothing", async () => {
  await Promise.all(
    [..."abcdefghijkl"].map((name) => files.write(`/many/${name}`, big.subarray(0, 1 << 20))),
  );
  await files.write("/big", new Blob([big]).stream());
  const broken = async function* () {
    yield big.subarray(0, 2_000_000);
    throw new RangeError("the source broke");
  };
  await assert.rejects(files.write("/big", broken()), RangeError);
  await assert.rejects(files.write("/many", big), hibernal.InvalidArgumentError);
  assert.equal(sha(await files.read("/big")), sha(big));
  assert.equal(sha(Buffer.concat(await all(files.stream("/big")))), sha(big));
});

test("a tree goes up and comes down", async () => {
  const [from, to] = [scratch(), scratch()];
  const long = `@sub/${"é".repeat(100)}`;
  fs.mkdirSync(`${from}/@sub`);
  fs.writeFileSync(`${from}/${long}`, big, { mode: 0o755 });
  fs.symlinkSync(long, `${from}/link`);
  await files.upload(from, "/up");
  await files.upload(`${from}/link`, "/up/copy");
  await actor.exec("chmod u+s /up/copy", { check: true });
  await files.download("/up", `${to}/tree`);
  await files.download("/up/copy", `${to}/file`);
  assert.equal(fs.readlinkSync(`${to}/tree/link`), long);
  for (const path of ["tree/link", "tree/copy", "file"]) {
    assert.equal(sha(fs.readFileSync(`${to}/${path}`)), sha(big));
    assert.equal(fs.statSync(`${to}/${path}`).mode & 0o7700, 0o700, path);
  }
  await assert.rejects(files.upload(`${from}/missing`, "/up"), { code: "ENOENT" });
});

test("a watch is in place once it is returned, and ends when closed", async () => {
  await files.mkdir("/watched");
  using watch = await files.watch("/watched");
  await files.mkdir("/watched/new");
  const changes = watch[Symbol.asyncIterator]();
  assert.deepEqual(await next(changes), { name: "new", kind: "create" });
  const rest = all({ [Symbol.asyncIterator]: () => changes });
  watch.close();
  await rest;
  await assert.rejects(files.watch("/missing"), hibernal.NotFoundError);
});
