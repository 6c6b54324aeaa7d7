/** One HTTP/2 connection at a time. It is made when needed, and keeps the program alive only during calls. */

import { once } from "node:events";
import http2, { type ClientHttp2Session, type ClientHttp2Stream, type OutgoingHttpHeaders } from "node:http2";
import { isIP } from "node:net";
import tls from "node:tls";

import { bareHost, type Config } from "../config.js";
import { CancelledError, ConfigError, UnavailableError } from "../errors.js";

/** The name in the certificate that an installation makes for itself, whatever address is dialled. */
export const API_NAME = "api.ate-system.svc";
const CONNECT_TIMEOUT_MS = 10_000;
/** Calls have no deadline, as an import may rightly take long; pings notice a dead server. */
const PING_INTERVAL_MS = 15_000;
const MISSED_PINGS = 2;
/** Node's 64 KiB would make a transfer wait for a round trip after each 64 KiB. */
const WINDOW_BYTES = 8 << 20;
const SESSION_OPTIONS = {
  settings: { initialWindowSize: WINDOW_BYTES, maxFrameSize: 1 << 20, enablePush: false },
  // In MiB. Past Node's 10, which a few uploads at once reach, it would refuse replies.
  maxSessionMemory: 4096,
};

/** No connection could be made, so nothing was sent. */
export class UnreachableError extends UnavailableError {
  override name = "UnavailableError";
}

class DistrustError extends ConfigError {
  override name = "ConfigError";
}

/** The options with which TLS accepts only a certificate for `name`. */
export function tlsOptions(config: Config, name: string): tls.ConnectionOptions {
  return {
    ...config.tls,
    servername: isIP(name) ? "" : name,
    rejectUnauthorized: true,
    checkServerIdentity: (_, certificate) => tls.checkServerIdentity(name, certificate),
  };
}

export class Channel {
  hasConnected = false;
  readonly #config: Config;
  readonly #links = new Set<Link>();
  readonly #closing = new AbortController();
  #link: Link | undefined;
  #dialling: Promise<Link> | undefined;

  constructor(config: Config) {
    this.#config = config;
  }

  async open(headers: OutgoingHttpHeaders, signal: AbortSignal | undefined): Promise<ClientHttp2Stream> {
    let link = this.#link;
    while (!link?.isUsable) link = await this.#connect(signal);
    return link.request(headers, signal);
  }

  /** The name that the server's certificate was found to have. */
  async serverName(signal: AbortSignal | undefined): Promise<string> {
    return (this.#link ?? (await this.#connect(signal))).serverName;
  }

  throwIfClosed(): void {
    this.#closing.signal.throwIfAborted();
  }

  close(): void {
    this.#closing.abort(new CancelledError("the client is closed"));
    for (const link of this.#links) link.session.destroy();
  }

  /** Callers share one attempt, which a caller that gives up leaves to the others. */
  #connect(signal: AbortSignal | undefined): Promise<Link> {
    signal?.throwIfAborted();
    this.throwIfClosed();
    const dialling = (this.#dialling ??= this.#dial().finally(() => (this.#dialling = undefined)));
    return new Promise((resolve, reject) => {
      const abort = () => reject(signal?.reason);
      signal?.addEventListener("abort", abort);
      dialling.then(resolve, reject).finally(() => signal?.removeEventListener("abort", abort));
    });
  }

  /** The server shows its own certificate or the operator's by the name asked for; a CA may be for either. */
  async #dial(): Promise<Link> {
    const { api, serverName, tls } = this.#config;
    if (serverName || !tls.ca) return this.#dialAs(serverName || bareHost(api));
    return this.#dialAs(API_NAME).catch((error: unknown) => {
      if (error instanceof DistrustError) return this.#dialAs(bareHost(api));
      throw error;
    });
  }

  async #dialAs(name: string): Promise<Link> {
    const { api } = this.#config;
    const address = { host: bareHost(api), port: Number(api.port || 443), ALPNProtocols: ["h2"] };
    const socket = tls.connect({ ...address, ...tlsOptions(this.#config, name) });
    const session = http2.connect(api, { ...SESSION_OPTIONS, createConnection: () => socket });
    const link = new Link(session, name);
    this.#links.add(link);
    session.once("close", () => this.#links.delete(link));
    const timer = setTimeout(() => session.destroy(new Error("it did not answer")), CONNECT_TIMEOUT_MS);
    try {
      await Promise.race([once(session, "remoteSettings"), once(session, "close")]);
      if (!link.isUsable) throw new Error("it closed the connection");
    } catch (cause) {
      this.throwIfClosed();
      const { message, code } = cause as NodeJS.ErrnoException;
      const why = `the API at ${api.host}: ${message || code}`;
      throw socket.authorizationError
        ? new DistrustError(`cannot trust ${why}; check the address, and give its CA as \`caFile\``)
        : new UnreachableError(`cannot reach ${why}; check that \`hibernal up\` is running there`, { cause });
    } finally {
      clearTimeout(timer);
    }
    session.setLocalWindowSize(4 * WINDOW_BYTES);
    session.unref();
    this.hasConnected = true;
    return (this.#link = link);
  }
}

class Link {
  #streams = 0;
  #wasUsed = true;
  #unansweredPings = 0;

  constructor(
    readonly session: ClientHttp2Session,
    readonly serverName: string,
  ) {
    const timer = setInterval(() => this.#check(), PING_INTERVAL_MS).unref();
    session.once("close", () => clearInterval(timer));
    // Each stream reports the error for itself.
    session.on("error", () => {});
  }

  get isUsable(): boolean {
    return !this.session.closed && !this.session.destroyed;
  }

  request(headers: OutgoingHttpHeaders, signal: AbortSignal | undefined): ClientHttp2Stream {
    const stream = this.session.request(headers, { signal });
    this.#wasUsed = true;
    if (this.#streams++ === 0) this.session.ref();
    return stream.once("close", () => --this.#streams === 0 && this.session.unref());
  }

  #check(): void {
    if (this.session.destroyed) return;
    // An idle connection is not kept, so that a client that is merely dropped leaks nothing.
    if (this.#streams === 0 && !this.#wasUsed) return this.session.close();
    this.#wasUsed = false;
    if (this.#unansweredPings++ === MISSED_PINGS)
      return this.session.destroy(new Error("it has gone silent"));
    this.session.ping((error) => error || (this.#unansweredPings = 0));
  }
}
