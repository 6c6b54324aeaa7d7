import assert from "node:assert/strict";
import { getEventListeners } from "node:events";
import { test } from "node:test";

import * as hibernal from "hibernal";
import { ChangeKind } from "hibernal/proto";

import { all, ATESPACE, box, client, gate, IMAGE, next, post, Relay, TEMPLATE, until } from "./support.js";

const direct = await box();
const count = async (labels: Record<string, string>) => (await all(client.actors({ labels }))).length;

test("a launch whose reply is lost makes one actor", async () => {
  using relay = await Relay.start();
  const labels = { lost: "one", a: "1", b: "2" };
  const actor = await relay.losingReply(
    () => relay.client.launch({ template: TEMPLATE, labels }),
    () => count(labels),
  );
  assert.deepEqual([actor.state, await count(labels), relay.connections], ["running", 1, 2]);
});

test("a batch that is cut gives each outcome once", async () => {
  using relay = await Relay.start();
  const labels = { lost: "many" };
  const outcomes = relay.client.launchMany(
    ["x", "y", "z"].map((name) => ({ name, template: TEMPLATE, labels })),
  );
  const first = await next(outcomes);
  relay.cut();
  const seen = [first, ...(await all(outcomes))].map(({ index, actor }) => `${index}${actor?.name}`);
  assert.deepEqual([seen.sort(), await count(labels)], [["0x", "1y", "2z"], 3]);
});

test("a command whose reply is lost runs once", async () => {
  using relay = await Relay.start();
  const actor = await relay.client.get(direct.name);
  const run = () => actor.exec("echo ran >>/runs; cat /runs");
  assert.equal((await relay.losingReply(run, () => direct.files.exists("/runs"))).stdout, "ran\n");
});

test("a fork whose reply is lost is not repeated", async () => {
  using relay = await Relay.start();
  const [actor, labels] = [await relay.client.get(direct.name), { lost: "fork" }];
  const forked = relay.losingReply(
    () => actor.fork([{ labels }]),
    () => count(labels),
  );
  await assert.rejects(forked, hibernal.UnavailableError);
  assert.equal(await count(labels), 1);
});

test("output and a file that are cut in the middle come whole", async () => {
  using relay = await Relay.start();
  const actor = await relay.client.get(direct.name);
  const expected = (await direct.exec("seq 100000 | tee /numbers")).stdout;
  for (const read of [
    () => actor.files.readText("/numbers"),
    async () => (await actor.exec("cat /numbers")).stdout,
  ]) {
    relay.allowance = 400_000;
    const [text] = await Promise.all([read(), until(() => relay.allowance < 0).then(() => relay.cut())]);
    assert.equal(text, expected);
  }
  assert.equal(relay.connections, 3);
});

for (const tag of [undefined, "given"]) {
  test(`a command with ${tag ? "a" : "no"} tag that a revert has undone is not taken for another`, async () => {
    await using actor = await box();
    await actor.checkpoint();
    const terminal = { columns: 80, rows: 24 };
    const undone = await actor.spawn(["sleep", "600"], { terminal, tag });
    await actor.revert();
    const other = await actor.spawn("read -r line; echo $line $(busybox stty size)", { terminal, tag });
    assert.equal(other.pid, undone.pid);
    await undone[Symbol.asyncDispose]();
    await assert.rejects(undone.signal("SIGINT"), hibernal.NotFoundError);
    await assert.rejects(undone.write("stray\n"), hibernal.NotFoundError);
    await assert.rejects(undone.resize(1, 1), hibernal.NotFoundError);
    await assert.rejects(undone.wait(), hibernal.NotFoundError);
    await other.write("mine\n");
    assert.match((await other.wait()).stdout, /mine 24 80/);
  });
}

