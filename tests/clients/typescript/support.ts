/** What the tests share. test_typescript.py compiles and runs them, and sets the variables. */

import { once } from "node:events";
import { mkdtempSync, readFileSync } from "node:fs";
import net from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { type Actor, Client, type ClientOptions } from "hibernal";

export const { ATESPACE, IMAGE, LAYOUT, TEMPLATE, HIBERNAL_CONFIG, SCRATCH } = process.env as Record<
  string,
  string
>;
export const SAVED = JSON.parse(readFileSync(HIBERNAL_CONFIG, "utf8"));
export const client = new Client({ atespace: ATESPACE });

/** A running actor with only a guest. */
export const box = (from = client): Promise<Actor> => from.launch({ template: TEMPLATE });

export const scratch = (): string => mkdtempSync(join(SCRATCH, "node-"));

/** Shell code that goes on once a test has written the file. */
export const gate = (path: string): string => `until [ -e ${path} ]; do sleep 0.02; done`;

export const post = (data: string, type = ""): string =>
  `busybox wget -q -O /dev/null --post-data '${data}' 'http://169.254.17.1/events${type && `?type=${type}`}'`;

export async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const list = [];
  for await (const item of items) list.push(item);
  return list;
}

export async function next<T>(items: AsyncIterator<T, void>): Promise<T> {
  const { done, value } = await items.next();
  if (done) throw new Error("the stream has ended");
  return value;
}

/** pytest's limit on the whole file ends it if need be. */
export async function until(condition: () => unknown): Promise<void> {
  while (!(await condition())) await sleep(20);
}

/** A TCP relay to the API, for a test to break, and a client that goes through it. */
export class Relay {
  client!: Client;
  connections = 0;
  /** Replies past this many more bytes are dropped, until the next cut. */
  allowance = Infinity;
  readonly #sockets = new Set<net.Socket>();
  readonly #server = net.createServer({ noDelay: true }, (near) => {
    const [host, port] = SAVED.api.split(":");
    const far = net.connect({ host, port, noDelay: true });
    this.connections++;
    for (const socket of [near, far]) this.#sockets.add(socket.on("error", () => {}));
    near.pipe(far);
    far.on("data", (data) => {
      near.write(data.subarray(0, Math.max(0, this.allowance)));
      this.allowance -= data.length;
    });
  });

  static async start(options: ClientOptions = {}): Promise<Relay> {
    const relay = new Relay();
    await once(relay.#server.listen(0, "127.0.0.1"), "listening");
    const { port } = relay.#server.address() as net.AddressInfo;
    relay.client = new Client({ atespace: ATESPACE, endpoint: `127.0.0.1:${port}`, ...options });
    await relay.client.whoami();
    return relay;
  }

  cut(): void {
    for (const socket of this.#sockets) socket.resetAndDestroy();
    this.#sockets.clear();
    this.allowance = Infinity;
  }

  /** Makes a call whose reply never comes: the connection is reset once `isDone`. */
  async losingReply<T>(call: () => Promise<T>, isDone: () => unknown): Promise<T> {
    this.allowance = 0;
    const [outcome] = await Promise.all([call(), until(isDone).then(() => this.cut())]);
    return outcome;
  }

  [Symbol.dispose](): void {
    this.#server.close();
    this.cut();
  }
}
