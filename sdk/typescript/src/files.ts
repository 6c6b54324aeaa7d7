import { stat } from "node:fs/promises";

import { collect, type Connection } from "./connection.js";
import { AlreadyExistsError, NotFoundError } from "./errors.js";
import { ignoring } from "./grpc/status.js";
import type { Abortable } from "./grpc/stub.js";
import * as local from "./local.js";
import * as proto from "./proto.js";
import type { Ref } from "./scope.js";
import { integer, toDate, toText, toWord, type Word } from "./units.js";
import { type Data, isWhole, pieces } from "./upload.js";
import { follow } from "./waiting.js";

export interface FileOptions extends Abortable {
  /** Who owns what the call creates, and whose home `~` is. The image's user by default. */
  user?: string | undefined;
  /** The template's first by default. */
  container?: string | undefined;
}

interface ReadOptions extends FileOptions {
  offset?: number | undefined;
  /** To the end by default. */
  length?: number | undefined;
}

/** Of a symbolic link: its own path and target, and the rest from what it leads to. */
export interface FileInfo {
  /** Absolute. */
  path: string;
  name: string;
  isFile: boolean;
  isDirectory: boolean;
  size: number;
  mode: number;
  modified: Date;
  /** A name, or else the number. */
  owner: string;
  group: string;
  linkTarget: string | undefined;
}

export interface FileChange {
  /** Relative to the watched directory. */
  name: string;
  kind: Word<typeof proto.FileChangeKind>;
}

export interface FileWatch extends AsyncIterable<FileChange>, Disposable {
  /** Ends the watch, and with it a loop over it. */
  close(): void;
}

/** An actor's files. Every call wakes it. */
export class Files {
  readonly #connection: Connection;
  readonly #actor: Ref;

  /** @internal */
  constructor(connection: Connection, actor: Ref) {
    this.#connection = connection;
    this.#actor = actor;
  }

  async read(path: string, options: ReadOptions = {}): Promise<Buffer> {
    // From the start at each attempt, so that two versions of a file are never joined.
    return Buffer.concat(
      await this.#connection.repeatable(options, (_, call) => collect(this.#read(path, options, call))),
    );
  }

  /** As UTF-8. */
  async readText(path: string, options: ReadOptions = {}): Promise<string> {
    return toText(await this.read(path, options));
  }

  /** Its bytes, in bounded memory. */
  stream(path: string, options: ReadOptions = {}): AsyncGenerator<Uint8Array, void> {
    return this.#untilBegun(options, (call) => this.#read(path, options, call));
  }

