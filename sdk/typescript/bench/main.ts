/**
 * Usage: npm run --silent bench -- [--tiny] IMAGE
 *
 * Times each call of the SDK in turn with the raw RPC that does the same, on the server that
 * $HIBERNAL_CONFIG names. IMAGE has busybox, and serves HTTP on port 80.
 */

import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { parseArgs } from "node:util";

import { Client } from "hibernal";

import { lifecycle, resources, starting } from "./control.js";
import { Bench, drain } from "./harness.js";
import { commands, files, http, journals } from "./workspace.js";

const { values, positionals } = parseArgs({ options: { tiny: { type: "boolean" } }, allowPositionals: true });
const [image] = positionals;
if (!image) throw new Error("usage: npm run bench -- [--tiny] IMAGE");

const atespace = `bench-typescript-${process.pid}`;
const bench = new Bench(values.tiny ?? false);
const client = new Client({ atespace, propagate: () => bench.calls++ });
const limits = { cpuMillicores: 2000, memoryBytes: 1 << 30 };
const containers = [{ name: "main", image, wakeupProbe: { httpGet: { port: 80 } } }];
const scratch = mkdtempSync(join(tmpdir(), "hibernal-bench-"));

await client.atespaces.create(atespace);
try {
  const template = await client.templates.create({
    metadata: { name: "web" },
    containers,
    resources: { limits },
  });
  const actor = await client.launch({ template: "web", policy: { keepSnapshots: 2 } });
  const setting = { bench, client, template, actor, ref: { atespace, name: actor.name }, scratch };
  for (const part of [starting, resources, commands, files, http, journals, lifecycle]) await part(setting);
  console.log(bench.table());
} finally {
  rmSync(scratch, { recursive: true });
  for (const kind of [client.templates, client.tags, client.secrets]) {
    for await (const { metadata } of kind.list()) await kind.delete(metadata!.name, { missingOk: true });
  }
  await drain(client.actors(), (actor) => actor.delete());
  await client.atespaces.delete(atespace);
}
