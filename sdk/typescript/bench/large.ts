/**
 * Usage: node large.js VERB ARGUMENT...
 *
 * One step of scripts/bench-large, on the server that $HIBERNAL_CONFIG names. Prints as JSON how long the
 * step took, and its result, which the caller checks.
 */

import { createHash } from "node:crypto";

import { Client } from "hibernal";

const client = new Client();
let seconds = 0;

async function timed<T>(step: () => Promise<T>): Promise<T> {
  const start = performance.now();
  const result = await step();
  seconds = (performance.now() - start) / 1000;
  return result;
}

const VERBS: Record<string, (...words: string[]) => Promise<unknown>> = {
  async list(atespace) {
    const uids: string[] = [];
    await client.whoami();
    await timed(async () => {
      for await (const actor of client.within(atespace).actors()) uids.push(actor.uid);
    });
    return uids;
  },

  async upload(name, from, path) {
    const { files } = await client.get(name);
    await timed(() => files.upload(from, path));
  },

  async download(name, path, to) {
    const { files } = await client.get(name);
    await timed(() => files.download(path, to));
  },

  async exec(name, command, size) {
    const actor = await client.get(name);
    const { stdoutBytes } = await timed(() => actor.exec(command, { check: true, maxOutput: Number(size) }));
    return createHash("sha256").update(stdoutBytes).digest("hex");
  },
};

const [verb = "", ...words] = process.argv.slice(2);
const step = VERBS[verb];
if (step?.length !== words.length) throw new Error("usage: node large.js VERB ARGUMENT...");
const result = await step(...words);
console.log(JSON.stringify({ seconds, result }));
