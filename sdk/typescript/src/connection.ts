/** The raw clients, and the rules for trying a call again. */

import { setTimeout as sleep } from "node:timers/promises";

import { type Config, type ConfigOptions, loadConfig } from "./config.js";
import { AbortedError, UnavailableError } from "./errors.js";
import { Gateway } from "./gateway.js";
import { Channel, UnreachableError } from "./grpc/channel.js";
import { type Abortable, createStub, type Stub } from "./grpc/stub.js";
import { Control, Hibernal, Workspace } from "./proto.js";
import { type Duration, milliseconds } from "./units.js";

const FIRST_PAUSE_MS = 10;
const LONGEST_PAUSE_MS = 500;
/** A quiet stream that has lasted longer than a failed attempt to connect can was working. */
const SETTLED_MS = 12_000;

export interface ConnectionOptions extends ConfigOptions {
  /** How long a call is retried, and a broken stream reconnects. 30 s by default. */
  retryFor?: Duration | undefined;
  /** Adds a trace context to the headers of each call and request. It runs in the caller's context. */
  propagate?: ((headers: Record<string, string>) => void) | undefined;
  /** Agrees to use the fields that are in preview. */
  preview?: boolean | undefined;
}

/** The API's services, with the client's credentials. They retry nothing. */
export interface Raw {
  readonly control: Stub<typeof Control>;
  readonly hibernal: Stub<typeof Hibernal>;
  readonly workspace: Stub<typeof Workspace>;
}

/** Makes one attempt. It is called anew for each, so it can go on from where the last one got to. */
type Attempt<T> = (raw: Raw, options: Abortable) => T;

export class Connection {
  readonly config: Config;
  readonly channel: Channel;
  readonly raw: Raw;
  readonly gateway = new Gateway(this);
  readonly #retryMs: number;
  readonly #propagate: ConnectionOptions["propagate"];

  constructor(options: ConnectionOptions) {
    this.config = loadConfig(options);
    this.channel = new Channel(this.config);
    this.#retryMs = milliseconds(options.retryFor ?? "30s");
    this.#propagate = options.propagate;
    const fixed = {
      ...(this.config.token && { authorization: `Bearer ${this.config.token}` }),
      ...(options.preview && { "ate-preview-allowed": "true" }),
    };
    const metadata = () => ({ ...this.propagated(), ...fixed });
    this.raw = {
      control: createStub(Control, this.channel, metadata),
      hibernal: createStub(Hibernal, this.channel, metadata),
      workspace: createStub(Workspace, this.channel, metadata),
    };
  }

  propagated(): Record<string, string> {
    const headers = {};
    this.#propagate?.(headers);
    return headers;
  }

  /** For a call that is the same when repeated. */
  repeatable<T>(options: Abortable, attempt: Attempt<Promise<T>>): Promise<T> {
    return this.#call(options, attempt, (error) => this.#isPassing(error, true));
  }

  /** For one that is tried again only if it is known to have done nothing. */
  atMostOnce<T>(options: Abortable, attempt: Attempt<Promise<T>>): Promise<T> {
    return this.#call(options, attempt, (error) => this.#isPassing(error, false));
  }

  /** For one that uses up its data, so that even a refused attempt cannot be made again. */
  onlyOnce<T>(options: Abortable, attempt: Attempt<Promise<T>>): Promise<T> {
    return this.#call(options, attempt, (error) => this.#isReconnecting(error));
  }

  /** Follows a stream, and opens it again when it breaks. */
  async *stream<T>(
    { signal }: Abortable,
    attempt: Attempt<AsyncIterable<T>>,
    isRepeatable = () => true,
  ): AsyncGenerator<T, void> {
    for (let backoff; ;) {
      const start = performance.now();
      try {
        for await (const item of attempt(this.raw, { signal })) {
          backoff = undefined;
          yield item;
        }
        return;
      } catch (error) {
        if (!this.#isPassing(error, isRepeatable())) throw error;
        if (!backoff || performance.now() - start > SETTLED_MS) backoff = new Backoff(this.#retryMs);
        await backoff.after(error, signal);
      }
    }
  }

  close(): void {
    this.channel.close();
    this.gateway.close();
  }

  async #call<T>(
    { signal }: Abortable,
    attempt: Attempt<Promise<T>>,
    isPassing: (error: unknown) => boolean,
  ): Promise<T> {
    for (let backoff; ;) {
      try {
        return await attempt(this.raw, { signal });
      } catch (error) {
        if (!isPassing(error)) throw error;
        await (backoff ??= new Backoff(this.#retryMs)).after(error, signal);
      }
    }
  }

  #isPassing(error: unknown, isRepeatable: boolean): boolean {
    if (error instanceof UnreachableError) return this.#isReconnecting(error);
    return error instanceof AbortedError || (isRepeatable && error instanceof UnavailableError);
  }

  /** A server that was there may be restarting. One that never was is better reported at once. */
  #isReconnecting(error: unknown): boolean {
    return error instanceof UnreachableError && this.channel.hasConnected;
  }
}

class Backoff {
  readonly #deadline: number;
  #pauseMs = FIRST_PAUSE_MS;

  constructor(budgetMs: number) {
    this.#deadline = performance.now() + budgetMs;
  }

  /** Waits, or throws the error once the time is up. */
  async after(error: unknown, signal: AbortSignal | undefined): Promise<void> {
    if (performance.now() >= this.#deadline) throw error;
    await pause(this.#pauseMs * (0.5 + Math.random()), signal);
    this.#pauseMs = Math.min(1.5 * this.#pauseMs, LONGEST_PAUSE_MS);
  }
}

export async function pause(ms: number, signal: AbortSignal | undefined): Promise<void> {
  await sleep(ms, undefined, { signal }).catch(() => signal?.throwIfAborted());
}

export async function collect<T>(items: AsyncIterable<T>): Promise<T[]> {
  const all = [];
  for await (const item of items) all.push(item);
  return all;
}
