/** Tar archives as streams that the reader pulls, so that each ends or fails exactly when its source does. */

import { Header } from "tar/header";
import { Pax } from "tar/pax";

import { DataLossError } from "./errors.js";

const BLOCK_BYTES = 512;
const NAME_FIELD_BYTES = 100;
const MAX_EXTENSION_BYTES = 1 << 20;

export interface Entry {
  type: Header["type"];
  path: string;
  /** Empty unless it is a link. */
  linkpath: string;
  mode: number;
  size: number;
  mtime: Date;
  /** To be read before the next entry is asked for, or not at all. */
  data: AsyncIterable<Uint8Array> | Iterable<Uint8Array>;
}

export async function* encode(entries: AsyncIterable<Entry>): AsyncGenerator<Uint8Array, void> {
  for await (const { type, mode, size, mtime, data, ...names } of entries) {
    const path = yield* fit("NextFileHasLongPath", names.path);
    const linkpath = yield* fit("NextFileHasLongLinkpath", names.linkpath);
    yield block({ type, path, linkpath, mode, size, mtime });
    yield* data;
    yield Buffer.alloc(padding(size));
  }
  yield Buffer.alloc(2 * BLOCK_BYTES);
}

/** Sends a long name ahead of its header, as GNU tar does. Gives what the header is to hold. */
function* fit(type: Header["type"], name: string): Generator<Uint8Array, string> {
  const bytes = Buffer.from(`${name}\0`);
  if (bytes.length <= NAME_FIELD_BYTES) return name;
  yield block({ type, path: "././@LongLink", size: bytes.length });
  yield bytes;
  yield Buffer.alloc(padding(bytes.length));
  return "long";
}

function block(fields: Partial<Omit<Entry, "data">>): Buffer {
  const bytes = Buffer.alloc(BLOCK_BYTES);
  new Header({ uid: 0, gid: 0, mode: 0, mtime: new Date(0), ...fields }).encode(bytes);
  return bytes;
}

export async function* decode(archive: AsyncIterable<Uint8Array>): AsyncGenerator<Entry, void> {
  await using source = new Source(archive);
  let long: { path?: string; linkpath?: string; size?: number } = {};
  for (;;) {
    const header = new Header(await source.read(BLOCK_BYTES));
    if (header.nullBlock) return await source.drain();
    if (!header.cksumValid) throw damaged("a header's checksum is wrong");
    const { type, mode = 0, mtime = new Date(), size: ownSize = 0 } = header;
    if (type === "NextFileHasLongPath" || type === "NextFileHasLongLinkpath" || type === "ExtendedHeader") {
      if (ownSize > MAX_EXTENSION_BYTES) throw damaged("a name is too long");
      const text = (await source.read(ownSize + padding(ownSize))).toString("utf8", 0, ownSize);
      if (type === "ExtendedHeader") long = Pax.parse(text, long);
      else long[type === "NextFileHasLongPath" ? "path" : "linkpath"] = text.split("\0", 1)[0];
      continue;
    }
    const { path = header.path ?? "", linkpath = header.linkpath ?? "", size = ownSize } = long;
    long = {};
    const end = source.offset + size;
    yield { type, path, linkpath, mode, size, mtime, data: source.until(end) };
    for await (const _ of source.until(end + padding(size)));
  }
}

function padding(size: number): number {
  return (BLOCK_BYTES - (size % BLOCK_BYTES)) % BLOCK_BYTES;
}

function damaged(why: string): DataLossError {
  return new DataLossError(`the actor's archive is damaged: ${why}`);
}

class Source implements AsyncDisposable {
  offset = 0;
  readonly #pieces: AsyncIterator<Uint8Array>;
  #held: Uint8Array = new Uint8Array();

  constructor(pieces: AsyncIterable<Uint8Array>) {
    this.#pieces = pieces[Symbol.asyncIterator]();
  }

  async *until(end: number): AsyncGenerator<Uint8Array, void> {
    while (this.offset < end) {
      if (this.#held.length === 0) {
        const { done, value } = await this.#pieces.next();
        if (done) throw damaged("it ends too soon");
        this.#held = value;
      }
      const piece = this.#held.subarray(0, end - this.offset);
      this.#held = this.#held.subarray(piece.length);
      this.offset += piece.length;
      yield piece;
    }
  }

  async read(length: number): Promise<Buffer> {
    const pieces = [];
    for await (const piece of this.until(this.offset + length)) pieces.push(piece);
    return Buffer.concat(pieces);
  }

  /** A call's status comes after its last byte. */
  async drain(): Promise<void> {
    while (!(await this.#pieces.next()).done);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#pieces.return?.();
  }
}
