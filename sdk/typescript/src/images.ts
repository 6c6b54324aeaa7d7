import { stat } from "node:fs/promises";

import { collect, type Connection } from "./connection.js";
import { InternalError } from "./errors.js";
import type { Abortable } from "./grpc/stub.js";
import * as local from "./local.js";
import { pieces } from "./upload.js";

export class Images {
  readonly #connection: Connection;

  /** @internal */
  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** Imports an OCI layout (a directory or an archive) or a `docker save` file. Gives `NAME@sha256:...`. */
  async load(path: string, options: Abortable & { name?: string } = {}): Promise<[string, ...string[]]> {
    const info = await stat(path);
    const requests = async function* () {
      const archive = info.isDirectory() ? local.pack(path, { follow: true }) : local.readFile(path);
      for await (const { name, data } of pieces({ name: options.name }, archive)) yield { name, chunk: data };
    };
    // A pipe cannot be read a second time.
    const how = info.isFile() || info.isDirectory() ? "repeatable" : "onlyOnce";
    const reply = await this.#connection[how](options, (raw, call) =>
      raw.hibernal.importImage(requests(), call),
    );
    const [first, ...rest] = reply.images.map(({ reference }) => reference);
    if (!first) throw new InternalError(`the server found no image in ${path}`);
    return [first, ...rest];
  }

  /** Fetches an image, unless it was imported. Gives `NAME@sha256:...`. */
  async pull(reference: string, options: Abortable = {}): Promise<string> {
    const replies = await this.#connection.repeatable(options, (raw, call) =>
      collect(raw.hibernal.pullImage({ reference }, call)),
    );
    const image = replies.at(-1)?.image;
    if (!image) throw new InternalError(`the server did not say what ${reference} is`);
    return image.reference;
  }
}