  /** Makes missing parents. A failure leaves the old contents. */
  async write(path: string, data: Data, options: FileOptions & { mode?: number } = {}): Promise<FileInfo> {
    const head = { ...this.#at(path, options), mode: options.mode };
    // A stream cannot be read a second time.
    const how = isWhole(data) ? "repeatable" : "onlyOnce";
    return toFileInfo(
      await this.#connection[how](options, (raw, call) => raw.workspace.writeFile(pieces(head, data), call)),
    );
  }

  async stat(path: string, options: FileOptions = {}): Promise<FileInfo> {
    const request = this.#at(path, options);
    return toFileInfo(
      await this.#connection.repeatable(options, (raw, call) => raw.workspace.statFile(request, call)),
    );
  }

  async exists(path: string, options: FileOptions = {}): Promise<boolean> {
    try {
      await this.stat(path, options);
      return true;
    } catch (error) {
      // The message tells a missing actor from a missing file.
      if (error instanceof NotFoundError && !error.message.startsWith("actor ")) return false;
      throw error;
    }
  }

  /** A directory's entries to `depth` levels, sorted by path. */
  async list(path: string, options: FileOptions & { depth?: number } = {}): Promise<FileInfo[]> {
    const request = { ...this.#at(path, options), depth: options.depth };
    const lists = await this.#connection.repeatable(options, (raw, call) =>
      collect(raw.workspace.listFiles(request, call)),
    );
    return lists.flatMap(({ files }) => files.map(toFileInfo)).sort((a, b) => (a.path < b.path ? -1 : 1));
  }

  /** Makes missing parents, and accepts a directory that exists. */
  async mkdir(path: string, options: FileOptions = {}): Promise<void> {
    await this.#connection
      .repeatable(options, (raw, call) => raw.workspace.makeDirectory(this.#at(path, options), call))
      .catch(ignoring(AlreadyExistsError));
  }

  async move(path: string, destination: string, options: FileOptions = {}): Promise<FileInfo> {
    const request = { ...this.#at(path, options), destination: Buffer.from(destination) };
    return toFileInfo(
      await this.#connection.atMostOnce(options, (raw, call) => raw.workspace.moveFile(request, call)),
    );
  }

  async remove(path: string, options: FileOptions & { recursive?: boolean } = {}): Promise<void> {
    const request = { ...this.#at(path, options), recursive: options.recursive };
    await this.#connection.atMostOnce(options, (raw, call) => raw.workspace.removeFile(request, call));
  }

  /** Copies a local file to `path`, or a directory's contents into it. */
  async upload(from: string, path: string, options: FileOptions = {}): Promise<void> {
    const [info, at] = [await stat(from), this.#at(path, options)];
    await this.#connection.repeatable<unknown>(options, (raw, call) =>
      info.isDirectory()
        ? raw.workspace.writeArchive(pieces(at, local.pack(from)), call)
        : raw.workspace.writeFile(
            pieces({ ...at, mode: info.mode & local.PERMISSIONS }, local.readFile(from)),
            call,
          ),
    );
  }

  /**
   * Copies a file to the local name `to`, or a directory's contents into it. Gives the names of the links
   * that were left out because they may lead outside the directory.
   */
  async download(path: string, to: string, options: FileOptions = {}): Promise<string[]> {
    const { isDirectory, mode } = await this.stat(path, options);
    return this.#connection.repeatable(options, (raw, call) =>
      isDirectory
        ? local.unpack(to, dataOf(raw.workspace.readArchive(this.#at(`${path}/.`, options), call)))
        : local.writeFile(to, mode, this.#read(path, options, call)).then(() => []),
    );
  }

  /** Resolves once the watch is in place. A suspend ends it with UnavailableError. */
  async watch(path: string, options: FileOptions & { recursive?: boolean } = {}): Promise<FileWatch> {
    const request = { ...this.#at(path, options), recursive: options.recursive };
    const controller = new AbortController();
    const following = follow(options.signal, controller);
    const closing = Symbol();
    const close = () => {
      following[Symbol.dispose]();
      controller.abort(closing);
    };
    const { workspace } = this.#connection.raw;
    const batches = this.#untilBegun(controller, (call) => workspace.watchFiles(request, call));
    await batches.next().catch((error: unknown) => {
      close();
      throw error;
    });
    return {
      close,
      [Symbol.dispose]: close,
      async *[Symbol.asyncIterator]() {
        try {
          for await (const { changes } of batches) {
            for (const { name, kind } of changes) {
              yield { name: toText(name), kind: toWord(proto.FileChangeKind, kind) };
            }
          }
        } catch (error) {
          if (error !== closing) throw error;
        } finally {
          close();
        }
      },
    };
  }

  #at(path: string, { user, container }: FileOptions) {
    return { actor: this.#actor, container, user, path: Buffer.from(path) };
  }

  async *#read(path: string, options: ReadOptions, call: Abortable): AsyncGenerator<Uint8Array, void> {
    // To the server, 0 means all.
    if (options.length === 0) return;
    const { offset = 0, length = 0 } = options;
    const range = { offset: integer(offset, "offset"), length: integer(length, "length") };
    yield* dataOf(this.#connection.raw.workspace.readFile({ ...this.#at(path, options), ...range }, call));
  }

  /** For a stream that cannot be taken up in the middle. */
  async *#untilBegun<T>(options: Abortable, open: (call: Abortable) => AsyncIterable<T>) {
    let hasBegun = false;
    for await (const item of this.#connection.stream(
      options,
      (_, call) => open(call),
      () => !hasBegun,
    )) {
      hasBegun = true;
      yield item;
    }
  }
}

async function* dataOf(chunks: AsyncIterable<proto.Chunk>): AsyncGenerator<Uint8Array, void> {
  for await (const { data } of chunks) yield data;
}

function toFileInfo(info: proto.FileInfo): FileInfo {
  const path = toText(info.path);
  return {
    path,
    name: path.slice(path.lastIndexOf("/") + 1),
    isFile: info.kind === proto.FileKind.FILE,
    isDirectory: info.kind === proto.FileKind.DIRECTORY,
    size: Number(info.size),
    mode: info.mode,
    modified: toDate(info.modifyTime),
    owner: info.owner || String(info.uid),
    group: info.group || String(info.gid),
    linkTarget: info.linkTarget.length ? toText(info.linkTarget) : undefined,
  };
}
