import { Actor } from "./actor.js";
import { collect, Connection, type ConnectionOptions, type Raw } from "./connection.js";
import { type StatusError, UnavailableError } from "./errors.js";
import { statusError } from "./grpc/status.js";
import type { Abortable } from "./grpc/stub.js";
import { Images } from "./images.js";
import { changes } from "./journal.js";
import { launchRequest, type LaunchSpec, type Strings } from "./launch.js";
import * as proto from "./proto.js";
import { Atespaces, Secrets, Tags, Templates } from "./resources.js";
import { Scope } from "./scope.js";
import { toWord, type Word } from "./units.js";

export interface ClientOptions extends ConnectionOptions {
  /** Where every call works. By default the one made for you at sign-in, or else `default`. */
  atespace?: string | undefined;
}

/** What came of one actor in a call about many. `index` is its place in the request. */
export type Outcome = { index: number; name: string } & (
  { actor: Actor; error?: undefined } | { actor?: undefined; error: StatusError }
);

export interface WatchOptions extends Abortable {
  name?: string | undefined;
  labels?: Strings | undefined;
  /** The revision of the last change seen. Without it, each actor first comes as `present`. */
  after?: number | undefined;
}

export type Change = { revision: number } & (
  | { kind: Exclude<Word<typeof proto.ChangeKind>, "synced">; actor: Actor }
  | { kind: "synced"; actor?: undefined }
);

/** It connects at the first call, and keeps a program alive only while a call is open. */
export class Client implements Disposable {
  readonly atespaces: Atespaces;
  readonly templates: Templates;
  readonly images: Images;
  readonly secrets: Secrets;
  readonly tags: Tags;
  readonly raw: Raw;
  readonly #connection: Connection;
  readonly #scope: Scope;

  constructor(options?: ClientOptions);
  /** @internal */
  constructor(options: ClientOptions, connection: Connection);
  constructor(options: ClientOptions = {}, connection = new Connection(options)) {
    this.#connection = connection;
    this.#scope = new Scope(connection, options.atespace);
    this.atespaces = new Atespaces(this.#scope);
    this.templates = new Templates(this.#scope);
    this.images = new Images(connection);
    this.secrets = new Secrets(this.#scope);
    this.tags = new Tags(this.#scope);
    this.raw = connection.raw;
  }

  /** A client for another atespace, on the same connection. */
  within(atespace: string): Client {
    return new Client({ atespace }, this.#connection);
  }

  whoami(options: Abortable = {}): Promise<proto.SignInResponse> {
    return this.#connection.repeatable(options, (raw, call) => raw.hibernal.signIn({}, call));
  }

  /** Creates an actor, and gives it running. */
  async launch(spec: LaunchSpec, options: Abortable = {}): Promise<Actor> {
    const request = launchRequest(spec, await this.#scope.home(options));
    return this.#actor(
      await this.#connection.repeatable(options, (raw, call) => raw.hibernal.launchActor(request, call)),
      { isOwned: true },
    );
  }

  /** Up to 10,000 launches, each waiting for room. Those that have not begun when the loop ends never do. */
  async *launchMany(specs: Iterable<LaunchSpec>, options: Abortable = {}): AsyncGenerator<Outcome, void> {
    const atespace = await this.#scope.home(options);
    const pending = new Map([...specs].map((spec, index) => [index, launchRequest(spec, atespace)]));
    const results = this.#connection.stream(options, async function* (raw, call) {
      if (pending.size === 0) return;
      const places = [...pending.keys()];
      for await (const result of raw.hibernal.launchActors({ actors: [...pending.values()] }, call)) {
        result.index = places[result.index]!;
        pending.delete(result.index);
        yield result;
      }
      if (pending.size) throw new UnavailableError(`the server left ${pending.size} launches undone`);
    });
    for await (const result of results) yield this.#outcome(result, { isOwned: true });
  }

  /** By `NAME` or `ATESPACE/NAME`. It wakes nothing. */
  async get(name: string, options: Abortable = {}): Promise<Actor> {
    const actor = await this.#scope.ref(name, options);
    return this.#actor(
      await this.#connection.repeatable(options, (raw, call) => raw.control.getActor({ actor }, call)),
    );
  }

  /** In order of name. */
  async *actors(options: Abortable & { labels?: Strings } = {}): AsyncGenerator<Actor, void> {
    const filter = { atespace: await this.#scope.atespace(options), selector: selector(options.labels) };
    const pages = this.#scope.pages(options, (raw, page, call) =>
      raw.control.listActors({ ...filter, ...page }, call),
    );
    for await (const { actors } of pages) {
      for (const record of actors) yield this.#actor(record);
    }
  }

  /** Deletes every actor that has all the labels. It needs at least one. */
  async deleteActors(labels: Strings, options: Abortable = {}): Promise<Outcome[]> {
    const request = { atespace: await this.#scope.atespace(options), selector: { matchLabels: labels } };
    const results = this.#connection.stream(options, (raw, call) => raw.hibernal.deleteActors(request, call));
    return (await collect(results)).map((result, index) => this.#outcome({ ...result, index }));
  }

  /** Each change to the atespace's actors, in order and without end. */
  async *watch(options: WatchOptions = {}): AsyncGenerator<Change, void> {
    const atespace = await this.#scope.atespace(options);
    const filter = { atespace, name: options.name, selector: selector(options.labels) };
    for await (const { kind, revision, actor } of changes(this.#connection, filter, options)) {
      const word = toWord(proto.ChangeKind, kind);
      yield word === "synced"
        ? { kind: word, revision: Number(revision) }
        : { kind: word, revision: Number(revision), actor: this.#actor(actor!) };
    }
  }

  /** Ends the open calls, of this client and those that share its connection. A program need not call it. */
  close(): void {
    this.#connection.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  #actor(record: proto.Actor, { isOwned = false } = {}): Actor {
    return new Actor(this.#connection, record, { isOwned });
  }

  #outcome({ index, actor, code, message }: proto.ActorResult, { isOwned = false } = {}): Outcome {
    const name = actor?.metadata?.name ?? "";
    return code
      ? { index, name, error: statusError(code, message) }
      : { index, name, actor: this.#actor(actor!, { isOwned }) };
  }
}

function selector(labels: Strings = {}): { matchLabels: Strings } | undefined {
  return Object.keys(labels).length ? { matchLabels: labels } : undefined;
}