test("logs and events go on after a break, with no gap or repeat", async () => {
  using relay = await Relay.start();
  // The lines of one write share a time.
  const step = (name: string) => `printf 'same\\nsame\\n${name}\\n'; ${post(name)}; ${gate(`/${name}`)}`;
  const job = await client.launch({ image: IMAGE, command: ["a", "b", "c"].map(step).join("; ") });
  const actor = await relay.client.get(job.name);
  const [logs, events] = [actor.logs({ follow: true }), actor.events({ follow: true })];
  for (const name of ["a", "b", "c"]) {
    const lines = [await next(logs), await next(logs), await next(logs)];
    assert.deepEqual(
      lines.map(({ text }) => text),
      ["same\n", "same\n", `${name}\n`],
    );
    assert.equal((await next(events)).data, name);
    if (name === "c") break;
    relay.cut();
    await job.files.write(`/${name}`, "");
  }
  await job.delete();
  assert.deepEqual([await all(logs), await all(events), relay.connections], [[], [], 3]);
});

test("a watch goes on after a break, also one in its opening list", async () => {
  using relay = await Relay.start();
  const labels = { watched: "yes" };
  const annotations = { padding: "x".repeat(100_000) };
  const [a, b, c] = await direct.fork(
    (["a", "b", "c", "d"] as const).map((name) => ({ name, labels, annotations })),
  );
  const changes = relay.client.watch({ labels });
  const take = async (length: number) => {
    const seen = [];
    while (seen.length < length) seen.push(await next(changes));
    return seen.map(({ kind, actor }) => `${kind} ${actor?.name ?? ""}`.trim());
  };

  relay.allowance = 350_000;
  assert.deepEqual(await take(3), ["present a", "present b", "present c"]);
  await a.delete();
  await b.update({ labels: { more: "1" } });
  relay.cut();
  assert.deepEqual(await take(4), ["updated b", "present d", "deleted a", "synced"]);
  relay.cut();
  await c.update({ labels: { more: "1" } });
  assert.deepEqual(await take(1), ["updated c"]);
  relay.cut();
  await b.update({ labels: { more: "2" } });
  assert.deepEqual(await take(1), ["updated b"]);
  await changes.return();
});

test("a write that is in a watch's opening list does not come again", async (t) => {
  const [actor] = await direct.fork();
  const { hibernal: service } = client.raw;
  const { watchActors } = service;
  // A stand-in for the race, which cannot be brought about at will.
  t.mock.method(service, "watchActors", async function* (...given: Parameters<typeof watchActors>) {
    for await (const change of watchActors(...given)) {
      yield change;
      if (change.kind !== ChangeKind.SYNCED) continue;
      for (const kind of [ChangeKind.CREATED, ChangeKind.UPDATED]) {
        yield { ...change, kind, actor: actor.record };
      }
    }
  });
  const changes = client.watch({ name: actor.name });
  assert.deepEqual([(await next(changes)).kind, (await next(changes)).kind], ["present", "synced"]);
  await (await client.get(actor.name)).update({ labels: { fresh: "yes" } });
  assert.equal((await next(changes)).actor?.labels.fresh, "yes");
  await changes.return();
});

test("retries end", async () => {
  const relay = await Relay.start({ retryFor: 50 });
  relay[Symbol.dispose]();
  await assert.rejects(relay.client.whoami(), {
    name: "UnavailableError",
    message: /cannot reach the API at/,
  });
  await assert.rejects(all(relay.client.watch()), hibernal.UnavailableError);
});

test("a signal or closing the client ends calls, and they leave nothing on the signal", async () => {
  const own = new hibernal.Client({ atespace: ATESPACE });
  const controller = new AbortController();
  const { signal } = controller;
  await (await own.get(direct.name, { signal })).exec("true", { signal });
  await until(() => getEventListeners(signal, "abort").length === 0);

  const [aborted, closed] = [direct.events({ follow: true, signal }), own.watch({ name: "nobody" })];
  const ended = assert.rejects(next(aborted), RangeError);
  assert.equal((await next(closed)).kind, "synced");
  controller.abort(new RangeError());
  await ended;
  await assert.rejects(direct.refresh({ signal }), RangeError);
  own.close();
  await assert.rejects(next(closed), hibernal.CancelledError);
  await assert.rejects(own.whoami(), hibernal.CancelledError);
});
