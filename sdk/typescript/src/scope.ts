/** The atespace that a client works in. */

import type { Connection, Raw } from "./connection.js";
import { AlreadyExistsError, PermissionDeniedError } from "./errors.js";
import { ignoring } from "./grpc/status.js";
import type { Abortable } from "./grpc/stub.js";

const DEFAULT = "default";

export interface Ref {
  atespace: string;
  name: string;
}

export class Scope {
  #atespace: string | undefined;
  #isMade = false;

  constructor(
    readonly connection: Connection,
    atespace: string | undefined,
  ) {
    // To the server an empty one means all of them.
    this.#atespace = atespace || undefined;
  }

  async atespace(options: Abortable): Promise<string> {
    return (this.#atespace ??=
      (await this.connection.repeatable(options, (raw, call) => raw.hibernal.signIn({}, call))).atespace ||
      DEFAULT);
  }

  /** The same, for a call that creates something in it. */
  async home(options: Abortable): Promise<string> {
    const name = await this.atespace(options);
    if (name === DEFAULT && !this.#isMade) {
      await this.connection
        .repeatable(options, (raw, call) =>
          raw.control.createAtespace({ atespace: { metadata: { name } } }, call),
        )
        .catch(ignoring(AlreadyExistsError))
        .catch(ignoring(PermissionDeniedError));
      this.#isMade = true;
    }
    return name;
  }

  async ref(name: string, options: Abortable): Promise<Ref> {
    return parseRef(name, await this.atespace(options));
  }

  /** Fetches each page of a list when it is needed. */
  async *pages<Page extends { nextPageToken: string }>(
    options: Abortable,
    list: (raw: Raw, request: { options: { pageToken: string } }, call: Abortable) => Promise<Page>,
  ): AsyncGenerator<Page, void> {
    let pageToken = "";
    do {
      const page = await this.connection.repeatable(options, (raw, call) =>
        list(raw, { options: { pageToken } }, call),
      );
      yield page;
      pageToken = page.nextPageToken;
    } while (pageToken);
  }
}

/** Reads `NAME` or `ATESPACE/NAME`. */
export function parseRef(text: string, atespace: string): Ref {
  const slash = text.indexOf("/");
  return slash < 0
    ? { atespace, name: text }
    : { atespace: text.slice(0, slash), name: text.slice(slash + 1) };
}
