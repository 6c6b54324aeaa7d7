import assert from "node:assert/strict";
import { test } from "node:test";

import * as hibernal from "hibernal";
import { ActorState } from "hibernal/proto";

import { all, ATESPACE, box, client, gate, IMAGE, LAYOUT, next, post, TEMPLATE } from "./support.js";

const limits = { cpuMillicores: "500m", memoryBytes: "0.25Gi" };

test("an imported image becomes a template, whose actors serve HTTP", async () => {
  const [image] = await client.images.load(LAYOUT, { name: "localhost/loaded" });
  const template = await client.templates.create({
    metadata: { name: "web" },
    containers: [{ name: "main", image: "localhost/loaded", wakeupProbe: { httpGet: { port: 80 } } }],
    resources: { limits },
    policy: { suspendAfter: "1h30m", keepSnapshots: 2 },
  });
  assert.ok(template.status?.goldenSnapshotStatus?.goldenTag);
  assert.equal(template.containers[0].image, image);
  assert.equal(template.resources?.limits?.memoryBytes, 256n << 20n);
  assert.equal(template.policy?.suspendAfter?.seconds, 5400n);
  await assert.rejects(client.templates.create(template), hibernal.AlreadyExistsError);
  assert.deepEqual((await client.templates.create(template, { existOk: true })).metadata, template.metadata);

  await using actor = await client.launch({ template: "web" });
  await actor.suspend();
  assert.equal(await (await actor.fetch("/")).text(), "ok\n");
  assert.equal((await actor.fetch("/missing")).status, 404);
  const link = new URL(await actor.link({ lifetime: "5m" }));
  assert.equal(link.hostname, `${actor.name}.${ATESPACE}.localhost`);
});

test("a request keeps its method, body, headers and trace context, and its reply is a stream", async () => {
  const traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
  const propagate = (headers: object) => Object.assign(headers, { traceparent });
  await using actor = await box(new hibernal.Client({ atespace: ATESPACE, propagate }));
  const echo = `#!/bin/sh
    printf 'Content-Type: text/plain\\r\\nSet-Cookie: a=1\\r\\nSet-Cookie: b=2\\r\\n\\r\\n'
    echo "$REQUEST_METHOD $QUERY_STRING $CONTENT_TYPE $HTTP_X_MINE $HTTP_TRACEPARENT \
$(head -c $CONTENT_LENGTH)"
    ${gate("/go")}`;
  await actor.files.write("/site/cgi-bin/echo", echo, { mode: 0o755 });
  await actor.exec("busybox httpd -p 8000 -h /site", { check: true });

  const reply = await actor.fetch("/cgi-bin/echo?q=é", {
    port: 8000,
    json: ["é"],
    headers: { "x-mine": "1" },
  });
  assert.deepEqual(reply.headers.getSetCookie(), ["a=1", "b=2"]);
  const reader = reply.body!.getReader();
  const line = Buffer.from((await reader.read()).value).toString();
  assert.equal(line, `POST q=%C3%A9 application/json 1 ${traceparent} ["é"]\n`);
  await actor.files.write("/go", "");
  assert.ok((await reader.read()).done);
  await assert.rejects(actor.fetch("http://127.0.0.1/"), hibernal.InvalidArgumentError);
});

test("a bad manifest or a failed golden build says why", async () => {
  const main = { name: "main", image: IMAGE, command: ["false"], wakeupProbe: { tcpSocket: { port: 80 } } };
  const manifest = { metadata: { name: "bad" }, containers: [main], resources: { limits } };
  for (const [fields, message] of [
    [{ policy: { suspendAfter: "5" } }, /"5" is not a duration/],
    [{ resources: { limits: { memory_bytes: "512m" } } }, /"512m" is not a size/],
    [{ containerz: [] }, /containerz/],
  ] as const) {
    const created = client.templates.create({ ...manifest, ...(fields as object) });
    await assert.rejects(created, { name: "InvalidArgumentError", message });
  }
  await assert.rejects(client.templates.create(manifest), hibernal.GoldenFailedError);
  await client.templates.delete("bad");
  await assert.rejects(client.templates.delete("bad"), { name: "NotFoundError", code: "NOT_FOUND" });
  await client.templates.delete("bad", { missingOk: true });
});

