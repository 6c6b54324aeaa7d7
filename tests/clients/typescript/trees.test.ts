import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { createServer } from "node:net";
import { test, type TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { DataLossError } from "hibernal";

import { all, box, client, scratch } from "./support.js";

const actor = await box();
const { files } = actor;
const sh = async (command: string) => (await actor.exec(command, { check: true })).stdout;
const names = (directory: string) => fs.readdirSync(directory).sort();

/** Stands in for the network, between the real server's archive and the SDK. */
function deliver(t: TestContext, how: (archive: Buffer) => AsyncIterable<Uint8Array>) {
  const { workspace } = client.raw;
  const { readArchive } = workspace;
  return t.mock.method(workspace, "readArchive", async function* (...given: Parameters<typeof readArchive>) {
    const chunks = await all(readArchive(...given));
    for await (const data of how(Buffer.concat(chunks.map(({ data }) => data)))) yield { data };
  });
}

test("a download ends although its status lags, however its bytes are split", async (t) => {
  await sh("mkdir -p /late/empty && cd /late && seq 999 >a && ln a b && touch -d @1000000000 a");
  deliver(t, async function* (archive) {
    for (let start = 0; start < archive.length; start += 333) yield archive.subarray(start, start + 333);
    await sleep(100);
  });
  const to = scratch();
  assert.deepEqual([await files.download("/late", to), names(to)], [[], ["a", "b", "empty"]]);
  assert.equal(fs.readFileSync(`${to}/b`, "utf8"), await sh("seq 999"));
  assert.equal(fs.statSync(`${to}/a`).mtimeMs, 1e12);
});

test("a download that is cut leaves the old file, and nothing open", async (t) => {
  await sh("mkdir /cut && head -c 3000000 /dev/zero >/cut/big");
  const to = scratch();
  fs.writeFileSync(`${to}/big`, "precious");
  const descriptors = names("/proc/self/fd");
  for (const failure of [RangeError, DataLossError]) {
    const { mock } = deliver(t, async function* (archive) {
      yield archive.subarray(0, 2_000_000);
      await sleep(50);
      if (failure === RangeError) throw new RangeError();
    });
    await assert.rejects(files.download("/cut", to), failure);
    mock.restore();
    assert.deepEqual([names(to), fs.statSync(`${to}/big`).size], [["big"], "precious".length]);
    assert.deepEqual(names("/proc/self/fd"), descriptors);
  }
});

test("a download leaves out the links that may lead outside, and names them", async () => {
  await sh(`mkdir -p /links/bin /links/lib && cd /links && echo x >lib/x && echo z >z
    ln -s . a; ln -s a/.. b; ln -s ../outside out; ln -s /usr/bin/python3 bin/python
    ln -s lib a64; ln -s ../a64/x bin/y`);
  const to = scratch();
  // The second goes over the first.
  for (const _ of [1, 2]) {
    assert.deepEqual((await files.download("/links", to)).sort(), ["b", "bin/python", "out"]);
    assert.deepEqual([names(to), names(`${to}/bin`)], [["a", "a64", "bin", "lib", "z"], ["y"]]);
    assert.equal(fs.readFileSync(`${to}/bin/y`, "utf8"), "x\n");
  }
});

test("a download writes nothing outside, by a name or through a link", async (t) => {
  await sh("mkdir -p /through/sub && echo new >/through/sub/file");
  const [to, outside] = [scratch(), scratch()];
  fs.symlinkSync(outside, `${to}/sub`);
  await assert.rejects(files.download("/through", to), /would write through the link/);

  fs.writeFileSync(`${to}/file`, "");
  for (const name of [`${outside}/file`, "../file"]) {
    const words = ["--create", "--format=pax", "--absolute-names", `--transform=s,.*,${name},`, "file"];
    const { mock } = deliver(t, async function* () {
      yield execFileSync("tar", words, { cwd: to });
    });
    await assert.rejects(files.download("/through", `${outside}/in`), /an entry outside the directory/);
    mock.restore();
  }
  assert.deepEqual(names(outside), ["in"]);
});

test("an upload skips sockets and FIFOs, and takes hard links", async (t) => {
  const from = scratch();
  const socket = createServer().listen(`${from}/socket`);
  t.after(() => void socket.close());
  await once(socket, "listening");
  execFileSync("mkfifo", [`${from}/fifo`]);
  for (const name of "abcdefgh") {
    fs.writeFileSync(`${from}/${name}1`, name);
    fs.linkSync(`${from}/${name}1`, `${from}/${name}2`);
  }
  await files.upload(from, "/special");
  assert.equal(await sh("cd /special; cat *[12]; ls | wc -l"), "aabbccddeeffgghh16\n");
});

test("an upload of a link to a directory has its files", async () => {
  const [from, link] = [scratch(), `${scratch()}/link`];
  fs.writeFileSync(`${from}/file`, "here");
  fs.symlinkSync(from, link);
  await files.upload(link, "/linked");
  assert.equal(await files.readText("/linked/file"), "here");
});
