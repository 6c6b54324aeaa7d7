import assert from "node:assert/strict";
import dns from "node:dns";
import { once } from "node:events";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { dirname } from "node:path";
import { test } from "node:test";

import { Client, ConfigError, PermissionDeniedError, UnauthenticatedError } from "hibernal";

import { box, client, HIBERNAL_CONFIG, SAVED, scratch } from "./support.js";

const token = readFileSync(SAVED.token_file, "utf8").trim();

function file(text: string, path = `${scratch()}/file`): string {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, text);
  return path;
}

/** As `hibernal login` saves it, with what an editor on Windows would add. */
async function login(user: string, directory: string): Promise<void> {
  const { bearer } = await client.raw.hibernal.createToken({ user });
  const settings = { ...SAVED, token_file: file(`\ufeff${bearer}\r\n`) };
  file(`\ufeff${JSON.stringify(settings)}\r\n`, `${directory}/hibernal/client.json`);
}

test("the settings are found where the command line finds them", async (t) => {
  const [home, xdg, before] = [scratch(), scratch(), { ...process.env }];
  t.after(() => void (process.env = before));
  await login("at-home", `${home}/.config`);
  await login("in-xdg", xdg);
  const user = async (variables: object) => {
    Object.assign(process.env, variables);
    return (await new Client().whoami()).user;
  };
  assert.equal(await user({ HIBERNAL_CONFIG: "", HOME: home, XDG_CONFIG_HOME: "relative" }), "at-home");
  await assert.rejects(new Client().atespaces.create("not-mine"), PermissionDeniedError);
  assert.equal(await user({ XDG_CONFIG_HOME: xdg }), "in-xdg");
  assert.equal(await user({ HIBERNAL_CONFIG }), "");
});

test("options take the place of the file, and the server says where its gateway is", async () => {
  const own = new Client({ config: "/missing", endpoint: SAVED.api, caFile: SAVED.ca_file, token });
  await using actor = await box();
  const reply = await (await own.get(`${actor}`)).fetch("/");
  assert.deepEqual([reply.status, /port 80/.test(await reply.text())], [503, true]);
  await assert.rejects(new Client({ token: "wrong" }).whoami(), UnauthenticatedError);
});

test("the saved gateway gets every kind of body", async (t) => {
  // A stand-in for the gateway, as busybox reads only the body of a POST, and only with a length.
  const echo = createServer((request, reply) => request.pipe(reply)).listen(0, "127.0.0.1");
  t.after(() => void echo.close());
  await once(echo, "listening");
  const gateway = `http://127.0.0.1:${(echo.address() as AddressInfo).port}`;
  using own = new Client({ config: file(JSON.stringify({ ...SAVED, gateway })) });
  await using launched = await box();
  const actor = await own.get(`${launched}`);
  const blob = new Blob(["a=1"]);
  for (const body of ["a=1", Buffer.from("a=1"), new URLSearchParams({ a: "1" }), blob, blob.stream()]) {
    assert.equal(await (await actor.fetch("/", { method: "DELETE", body })).text(), "a=1");
  }
});

test("a remote server's loopback is not taken for this machine's", async (t) => {
  // A stand-in for DNS, so that the server has a name that is not this machine's.
  const { lookup } = dns;
  t.mock.method(dns, "lookup", (_: string, ...rest: [never]) => lookup("127.0.0.1", ...rest));
  const api = SAVED.api.replace("127.0.0.1", "hibernal.example");
  const { port } = new URL(SAVED.gateway);
  await using launched = await box();
  for (const host of ["127.0.0.1", "localhost", "[::1]", "[::ffff:127.0.0.1]", undefined]) {
    const gateway = host && `http://${host}:${port}`;
    using own = new Client({ config: file(JSON.stringify({ ...SAVED, api, gateway })) });
    const message = /listens only on its loopback.*--gateway-addr/;
    await assert.rejects((await own.get(`${launched}`)).fetch("/"), { name: "ConfigError", message });
  }
});

test("bad settings are explained", async () => {
  for (const [options, message] of [
    [{ config: "/missing" }, /cannot read .*\/missing.*hibernal up/],
    [{ config: SAVED.token_file }, /^\S+ is not a client.json from `hibernal up`$/],
    [{ config: file("null") }, /is not a client.json/],
    [{ endpoint: `https://${SAVED.api}` }, /HOST:PORT/],
    [{ endpoint: SAVED.api, caFile: SAVED.ca_file }, /needs `token`/],
    [{ token: "two words" }, /the token and nothing else/],
    [{ caFile: SAVED.token_file }, /no PEM certificate/],
    [{ certFile: SAVED.ca_file }, /no PEM private key/],
  ] as const) {
    assert.throws(() => new Client(options), { name: "ConfigError", message });
  }
  await assert.rejects(new Client({ config: "/missing", endpoint: SAVED.api, token }).whoami(), ConfigError);
  const misnamed = file(JSON.stringify({ ...SAVED, server_name: "other.example" }));
  await assert.rejects(new Client({ config: misnamed }).whoami(), /cannot trust/);
});
