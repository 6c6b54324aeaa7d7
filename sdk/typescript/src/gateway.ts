/** HTTP to actors. The global `fetch` cannot be given a CA, so this speaks its types over node:http. */

import type { Agent, IncomingMessage, request, RequestOptions } from "node:http";
import { networkInterfaces } from "node:os";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";

import { bareHost } from "./config.js";
import type { Connection } from "./connection.js";
import { ConfigError, InvalidArgumentError, UnavailableError } from "./errors.js";
import { API_NAME, tlsOptions } from "./grpc/channel.js";
import type { Abortable } from "./grpc/stub.js";
import type { Ref } from "./scope.js";

const GATEWAY_NAME = "atenet-router.ate-system.svc";
/** Under the two minutes after which the gateway may close an idle connection. */
const AGENT_OPTIONS = { keepAlive: true, timeout: 60_000 };
const WITHOUT_BODY = new Set([204, 205, 304]);

export interface FetchOptions extends Pick<RequestInit, "method" | "headers" | "body">, Abortable {
  /** 80 by default. */
  port?: number | undefined;
  /** A body to send as JSON. The method is then POST by default. */
  json?: unknown;
}

interface Route {
  request: typeof request;
  options: RequestOptions & { agent: Agent };
}

export class Gateway {
  readonly #connection: Connection;
  #route: Route | undefined;

  constructor(connection: Connection) {
    this.#connection = connection;
  }

  async fetch(actor: Ref, path: string, init: FetchOptions): Promise<Response> {
    if (!path.startsWith("/")) throw new InvalidArgumentError(`"${path}" is not a path; begin it with /`);
    const { signal, port = 80, json } = init;
    const { channel, config } = this.#connection;
    const given = new Headers(init.headers);
    const body = await encode(init, given);
    // Node would send a DELETE's body with neither.
    if (body instanceof Uint8Array) given.set("content-length", `${body.length}`);
    else if (body && !given.has("content-length")) given.set("transfer-encoding", "chunked");
    const headers = {
      ...this.#connection.propagated(),
      ...Object.fromEntries(given),
      ...(config.token && { "hibernal-token": config.token }),
      "ate-target-actor": `${actor.atespace}/${actor.name}`,
      "hibernal-port": port,
    };
    const method = init.method ?? (json === undefined ? "GET" : "POST");
    const { pathname, search } = new URL(`http://actor${path}`);
    const route = this.#route ?? (await this.#find(init));
    channel.throwIfClosed();
    const request = route.request({ ...route.options, method, path: pathname + search, headers, signal });
    try {
      const reply = await new Promise<IncomingMessage>((resolve, reject) => {
        request.on("response", resolve).on("error", reject);
        request.on("upgrade", (_, socket) => {
          socket.destroy();
          reject(new Error("the actor switched protocols"));
        });
        if (body instanceof Readable) pipeline(body, request).catch(reject);
        else request.end(body);
      });
      return toResponse(reply, request.method, init);
    } catch (cause) {
      request.destroy();
      signal?.throwIfAborted();
      channel.throwIfClosed();
      throw new UnavailableError(`${method} ${pathname} failed: ${(cause as Error).message}`, { cause });
    }
  }

  close(): void {
    this.#route?.options.agent.destroy();
  }

  async #find(options: Abortable): Promise<Route> {
    const { channel, config } = this.#connection;
    const url = await this.#url(options);
    const isSecure = url.protocol === "https:";
    if (!isSecure && !config.token) {
      throw new ConfigError(`the gateway at ${url} has no TLS, so it cannot see a certificate; use a token`);
    }
    // It has the same certificate as the API: the installation's own, or the operator's.
    const name = isSecure ? await channel.serverName(options.signal) : undefined;
    const tls = name && tlsOptions(config, name === API_NAME ? GATEWAY_NAME : name);
    const { Agent, request } = isSecure ? await import("node:https") : await import("node:http");
    const agent = new Agent({ ...AGENT_OPTIONS, ...tls });
    return (this.#route ??= { request, options: { agent, host: bareHost(url), port: url.port } });
  }

  async #url(options: Abortable): Promise<URL> {
    const { config } = this.#connection;
    const text =
      config.gateway ||
      (await this.#connection.repeatable(options, (raw, call) => raw.hibernal.signIn({}, call))).gateway;
    if (!/^https?:\/\//.test(text) || !URL.canParse(text)) {
      throw new ConfigError(`the gateway's address "${text}" is not an http: or https: URL`);
    }
    const url = new URL(text);
    if (["0.0.0.0", "[::]"].includes(url.hostname)) url.hostname = config.api.hostname;
    // Whatever has that port on this machine would be sent the token, with no certificate to check.
    if (url.protocol === "http:" && isThisMachine(url) && !isThisMachine(config.api)) {
      throw new ConfigError(
        `the gateway of the server at ${config.api.host} listens only on its loopback (${url.host}); ` +
          "start the server with --gateway-addr",
      );
    }
    return url;
  }
}

/** `URL` has put an address in its one normal form. */
function isThisMachine({ hostname }: URL): boolean {
  const own = Object.values(networkInterfaces()).flatMap((addresses) => addresses ?? []);
  return (
    /^((.+\.)?localhost\.?|127(\.\d+){3}|0\.0\.0\.0|\[::(1|ffff:7f..:\w+)?\])$/.test(hostname) ||
    own.some(({ address }) => hostname === address || hostname === `[${address}]`)
  );
}

/** Adds the body's type to `headers`, unless they have one. */
async function encode(
  { body, json }: FetchOptions,
  headers: Headers,
): Promise<Uint8Array | Readable | undefined> {
  const setType = (type: string | null) =>
    type && !headers.has("content-type") && headers.set("content-type", type);
  if (json !== undefined) {
    setType("application/json");
    return Buffer.from(JSON.stringify(json));
  }
  if (body === undefined || body === null) return undefined;
  if (body instanceof Uint8Array) return body;
  if (typeof body === "object" && Symbol.asyncIterator in body) return Readable.from(body);
  // The rest are sent whole, since some servers need a length.
  const encoded = new Response(body);
  setType(encoded.headers.get("content-type"));
  return new Uint8Array(await encoded.arrayBuffer());
}

function toResponse(reply: IncomingMessage, method: string, options: Abortable): Response {
  const { statusCode: status = 0, statusMessage: statusText } = reply;
  const headers = new Headers();
  for (const [name, values = []] of Object.entries(reply.headersDistinct)) {
    for (const value of values) headers.append(name, value);
  }
  if (method !== "HEAD" && !WITHOUT_BODY.has(status)) {
    return new Response(toWeb(reply, options), { status, statusText, headers });
  }
  reply.resume();
  return new Response(null, { status, statusText, headers });
}

/** It reads ahead, so that a short body that nobody reads still frees its connection. */
function toWeb(reply: IncomingMessage, { signal }: Abortable): ReadableStream<Uint8Array> {
  const pieces: AsyncIterator<Uint8Array> = reply[Symbol.asyncIterator]();
  const source = {
    async pull(controller: ReadableStreamDefaultController<Uint8Array>) {
      const { done, value } = await pieces.next().catch((cause: unknown) => {
        signal?.throwIfAborted();
        throw new UnavailableError("the reply was cut short", { cause });
      });
      if (done) controller.close();
      else controller.enqueue(value);
    },
    cancel: () => void reply.destroy(),
  };
  return new ReadableStream(source, new ByteLengthQueuingStrategy({ highWaterMark: 64 << 10 }));
}