test("a launch carries labels, parameters, a policy, an allow-list and secrets", async () => {
  await client.secrets.set("key", "old", { grant: ["friends"] });
  assert.deepEqual((await client.secrets.set("key", "new\n")).grantedAtespaces, ["friends"]);
  assert.deepEqual(
    (await all(client.secrets.list())).map((it) => it.metadata?.name),
    ["key"],
  );
  await using actor = await client.launch({
    image: IMAGE,
    memory: "256Mi",
    labels: { run: "7", old: "x" },
    parameters: { task: "sört" },
    policy: { suspendAfter: "5m", onCrash: "recover", onNodeLoss: "fail_over" },
    allow: ["API.example", "tcp://git.example:22"],
    secrets: [{ secret: "key", host: "api.example", env: "KEY" }],
  });
  assert.equal(actor.record.policy?.suspendAfter?.seconds, 300n);
  assert.deepEqual(JSON.parse(await actor.files.readText("/.hibernal/actor/parameters.json")), {
    task: "sört",
  });
  assert.equal((await actor.exec("echo $KEY")).stdout, "injected-by-hibernal\n");

  const ref = { atespace: ATESPACE, name: actor.name };
  const [https, http, tcp] = (await client.raw.control.getActorEgressPolicy({ actor: ref, name: "default" }))
    .rules;
  const { header, prefix, credentialUri } = https.https!.effects!.replaceHeaders[0];
  const uri = `ate-secret://hibernal.local/${ATESPACE}/key`;
  assert.deepEqual([header, prefix, credentialUri], ["authorization", "Bearer ", uri]);
  assert.deepEqual([http.http?.hostnames, http.http?.effects], [["api.example"], undefined]);
  assert.deepEqual(tcp.tcp?.ports?.numbers, [22]);
  await actor.exec("busybox nslookup api.example; busybox nslookup other.example");
  let decisions = "";
  for await (const { text } of actor.logs({ source: "egress", follow: true })) {
    decisions += text;
    if (decisions.includes("api.example") && decisions.includes("other.example")) break;
  }
  assert.match(decisions, /allow dns api\.example/);
  assert.match(decisions, /deny dns other\.example/);

  await Promise.all([
    actor.update({ labels: { old: null, a: "1" } }),
    actor.update({ labels: { b: "2" }, policy: { freezeAfter: 90_000 } }),
  ]);
  assert.deepEqual((await actor.refresh()).labels, { run: "7", a: "1", b: "2" });
  assert.equal(actor.record.policy?.freezeAfter?.seconds, 90n);
  await client.secrets.delete("key");
});

test("a launch that makes no sense is refused", async () => {
  for (const spec of [
    {},
    { template: TEMPLATE, image: IMAGE },
    { template: TEMPLATE, memory: "1Gi" },
    { template: TEMPLATE, allow: ["example.com/path"] },
    { template: TEMPLATE, allow: ["a.example:1", "tcp://a.example:1"] },
    { template: TEMPLATE, secrets: [{ secret: "key", host: "*" }] },
    { template: TEMPLATE, policy: { onCrash: "retry" } },
    { template: TEMPLATE, policy: { suspendAfter: -1 } },
    { template: TEMPLATE, name: "Not A Label" },
  ]) {
    await assert.rejects(client.launch(spec as hibernal.LaunchSpec), hibernal.InvalidArgumentError);
  }
});

test("an actor is checkpointed, rolled back, forked, tagged and held", async () => {
  await using actor = await client.launch({ template: TEMPLATE, policy: { keepSnapshots: 5 } });
  await actor.files.write("/note", "first");
  const generation = await actor.checkpoint();
  await actor.files.write("/note", "second");
  // They overlap, so all but one are ABORTED at first.
  const [[twin, named], tag] = await Promise.all([
    actor.fork([{ parameters: { seed: "1" } }, "named"]),
    actor.tag("second"),
    actor.checkpoint(),
  ]);
  assert.deepEqual([twin.state, twin.parameters, named.name], ["suspended", { seed: "1" }, "named"]);
  assert.equal(await twin.files.readText("/note"), "second");
  await using copy = await client.launch({ tag: "second" });
  assert.equal(await copy.files.readText("/note"), "second");
  assert.equal((await client.tags.get("second")).metadata?.uid, tag.metadata?.uid);

  assert.equal((await actor.rollBack(generation)).state, "suspended");
  assert.equal(await actor.files.readText("/note"), "first");
  assert.equal((await actor.hold("1m")).record.status?.holds[0].name, "sdk");
  assert.equal((await actor.suspend({ durable: true })).state, "suspended");
  assert.equal((await actor.resume()).tier, "running");
  await actor.files.remove("/note");
  assert.ok(await (await actor.revert()).files.exists("/note"));
});

test("a handle deletes its own actor, and never a later one of that name", async () => {
  let first;
  {
    await using actor = await client.launch({ template: TEMPLATE, name: "reused" });
    first = actor;
  }
  await assert.rejects(client.get("reused"), hibernal.NotFoundError);
  await assert.rejects(first.files.exists("/"), hibernal.NotFoundError);
  await using second = await client.launch({ template: TEMPLATE, name: "reused" });
  await first.delete();
  assert.equal((await client.get(`${ATESPACE}/reused`)).uid, second.uid);
  for (const call of [() => first.resume(), () => first.hold(0), () => first.refresh()]) {
    await assert.rejects(call, hibernal.NotFoundError);
  }
  assert.equal(first.record.metadata?.uid, first.uid);
});

