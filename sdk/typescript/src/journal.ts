/** Logs, events and changes. Each stream is taken up after a break, with no gap or repeat. */

import type { Connection } from "./connection.js";
import type { Abortable } from "./grpc/stub.js";
import * as proto from "./proto.js";
import type { Ref } from "./scope.js";
import { fromWord, integer, toDate, toText, type Word } from "./units.js";

export interface LogOptions extends Abortable {
  /** Goes on until the actor is deleted. */
  follow?: boolean | undefined;
  /** Every container by default. */
  container?: string | undefined;
  source?: Word<typeof proto.LogSource> | undefined;
}

export interface LogLine {
  time: Date;
  container: string;
  /** With its newline, if it had one. */
  text: string;
  data: Uint8Array;
}

export interface EventOptions extends Abortable {
  /** The id of the last one seen. */
  after?: number | undefined;
  /** Goes on until the actor is deleted. */
  follow?: boolean | undefined;
}

export interface ActorEvent {
  id: number;
  time: Date;
  type: string;
  data: string;
  json(): unknown;
}

export async function* logs(connection: Connection, actor: Ref, options: LogOptions) {
  const { follow, container } = options;
  const request = { actor, follow, container, source: fromWord(proto.LogSource, options.source) };
  const place = new LogPlace();
  const batches = connection.stream(options, (raw, call) => {
    place.rewind();
    return raw.hibernal.streamLogs(request, call);
  });
  for await (const { lines } of batches) {
    for (const { time, container, text } of lines) {
      if (!place.isNew(time?.seconds ?? 0n, time?.nanos ?? 0)) continue;
      yield { time: toDate(time), container, text: toText(text), data: text } satisfies LogLine;
    }
  }
}

/**
 * A log is always sent from its oldest kept line. Lines may share a time, or be out of order, so a place in
 * it is the latest time seen, and a count of the lines from the first that had it.
 */
class LogPlace {
  #seconds = 0n;
  #nanos = 0;
  #lines = 0;
  #toSkip = 0;

  rewind(): void {
    this.#toSkip = this.#lines;
  }

  isNew(seconds: bigint, nanos: number): boolean {
    const order = seconds === this.#seconds ? nanos - this.#nanos : Number(seconds - this.#seconds);
    if (order > 0) {
      this.#seconds = seconds;
      this.#nanos = nanos;
      this.#lines = this.#toSkip = 0;
    }
    if (this.#toSkip === 0) {
      this.#lines++;
      return true;
    }
    if (order === 0 || this.#toSkip < this.#lines) this.#toSkip--;
    return false;
  }
}

export async function* events(connection: Connection, actor: Ref, options: EventOptions) {
  const request = { actor, follow: options.follow, afterId: integer(options.after ?? 0, "after") };
  for await (const event of connection.stream(options, (raw, call) =>
    raw.hibernal.streamEvents(request, call),
  )) {
    request.afterId = event.id;
    const { type, data } = event;
    const json = (): unknown => JSON.parse(data);
    yield { id: Number(event.id), time: toDate(event.time), type, data, json } satisfies ActorEvent;
  }
}

type Change = Pick<proto.ActorChange, "kind" | "revision" | "actor">;

export async function* changes(
  connection: Connection,
  filter: { atespace: string; name?: string; selector?: { matchLabels: Record<string, string> } },
  options: Abortable & { after?: number | undefined },
): AsyncGenerator<Change, void> {
  const request = { ...filter, afterRevision: integer(options.after ?? 0, "after") };
  // The opening list has no revisions, so a break makes it start again. Only what differs is passed on.
  const told = new Map<string, proto.Actor>();
  let missing = new Map(told);
  // Writes that were made as the watch began are in the list, and follow it too.
  const listedVersions = new Map<string, bigint>();
  const stream = connection.stream(options, (raw, call) => {
    missing = new Map(told);
    return raw.hibernal.watchActors(request, call);
  });
  for await (const change of stream) {
    const { kind, revision, actor } = change;
    if (kind === proto.ChangeKind.PRESENT && actor?.metadata) {
      const { uid, version } = actor.metadata;
      const before = told.get(uid)?.metadata?.version;
      told.set(uid, actor);
      listedVersions.set(uid, version);
      missing.delete(uid);
      if (before === undefined) yield change;
      else if (before !== version) yield { kind: proto.ChangeKind.UPDATED, revision, actor };
      continue;
    }
    for (const actor of missing.values()) yield { kind: proto.ChangeKind.DELETED, revision: 0n, actor };
    missing.clear();
    told.clear();
    request.afterRevision = revision;
    const { uid = "", version = 0n } = actor?.metadata ?? {};
    const isWrite = kind === proto.ChangeKind.CREATED || kind === proto.ChangeKind.UPDATED;
    if (isWrite && version <= (listedVersions.get(uid) ?? -1n)) continue;
    listedVersions.delete(uid);
    yield change;
  }
}