test("`await using` deletes only what a launch or a fork gave", async () => {
  const labels = { owned: "yes" };
  const [{ actor }] = await all(client.launchMany([{ template: TEMPLATE, labels }]));
  {
    await using launched = actor!;
    await using _forked = (await launched.fork())[0];
    {
      await using _got = await client.get(launched.name);
      for await (await using _listed of client.actors({ labels }));
      for await (const change of client.watch({ labels })) {
        await using watched = change.actor;
        if (!watched) break;
      }
    }
    assert.equal((await all(client.actors({ labels }))).length, 2);
  }
  assert.deepEqual(await all(client.actors({ labels })), []);
});

test("many are launched, listed over pages, and deleted", async () => {
  const labels = { batch: "1" };
  const specs = [TEMPLATE, "missing", TEMPLATE].map((template) => ({ template, labels }));
  const outcomes = (await all(client.launchMany(specs))).sort((a, b) => a.index - b.index);
  const seen = outcomes.map(({ actor, error }) => actor?.state ?? error?.code);
  assert.deepEqual(seen, ["running", "FAILED_PRECONDITION", "running"]);

  // A page holds about 3 MiB.
  await outcomes[0].actor!.update({ annotations: { padding: "x".repeat(250_000) } });
  await outcomes[0].actor!.fork(14);
  const { nextPageToken } = await client.raw.control.listActors({ atespace: ATESPACE });
  assert.ok(nextPageToken);
  assert.equal(new Set((await all(client.actors({ labels }))).map(({ uid }) => uid)).size, 16);
  await assert.rejects(client.deleteActors({}), hibernal.InvalidArgumentError);
  assert.equal((await client.deleteActors(labels)).filter(({ error }) => !error).length, 16);
  assert.deepEqual(await all(client.actors({ labels })), []);
});

test("a job is followed to its end", async () => {
  const command = `echo begun; ${post('{"done": 1}', "step")}; ${gate("/go")}; ${post("last")}; exit 3`;
  await using job = await client.launch({ image: IMAGE, command });
  const events = job.events({ follow: true });
  const first = await next(events);
  assert.deepEqual([first.id, first.type, first.json()], [1, "step", { done: 1 }]);
  await assert.rejects(job.wait({ timeout: 20 }), hibernal.DeadlineExceededError);
  const [code] = await Promise.all([job.wait({ timeout: "60d" }), job.files.write("/go", "")]);
  assert.equal(code, 3);
  assert.equal((await job.waitFor("suspended")).record.status?.state, ActorState.SUSPENDED);
  assert.deepEqual(
    (await all(job.logs())).map(({ text }) => text),
    ["begun\n"],
  );
  assert.deepEqual(
    (await all(job.events({ after: 1 }))).map(({ data }) => data),
    ["last"],
  );
  assert.equal((await next(events)).id, 2);
  await job.delete();
  assert.deepEqual(await all(events), []);
});

test("a wait that cannot end well throws", async () => {
  await client.templates.create({
    metadata: { name: "fragile" },
    containers: [{ name: "main", image: IMAGE, command: ["sh", "-c", `${gate("/go")}; sleep 0.1; exit 9`] }],
    resources: { limits },
    snapshotConfig: { goldenSnapshotConfig: { mode: "GOLDEN_SNAPSHOT_MODE_DISABLED" } },
  });
  const actor = await client.launch({ template: "fragile" });
  await assert.rejects(actor.wait(), /no container that runs to completion/);
  const crashed = (error: unknown) =>
    error instanceof hibernal.ActorCrashedError && error.crash?.exitCode === 9;
  // The crash may cut the write's reply.
  const crash = actor.files.write("/go", "").catch(() => {});
  await Promise.all([assert.rejects(actor.waitFor("suspended"), crashed), crash]);
  await actor.delete();
  await assert.rejects(actor.waitFor("running"), hibernal.NotFoundError);
});

test("atespaces are made, used and deleted", async () => {
  const name = `${ATESPACE}-other`;
  await client.atespaces.create(name);
  await client.atespaces.create(name, { existOk: true });
  assert.ok((await all(client.atespaces.list())).some(({ metadata }) => metadata?.name === name));
  assert.deepEqual(await all(client.within(name).templates.list()), []);
  await client.atespaces.delete(name);
  await assert.rejects(client.atespaces.get(name), hibernal.NotFoundError);
});
